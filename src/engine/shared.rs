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
    /// Whether a thread would carry on if the program computed, and whether this round is that thread's.
    pub has_background: bool,
    pub is_in_background: bool,
    /// The weight of the chores among the events.
    pub parked_bytes: usize,
}
