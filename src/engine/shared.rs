//! What every part of the engine works with.

use std::collections::VecDeque;

use super::host::Event;
use crate::stats::Stats;

pub struct Shared<T, H> {
    pub transport: T,
    pub host: H,
    pub events: VecDeque<Event>,
    pub stats: Stats,
    /// How many rounds have begun.
    pub polls: u64,
    /// Whether anything has come of this round.
    pub was_busy: bool,
    /// Whether this round is the background thread's.
    pub is_in_background: bool,
    /// Of the packets that have been parked since the host was last here.
    pub parked_bytes: usize,
}
