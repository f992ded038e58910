//! What lies where in a process's shared memory.
//!
//! | Part | Holds | Written by |
//! |---|---|---|
//! | head | the doorbell | anyone |
//! | a slot for each neighbour | five flags and counters, and a ring of cells | see each |
//! | pool | chunks that do not fit a cell | the owner |

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use serde::{Deserialize, Serialize};

/// Processors fetch cache lines in pairs, so words with different writers lie this far apart.
const APART: usize = 128;

/// Its low bits each stand for the slots with that remainder; they say that one of those has news.
pub const DOORBELL: usize = 0;
pub const DOORBELL_BITS: usize = 32;
/// In the doorbell: whoever rings first must wake the owner.
pub const ASLEEP: u64 = 1 << 63;

/// In a slot, by the owner: it polls this ring, so the neighbour need not ring the doorbell.
pub const IS_WATCHED: usize = 0;
/// By the neighbour: see [`Parting`].
pub const PARTING: usize = 8;
/// By the neighbour: it may be writing into the owner's own memory.
pub const IS_PUSHING: usize = 16;
/// By the owner: how many cells it has finished with, and so with their buffers.
pub const CONSUMED: usize = APART;
/// By both: the neighbour sleeps until that count moves.
pub const WANTS_ROOM: usize = APART + 8;
pub const CELLS: usize = 2 * APART;

pub const CELL_LEN: usize = 64;
/// A cell is a [`Stamp`] and this many bytes.
pub const INLINE_LEN: usize = CELL_LEN - 8;
pub const CHUNK_LEN: usize = 16384;
/// The spare line lets a chunk start where its payload is aligned, and spreads the buffers over the cache's sets.
pub const BUFFER_LEN: usize = CHUNK_LEN + CELL_LEN;

/// How far a neighbour has gone in ending its connection.
pub enum Parting {
    /// What is fetched from its memory is no longer good.
    Begun = 1,
    /// It will not touch this segment again.
    Done = 2,
}

/// Announces a chunk.
#[derive(Clone, Copy)]
pub struct Stamp {
    /// The low bits of the chunk's number, which starts at 1.
    pub number: u16,
    pub len: u16,
    /// Where the chunk is in its sender's segment, or 0 if it is in the cell.
    pub offset: u32,
}

impl Stamp {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        u64::from(self.number) | u64::from(self.len) << 16 | u64::from(self.offset) << 32
    }

    #[inline(always)]
    pub fn decode(word: u64) -> Self {
        Self { number: word as u16, len: (word >> 16) as u16, offset: (word >> 32) as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub slots: u16,
    /// In each ring.
    pub cells: u8,
    pub buffers: u8,
}

impl Layout {
    /// The rings divide one mebibyte, so the segment is under 2 MiB for up to 1,024 ranks.
    pub fn for_node(ranks: usize) -> Self {
        let cells = ((1 << 20) / ranks.max(1)).saturating_sub(CELLS) / CELL_LEN;
        Self { slots: ranks.try_into().unwrap_or(u16::MAX), cells: cells.clamp(12, 252) as u8, buffers: 60 }
    }

    pub fn slot(self, index: u16) -> usize {
        APART + usize::from(index) * (CELLS + usize::from(self.cells) * CELL_LEN).next_multiple_of(APART)
    }

    pub fn ring(self, index: u16) -> Range<usize> {
        self.slot(index) + CELLS..self.slot(index) + CELLS + usize::from(self.cells) * CELL_LEN
    }

    pub fn pool(self) -> Range<usize> {
        self.slot(self.slots)..self.slot(self.slots) + usize::from(self.buffers) * BUFFER_LEN
    }

    pub fn bytes(self) -> usize {
        self.pool().end
    }
}

/// [`AtomicU64`], or a model checker's.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, value: u64, order: Ordering) -> u64;
    /// Sequentially consistent.
    fn fence();
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline(always)]
    fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_or(value, order)
    }

    #[inline(always)]
    fn fence() {
        fence(Ordering::SeqCst);
    }
}

/// One process's shared memory, as any process sees it. It starts as zeros, and is addressed by byte offsets.
pub trait Segment {
    type Word: Word;

    fn word(&self, offset: usize) -> &Self::Word;
    /// For bytes that a stamp has announced, until they are counted as consumed.
    fn bytes(&self, range: Range<usize>) -> &[u8];
    /// For bytes that are free, until their stamp is written.
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8];
    /// Wakes the process that owns it.
    fn wake(&self);
}
