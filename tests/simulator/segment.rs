//! A rank's shared memory, under the real mailboxes. Ranks take turns, so the order of accesses is left to loom.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use ferry::transport::mailbox::{Layout, Segment};

#[derive(Clone)]
pub struct MadeUpSegment {
    words: Rc<[AtomicU64]>,
    pub is_asleep: Rc<Cell<bool>>,
}

impl MadeUpSegment {
    pub fn new(layout: Layout) -> Self {
        Self { words: (0..layout.bytes() / 8).map(|_| AtomicU64::new(0)).collect(), is_asleep: Rc::default() }
    }

    fn span(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= 8 * self.words.len());
        let start = self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(range.start);
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }
}

impl Segment for MadeUpSegment {
    type Word = AtomicU64;

    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words[offset / 8]
    }

    fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the span is within the words, and no other rank runs while this one holds it.
        unsafe { &*self.span(range) }
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as above, and atomics may be written through a shared reference.
        unsafe { &mut *self.span(range) }
    }

    fn wake(&self) {
        self.is_asleep.set(false);
    }
}
