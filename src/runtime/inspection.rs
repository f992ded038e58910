//! A rank's account of itself: when it is asked, when it has stalled, and when the job ends.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::counters::MAPPED_OPERATIONS;
use super::desk::Desk;
use super::lock::guarded;
use super::rank::Runtime;
use super::vigil::Stance;
use crate::diagnosis::{Activity, Digest, Names, Snapshot, Subject, summarise};
use crate::engine::{Envelope, Host};
use crate::report;
use crate::transport::clock;

/// How long the first rank waits for the next digest; and if it has lost a peer, whose own will never come.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_AFTER_A_LOSS: Duration = Duration::from_millis(200);
/// For the lock, which a rank may keep while its output is blocked.
const PATIENCE_AT_THE_DESK: Duration = Duration::from_secs(8);

impl<H: Host + Names + Send> Runtime<H> {
    pub(super) fn open_desk(&mut self) {
        let home = self.home;
        let answer = move || {
            let start = Instant::now();
            let snapshot = loop {
                match home.try_with(|it| it.snapshot())? {
                    None if start.elapsed() < PATIENCE_AT_THE_DESK => std::thread::yield_now(),
                    taken => break taken??,
                }
            };
            Some(format!("{}\n{snapshot}", serde_json::to_string(&snapshot).ok()?))
        };
        if std::mem::take(&mut self.crew.wants_desk) {
            let opened = Desk::open(answer);
            self.desk = opened.inspect_err(|error| log::debug!("ferry-info --job cannot ask: {error}")).ok();
        }
    }

    /// It only reads, so a fault in it need not stop the job.
    fn snapshot(&self) -> Option<Snapshot> {
        let (activity, duration) = self.vigil.activity(clock::coarse(), self.handover.is_rank_resting());
        let probe = self.vigil.probe(self.engine.polls()).filter(|_| activity == Activity::Waiting);
        let (host, rank, ranks) = (report::host_name(), self.world.rank, self.world.size);
        guarded(|| Snapshot::take(&self.engine, Subject { host, rank, ranks, activity, duration, probe }))
            .ok()
    }

    /// With its pattern, if it found nothing.
    #[inline]
    pub fn note_probe(&mut self, missed: Option<Envelope>) {
        self.vigil.note_probe(missed, self.engine.polls());
    }

    #[cold]
    pub(super) fn keep_vigil(&mut self, stance: Stance) {
        let (polls, operations) =
            (self.engine.polls(), self.engine.operations() + MAPPED_OPERATIONS.load(Relaxed));
        self.vigil.ticks_seen = self.engine.transport().clock_ticks();
        let waited = self.vigil.look(clock::coarse(), polls, operations, stance);
        if let Some(times) = self.waiting_times.as_mut().filter(|_| !waited.is_zero()) {
            times.add(waited, &self.engine, self.vigil.probe(polls));
        }
        if self.stall_limit.is_some_and(|limit| self.vigil.has_stalled(limit)) {
            self.snapshot().inspect(|snapshot| report::print("stall", snapshot));
        }
    }

    /// With `STATS` on: the first rank prints the summary, and the others send it their part. Every connection ends.
    pub(super) fn sum_up(&mut self) {
        let Some(times) = self.waiting_times.take() else { return };
        let stats = self.stats();
        let network = self.engine.transport();
        let digest = Digest {
            rank: self.world.rank,
            host: report::host_name(),
            ran: clock::coarse() - self.started_at,
            waited: times.total,
            awaited: times.longest(),
            stats,
            why_tcp: network.why_tcp().map(String::from),
            fall_backs: network.notices().record().to_vec(),
        }
        .encode();
        if self.world.rank == 0 {
            let patience = if network.notices().has_lost_peers() { PATIENCE_AFTER_A_LOSS } else { PATIENCE };
            let all = network.collect_digests(patience).into_iter().chain([digest]);
            let digests = Vec::from_iter(all.filter_map(|bytes| Digest::decode(&bytes)));
            report::print("summary", summarise(&digests, self.world.size));
        } else if !self.first_card.as_ref().is_some_and(|card| network.send_digest(card, digest)) {
            log::debug!("the summary lacks this rank, as rank 0 cannot be reached");
        }
    }
}
