//! What every part of the engine works with.

use std::collections::VecDeque;

use super::frame::BadFrame;
use super::host::{Chore, Event};
use crate::stats::Stats;
use crate::transport::PeerId;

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
    /// Whether one copy is timed against two, for each neighbour.
    pub times_copies: bool,
    /// The weight of the chores among the events.
    pub parked_bytes: usize,
    pub spares: Spares,
}

impl<T, H> Shared<T, H> {
    /// For a frame that was put aside, and is found bad while another peer is being read.
    pub fn reject_later(&mut self, peer: PeerId, bad: BadFrame) {
        self.events.push_back(Event::Parked(peer, Chore::Lost(bad.to_string().into())));
    }
}

/// Buffers for the payloads of window frames, kept so that steady traffic allocates nothing.
#[derive(Default)]
pub struct Spares(Vec<Vec<u8>>);

impl Spares {
    const MOST: usize = 128;

    pub fn take(&mut self) -> Vec<u8> {
        self.0.pop().unwrap_or_default()
    }

    pub fn give_back(&mut self, mut bytes: Vec<u8>) {
        bytes.clear();
        if self.0.len() < Self::MOST {
            self.0.push(bytes);
        }
    }
}
