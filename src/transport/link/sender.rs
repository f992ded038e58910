//! The sending half of a link: cuts the stream into chunks, posts them, and knows what each request holds.

use std::collections::VecDeque;
use std::ops::Range;

use super::chunk::{BUFFER_LEN, CELL_LEN, HEADER_LEN, Header};
use super::credit::Credit;
use super::errand::{Errand, Hold, Probe, Staging};
use super::ring::{Notice, RemoteRing};
use super::shared::SharedWire;
use super::wire::{MAX_CHAIN, Operation, Payload, Wire};
use crate::memory::{ReceiveBuffer, Slot, copy_small};
use crate::transport::traits::{HEADER_LEN as FRAME_HEADER_LEN, Near, Reach, Remote};

/// A write from the user's buffer, or what is left of one.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub id: u32,
    pub transfer: u16,
    pub from: Remote,
    pub len: usize,
    pub to: Remote,
}

#[derive(Clone, Copy)]
struct Chunk {
    slot: Slot,
    /// With the header.
    len: usize,
    is_ring_offer: bool,
}

#[derive(Default)]
pub struct Sender {
    credit: Credit,
    max_message: usize,
    /// Unless it is paused.
    ring: Option<RemoteRing>,
    /// An offer is read in its turn, so a pause can overtake it.
    offered_ring: Option<RemoteRing>,
    is_ring_paused: bool,

    /// The number of the next chunk to be posted.
    posted: u64,
    filling: Option<Chunk>,
    sealed: VecDeque<Chunk>,
    writes: VecDeque<Write>,
    errands: VecDeque<Errand>,
    buffers_held: usize,
    is_stalled: bool,

    /// The ids of the requests that are not known to be done, wrapping.
    oldest_id: u32,
    next_id: u32,
    holds: VecDeque<(u32, Hold)>,
    unsignalled: usize,
    is_draining: bool,
}

impl Sender {
    /// Takes the peer's window, and the largest message that both ends' devices allow.
    pub fn new(credits: u32, max_message: usize) -> Self {
        Self { credit: Credit::new(credits), max_message, ..Self::default() }
    }

    /// Posts a whole frame as an inline chunk, which takes no buffer. `None` if it must be appended instead.
    #[inline(always)]
    pub fn post_short<W: Wire>(
        &mut self,
        channel: &W::Channel,
        shared: &mut SharedWire<W>,
        frame: &[u8; FRAME_HEADER_LEN],
        body: &[u8],
    ) -> Option<Result<(), Box<str>>> {
        const BODY: usize = HEADER_LEN + FRAME_HEADER_LEN;
        let fits = body.len() <= CELL_LEN - BODY && (BODY + body.len() + 7) & !7 <= shared.limits.max_inline;
        let is_first = self.filling.is_none() && self.sealed.is_empty();
        if !(fits && is_first && self.credit.is_available() && self.room(shared) > 0) {
            return None;
        }
        self.credit.spend();
        shared.short_chunk[HEADER_LEN..BODY].copy_from_slice(frame);
        copy_small(&mut shared.short_chunk[BODY..BODY + body.len()], body);
        let (len, remote) = self.stamp(&mut shared.short_chunk, BODY + body.len(), false);
        shared.stats.ring_writes += u64::from(remote.is_some());
        let id = self.take_id();
        let operation = Operation {
            id,
            remote,
            is_read: false,
            immediate: None,
            is_signalled: self.count(1, false, shared),
        };
        Some(shared.wire.post_inline(channel, operation, &shared.short_chunk[..len]))
    }

    /// Claims more of the chunk that is being filled, if it has that much: its slot, and the range in it.
    #[inline(always)]
    pub fn extend(&mut self, least: usize, most: usize) -> Option<(Slot, Range<usize>)> {
        let chunk = self.filling.as_mut().filter(|chunk| chunk.len <= BUFFER_LEN.saturating_sub(least))?;
        let start = chunk.len;
        chunk.len += most.min(BUFFER_LEN - start);
        Some((chunk.slot, start..chunk.len))
    }

    /// False if there is no credit or no buffer.
    pub fn begin_chunk<W: Wire>(&mut self, shared: &mut SharedWire<W>) -> bool {
        self.seal();
        let has_credit = self.credit.is_available();
        let Some(slot) = has_credit.then(|| self.take_buffer(shared)).flatten() else {
            let stats = &mut shared.stats;
            let stalls = if has_credit { &mut stats.buffer_stalls } else { &mut stats.credit_stalls };
            *stalls += u64::from(!std::mem::replace(&mut self.is_stalled, true));
            return false;
        };
        self.credit.spend();
        self.is_stalled = false;
        self.filling = Some(Chunk { slot, len: HEADER_LEN, is_ring_offer: false });
        true
    }

    fn take_buffer<W: Wire>(&mut self, shared: &mut SharedWire<W>) -> Option<Slot> {
        let pool = shared.wire.send_buffers();
        // The last quarter is for peers that hold none, so that a few that do not read cannot stop the rest.
        let reserved = if self.buffers_held > 0 { pool.shared() / 4 } else { 0 };
        (pool.free() > reserved).then(|| pool.take())?.inspect(|_| self.buffers_held += 1)
    }

    /// `None` if it needs a buffer, and none will do.
    pub fn reach<W: Wire>(&mut self, shared: &mut SharedWire<W>, reach: Reach, near: Near<'_>) -> Option<()> {
        let mut stage =
            || (reach.len <= BUFFER_LEN.min(self.max_message)).then(|| self.take_buffer(shared))?;
        let errand = match near {
            Near::Pinned(region) => Errand::Pinned(reach, region.start),
            Near::Into(buffer) => {
                Errand::Staged(reach, Staging { slot: stage()?, into: buffer.split_off_front(reach.len) })
            }
            Near::From(bytes) => {
                let slot = stage()?;
                shared.wire.send_buffers().bytes_mut(slot)[..reach.len].copy_from_slice(bytes);
                Errand::Staged(reach, Staging { slot, into: ReceiveBuffer::scattered(0) })
            }
        };
        self.errands.push_back(errand);
        Some(())
    }

    #[inline]
    pub fn seal(&mut self) {
        if let Some(chunk) = self.filling.take() {
            self.sealed.push_back(chunk);
        }
    }

    /// Whether enough is sealed that the device should start on it while more is being filled.
    #[inline]
    pub fn is_ripe(&self) -> bool {
        self.sealed.len() >= 2
    }

    /// The numbers of the chunks that have been begun and not posted.
    pub fn output(&self) -> Range<u64> {
        self.posted..self.posted + self.sealed.len() as u64 + u64::from(self.filling.is_some())
    }

    /// False if there is no room to say so now.
    pub fn offer_ring<W: Wire>(&mut self, shared: &mut SharedWire<W>, ring: Remote) -> bool {
        let (true, Some(chunk)) = (self.begin_chunk(shared), self.filling) else { return false };
        let offer = RemoteRing::offer(ring);
        let len = HEADER_LEN + size_of_val(&offer);
        shared.wire.send_buffers().bytes_mut(chunk.slot)[HEADER_LEN..len]
            .copy_from_slice(offer.as_flattened());
        self.filling = Some(Chunk { len, is_ring_offer: true, ..chunk });
        self.seal();
        true
    }

    pub fn accept_ring(&mut self, offer: &[u8]) -> Result<(), &'static str> {
        let ring = RemoteRing::accept(offer, self.credit.window()).ok_or("a malformed ring offer")?;
        (self.offered_ring, self.ring) = (Some(ring), (!self.is_ring_paused).then_some(ring));
        Ok(())
    }

    pub fn pause_ring(&mut self, is_paused: bool) {
        (self.is_ring_paused, self.ring) = (is_paused, self.offered_ring.filter(|_| !is_paused));
    }

    pub fn notify(&mut self, notice: Notice) {
        self.errands.push_back(Errand::Notice(notice));
    }

    pub fn write(&mut self, write: Write) {
        self.writes.push_back(write);
    }

    pub fn probe(&mut self, probe: Probe) {
        self.errands.push_back(Errand::Probe(probe));
    }

    #[inline]
    pub fn replenish(&mut self, consumed: u32) -> Result<(), &'static str> {
        self.credit.replenish(consumed, self.posted as u32)
    }

    #[inline]
    pub fn earn(&mut self, consumed: u32, own_window: u32) {
        self.credit.earn(consumed, own_window);
    }

    #[inline]
    pub fn has_unposted(&self) -> bool {
        !self.sealed.is_empty()
            || !self.writes.is_empty()
            || self.credit.is_owed()
            || !self.errands.is_empty()
    }

    /// Asks for a completion after the last request, and says whether all of them are done.
    pub fn drain(&mut self) -> bool {
        self.is_draining = true;
        if self.unsignalled > 0 {
            self.credit.owe();
        }
        self.outstanding() == 0 && !self.has_unposted()
    }

    #[inline]
    fn outstanding(&self) -> usize {
        self.next_id.wrapping_sub(self.oldest_id) as usize
    }

    #[inline]
    pub fn room<W>(&self, shared: &SharedWire<W>) -> usize {
        (shared.limits.depth - self.outstanding()).min(shared.budget)
    }

    #[inline]
    fn take_id(&mut self) -> u32 {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        id
    }

    /// Counts requests that are about to be posted, and says whether the last must be signalled.
    #[inline]
    fn count<W>(&mut self, requests: usize, has_holds: bool, shared: &mut SharedWire<W>) -> bool {
        shared.budget -= requests;
        self.unsignalled += requests;
        // Nothing would ever free what an unsignalled request at the end of the queue holds.
        let is_signalled = has_holds
            || self.is_draining
            || self.unsignalled >= shared.limits.depth / 4
            || shared.budget < shared.limits.budget / 2;
        if is_signalled {
            self.unsignalled = 0;
        }
        is_signalled
    }

    /// Posts what there is room for.
    pub fn post<W: Wire>(
        &mut self,
        channel: &W::Channel,
        shared: &mut SharedWire<W>,
    ) -> Result<(), Box<str>> {
        while self.has_unposted() && self.room(shared) > 0 {
            let (room, holds_before) = (self.room(shared).min(MAX_CHAIN), self.holds.len());
            shared.chain.clear();
            while shared.chain.len() < room && self.has_unposted() {
                let (operation, payload, hold) = self.next_request(shared);
                let id = self.take_id();
                self.holds.extend(hold.map(|hold| (id, hold)));
                shared.chain.push((Operation { id, ..operation }, payload));
            }
            let is_signalled = self.count(shared.chain.len(), self.holds.len() > holds_before, shared);
            shared.chain.last_mut().expect("there was room, and work").0.is_signalled |= is_signalled;
            shared.wire.post(channel, &shared.chain)?;
        }
        Ok(())
    }

    #[inline]
    fn next_request<W: Wire>(&mut self, shared: &mut SharedWire<W>) -> (Operation, Payload, Option<Hold>) {
        let plain = Operation::default();
        if let Some(Chunk { slot, len, is_ring_offer }) = self.sealed.pop_front() {
            let (len, remote) = self.stamp(shared.wire.send_buffers().bytes_mut(slot), len, is_ring_offer);
            shared.stats.ring_writes += u64::from(remote.is_some());
            if len > shared.limits.max_inline {
                return (Operation { remote, ..plain }, Payload::Buffer(slot, len), Some(Hold::Buffer(slot)));
            }
            // Nothing takes a buffer before the chain is posted.
            self.free(slot, shared);
            (Operation { remote, ..plain }, Payload::Inline(slot, len), None)
        } else if self.credit.is_owed() {
            // It needs no credit and no buffer of ours, so two peers that have both run out still get going.
            (Operation { immediate: Some(self.credit.announce()), ..plain }, Payload::Empty, None)
        } else if let Some(errand) = self.errands.pop_front() {
            let (request, rest) = errand.split(self.max_message, shared.limits.max_inline);
            rest.into_iter().for_each(|rest| self.errands.push_front(rest));
            request
        } else {
            self.next_piece()
        }
    }

    /// Gives a chunk its number and the credit. Returns how many bytes to post, and its cell if it goes to the ring.
    #[inline(always)]
    fn stamp(&mut self, chunk: &mut [u8], len: usize, is_ring_offer: bool) -> (usize, Option<Remote>) {
        let (number, credit) = (self.posted, self.credit.announce());
        self.posted += 1;
        let cell = self.ring.filter(|_| len <= CELL_LEN).map(|ring| ring.cell(number));
        let header = Header { credit, number: number as u16, len: len - HEADER_LEN, is_ring_offer };
        (header.stamp(chunk, cell.map(|_| number)), cell)
    }

    /// The last piece names the receiver's transfer, and its completion there says that all have landed.
    fn next_piece(&mut self) -> (Operation, Payload, Option<Hold>) {
        let write = self.writes.front_mut().expect("there is work, and it is nothing else");
        let len = write.len.min(self.max_message);
        let operation = Operation { remote: Some(write.to), ..Operation::default() };
        let payload = Payload::Pinned(write.from, len);
        write.len -= len;
        (write.from, write.to) = (write.from.plus(len), write.to.plus(len));
        let Write { id, transfer, len: 0, .. } = *write else { return (operation, payload, None) };
        self.writes.pop_front();
        let last = Operation { immediate: Some(transfer.into()), is_signalled: true, ..operation };
        (last, payload, Some(Hold::Write(id)))
    }

    fn free<W: Wire>(&mut self, slot: Slot, shared: &mut SharedWire<W>) {
        shared.wire.send_buffers().give_back(slot);
        self.buffers_held -= 1;
    }

    /// Frees the requests up to this one, and their buffers, and shows what each of them held.
    #[inline]
    pub fn retire<W: Wire>(&mut self, done: u32, shared: &mut SharedWire<W>, mut show: impl FnMut(Hold)) {
        let oldest = self.oldest_id;
        let age = |id: u32| id.wrapping_sub(oldest) as usize;
        if age(done) >= self.outstanding() {
            return;
        }
        shared.budget += age(done) + 1;
        self.oldest_id = done.wrapping_add(1);
        while self.holds.front().is_some_and(|&(id, _)| age(id) <= age(done))
            && let Some((_, mut hold)) = self.holds.pop_front()
        {
            if let Hold::Reach(_, Some(Staging { slot, into })) = &mut hold
                && let Some(into) = into.bytes_mut()
            {
                into.copy_from_slice(&shared.wire.send_buffers().bytes(*slot)[..into.len()]);
            }
            if let Some(slot) = hold.slot() {
                self.free(slot, shared);
            }
            show(hold);
        }
    }

    /// Closes the channel, and then gives back every buffer.
    pub fn close<W: Wire>(mut self, channel: W::Channel, shared: &mut SharedWire<W>) {
        shared.wire.close(channel, self.outstanding());
        self.seal();
        let held = self
            .holds
            .iter()
            .map(|(_, hold)| hold.slot())
            .chain(self.errands.iter().map(Errand::slot))
            .flatten();
        for slot in self.sealed.iter().map(|chunk| chunk.slot).chain(held) {
            shared.wire.send_buffers().give_back(slot);
        }
    }
}
