//! What rank 0 makes of a survey: which paths have a flaw, and what those have in common.

mod blame;
mod flaws;
mod norms;

use std::collections::BTreeMap;

use serde::Serialize;

pub use blame::Finding;
pub use flaws::{Flaw, Trouble};
pub use norms::{Norm, Norms, Spread};

use crate::survey::{Pair, Survey, Transport, transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Failure,
}

pub struct Verdict<'a> {
    pub survey: &'a Survey,
    /// Of each node.
    pub names: Vec<String>,
    pub norms: Norms,
    /// Of the paths that have any, the worst first.
    flaws: BTreeMap<Pair, Vec<Flaw>>,
    pub findings: Vec<Finding>,
}

impl<'a> Verdict<'a> {
    pub fn new(survey: &'a Survey, tolerance: f64) -> Self {
        let (names, norms) = (survey.names(), Norms::new(survey, tolerance));
        let flaws = flaws::find(survey, &names, &norms);
        let findings = blame::explain(survey, &names, &flaws);
        Self { survey, names, norms, flaws, findings }
    }

    pub fn flaws(&self, pair: Pair) -> &[Flaw] {
        self.flaws.get(&pair).map_or(&[], Vec::as_slice)
    }

    pub fn level(&self) -> Level {
        self.findings.iter().map(|it| it.level).max().unwrap_or(Level::Ok)
    }

    /// The paths whose flaws may be a busy moment's, or those of a port that had yet to join in.
    pub fn doubtful(&self) -> Vec<Pair> {
        let may_pass = |flaw: &Flaw, is_tcp: bool| !(is_tcp && flaw.trouble == Trouble::Fallback);
        let doubtful = self.survey.working().filter(|&(pair, ends)| {
            self.flaws(pair).iter().any(|flaw| may_pass(flaw, transport(ends) == Transport::Tcp))
        });
        doubtful.map(|(pair, _)| pair).collect()
    }
}
