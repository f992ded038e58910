//! Finds out why a link has stopped moving, by pinging its peer every way.
//!
//! Silence alone shows nothing, as the peer may be computing. A route has failed only if it stays silent while the
//! peer answers another way, time after time.

use std::time::Duration;

use super::site::RouteSet;

const INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// After this long with no answer, the peer's listener is called.
const SILENCE: Duration = Duration::from_millis(700);
const SOCKET_RETRY: Duration = Duration::from_secs(2);

pub struct Inquiry {
    /// It moves on only when it has been answered, so that a backlog of pings counts once.
    pub round: u32,
    is_answered: bool,
    pub has_answer: bool,
    /// Whether the link has stalled at this end. Then the peer is asked to inquire too.
    pub is_own: bool,
    /// The routes in use that have not answered, and for how many answered rounds.
    pub silent: RouteSet,
    pub strikes: u32,
    /// For how long the peer has been answering, with data to send and no way for it.
    pub blocked: Duration,
    pub due: Duration,
    interval: Duration,
    last_answer: Duration,

    /// Whether a socket has been asked for, and when that may be done again.
    pub wants_socket: bool,
    socket_at: Duration,
    /// Why the last one could not be had, until the next step.
    pub socket_failure: Option<Box<str>>,
}

impl Inquiry {
    pub fn new(silent: RouteSet, round: u32, now: Duration) -> Self {
        Self {
            round,
            is_answered: false,
            has_answer: false,
            is_own: false,
            silent,
            strikes: 0,
            blocked: Duration::ZERO,
            due: now,
            interval: INTERVAL,
            last_answer: now,
            wants_socket: false,
            socket_at: now,
            socket_failure: None,
        }
    }

    pub fn hear(&mut self, round: u32, route: Option<usize>, now: Duration) {
        self.is_answered |= round == self.round;
        self.silent &= !route.map_or(0, |index| 1 << index);
        (self.last_answer, self.has_answer) = (now, true);
    }

    /// Begins the next round. Returns how long the last took, if it was answered.
    pub fn step(&mut self, is_settled: bool, now: Duration) -> Option<Duration> {
        let taken = std::mem::take(&mut self.is_answered).then_some(self.interval);
        self.round = self.round.wrapping_add(taken.is_some().into());
        self.strikes = self.strikes.saturating_add(taken.is_some().into());
        self.interval = if is_settled {
            LONGEST_INTERVAL
        } else {
            (self.silence(now) / 8).clamp(INTERVAL, LONGEST_INTERVAL)
        };
        self.due = now + self.interval;
        taken
    }

    pub fn silence(&self, now: Duration) -> Duration {
        now - self.last_answer
    }

    /// Whether to ask for a socket now, for a link that has none.
    pub fn asks_for_socket(&mut self, is_urgent: bool, now: Duration) -> bool {
        let asks = !self.wants_socket && now >= self.socket_at && (is_urgent || self.silence(now) >= SILENCE);
        self.wants_socket |= asks;
        asks
    }

    /// The socket has ended, or could not be had for this reason.
    pub fn lose_socket(&mut self, failure: Option<Box<str>>, now: Duration) {
        self.socket_at = now + if failure.is_some() { SOCKET_RETRY } else { Duration::ZERO };
        (self.wants_socket, self.socket_failure) = (false, failure);
    }
}
