//! A fixed number of equal buffers in one mapping.

use std::io;
use std::ops::Range;

use super::mapping::Mapping;

/// How far into a page the buffers start. On AMD's Zen 3, `memcpy` is 17 times slower if the destination is 1 to 31
/// bytes further into its page than the source. Users' buffers tend to start near the front of one, so ours do not.
const SKEW: usize = 25 * 64;

/// One buffer of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u16);

pub struct BufferPool<const SIZE: usize> {
    mapping: Mapping,
    count: usize,
    /// How many of them go through the free list.
    shared: usize,
    /// A stack, so that the buffer used next is the one still in the processor's cache.
    free: Vec<Slot>,
}

impl<const SIZE: usize> BufferPool<SIZE> {
    pub fn new(count: usize, wants_huge: bool) -> io::Result<Self> {
        let slots = u16::try_from(count).map_err(|_| io::ErrorKind::InvalidInput)?;
        let mapping = Mapping::new(SKEW + count * SIZE, wants_huge)?;
        Ok(Self { mapping, count, shared: count, free: (0..slots).rev().map(Slot).collect() })
    }

    #[inline]
    pub fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    #[inline]
    pub fn give_back(&mut self, slot: Slot) {
        debug_assert!(!self.free.contains(&slot));
        self.free.push(slot);
    }

    /// Takes buffers out for good: from a new pool, those with the lowest slots.
    pub fn set_aside(&mut self, count: usize) -> Vec<Slot> {
        self.shared -= count;
        self.free.split_off(self.free.len() - count)
    }

    /// How many there are to take and give back.
    pub fn shared(&self) -> usize {
        self.shared
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn huge_bytes(&self) -> usize {
        self.mapping.huge_bytes()
    }

    #[inline]
    fn range(&self, slot: Slot) -> Range<usize> {
        let start = SKEW + usize::from(slot.0) * SIZE;
        start..start + SIZE
    }

    /// The addresses of a run of buffers.
    pub fn span(&self, slots: Range<usize>) -> Range<usize> {
        assert!(slots.end <= self.count);
        let first = self.address(Slot(0));
        first + slots.start * SIZE..first + slots.end * SIZE
    }

    /// The addresses of those that go through the free list.
    pub fn shared_span(&self) -> Range<usize> {
        self.span(self.count - self.shared..self.count)
    }

    #[inline]
    pub fn address(&self, slot: Slot) -> usize {
        self.mapping.pointer(&self.range(slot)).expose_provenance()
    }

    #[inline]
    pub fn bytes(&self, slot: Slot) -> &[u8] {
        self.mapping.bytes(self.range(slot))
    }

    #[inline]
    pub fn bytes_mut(&mut self, slot: Slot) -> &mut [u8] {
        self.mapping.bytes_mut(self.range(slot))
    }
}
