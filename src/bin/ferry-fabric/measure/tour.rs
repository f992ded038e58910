//! One rank's way through the tournament, in step with the others.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io::Result;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::messenger::{LONGEST_SLEEP, Messenger, Transfer};
use super::progress::Progress;
use super::tournament::Tournament;
use super::trial::{self, Trial};
use super::{pattern, start};
use crate::launcher::{Launcher, Rank};
use crate::options::Plan;
use crate::show::words::counted;
use crate::survey::{Fault, Figures, Node, Pair, Route, Sheet};

/// A rank tries the reach of this many partners at once, so that a dead node costs few time-outs.
const CALLS_AT_ONCE: usize = 64;
/// More than a jumbo frame, so that a path which loses full packets fails here already.
const PROBE_LEN: usize = 12 << 10;
/// How long a rank may be missing from a barrier after its own time has run out.
const GRACE: Duration = Duration::from_secs(120);

pub struct Tour<'a> {
    launcher: &'a mut Launcher,
    plan: Plan,
    progress: Progress,
    tournament: Tournament,
    pub nodes: Vec<Node>,
    /// Unless ferry has not started here. Such a rank only keeps step.
    messenger: Option<Messenger>,
    buffer: Vec<u8>,
    sheet: Sheet,
}

impl<'a> Tour<'a> {
    pub fn begin(launcher: &'a mut Launcher, plan: Plan, progress: Progress) -> Result<Self> {
        let (node, mut messenger) = start::start(&launcher.job);
        let (shared, ranks) = (launcher.share(Some(&node))?, launcher.job.size);
        let nodes = (0..ranks).map(|rank| launcher.fetch(&shared, rank)).collect::<Result<Vec<Node>>>()?;
        messenger.iter_mut().for_each(|it| it.announce(nodes[0].card.as_ref().ok()));
        Ok(Self {
            launcher,
            plan,
            progress,
            tournament: Tournament { ranks },
            nodes,
            messenger,
            buffer: trial::buffer(&plan),
            sheet: Sheet::default(),
        })
    }

    /// Tries every pair of the plan. Rank 0 gets each rank's sheet, and the others none.
    pub fn try_all(&mut self) -> Result<Vec<Sheet>> {
        let (rank, rounds) =
            (self.rank(), self.tournament.rounds().min(self.plan.rounds.unwrap_or(usize::MAX)));
        let partners = Vec::from_iter((0..rounds).map(|round| self.tournament.partner(rank, round)));
        let is_unstarted = |rank: Rank| self.nodes[rank].card.is_err();
        let untried = partners.iter().flatten().filter(|&&it| is_unstarted(it) || is_unstarted(rank));
        self.sheet.faults.extend(untried.map(|&it| (it, Fault::Untried)));

        self.progress.begin(&format!("calling between {} nodes", self.nodes.len()));
        let batches = partners.chunks(CALLS_AT_ONCE);
        for (done, batch) in (1..).zip(batches.clone()) {
            // A job may call either way, and a firewall may allow only one.
            self.probe(batch, |partner| rank < partner)?;
            self.probe(batch, |partner| rank > partner)?;
            self.progress.advance("batch", done, batches.len());
        }
        self.progress.begin(&format!("measuring in {}", counted(rounds, "round")));
        self.measure(&partners)
    }

    /// Measures again the pairs that rank 0 names, in no more rounds than before.
    pub fn try_again(&mut self, pairs: Option<&Vec<Pair>>) -> Result<Vec<Sheet>> {
        let (pairs, mut rounds) = (self.launcher.broadcast(pairs)?, BTreeMap::new());
        if pairs.is_empty() {
            return Ok(Vec::new());
        }
        for &pair in &pairs {
            let partner = rounds.entry(self.tournament.round_of(pair)).or_insert(None);
            if let Some(side) = pair.iter().position(|&it| it == self.rank()) {
                *partner = Some(pair[1 - side]);
            }
        }
        let (paths, count) = (counted(pairs.len(), "doubtful path"), counted(rounds.len(), "round"));
        self.progress.begin(&format!("measuring {paths} again, in {count}"));
        self.measure(&Vec::from_iter(rounds.into_values()))
    }

    fn rank(&self) -> Rank {
        self.launcher.job.rank
    }

    /// Begins a meeting with those of these partners that have not failed, and returns them.
    fn meet(
        &mut self,
        partners: &[Option<Rank>],
        limit: Duration,
        calls: impl Fn(Rank) -> bool,
    ) -> Vec<Rank> {
        let Some(messenger) = &mut self.messenger else { return Vec::new() };
        messenger.begin_meeting(limit);
        let mut partners = Vec::from_iter(partners.iter().flatten().copied());
        partners.retain(|it| !self.sheet.faults.contains_key(it));
        for &partner in partners.iter().filter(|&&it| calls(it)) {
            messenger.call(partner, self.nodes[partner].card.clone().expect("or it would have a fault"));
        }
        partners
    }

    /// Connects, and has one message cross each way.
    fn probe(&mut self, batch: &[Option<Rank>], calls: impl Fn(Rank) -> bool) -> Result<()> {
        let partners = self.meet(batch, self.plan.timeout, calls);
        if let Some(messenger) = &mut self.messenger {
            let meeting = messenger.meeting;
            let seed = |sender: Rank| rustc_hash::FxBuildHasher.hash_one((sender, meeting));
            let (mut outgoing, mut incoming) = (vec![0; PROBE_LEN], vec![0; PROBE_LEN * partners.len()]);
            pattern::fill(&mut outgoing, seed(messenger.rank));
            let both_ways =
                |(&partner, into)| [Transfer::from(partner, into), Transfer::to(partner, &outgoing)];
            let transfers = partners.iter().zip(incoming.chunks_mut(PROBE_LEN)).flat_map(both_ways);
            messenger.exchange(&mut Vec::from_iter(transfers));
            for (&partner, bytes) in partners.iter().zip(incoming.chunks(PROBE_LEN)) {
                let verify = |()| pattern::verify(bytes, seed(partner)).map_err(Fault::Damaged);
                self.sheet
                    .faults
                    .extend(messenger.check(partner).and_then(verify).err().map(|it| (partner, it)));
            }
        }
        self.part(batch)
    }

    /// Takes one round for each partner, and hands the sheets in.
    fn measure(&mut self, partners: &[Option<Rank>]) -> Result<Vec<Sheet>> {
        let rank = self.rank();
        for (done, round) in (1..).zip(partners.chunks(1)) {
            for partner in self.meet(round, self.plan.time + self.plan.timeout, |partner| rank < partner) {
                match self.time(partner) {
                    Ok((route, figures)) => {
                        self.sheet.measured.entry(route).or_default().push((partner, figures))
                    }
                    Err(fault) => _ = self.sheet.faults.insert(partner, fault),
                }
            }
            self.part(round)?;
            self.progress.advance("round", done, partners.len());
        }
        let shared = self.launcher.share(Some(&std::mem::take(&mut self.sheet)))?;
        let authors = if rank == 0 { self.nodes.len() } else { 0 };
        (0..authors).map(|author| self.launcher.fetch(&shared, author)).collect()
    }

    fn time(&mut self, partner: Rank) -> std::result::Result<(Route, Figures), Fault> {
        let messenger = self.messenger.as_mut().ok_or(Fault::Untried)?;
        let figures = Trial::new(messenger, partner, &self.plan, &mut self.buffer).run()?;
        let route =
            messenger.route(partner).ok_or_else(|| Fault::Lost("its last route has failed".into()))?;
        Ok((route, figures))
    }

    /// Hangs up once all have finished. Nobody calls until all have hung up, and so freed their queue pairs.
    fn part(&mut self, partners: &[Option<Rank>]) -> Result<()> {
        self.barrier()?;
        if let Some(messenger) = &mut self.messenger {
            messenger.hang_up(partners.iter().flatten().copied());
        }
        self.barrier()
    }

    /// A thread runs the engine meanwhile, as a partner may still need it.
    fn barrier(&mut self) -> Result<()> {
        let Some(messenger) = &mut self.messenger else { return self.launcher.barrier() };
        let patience = self.plan.time + self.plan.timeout + GRACE;
        let (waiting, released) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let since = Instant::now();
            scope.spawn(move || {
                while released.recv_timeout(LONGEST_SLEEP) == Err(RecvTimeoutError::Timeout) {
                    messenger.serve();
                    if since.elapsed() > patience {
                        abandon(messenger.rank, patience);
                    }
                }
            });
            let passed = self.launcher.barrier();
            drop(waiting);
            passed
        })
    }
}

/// Nothing else ends a launcher's barrier. The launcher then ends the other ranks.
fn abandon(rank: Rank, patience: Duration) -> ! {
    let time = humantime::format_duration(patience);
    crate::say(&format!(
        "rank {rank} has waited {time} for the others: a node hangs, or has lost its launcher"
    ));
    std::process::exit(crate::FAILURE.into())
}
