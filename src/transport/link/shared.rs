//! A wire, and the shares of it that all of its links draw on.

use std::time::Duration;

use super::chunk::{BUFFER_LEN, CELL_LEN};
use super::packet::Header;
use super::wire::{Body, Limits, MAX_CHAIN, Operation, Payload, RailId, Way, Wire};
use crate::memory::USUAL_ENTRIES;
use crate::stats::Stats;

/// Of each size.
const MAX_SPARES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How many chunks each peer may have on their way here.
    pub credits: u32,
    pub rings: usize,
    /// A peer is offered a ring after this many small chunks, and a bundle after this many of any size.
    pub busy_chunks: u32,
    pub bundles: usize,
    /// The smallest piece of a transfer that is striped.
    pub stripe: usize,
    pub allows_sockets: bool,
    pub timeout: Duration,
}

/// Where a packet goes, and how long it may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Path {
    pub way: Way,
    pub rail: RailId,
    pub mtu: usize,
}

pub struct SharedWire<W> {
    pub wire: W,
    pub limits: Limits,
    pub tuning: Tuning,
    /// How many more requests may be outstanding in all.
    pub budget: usize,
    /// Room in which to build requests, kept so that no send allocates or clears it.
    pub chain: Vec<(Operation, Payload)>,
    /// Room for the chunks that are kept outside the send buffers.
    cells: Vec<Box<[u8]>>,
    buffers: Vec<Box<[u8]>>,
    /// A bit for each port.
    pub rails_up: u8,
    /// As of the last tick. It does not count long absences of this process.
    pub now: Duration,
    /// Only the link layer's own counters are set.
    pub stats: Stats,
}

impl<W: Wire> SharedWire<W> {
    pub fn new(wire: W, tuning: Tuning) -> Self {
        let (limits, rails_up) = (wire.limits(), (1 << wire.rails().len()) - 1);
        let (chain, (buffers, now, stats)) = (Vec::with_capacity(MAX_CHAIN), Default::default());
        let cells = vec![[0; CELL_LEN].into(); USUAL_ENTRIES];
        Self { wire, limits, tuning, budget: limits.budget, chain, cells, buffers, rails_up, now, stats }
    }

    /// False if there is no room for it yet.
    #[inline]
    pub fn send(&mut self, path: Path, header: Header, body: Body<'_>) -> bool {
        let header = Header { rail: path.rail, rails_up: self.rails_up, ..header };
        self.wire.send_packet(path.way, &header.encode(), body)
    }

    /// Room for a chunk of this length.
    #[inline(always)]
    pub fn take_spare(&mut self, len: usize) -> Box<[u8]> {
        let (spares, len) =
            if len <= CELL_LEN { (&mut self.cells, CELL_LEN) } else { (&mut self.buffers, BUFFER_LEN) };
        spares.pop().unwrap_or_else(|| vec![0; len].into())
    }

    #[inline(always)]
    pub fn give_back_spare(&mut self, spare: Box<[u8]>) {
        let spares = if spare.len() == CELL_LEN { &mut self.cells } else { &mut self.buffers };
        if spares.len() < MAX_SPARES {
            spares.push(spare);
        }
    }
}
