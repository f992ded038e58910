//! The buffers in a process's own segment, and who has yet to read each.

use super::segment::{BUFFER_LEN, CHUNK_LEN, Layout};

/// A long payload goes round this many buffers. More would push each other out of a core's own cache.
const PIPELINE: u8 = 16;

/// A buffer that a neighbour has finished with once it has consumed this many chunks.
#[derive(Clone, Copy)]
pub struct Loan {
    pub offset: usize,
    pub slot: u16,
    pub until: u64,
}

pub struct Pool {
    free: Vec<usize>,
    loans: Vec<Loan>,
    /// By slot.
    held: Vec<u8>,
    /// For neighbours that hold none, so that a few that sleep cannot hold them all.
    reserve: usize,
}

impl Pool {
    pub fn new(layout: Layout) -> Self {
        let free: Vec<_> = layout.pool().step_by(BUFFER_LEN).rev().collect();
        let (loans, held) = (Vec::with_capacity(free.len()), vec![0; layout.slots.into()]);
        Self { reserve: free.len() / 4, free, loans, held }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn has_lent_to(&self, slot: u16) -> bool {
        self.held[usize::from(slot)] > 0
    }

    /// For the first of `len` bytes.
    pub fn has_one_for(&self, slot: u16, len: usize) -> bool {
        (len <= CHUNK_LEN || self.held[usize::from(slot)] < PIPELINE)
            && self.free.len() > if self.has_lent_to(slot) { self.reserve } else { 0 }
    }

    pub fn lend(&mut self, slot: u16, len: usize, until: u64) -> Option<usize> {
        let offset = self.has_one_for(slot, len).then(|| self.free.pop())??;
        self.held[usize::from(slot)] += 1;
        self.loans.push(Loan { offset, slot, until });
        Some(offset)
    }

    pub fn reclaim(&mut self, mut is_over: impl FnMut(Loan) -> bool) {
        for loan in self.loans.extract_if(.., |loan| is_over(*loan)) {
            self.held[usize::from(loan.slot)] -= 1;
            self.free.push(loan.offset);
        }
    }
}
