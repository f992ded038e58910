//! Explains flawed paths by what they share, so that one bad cable is one finding and not a thousand.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Level;
use super::flaws::{Flaw, Trouble};
use crate::launcher::Rank;
use crate::show::words::{self, counted};
use crate::survey::{Fault, Pair, Path, Route, Survey};

/// A suspect is blamed if this many of its paths are flawed. Each of a bad node's partners has only one.
const LEAST_SHARE: f64 = 0.75;
const LEAST_PATHS: usize = 2;

#[derive(Serialize)]
pub struct Finding {
    pub level: Level,
    pub trouble: Trouble,
    /// The nodes that it is about. None if it is about all.
    pub nodes: Vec<String>,
    /// If there is one node, those of its ports that all the paths share.
    pub ports: Vec<String>,
    /// How many paths it explains.
    pub paths: usize,
    pub summary: String,
    /// Of one of them.
    pub detail: String,
}

/// The narrowest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspect<'a> {
    Ports(Rank, &'a Route),
    Rank(Rank),
    /// With several ranks.
    Host(u64),
}

/// The worst trouble first, and within it those that explain the most.
pub fn explain(survey: &Survey, names: &[String], flaws: &BTreeMap<Pair, Vec<Flaw>>) -> Vec<Finding> {
    let mut findings = unstarted(survey, names);
    for trouble in Trouble::ALL.into_iter().filter(|&it| it != Trouble::Untried) {
        let flawed = flaws
            .iter()
            .filter_map(|(&pair, all)| Some((pair, all.iter().find(|it| it.trouble == trouble)?)));
        let mut inquest =
            Inquest { survey, names, trouble, unexplained: flawed.collect(), findings: Vec::new() };
        if !inquest.unexplained.is_empty() {
            inquest.hold();
            findings.append(&mut inquest.findings);
        }
    }
    findings
}

/// One finding for all the nodes that give the same reason.
fn unstarted(survey: &Survey, names: &[String]) -> Vec<Finding> {
    let mut reasons = BTreeMap::<_, BTreeSet<Rank>>::new();
    for (rank, node) in survey.nodes.iter().enumerate() {
        node.card.as_ref().err().into_iter().for_each(|why| _ = reasons.entry(why).or_default().insert(rank));
    }
    let finding = |(why, ranks): (&String, BTreeSet<Rank>)| {
        let nodes = Vec::from_iter(ranks.iter().map(|&rank| names[rank].clone()));
        Finding {
            level: Level::Failure,
            trouble: Trouble::Untried,
            ports: Vec::new(),
            paths: survey.paths.keys().filter(|pair| pair.iter().any(|it| ranks.contains(it))).count(),
            summary: format!("{}: ferry cannot start", words::list(&nodes)),
            detail: why.clone(),
            nodes,
        }
    };
    reasons.into_iter().map(finding).collect()
}

/// Into one kind of trouble.
struct Inquest<'a> {
    survey: &'a Survey,
    names: &'a [String],
    trouble: Trouble,
    unexplained: BTreeMap<Pair, &'a Flaw>,
    findings: Vec<Finding>,
}

impl<'a> Inquest<'a> {
    fn hold(&mut self) {
        let all = self.candidates().count();
        if all >= LEAST_PATHS && all == self.unexplained.len() {
            let summary = format!("all {all} paths {}", words::predicate(self.trouble, all));
            return self.close(
                &Vec::from_iter(self.unexplained.keys().copied()),
                Vec::new(),
                Vec::new(),
                summary,
            );
        }
        // With only some of the pairs, one cut can part the rest.
        if self.trouble == Trouble::Dead && self.survey.is_complete() {
            self.blame_split();
        }
        self.blame_suspects();
        for pair in Vec::from_iter(self.unexplained.keys().copied()) {
            let ends = [0, 1]
                .map(|side| words::place(&self.names[pair[side]], &self.unexplained[&pair].ports[side]));
            let summary =
                format!("{} - {}: the path {}", ends[0], ends[1], words::predicate(self.trouble, 1));
            self.close(&[pair], pair.map(|rank| self.names[rank].clone()).into(), Vec::new(), summary);
        }
    }

    /// The paths that could have shown this trouble.
    fn candidates(&self) -> impl Iterator<Item = (&'a Pair, &'a Path)> {
        self.survey.paths.iter().filter(|(_, path)| match path {
            Path::Works(_) => true,
            Path::Fails(fault, _) => *fault != Fault::Untried && self.trouble.level() == Level::Failure,
        })
    }

    fn close(&mut self, pairs: &[Pair], nodes: Vec<String>, ports: Vec<String>, summary: String) {
        let flaws = Vec::from_iter(pairs.iter().filter_map(|pair| self.unexplained.remove(pair)));
        let (trouble, detail) = (self.trouble, flaws[0].detail.clone());
        self.findings.push(Finding {
            level: trouble.level(),
            trouble,
            nodes,
            ports,
            paths: pairs.len(),
            summary,
            detail,
        });
    }

    /// Groups of nodes that reach only each other, as when a switch has lost its uplinks.
    fn blame_split(&mut self) {
        let mut group_of = Vec::from_iter(0..self.names.len());
        for (pair, _) in self.survey.working() {
            let [kept, merged] = pair.map(|rank| group_of[rank]);
            if kept != merged {
                group_of.iter_mut().filter(|it| **it == merged).for_each(|it| *it = kept);
            }
        }
        let mut groups = BTreeMap::<_, Vec<String>>::new();
        group_of
            .iter()
            .zip(self.names)
            .for_each(|(group, name)| groups.entry(group).or_default().push(name.clone()));
        groups.retain(|_, members| members.len() > 1);
        let largest =
            groups.iter().min_by_key(|(_, members)| Reverse(members.len())).map(|(&&group, _)| group);
        for (&&group, members) in groups.iter().filter(|(group, _)| Some(***group) != largest) {
            let leaves = |pair: &&Pair| {
                let ends = pair.map(|rank| group_of[rank]);
                (ends[0] == group) != (ends[1] == group) && ends.iter().all(|it| groups.contains_key(it))
            };
            let pairs = Vec::from_iter(self.unexplained.keys().filter(leaves).copied());
            if !pairs.is_empty() {
                let summary =
                    format!("{}: these {} nodes reach only each other", words::list(members), members.len());
                self.close(&pairs, members.clone(), Vec::new(), summary);
            }
        }
    }

    /// What one end of a path could be blamed on.
    fn suspects(
        &self,
        pair: Pair,
        path: &'a Path,
        side: usize,
    ) -> impl Iterator<Item = Suspect<'a>> + use<'a> {
        let (rank, is_about_speed) = (pair[side], self.trouble >= Trouble::Slow);
        let ports =
            path.ends().filter(|_| is_about_speed).map(|ends| Suspect::Ports(rank, &ends[side].route));
        let host =
            (!self.survey.is_within_host(pair)).then(|| Suspect::Host(self.survey.nodes[rank].host_id));
        [ports, Some(Suspect::Rank(rank)), host].into_iter().flatten()
    }

    fn blame_suspects(&mut self) {
        // For each, how many paths it has, and its ends of the flawed ones.
        let mut files = BTreeMap::<_, (usize, Vec<(Pair, usize)>)>::new();
        for (&pair, path) in self.candidates() {
            let is_flawed = self.unexplained.contains_key(&pair);
            for side in [0, 1] {
                for suspect in self.suspects(pair, path, side) {
                    let (all, flawed) = files.entry(suspect).or_default();
                    *all += 1;
                    flawed.extend(is_flawed.then_some((pair, side)));
                }
            }
        }
        let mut files = Vec::from_iter(files);
        files.retain(|(_, (all, flawed))| flawed.len() as f64 >= LEAST_SHARE * *all as f64);
        files.sort_by_key(|(suspect, (_, flawed))| (Reverse(flawed.len()), *suspect));
        for (suspect, (all, mut flawed)) in files {
            let count = flawed.len();
            flawed.retain(|(pair, _)| self.unexplained.contains_key(pair));
            if flawed.len() >= LEAST_PATHS {
                self.blame(suspect, &flawed, format!("{count} of its {}", counted(all, "path")));
            }
        }
    }

    fn blame(&mut self, suspect: Suspect<'_>, ends: &[(Pair, usize)], share: String) {
        let ports_at = |(pair, side): &(Pair, usize)| &self.unexplained[pair].ports[*side];
        let mut ports = ports_at(&ends[0]).clone();
        ports.retain(|port| ends.iter().all(|end| ports_at(end).contains(port)));
        let name = match suspect {
            Suspect::Ports(rank, _) | Suspect::Rank(rank) => &self.names[rank],
            Suspect::Host(_) => &self.survey.nodes[ends[0].0[ends[0].1]].host,
        };
        let summary =
            format!("{}: {share} {}", words::place(name, &ports), words::predicate(self.trouble, ends.len()));
        self.close(&Vec::from_iter(ends.iter().map(|end| end.0)), vec![name.clone()], ports, summary);
    }
}
