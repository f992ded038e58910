//! The receiving half of a link: puts chunks back in order, whether they came by a send or through the ring.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

use super::chunk::Header;
use super::ring::{Body, Ring, RingUse};
use crate::memory::Slot;

pub struct Receiver<M> {
    /// The number of the next chunk to read.
    next: u64,
    /// Chunks that wait in receive buffers.
    arrived: VecDeque<(Slot, Header)>,
    ring: Option<Ring<M>>,
    ring_use: RingUse,
    small_chunks: u32,
}

impl<M> Default for Receiver<M> {
    fn default() -> Self {
        Self { next: 0, arrived: VecDeque::new(), ring: None, ring_use: RingUse::Unused, small_chunks: 0 }
    }
}

impl<M: AsRef<[AtomicU64]>> Receiver<M> {
    pub fn arrive(&mut self, slot: Slot, header: Header, credits: u32) -> Result<(), &'static str> {
        if self.arrived.len() >= credits as usize {
            return Err("more chunks than it has credit for");
        }
        self.arrived.push_back((slot, header));
        Ok(())
    }

    /// The stream's next chunk, if it is here: in a receive buffer, or else copied into `cell`.
    #[inline(always)]
    pub fn take(&mut self, cell: &mut Body) -> Result<Option<(Header, Option<Slot>)>, &'static str> {
        let chunk = match (self.arrived.front(), &self.ring) {
            (Some(&(slot, header)), _) if header.number == self.next as u16 => {
                self.arrived.pop_front();
                Some((header, Some(slot)))
            }
            (_, Some(ring)) => ring.read(self.next, cell).map(|header| (header, None)),
            (Some(_), None) => return Err("a chunk out of order"),
            (None, None) => None,
        };
        self.next += u64::from(chunk.is_some());
        Ok(chunk)
    }

    /// How many chunks have been taken in all, wrapping.
    #[inline]
    pub fn consumed(&self) -> u32 {
        self.next as u32
    }

    #[inline]
    pub fn has_buffered(&self) -> bool {
        !self.arrived.is_empty()
    }

    #[inline(always)]
    pub fn has_next_in_ring(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| ring.has_begun(self.next))
    }

    /// Counts a chunk that would have fitted a cell. True once in every `period`, while no ring is used.
    #[inline]
    pub fn deserves_ring(&mut self, period: u32) -> bool {
        self.ring_use == RingUse::Unused && {
            self.small_chunks = (self.small_chunks + 1) % period;
            self.small_chunks == 0
        }
    }

    pub fn adopt(&mut self, ring: Ring<M>) {
        (self.ring, self.ring_use) = (Some(ring), RingUse::Used);
    }

    /// False if there is no ring to use again.
    pub fn resume_ring(&mut self) -> bool {
        self.ring.as_ref().inspect(|_| self.ring_use = RingUse::Used).is_some()
    }

    /// Whether the writer must be told to. Chunks count towards its use again from here.
    pub fn pause_ring(&mut self) -> bool {
        self.small_chunks = 0;
        let is_used = self.ring_use == RingUse::Used;
        if is_used {
            self.ring_use = RingUse::Pausing;
        }
        is_used
    }

    pub fn ring_paused(&mut self) -> Result<(), &'static str> {
        let was_pausing = std::mem::take(&mut self.ring_use) == RingUse::Pausing;
        was_pausing.then_some(()).ok_or("a pause that nobody asked for")
    }

    pub fn is_ring_used(&self) -> bool {
        self.ring_use != RingUse::Unused
    }

    /// Gives up the buffers of the chunks that have not been read.
    pub fn discard(&mut self) -> impl Iterator<Item = Slot> {
        self.arrived.drain(..).map(|(slot, _)| slot)
    }
}
