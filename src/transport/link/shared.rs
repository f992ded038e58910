//! A wire, and the shares of it that all of its links draw on.

use super::chunk::CELL_LEN;
use super::wire::{Limits, MAX_CHAIN, Operation, Payload, Wire};
use crate::stats::Stats;

pub struct SharedWire<W> {
    pub wire: W,
    pub limits: Limits,
    /// How many more requests may be outstanding in all.
    pub budget: usize,
    /// Room in which to build requests, kept so that no send allocates or clears it.
    pub chain: Vec<(Operation, Payload)>,
    pub short_chunk: [u8; CELL_LEN],
    /// Only the link layer's own counters are set.
    pub stats: Stats,
}

impl<W: Wire> SharedWire<W> {
    pub fn new(wire: W) -> Self {
        let limits = wire.limits();
        let (chain, short_chunk) = (Vec::with_capacity(MAX_CHAIN), [0; CELL_LEN]);
        Self { wire, limits, budget: limits.budget, chain, short_chunk, stats: Stats::default() }
    }
}
