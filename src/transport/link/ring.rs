//! A ring that a busy peer writes its small chunks into, and that this rank polls.
//!
//! Chunk `n` goes into cell `n % cells`. There are at least as many cells as credits, so none is overwritten
//! before it has been read.
//!
//! A write wakes nobody, so a reader that wants to sleep first has its writer pause.

use std::sync::atomic::{AtomicU64, Ordering};

use super::chunk::{CELL_LEN, HEADER_LEN, Header, checksum};
use super::wire::Spot;

const CELL_WORDS: usize = CELL_LEN / 8;
const HEADER_WORDS: usize = HEADER_LEN / 8;

/// A cell's bytes, copied out so that the peer cannot change them after the check.
pub type Body = [[u8; 8]; CELL_WORDS - HEADER_WORDS];

fn cells(credits: u32) -> usize {
    credits.next_power_of_two() as usize
}

pub fn words(credits: u32) -> usize {
    cells(credits) * CELL_WORDS
}

/// Whether the writer may be using a ring.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RingUse {
    #[default]
    Unused,
    Used,
    Pausing,
}

/// The reader's end.
pub struct Ring<M> {
    memory: M,
    mask: usize,
}

impl<M: AsRef<[AtomicU64]>> Ring<M> {
    pub fn new(memory: M, credits: u32) -> Self {
        Self { memory, mask: cells(credits) - 1 }
    }

    #[inline(always)]
    fn cell(&self, number: u64) -> &[AtomicU64; CELL_WORDS] {
        &self.memory.as_ref().as_chunks().0[number as usize & self.mask]
    }

    /// Whether this chunk has begun to arrive.
    #[inline(always)]
    pub fn has_begun(&self, number: u64) -> bool {
        let header = Header::decode(u64::from_le(self.cell(number)[0].load(Ordering::Relaxed)));
        header.number == number as u16 && header.len > 0
    }

    /// Copies a chunk out, if all of it is there.
    #[inline(always)]
    pub fn read(&self, number: u64, into: &mut Body) -> Option<Header> {
        let [first, sum, body @ ..] = self.cell(number);
        let word = u64::from_le(first.load(Ordering::Acquire));
        let header = Header::decode(word);
        let into = into.get_mut(..header.len.div_ceil(8)).filter(|_| header.number == number as u16)?;
        for (copy, word) in into.iter_mut().zip(body) {
            *copy = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        (u64::from_le(sum.load(Ordering::Relaxed)) == checksum(number, word, into)).then_some(header)
    }
}

/// The writer's end.
#[derive(Clone, Copy)]
pub struct RemoteRing {
    start: Spot,
    mask: u64,
}

impl RemoteRing {
    pub fn new(start: Spot, credits: u32) -> Self {
        Self { start, mask: cells(credits) as u64 - 1 }
    }

    #[inline(always)]
    pub fn cell(self, number: u64) -> Spot {
        Spot {
            address: self.start.address.wrapping_add((number & self.mask) * CELL_LEN as u64),
            ..self.start
        }
    }
}
