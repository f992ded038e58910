//! What is wrong with each path, taken alone.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Level;
use super::norms::{Class, Norms};
use crate::launcher::Rank;
use crate::show::words::{self, Bandwidth, Latency, Size};
use crate::survey::{End, Fault, Pair, Path, Route, Survey, Transport, latency, transport};

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Trouble {
    /// ferry cannot start at one of its ends.
    Untried,
    Damaged,
    Dead,
    /// It takes a lesser transport than others do.
    Fallback,
    /// It leaves out a port.
    Detour,
    Slow,
    Late,
}

impl Trouble {
    pub const ALL: [Self; 7] =
        [Self::Untried, Self::Damaged, Self::Dead, Self::Fallback, Self::Detour, Self::Slow, Self::Late];

    pub fn level(self) -> Level {
        if self <= Self::Dead { Level::Failure } else { Level::Warning }
    }
}

pub struct Flaw {
    pub trouble: Trouble,
    pub detail: String,
    /// Those that it may be due to, at each end.
    pub ports: [Vec<String>; 2],
}

pub fn find(survey: &Survey, names: &[String], norms: &Norms) -> BTreeMap<Pair, Vec<Flaw>> {
    let has_rdma = survey.nodes.iter().any(|it| it.rdma_ports.is_ok());
    let least = if has_rdma { Transport::Datagrams } else { Transport::Tcp };
    let expected = norms.all.first().map_or(least, |it| it.class.transport.min(least));
    let judge = Judge { survey, names, norms, expected, usual_routes: usual_routes(survey) };
    let flaws = survey.paths.iter().map(|(&pair, path)| (pair, judge.flaws(pair, path)));
    flaws.filter(|(_, flaws)| !flaws.is_empty()).collect()
}

/// The route that a node takes for more than half of its paths of a class.
fn usual_routes(survey: &Survey) -> BTreeMap<(Rank, Class), &Route> {
    let mut counts = BTreeMap::<_, FxHashMap<&Route, usize>>::new();
    for (pair, ends) in survey.working() {
        for (rank, end) in pair.into_iter().zip(ends) {
            *counts
                .entry((rank, Class::of(survey, pair, ends)))
                .or_default()
                .entry(&end.route)
                .or_default() += 1;
        }
    }
    let usual = counts.into_iter().filter_map(|(key, routes)| {
        let all: usize = routes.values().sum();
        routes.into_iter().find(|&(_, count)| 2 * count > all).map(|(route, _)| (key, route))
    });
    usual.collect()
}

struct Judge<'a> {
    survey: &'a Survey,
    names: &'a [String],
    norms: &'a Norms,
    expected: Transport,
    usual_routes: BTreeMap<(Rank, Class), &'a Route>,
}

impl Judge<'_> {
    fn flaws(&self, pair: Pair, path: &Path) -> Vec<Flaw> {
        match path {
            Path::Fails(fault, witness) => vec![self.failure(pair, fault, *witness)],
            Path::Works(ends) => {
                let of_route = self.fallback(pair, ends).or_else(|| self.detour(pair, ends));
                of_route.into_iter().chain(self.shortfalls(pair, ends)).collect()
            }
        }
    }

    fn rdma_ports(&self, rank: Rank) -> &[String] {
        self.survey.nodes[rank].rdma_ports.as_deref().unwrap_or_default()
    }

    fn failure(&self, pair: Pair, fault: &Fault, witness: Rank) -> Flaw {
        let other = pair[usize::from(pair[0] == witness)];
        let (us, them) = (&self.names[witness], &self.names[other]);
        let (trouble, detail) = match fault {
            Fault::Untried => (Trouble::Untried, "ferry has not started at both ends".into()),
            Fault::Damaged(what) => (Trouble::Damaged, format!("from {them} to {us}, {what}")),
            Fault::Refused(why) => (Trouble::Dead, format!("{us} calls {them}: {why}")),
            Fault::Unanswered => {
                let addresses = self.survey.nodes[other].card.iter().flat_map(|it| &it.addresses);
                let addresses = words::list(addresses.map(|it| it.ip));
                (Trouble::Dead, format!("{us} calls {them} at {addresses}, and gets no answer in time"))
            }
            Fault::Stalled(size) => {
                let size = Size(*size);
                (
                    Trouble::Dead,
                    format!("{us} connects to {them}, but messages of {size} do not cross in time"),
                )
            }
            Fault::Lost(why) => (Trouble::Dead, format!("{us} has lost {them}: {why}")),
            Fault::Uncalled => (Trouble::Dead, format!("the call from {them} does not reach {us}")),
        };
        Flaw { trouble, detail, ports: pair.map(|rank| self.rdma_ports(rank).to_vec()) }
    }

    fn fallback(&self, pair: Pair, ends: &[End; 2]) -> Option<Flaw> {
        let lack = pair.iter().find_map(|&rank| {
            let why = self.survey.nodes[rank].rdma_ports.as_ref().err()?;
            Some(format!("{} has no RDMA port: {why}", self.names[rank]))
        });
        let detail = match transport(ends) {
            taken if taken <= self.expected => return None,
            Transport::Tcp => {
                let why = lack.as_deref().unwrap_or("the RDMA ports do not reach each other");
                format!("it takes TCP, since {why}")
            }
            _ => "it takes datagrams, and gets no reliable queue pair".into(),
        };
        Some(Flaw { trouble: Trouble::Fallback, detail, ports: pair.map(|it| self.rdma_ports(it).to_vec()) })
    }

    fn detour(&self, pair: Pair, ends: &[End; 2]) -> Option<Flaw> {
        let class = Class::of(self.survey, pair, ends);
        let possible_rails = self.rdma_ports(pair[0]).len().min(self.rdma_ports(pair[1]).len());
        let idle = [0, 1].map(|side| {
            let (rank, used) = (pair[side], &ends[side].route.ports);
            let due = match self.usual_routes.get(&(rank, class)) {
                _ if class.transport == Transport::Verbs && used.len() < possible_rails => {
                    self.rdma_ports(rank)
                }
                // Datagrams take any one port.
                Some(usual) if class.transport != Transport::Datagrams => &usual.ports,
                _ => &[],
            };
            Vec::from_iter(due.iter().filter(|it| !used.contains(it)).cloned())
        });
        let side = idle.iter().position(|it| !it.is_empty())?;
        let (used, unused) = (words::list(&ends[side].route.ports), words::list(&idle[side]));
        let (us, them) = (&self.names[pair[side]], &self.names[pair[1 - side]]);
        let detail = format!("{us} reaches {them} through {used}, and not through {unused}");
        Some(Flaw { trouble: Trouble::Detour, detail, ports: idle })
    }

    fn shortfalls(&self, pair: Pair, ends: &[End; 2]) -> impl Iterator<Item = Flaw> {
        let standing = self.norms.compare(self.survey, pair, ends);
        let flaw =
            |trouble, detail| Flaw { trouble, detail, ports: [0, 1].map(|it| ends[it].route.ports.clone()) };
        let slow = standing.is_slow.then(|| {
            let [from, to] = pair.map(|rank| &self.names[rank]);
            let [there, back] = [0, 1].map(|side| Bandwidth(ends[side].figures.bandwidth.into()));
            let median = Bandwidth(standing.norm.bandwidth.median);
            flaw(
                Trouble::Slow,
                format!("{there} from {from} to {to}, and {back} back; the median is {median}"),
            )
        });
        let late = standing.is_late.then(|| {
            let [own, median] = [latency(ends), standing.norm.latency.median].map(Latency);
            let [one, other] = pair.map(|rank| &self.names[rank]);
            flaw(Trouble::Late, format!("{own} between {one} and {other}; the median is {median}"))
        });
        slow.into_iter().chain(late)
    }
}
