//! The reading end of a ring, which lies in this process's own segment.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::*;

pub struct Inlet {
    slot: usize,
    ring: Range<usize>,
    next_cell: usize,
    taken: u64,
    /// The count at which the neighbour is next told, if no buffer makes that sooner.
    next_report: u64,
    report_interval: u64,
}

impl Inlet {
    pub fn new(layout: Layout, slot: u16) -> Self {
        let (ring, report_interval) = (layout.ring(slot), u64::from(layout.cells).div_ceil(4));
        let slot = layout.slot(slot);
        Self { slot, next_cell: ring.start, ring, taken: 0, next_report: report_interval, report_interval }
    }

    /// Makes a slot as it was before its first use.
    pub fn wipe(own: &impl Segment, layout: Layout, slot: u16) {
        let flags =
            [IS_WATCHED, PARTING, IS_PUSHING, CONSUMED, WANTS_ROOM].map(|flag| layout.slot(slot) + flag);
        for offset in layout.ring(slot).step_by(CELL_LEN).chain(flags) {
            own.word(offset).store(0, Relaxed);
        }
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    #[inline(always)]
    pub fn peek(&self, own: &impl Segment) -> Option<Stamp> {
        let stamp = Stamp::decode(own.word(self.next_cell).load(Acquire));
        (stamp.number == (self.taken + 1) as u16).then_some(stamp)
    }

    /// Steps past a cell that has a stamp, and returns where its bytes are.
    #[inline(always)]
    pub fn take(&mut self) -> Range<usize> {
        let end = self.next_cell + CELL_LEN;
        self.taken += 1;
        self.next_cell = if end == self.ring.end { self.ring.start } else { end };
        end - INLINE_LEN..end
    }

    #[inline(always)]
    pub fn is_report_due(&self) -> bool {
        self.taken >= self.next_report
    }

    /// Gives back all that has been taken. True if the neighbour sleeps until then.
    #[inline(never)]
    pub fn report<S: Segment>(&mut self, own: &S) -> bool {
        self.next_report = self.taken + self.report_interval;
        own.word(self.slot + CONSUMED).store(self.taken, Release);
        // Either this sees the wish for room, or the neighbour's last look sees the count.
        S::Word::fence();
        let wish = own.word(self.slot + WANTS_ROOM);
        wish.load(Relaxed) != 0 && wish.swap(0, Acquire) != 0
    }

    /// After the watch ends, a fence and a [`Self::peek`] must follow.
    pub fn set_watched(&self, own: &impl Segment, is_watched: bool) {
        own.word(self.slot + IS_WATCHED).store(is_watched.into(), Release);
    }

    pub fn is_pushing(&self, own: &impl Segment) -> bool {
        own.word(self.slot + IS_PUSHING).load(Acquire) != 0
    }

    pub fn has_parted(&self, own: &impl Segment, how_far: Parting) -> bool {
        own.word(self.slot + PARTING).load(Acquire) >= how_far as u64
    }
}
