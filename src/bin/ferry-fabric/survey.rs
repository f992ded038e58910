//! What the ranks have found, before anything is made of it.

use std::collections::BTreeMap;
use std::rc::Rc;

use ferry::card::Card;
use serde::{Deserialize, Serialize};

use crate::launcher::Rank;

/// The lower rank first.
pub type Pair = [Rank; 2];

pub fn pair(one: Rank, other: Rank) -> Pair {
    [one.min(other), one.max(other)]
}

/// A rank, as it introduces itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    pub host: String,
    /// The same for ranks that share a network stack.
    pub host_id: u64,
    /// The same for those that share a kernel, as containers do.
    pub machine_id: u64,
    /// Or why ferry cannot start there.
    pub card: Result<Card, String>,
    /// Or why it has none.
    pub rdma_ports: Result<Vec<String>, String>,
}

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Verbs,
    /// Verbs, without a reliable queue pair.
    Datagrams,
    Tcp,
}

/// What one end of a path has used.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Route {
    pub transport: Transport,
    /// Its RDMA ports, or its interface.
    pub ports: Vec<String>,
}

/// What one end has measured.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    /// Half a round trip, in seconds.
    pub latency: f32,
    /// In bytes that it has sent each second, in messages of `size`.
    pub bandwidth: f32,
    pub size: usize,
}

/// Why one end has given up. Each may be only a consequence of a later one at the other end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fault {
    Uncalled,
    Lost(String),
    /// With the size of the largest message that was under way.
    Stalled(usize),
    Unanswered,
    Refused(String),
    Damaged(String),
    /// ferry has not started at one of the ends.
    Untried,
}

/// One rank's notes on its partners.
#[derive(Default, Serialize, Deserialize)]
pub struct Sheet {
    pub measured: BTreeMap<Route, Vec<(Rank, Figures)>>,
    pub faults: BTreeMap<Rank, Fault>,
}

#[derive(Clone)]
pub struct End {
    pub route: Rc<Route>,
    pub figures: Figures,
}

#[derive(Clone)]
pub enum Path {
    /// In the order of its pair.
    Works([End; 2]),
    /// With the rank that says so.
    Fails(Fault, Rank),
}

impl Path {
    pub fn ends(&self) -> Option<&[End; 2]> {
        if let Self::Works(ends) = self { Some(ends) } else { None }
    }
}

pub fn transport([one, other]: &[End; 2]) -> Transport {
    one.route.transport.max(other.route.transport)
}

/// Both ends time the same round trip.
pub fn latency([one, other]: &[End; 2]) -> f64 {
    one.figures.latency.min(other.figures.latency).into()
}

/// That of the slower direction.
pub fn bandwidth([one, other]: &[End; 2]) -> f64 {
    one.figures.bandwidth.min(other.figures.bandwidth).into()
}

pub struct Survey {
    /// By rank.
    pub nodes: Vec<Node>,
    pub paths: BTreeMap<Pair, Path>,
}

impl Survey {
    /// Takes a sheet from each rank. A path that was measured before keeps its better figures, and any fault.
    pub fn enter(&mut self, sheets: Vec<Sheet>) {
        let mut first_ends = BTreeMap::new();
        for (rank, sheet) in sheets.into_iter().enumerate() {
            for (partner, fault) in sheet.faults {
                self.enter_fault(pair(rank, partner), fault, rank);
            }
            for (route, partners) in sheet.measured {
                let route = Rc::new(route);
                for (partner, figures) in partners {
                    let (pair, end) = (pair(rank, partner), End { route: route.clone(), figures });
                    match first_ends.remove(&pair) {
                        Some(first) => self.enter_ends(pair, [first, end]),
                        None => _ = first_ends.insert(pair, end),
                    }
                }
            }
        }
    }

    fn enter_fault(&mut self, pair: Pair, fault: Fault, witness: Rank) {
        if !matches!(self.paths.get(&pair), Some(Path::Fails(known, _)) if *known >= fault) {
            self.paths.insert(pair, Path::Fails(fault, witness));
        }
    }

    fn enter_ends(&mut self, pair: Pair, mut ends: [End; 2]) {
        let earlier = self.paths.get(&pair).and_then(Path::ends).into_iter().flatten();
        for (end, earlier) in ends.iter_mut().zip(earlier).filter(|(new, old)| new.route == old.route) {
            let latency = end.figures.latency.min(earlier.figures.latency);
            let faster = if earlier.figures.bandwidth > end.figures.bandwidth { earlier } else { &*end };
            end.figures = Figures { latency, ..faster.figures };
        }
        self.paths.insert(pair, Path::Works(ends));
    }

    pub fn working(&self) -> impl Iterator<Item = (Pair, &[End; 2])> {
        self.paths.iter().filter_map(|(&pair, path)| Some((pair, path.ends()?)))
    }

    pub fn is_within_host(&self, [one, other]: Pair) -> bool {
        self.nodes[one].host_id == self.nodes[other].host_id
    }

    pub fn is_within_machine(&self, [one, other]: Pair) -> bool {
        self.nodes[one].machine_id == self.nodes[other].machine_id
    }

    /// Whether it has every pair of nodes.
    pub fn is_complete(&self) -> bool {
        self.paths.len() == self.pairs()
    }

    pub fn pairs(&self) -> usize {
        self.nodes.len() * (self.nodes.len() - 1) / 2
    }

    /// What each node is called: its host's name, and its rank too if another has that name.
    pub fn names(&self) -> Vec<String> {
        let mut counts = BTreeMap::new();
        self.nodes.iter().for_each(|node| *counts.entry(&node.host).or_insert(0) += 1);
        let name = |(rank, Node { host, .. }): (Rank, &Node)| match counts[host] {
            1 => host.clone(),
            _ => format!("{host}:{rank}"),
        };
        self.nodes.iter().enumerate().map(name).collect()
    }
}
