//! The writing end of a ring, which lies in a neighbour's segment.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::*;

/// The chunk that is being filled.
#[derive(Default)]
struct Draft {
    /// In our own segment, unless it is in the next cell.
    is_in_buffer: bool,
    bytes: Range<usize>,
    limit: usize,
}

pub struct Outlet {
    slot: usize,
    doorbell_bit: u64,
    ring: Range<usize>,
    next_cell: usize,
    sent: u64,
    /// As last seen. Looking costs a cache miss.
    consumed: u64,
    cells: u64,
    draft: Draft,
    /// How many drafts in a row have been ended for want of room.
    overflows: u32,
}

impl Outlet {
    pub fn new(layout: Layout, slot: u16) -> Self {
        Self {
            slot: layout.slot(slot),
            doorbell_bit: 1 << (usize::from(slot) % DOORBELL_BITS),
            ring: layout.ring(slot),
            next_cell: layout.ring(slot).start,
            sent: 0,
            consumed: 0,
            cells: layout.cells.into(),
            draft: Draft::default(),
            overflows: 0,
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    #[inline(always)]
    pub fn has_draft(&self) -> bool {
        self.draft.limit > 0
    }

    /// Whether the neighbour has consumed more since the last look.
    #[inline(never)]
    pub fn look(&mut self, theirs: &impl Segment) -> bool {
        let consumed = theirs.word(self.slot + CONSUMED).load(Acquire).min(self.sent);
        std::mem::replace(&mut self.consumed, consumed) != consumed
    }

    #[inline(always)]
    pub fn has_cell(&mut self, theirs: &impl Segment) -> bool {
        self.sent - self.consumed < self.cells || self.look(theirs)
    }

    /// The bytes of the next cell, which must be free.
    #[inline(always)]
    pub fn cell(&self) -> Range<usize> {
        self.next_cell + 8..self.next_cell + CELL_LEN
    }

    /// Ends a draft that has too little room. True in a run of those, which would go better in one buffer.
    pub fn overflow(&mut self, theirs: &impl Segment) -> bool {
        self.overflows = if self.has_draft() { self.overflows.saturating_add(1) } else { 0 };
        self.flush(theirs);
        self.overflows >= 2
    }

    pub fn begin(&mut self, room: Range<usize>, is_in_buffer: bool) {
        self.draft = Draft { is_in_buffer, bytes: room.start..room.start, limit: room.end };
    }

    /// Lengthens the draft, and says whether that is in a buffer.
    #[inline(always)]
    pub fn extend(&mut self, least: usize, most: usize) -> Option<(Range<usize>, bool)> {
        let Draft { is_in_buffer, bytes, limit } = &mut self.draft;
        let (start, room) = (bytes.end, *limit - bytes.end);
        // A large payload is better begun at the start of a buffer.
        (room >= if *is_in_buffer { least } else { most }).then(|| self.force(start, room.min(most)))
    }

    /// Fills as much of a new draft as it takes.
    pub fn fill(&mut self, most: usize) -> (Range<usize>, bool) {
        self.force(self.draft.bytes.end, most.min(self.draft.limit - self.draft.bytes.end))
    }

    #[inline(always)]
    fn force(&mut self, start: usize, len: usize) -> (Range<usize>, bool) {
        self.draft.bytes.end += len;
        (start..start + len, self.draft.is_in_buffer)
    }

    #[inline(always)]
    pub fn flush(&mut self, theirs: &impl Segment) {
        if self.has_draft() {
            let Draft { is_in_buffer, bytes, .. } = std::mem::take(&mut self.draft);
            self.publish(theirs, if is_in_buffer { bytes.start } else { 0 }, bytes.len());
        }
    }

    #[inline(always)]
    pub fn publish<S: Segment>(&mut self, theirs: &S, offset: usize, len: usize) {
        self.sent += 1;
        let stamp = Stamp { number: self.sent as u16, len: len as u16, offset: offset as u32 };
        theirs.word(self.next_cell).store(stamp.encode(), Release);
        self.next_cell = if self.next_cell + CELL_LEN == self.ring.end {
            self.ring.start
        } else {
            self.next_cell + CELL_LEN
        };
        // Either this sees that the ring is no longer watched, or its owner's last look sees the stamp.
        S::Word::fence();
        if theirs.word(self.slot + IS_WATCHED).load(Relaxed) == 0 {
            self.ring_doorbell(theirs);
        }
    }

    #[inline(never)]
    pub fn ring_doorbell(&self, theirs: &impl Segment) {
        if theirs.word(DOORBELL).fetch_or(self.doorbell_bit, Release) == ASLEEP {
            theirs.wake();
        }
    }

    /// A fence and a [`Self::look`] must follow.
    pub fn ask_for_room(&self, theirs: &impl Segment) {
        theirs.word(self.slot + WANTS_ROOM).store(1, Release);
    }

    pub fn set_pushing(&self, theirs: &impl Segment, is_pushing: bool) {
        theirs.word(self.slot + IS_PUSHING).store(is_pushing.into(), Release);
    }

    pub fn part<S: Segment>(&self, theirs: &S, how_far: Parting) {
        theirs.word(self.slot + PARTING).store(how_far as u64, Release);
        // Before the program gets back a buffer that the neighbour may be fetching.
        S::Word::fence();
    }
}
