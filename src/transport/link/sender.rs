//! The sending half of a stream: cuts it into chunks, and keeps each until the peer has consumed it.

use std::collections::VecDeque;
use std::ops::Range;

use super::chunk::{BUFFER_LEN, CELL_LEN, HEADER_LEN};
use super::shared::SharedWire;
use super::wire::{Body, Wire};
use crate::memory::Slot;

/// Where a chunk's bytes are. Room for a header comes first.
pub enum Place {
    Buffer(Slot),
    /// A request holds the buffer, and ends in [`Sender::take_back`].
    Lent(Slot),
    Spare(Box<[u8]>),
}

pub struct Chunk {
    pub place: Place,
    /// With the header.
    pub len: usize,
    pub is_note: bool,
}

impl Chunk {
    pub fn body(&self, range: Range<usize>) -> Body<'_> {
        let range = HEADER_LEN + range.start..HEADER_LEN + range.end;
        match &self.place {
            Place::Buffer(slot) | Place::Lent(slot) => Body::Buffer(*slot, range),
            Place::Spare(bytes) => Body::Bytes(&bytes[range]),
        }
    }
}

#[derive(Clone, Copy)]
struct Filling {
    slot: Slot,
    len: usize,
    capacity: usize,
}

#[derive(Default)]
pub struct Sender {
    /// How many chunks the peer lets us have on their way.
    window: usize,
    /// The number of the first that is kept, and of the first that has never left whole.
    oldest: u64,
    departed: u64,
    kept: VecDeque<Chunk>,
    filling: Option<Filling>,
    buffers_held: usize,
    is_stalled: bool,
}

impl Sender {
    /// For one that is empty.
    pub fn restart(&mut self, number: u64, window: u16) {
        (self.oldest, self.departed, self.window) = (number, number, window.into());
    }

    /// The numbers of the chunks that are sealed and not known to be consumed.
    #[inline(always)]
    pub fn kept(&self) -> Range<u64> {
        self.oldest..self.oldest + self.kept.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.filling.is_none()
    }

    /// The numbers of the chunks that have been begun and have never left.
    pub fn output(&self) -> Range<u64> {
        self.departed..self.kept().end + u64::from(self.filling.is_some())
    }

    #[inline(always)]
    pub fn note_departed(&mut self, end: u64) {
        self.departed = self.departed.max(end);
    }

    #[inline(always)]
    pub fn chunk(&self, number: u64) -> Option<&Chunk> {
        self.kept.get(number.wrapping_sub(self.oldest) as usize)
    }

    fn chunk_mut(&mut self, number: u64) -> Option<&mut Chunk> {
        self.kept.get_mut(number.wrapping_sub(self.oldest) as usize)
    }

    /// Whether a whole chunk may be added now.
    #[inline(always)]
    pub fn may_add(&self) -> bool {
        self.filling.is_none() && self.kept.len() < self.window
    }

    #[inline(always)]
    pub fn add(&mut self, bytes: Box<[u8]>, len: usize, is_note: bool) {
        self.kept.push_back(Chunk { place: Place::Spare(bytes), len, is_note });
    }

    /// Claims more of the chunk that is being filled, if it has that much: its slot, and the range in it.
    #[inline(always)]
    pub fn extend(&mut self, least: usize, most: usize) -> Option<(Slot, Range<usize>)> {
        let chunk = self.filling.as_mut().filter(|chunk| least <= chunk.capacity - chunk.len)?;
        let start = chunk.len;
        chunk.len += most.min(chunk.capacity - start);
        Some((chunk.slot, start..chunk.len))
    }

    /// Begins a chunk with this much room. False if there is no credit or no buffer.
    pub fn begin_chunk<W: Wire>(&mut self, shared: &mut SharedWire<W>, room: usize) -> bool {
        self.seal();
        let has_credit = self.may_add();
        let Some(slot) = has_credit.then(|| self.take_buffer(shared)).flatten() else {
            let stats = &mut shared.stats;
            let stalls = if has_credit { &mut stats.buffer_stalls } else { &mut stats.credit_stalls };
            *stalls += u64::from(!std::mem::replace(&mut self.is_stalled, true));
            return false;
        };
        self.is_stalled = false;
        self.filling = Some(Filling { slot, len: HEADER_LEN, capacity: BUFFER_LEN.min(HEADER_LEN + room) });
        true
    }

    #[inline]
    pub fn seal(&mut self) {
        if let Some(Filling { slot, len, .. }) = self.filling.take() {
            self.kept.push_back(Chunk { place: Place::Buffer(slot), len, is_note: false });
        }
    }

    pub fn take_buffer<W: Wire>(&mut self, shared: &mut SharedWire<W>) -> Option<Slot> {
        let pool = shared.wire.send_buffers();
        // The last quarter is for peers that hold none, so that a few that do not read cannot stop the rest.
        let reserved = if self.buffers_held > 0 { pool.shared() / 4 } else { 0 };
        (pool.free() > reserved).then(|| pool.take())?.inspect(|_| self.buffers_held += 1)
    }

    pub fn free<W: Wire>(&mut self, slot: Slot, shared: &mut SharedWire<W>) {
        shared.wire.send_buffers().give_back(slot);
        self.buffers_held -= 1;
    }

    /// Has a chunk in a send buffer, where a channel can take it from. `None` if there is none free.
    #[inline]
    pub fn stage<W: Wire>(&mut self, number: u64, shared: &mut SharedWire<W>) -> Option<Slot> {
        if let Place::Buffer(slot) = self.chunk(number)?.place {
            return Some(slot);
        }
        // Later chunks must not hold the buffer that this one waits for.
        (number..self.kept().end).for_each(|later| self.shelve(later, shared));
        let slot = self.take_buffer(shared)?;
        let chunk = self.chunk_mut(number)?;
        if let Place::Spare(bytes) = std::mem::replace(&mut chunk.place, Place::Buffer(slot)) {
            shared.wire.send_buffers().bytes_mut(slot)[..chunk.len].copy_from_slice(&bytes[..chunk.len]);
            shared.give_back_spare(bytes);
        }
        Some(slot)
    }

    pub fn lend(&mut self, number: u64, slot: Slot) {
        self.chunk_mut(number).expect("it was staged").place = Place::Lent(slot);
    }

    pub fn take_back<W: Wire>(&mut self, number: u64, slot: Slot, shared: &mut SharedWire<W>) {
        let Some(chunk) = self.chunk_mut(number) else { return self.free(slot, shared) };
        chunk.place = Place::Buffer(slot);
        self.shelve(number, shared);
    }

    /// Moves a chunk out of its buffer if it is small, or buffers are getting short: its peer may keep it waiting.
    pub fn shelve<W: Wire>(&mut self, number: u64, shared: &mut SharedWire<W>) {
        let pool = shared.wire.send_buffers();
        let is_short = pool.free() * 2 <= pool.shared();
        if let Some(chunk) = self.chunk_mut(number)
            && let Place::Buffer(slot) = chunk.place
            && (is_short || chunk.len <= CELL_LEN)
        {
            let mut spare = shared.take_spare(chunk.len);
            spare[..chunk.len].copy_from_slice(&shared.wire.send_buffers().bytes(slot)[..chunk.len]);
            chunk.place = Place::Spare(spare);
            self.free(slot, shared);
        }
    }

    /// Takes the peer's count of the chunks that it has consumed. It comes by several ways, so it may be out of date.
    #[inline(always)]
    pub fn replenish<W: Wire>(
        &mut self,
        consumed: u32,
        shared: &mut SharedWire<W>,
    ) -> Result<(), &'static str> {
        let gain = consumed.wrapping_sub(self.oldest as u32);
        if u64::from(gain) <= self.departed - self.oldest {
            // A `for_each` would not be inlined.
            for _ in 0..gain {
                self.drop_oldest(shared);
            }
        } else if gain as i32 > 0 {
            return Err("credit for chunks that were never sent");
        }
        Ok(())
    }

    #[inline(always)]
    fn drop_oldest<W: Wire>(&mut self, shared: &mut SharedWire<W>) {
        self.oldest += 1;
        match self.kept.pop_front().map(|chunk| chunk.place) {
            Some(Place::Spare(bytes)) => shared.give_back_spare(bytes),
            Some(Place::Buffer(slot)) => self.free(slot, shared),
            Some(Place::Lent(_)) | None => {}
        }
    }

    pub fn discard<W: Wire>(&mut self, shared: &mut SharedWire<W>) {
        self.seal();
        self.kept().for_each(|_| self.drop_oldest(shared));
        self.departed = self.oldest;
    }
}
