//! The receiving half of a stream: takes each byte once and in order, from a packet, a channel's send or the ring.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

use super::packet::{Position, position, split};
use super::ring::{Body, Ring, RingUse};
use super::wire::Parcel;

/// A chunk, or a part of one.
#[derive(Clone, Copy)]
pub struct Piece {
    pub start: Position,
    pub ends_chunk: bool,
    pub is_note: bool,
    /// `None` for a cell of the ring.
    pub parcel: Option<Parcel>,
    /// Where in that its bytes are.
    pub from: u16,
    pub len: u16,
}

impl Piece {
    #[inline(always)]
    fn end(&self) -> Position {
        if self.ends_chunk { (self.start | 0xffff) + 1 } else { self.start + u64::from(self.len) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    Kept,
    Repeated,
    Early,
}

pub struct Receiver<M> {
    /// The next byte to read, and the first that is not known to be here.
    next: Position,
    frontier: Position,
    pieces: VecDeque<Piece>,
    ring: Option<Ring<M>>,
    ring_use: RingUse,
    small_chunks: u32,
}

impl<M> Default for Receiver<M> {
    fn default() -> Self {
        let (next, frontier, pieces, ring, ring_use, small_chunks) = Default::default();
        Self { next, frontier, pieces, ring, ring_use, small_chunks }
    }
}

impl<M: AsRef<[AtomicU64]>> Receiver<M> {
    /// For one that is empty.
    pub fn restart(&mut self, next: Position) {
        (self.next, self.frontier) = (next, next);
    }

    pub fn next(&self) -> Position {
        self.next
    }

    pub fn frontier(&self) -> Position {
        self.frontier.max(self.next)
    }

    /// The number of the first chunk that has not been taken whole.
    #[inline(always)]
    pub fn consumed(&self) -> u64 {
        split(self.next).0
    }

    /// A channel loses nothing, so what it skips is in the ring.
    #[inline(always)]
    pub fn arrive(
        &mut self,
        piece: Piece,
        is_from_channel: bool,
        credits: u32,
    ) -> Result<Arrival, &'static str> {
        if piece.end() <= self.frontier() {
            return Ok(Arrival::Repeated);
        } else if split(piece.start).0 >= self.consumed() + u64::from(credits) {
            return Err("more chunks than it has credit for");
        } else if piece.start > self.frontier() && !is_from_channel {
            return Ok(Arrival::Early);
        }
        self.frontier = piece.end();
        self.pieces.push_back(piece);
        Ok(Arrival::Kept)
    }

    /// The stream's next bytes, if they are here, and the credit that came with them if they were copied into `cell`.
    #[inline(always)]
    pub fn take(&mut self, cell: &mut Body) -> Result<Option<(Piece, Option<u32>)>, &'static str> {
        let number = self.consumed();
        let (mut piece, credit) = match (self.pieces.front(), &self.ring) {
            (Some(&piece), _) if piece.start <= self.next => {
                self.pieces.pop_front();
                (piece, None)
            }
            (_, Some(ring)) => {
                let Some(header) = ring.read(number, cell) else { return Ok(None) };
                let (start, len) = (position(number, 0), header.len as u16);
                (
                    Piece { start, ends_chunk: true, is_note: false, parcel: None, from: 0, len },
                    Some(header.credit),
                )
            }
            (Some(_), None) => return Err("a chunk out of order"),
            (None, None) => return Ok(None),
        };
        // Another path has brought its front.
        let known = u16::try_from(self.next - piece.start).ok().filter(|&known| known < piece.len);
        let known = known.ok_or("a chunk of two lengths")?;
        self.next = piece.end();
        (piece.from, piece.len) = (piece.from + known, piece.len - known);
        Ok(Some((piece, credit)))
    }

    /// Whether the next piece is a note, if there is one in a buffer.
    pub fn is_note_next(&self) -> Option<bool> {
        self.pieces.front().map(|piece| piece.is_note)
    }

    pub fn is_next_from_socket(&self) -> bool {
        matches!(self.pieces.front(), Some(Piece { parcel: Some(Parcel::Socket(_)), .. }))
    }

    #[inline]
    pub fn has_buffered(&self) -> bool {
        !self.pieces.is_empty()
    }

    #[inline(always)]
    pub fn has_next_in_ring(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| ring.has_begun(self.consumed()))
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

    /// For a ring that nothing writes any more, and that has been read to its end.
    pub fn drop_ring(&mut self, is_channel_open: bool) {
        self.ring = None;
        if !(is_channel_open && self.ring_use == RingUse::Pausing) {
            self.ring_use = RingUse::Unused;
        }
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

    /// Gives up the buffers of the pieces that have not been read.
    pub fn discard(&mut self) -> impl Iterator<Item = Parcel> {
        self.pieces.drain(..).filter_map(|piece| piece.parcel)
    }
}
