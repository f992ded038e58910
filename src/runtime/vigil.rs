//! Keeps track of how long a rank has waited, by a look at each tick of a coarse clock. A poll pays a comparison.

use std::time::Duration;

use crate::diagnosis::Activity;
use crate::engine::Envelope;
use crate::transport::clock;

/// Between two looks, a rank with fewer idle polls than this did mostly something else.
const FEW_POLLS: u64 = 16;
/// A wait goes on across a pause of this length, as in a loop of `MPI_Test` and a short sleep; and across a longer
/// one if it polled fast, and so has merely lost its core.
const PAUSE: Duration = Duration::from_millis(50);
const LONG_PAUSE: Duration = Duration::from_secs(1);
/// With this much of the processor's time for each poll, a rank does work of its own between them.
const WORK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(10);
/// To somebody who asks, a rank that has not polled for this long computes, and a shorter wait is none.
const NOTICEABLE: Duration = Duration::from_millis(250);

/// What is known of the rank at a look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stance {
    Polling,
    Blocked,
    /// It has yielded or slept since the last look.
    Rested,
}

#[derive(Default)]
pub struct Vigil {
    /// The number of the last poll that ended a wait.
    ended_at: u64,
    pub ticks_seen: u32,
    /// The time and the number of polls at the last look, and whether the rank was blocked.
    looked_at: Duration,
    polls_seen: u64,
    was_blocked: bool,
    operations_seen: u64,
    since: Duration,
    is_reported: bool,
    /// As of the last look, if that came after only a few idle polls.
    processor_time: Option<Duration>,
    computing_since: Option<Duration>,
    /// The last probe that found nothing, and the number of polls then.
    probe: Option<(Envelope, u64)>,
}

impl Vigil {
    pub fn new(now: Duration) -> Self {
        Self { looked_at: now, since: now, ..Self::default() }
    }

    /// Something has completed.
    #[inline(always)]
    pub fn end_wait(&mut self, polls: u64) {
        self.ended_at = polls;
    }

    #[inline]
    pub fn note_probe(&mut self, missed: Option<Envelope>, polls: u64) {
        self.probe = missed.map(|pattern| (pattern, polls));
        if missed.is_none() {
            self.end_wait(polls + 1);
        }
    }

    /// What the rank probes for between its polls.
    pub fn probe(&self, polls: u64) -> Option<Envelope> {
        self.probe.filter(|&(_, then)| polls - then < FEW_POLLS).map(|(pattern, _)| pattern)
    }

    fn is_unbroken(&self) -> bool {
        self.ended_at <= self.polls_seen
    }

    /// Returns how much of the time since the last look was spent waiting. Operations that finish as they begin cause
    /// no event, so their count shows them.
    pub fn look(&mut self, now: Duration, polls: u64, operations: u64, stance: Stance) -> Duration {
        let has_worked = std::mem::replace(&mut self.operations_seen, operations) != operations;
        if has_worked && self.is_unbroken() && stance == Stance::Polling {
            self.end_wait(polls);
        }
        let gap = now.saturating_sub(self.looked_at);
        let has_spun = polls.saturating_sub(self.ended_at.max(self.polls_seen)) >= FEW_POLLS;
        let has_stayed = match stance {
            Stance::Polling => false,
            Stance::Blocked => self.was_blocked && self.is_unbroken(),
            Stance::Rested => true,
        };
        let is_idle = !has_worked && self.is_unbroken();
        let has_computed = self.note_computing(is_idle && !has_spun && stance == Stance::Polling, polls);
        if !is_idle || has_computed || (!has_stayed && gap > if has_spun { LONG_PAUSE } else { PAUSE }) {
            (self.since, self.is_reported) = (now, false);
        }
        if stance != Stance::Rested {
            self.was_blocked = stance == Stance::Blocked;
        }
        (self.looked_at, self.polls_seen) = (now, polls);
        match (has_stayed, has_spun) {
            (true, _) => gap,
            (false, true) => gap.min(LONGEST_TICK),
            (false, false) => Duration::ZERO,
        }
    }

    /// Tells a loop that polls and computes from one that polls and sleeps.
    fn note_computing(&mut self, polls_rarely: bool, polls: u64) -> bool {
        let before = std::mem::replace(&mut self.processor_time, polls_rarely.then(clock::processor_time));
        let has_computed = before.zip(self.processor_time).is_some_and(|(before, now)| {
            now.saturating_sub(before) > WORK * (polls - self.polls_seen).max(1) as u32
        });
        self.computing_since = has_computed.then(|| self.computing_since.unwrap_or(self.looked_at));
        has_computed
    }

    /// True once for each wait that is longer than this.
    pub fn has_stalled(&mut self, limit: Duration) -> bool {
        self.looked_at - self.since >= limit && !std::mem::replace(&mut self.is_reported, true)
    }

    /// With how long it has lasted.
    pub fn activity(&self, now: Duration, is_resting: bool) -> (Activity, Duration) {
        let away = now.saturating_sub(self.computing_since.unwrap_or(self.looked_at));
        let waited = now.saturating_sub(self.since);
        if away > NOTICEABLE && !is_resting {
            (Activity::Computing, away)
        } else if waited > NOTICEABLE && self.is_unbroken() {
            (Activity::Waiting, waited)
        } else {
            (Activity::Communicating, Duration::ZERO)
        }
    }
}
