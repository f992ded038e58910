//! The one policy for waiting: how often to poll, how far each poll looks, and when to give up the core.

use std::time::{Duration, Instant};

use super::crowding::Idle;
use crate::config::Settings;
use crate::transport::{Look, SocketTraffic};

/// How often a blocking receive may look at its sender alone: enough for a round trip, on a socket or a card.
const LOOKS_AT_SENDER: u32 = 128;
/// One blocking receive in this many takes a whole round, which is when the host makes its own progress.
const ROUND_INTERVAL: u32 = 64;

/// How many idle polls of a blocked host come before a sleep. Between them it does its own work, which may end the wait.
const POLLS_BEFORE_SLEEP: u32 = 3;
/// What the host completes by itself wakes nobody, so a sleep ends after an eighth of the wait so far, within these.
const SHORTEST_SLEEP: Duration = Duration::from_millis(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// What ferry may do with the processor if a round finds nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The host has made progress of its own.
    Busy,
    /// The host holds a lock that its other threads need, and cannot let go.
    MustReturn,
    MayYield,
    /// The host is blocked.
    MaySleep,
}

/// How a round has begun.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    HasEvent,
    Empty,
    /// Empty, and it is time to rest.
    Rest,
}

pub struct Waiting {
    idle: Idle,
    spin: Option<Duration>,
    /// The idle polls of a blocked host since it last had news or slept, and when one was first timed in this wait.
    blocked_polls: u32,
    blocked_since: Option<Instant>,
    /// Since the last thorough one.
    quick_polls: u32,
    blocking_receives: u32,
    /// Set until the next of those that takes a whole round.
    are_senders_late: bool,
}

impl Waiting {
    pub fn new(settings: &Settings) -> Self {
        let (blocked_polls, blocked_since, quick_polls, blocking_receives, are_senders_late) =
            Default::default();
        let (idle, spin) = (Idle::new(settings.yield_core), settings.spin);
        Self { idle, spin, blocked_polls, blocked_since, quick_polls, blocking_receives, are_senders_late }
    }

    /// Where no traffic is expected through epoll, it is asked only now and then.
    #[inline]
    pub fn look(&mut self, traffic: SocketTraffic) -> Look {
        let interval = match traffic {
            SocketTraffic::None => 256,
            SocketTraffic::HotAlone => 64,
            SocketTraffic::BesideHot => 8,
            SocketTraffic::Expected => 1,
        };
        self.quick_polls += 1;
        if self.quick_polls < interval {
            return Look::Quick;
        }
        self.quick_polls = 0;
        Look::Thorough
    }

    /// Counts a blocking receive, or a wait on a window. `None` if it should take a whole round.
    #[inline]
    pub fn looks_at_sender(&mut self) -> Option<u32> {
        self.blocking_receives = (self.blocking_receives + 1) % ROUND_INTERVAL;
        if self.blocking_receives == 0 {
            self.are_senders_late = false;
            return None;
        }
        Some(if self.are_senders_late || self.idle.is_crowded() { 1 } else { LOOKS_AT_SENDER })
    }

    pub fn sender_was_late(&mut self, looks: u32) {
        self.are_senders_late |= looks > 1;
    }

    #[inline]
    pub fn end_wait(&mut self) {
        self.idle.end_wait();
        (self.blocked_polls, self.blocked_since) = (0, None);
    }

    /// Counts a round, and says whether it is time to rest.
    #[inline]
    pub fn should_rest(&mut self, was_busy: bool, wait: Wait) -> bool {
        if was_busy || wait == Wait::Busy {
            self.end_wait();
            return false;
        }
        self.blocked_polls = self.blocked_polls.saturating_add((wait == Wait::MaySleep).into());
        wait != Wait::MustReturn && (self.idle.should_rest() || (wait == Wait::MaySleep && self.has_spun()))
    }

    #[inline]
    fn has_spun(&mut self) -> bool {
        self.spin.is_some_and(|spin| self.blocked_polls >= POLLS_BEFORE_SLEEP && self.blocked_for() >= spin)
    }

    fn blocked_for(&mut self) -> Duration {
        self.blocked_since.get_or_insert_with(Instant::now).elapsed()
    }

    /// How long to sleep at most, or `None` to yield.
    pub fn choose_rest(&mut self, may_sleep: bool) -> Option<Duration> {
        let is_due = self.idle.needs_sleep(may_sleep) || (may_sleep && self.has_spun());
        (is_due && self.blocked_polls >= POLLS_BEFORE_SLEEP).then(|| {
            (self.blocked_polls, self.quick_polls) = (0, u32::MAX - 1);
            (self.blocked_for() / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)
        })
    }

    pub fn count_yield(&mut self) {
        self.idle.count_yield();
    }
}
