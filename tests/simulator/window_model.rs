//! What MPI promises of operations on a window, done to plain bytes.
//!
//! A window has a stripe for each origin, whose contents the model knows; and one that the lock protects, which every
//! writer fills with one value.

use std::ops::Range;

use ferry::engine::Block;
use ferry::engine::frame::Action;

/// Odd, so that pieces cut at round sizes would split one.
pub const ELEMENT: usize = 3;

/// The order of two reductions shows in their result, and so does a byte that is out of place in its element.
pub fn reduce(recipe: u64, from: &[u8], into: &mut [u8]) {
    assert!(from.len() == into.len() && from.len().is_multiple_of(ELEMENT), "an element was cut in two");
    for (from, into) in from.chunks(ELEMENT).zip(into.chunks_mut(ELEMENT)) {
        into.rotate_left(1);
        into.iter_mut().zip(from).for_each(|(into, from)| *into = into.wrapping_mul(recipe as u8) ^ from);
    }
}

pub fn bytes_of(block: &Block) -> Range<usize> {
    block.offset as usize..block.offset as usize + block.len
}

pub struct Access {
    pub action: Action,
    pub blocks: Vec<Block>,
    pub recipe: u64,
    pub operand: Vec<u8>,
    pub expected: Vec<u8>,
}

impl Access {
    pub fn len(&self) -> usize {
        self.blocks.iter().map(|it| it.len).sum()
    }

    pub fn gather(&self, window: &[u8]) -> Vec<u8> {
        self.blocks.iter().flat_map(|it| &window[bytes_of(it)]).copied().collect()
    }

    /// Returns what was there.
    pub fn apply(&self, window: &mut [u8]) -> Vec<u8> {
        let old = self.gather(window);
        let mut new = old.clone();
        match self.action {
            Action::Get | Action::Fetch | Action::Check => {}
            Action::Swap if old != self.expected => {}
            Action::Reduce | Action::FetchAndReduce => reduce(self.recipe, &self.operand, &mut new),
            _ => new.copy_from_slice(&self.operand),
        }
        self.blocks.iter().flat_map(bytes_of).zip(new).for_each(|(index, byte)| window[index] = byte);
        old
    }
}
