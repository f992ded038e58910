//! The one policy for waiting: how often to poll, how far each poll looks, and when to give up the core.

use super::crowding::{Idle, Rest};
use crate::transport::{Look, SocketTraffic};

/// How often a blocking receive may look at its sender alone: enough for a round trip, on a socket or a card.
const LOOKS_AT_SENDER: u32 = 128;
/// One blocking receive in this many takes a whole round, which is when the host makes its own progress.
const ROUND_INTERVAL: u32 = 64;

/// What ferry may do with the processor if a round finds nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The host has made progress of its own.
    Busy,
    MayYield,
    /// The host is blocked, and has no work or thread that a few milliseconds would hold up.
    MayNap,
    /// The host is blocked, and holds a lock that its other threads need. It yields when it is told to.
    HostYields,
}

/// How a round has begun.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    HasEvent,
    Empty,
    /// Empty, and the host should yield the core.
    Yield,
}

pub struct Waiting {
    idle: Idle,
    /// Since the last thorough one.
    quick_polls: u32,
    blocking_receives: u32,
    /// Set until the next of those that takes a whole round.
    are_senders_late: bool,
}

impl Waiting {
    pub fn new(gives_way: bool) -> Self {
        Self { idle: Idle::new(gives_way), quick_polls: 0, blocking_receives: 0, are_senders_late: false }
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

    /// Counts a blocking receive. `None` if it should take a whole round.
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

    /// Counts a round, and says whether it is time for [`Self::rest`].
    #[inline]
    pub fn should_rest(&mut self, was_busy: bool, wait: Wait) -> bool {
        if was_busy || wait == Wait::Busy {
            self.idle.end_wait();
            return false;
        }
        self.idle.should_rest()
    }

    pub fn rest(&mut self, wait: Wait, nap: impl FnOnce(std::time::Duration)) -> Round {
        match self.idle.choose_rest(wait == Wait::MayNap) {
            Rest::Yield if wait == Wait::HostYields => {
                self.idle.count_yield();
                return Round::Yield;
            }
            Rest::Yield => {
                std::thread::yield_now();
                self.idle.count_yield();
            }
            Rest::Nap(length) => {
                nap(length);
                self.quick_polls = u32::MAX - 1;
            }
        }
        Round::Empty
    }
}
