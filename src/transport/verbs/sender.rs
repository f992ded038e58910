//! The sending half of a verbs connection: credits, the send queue, and what each request holds.

use std::collections::VecDeque;

use super::chunk::{self, BUFFER_LEN, CELL_LEN, HEADER_LEN, Header};
use super::pools::Pools;
use super::queue_pair::{QueuePair, Work};
use super::ring;
use super::sys::{self, CHAIN};
use crate::memory::{Lease, Slot};
use crate::transport::Remote;

/// What all the senders share.
pub struct Shared {
    pub pools: Pools,
    /// The depth of each send queue.
    pub depth: usize,
    /// How many more requests may be outstanding in all. Any of them can complete, signalled or not, when its
    /// queue pair fails; so this is what keeps the completion queue from overrunning.
    pub budget: usize,
    pub full_budget: usize,
    pub chain: Vec<Work>,
    pub ring_writes: u64,
    pub credit_stalls: u64,
    pub buffer_stalls: u64,
}

/// What a posted request keeps from being reused until it is known to be done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    Nothing,
    Buffer(Slot),
    /// The last piece of a remote write.
    Write {
        id: u32,
        lease: Lease,
    },
    Probe,
}

/// What is left of a write from the user's buffer.
pub struct Write {
    pub id: u32,
    pub slot: u16,
    pub lease: Lease,
    pub key: u32,
    pub address: usize,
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
    /// How many chunks the peer lets us have on their way.
    pub credits: u32,
    pub max_message: usize,
    pub ring: Option<Remote>,
    /// Chunks begun, posted, and known to be consumed. The first and last wrap.
    begun: u32,
    posted: u64,
    consumed: u32,
    is_stalled: bool,

    filling: Option<Chunk>,
    sealed: VecDeque<Chunk>,
    writes: VecDeque<Write>,
    buffers_held: usize,

    /// The credit that the peer has earned, and what it has been told.
    pub credit_earned: u32,
    credit_sent: u32,
    /// Send credit even with no chunk to carry it.
    pub owes_credit: bool,
    pub owes_probe: bool,

    /// One for each request in the send queue, oldest first. The oldest has the id `retired`.
    holds: VecDeque<Hold>,
    retired: u32,
    unsignalled: usize,
    is_draining: bool,
}

impl Sender {
    #[inline]
    pub fn append<'a>(&mut self, shared: &'a mut Shared, least: usize, most: usize) -> Option<&'a mut [u8]> {
        if self.filling.is_none_or(|chunk| chunk.len + least > BUFFER_LEN) {
            self.begin_chunk(shared)?;
        }
        let chunk = self.filling.as_mut()?;
        let start = chunk.len;
        chunk.len = BUFFER_LEN.min(start + most);
        Some(&mut shared.pools.buffers.bytes_mut(chunk.slot)[start..chunk.len])
    }

    #[inline]
    fn begin_chunk(&mut self, shared: &mut Shared) -> Option<Chunk> {
        self.seal();
        let has_credit = self.begun.wrapping_sub(self.consumed) < self.credits;
        let Some(slot) = has_credit.then(|| shared.pools.take_for_send(self.buffers_held)).flatten() else {
            let stalls = if has_credit { &mut shared.buffer_stalls } else { &mut shared.credit_stalls };
            *stalls += u64::from(!std::mem::replace(&mut self.is_stalled, true));
            return None;
        };
        (self.begun, self.buffers_held, self.is_stalled) =
            (self.begun.wrapping_add(1), self.buffers_held + 1, false);
        Some(*self.filling.insert(Chunk { slot, len: HEADER_LEN, is_ring_offer: false }))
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

    #[inline]
    fn free(&mut self, slot: Slot, shared: &mut Shared) {
        shared.pools.buffers.give_back(slot);
        self.buffers_held -= 1;
    }

    /// False if there is no room to say so now.
    pub fn offer_ring(&mut self, shared: &mut Shared, ring: Remote) -> bool {
        let Some(chunk) = self.begin_chunk(shared) else { return false };
        let body = [ring.address, ring.key.into()].map(u64::to_le_bytes);
        shared.pools.buffers.bytes_mut(chunk.slot)[HEADER_LEN..][..16].copy_from_slice(body.as_flattened());
        self.filling = Some(Chunk { len: HEADER_LEN + 16, is_ring_offer: true, ..chunk });
        self.seal();
        true
    }

    pub fn accept_ring(&mut self, body: &[u8]) -> Result<(), &'static str> {
        let ([address, key], []) = body.as_chunks() else { return Err("a malformed ring offer") };
        self.ring =
            Some(Remote { address: u64::from_le_bytes(*address), key: u64::from_le_bytes(*key) as u32 });
        Ok(())
    }

    pub fn write(&mut self, write: Write) {
        self.writes.push_back(write);
    }

    /// Takes credit from the peer. It comes by two ways, so it may be out of date.
    #[inline]
    pub fn credited(&mut self, consumed: u32) -> Result<(), &'static str> {
        let gain = consumed.wrapping_sub(self.consumed);
        if gain <= (self.posted as u32).wrapping_sub(self.consumed) {
            self.consumed = consumed;
        } else if gain as i32 > 0 {
            return Err("credit for chunks that were never sent");
        }
        Ok(())
    }

    #[inline]
    pub fn credit_unsent(&self) -> u32 {
        self.credit_earned.wrapping_sub(self.credit_sent)
    }

    #[inline]
    pub fn has_unposted(&self) -> bool {
        !self.sealed.is_empty() || !self.writes.is_empty() || self.owes_credit || self.owes_probe
    }

    pub fn output(&self) -> std::ops::Range<u64> {
        self.posted..self.posted + self.sealed.len() as u64 + u64::from(self.filling.is_some())
    }

    /// Asks for a completion after the last request, and says whether all of them are done.
    pub fn drain(&mut self) -> bool {
        self.is_draining = true;
        self.owes_credit |= self.unsignalled > 0;
        self.holds.is_empty() && !self.has_unposted()
    }

    /// Posts what there is room for.
    #[inline]
    pub fn post(&mut self, queue_pair: &QueuePair, shared: &mut Shared) -> sys::Result<()> {
        while self.has_unposted() {
            let room = (shared.depth - self.holds.len()).min(shared.budget).min(CHAIN);
            if room == 0 {
                break;
            }
            shared.chain.clear();
            // Nothing would ever free what an unsignalled request at the end of the queue holds.
            let mut must_signal = self.is_draining;
            while shared.chain.len() < room && self.has_unposted() {
                let (mut work, hold) = self.next_work(queue_pair.max_inline, shared);
                work.id = self.retired.wrapping_add(self.holds.len() as u32).into();
                must_signal |= hold != Hold::Nothing;
                self.holds.push_back(hold);
                shared.chain.push(work);
            }
            shared.budget -= shared.chain.len();
            self.unsignalled += shared.chain.len();
            if must_signal || self.unsignalled >= shared.depth / 4 || shared.budget < shared.full_budget / 2 {
                shared.chain.last_mut().expect("there was room, and work").is_signalled = true;
                self.unsignalled = 0;
            }
            // SAFETY: each request's bytes are a pool buffer or a leased part of the user's. Either is held until
            // `retire` or `abandon`. An inline chunk's buffer is free already, but nothing has taken it since.
            unsafe { queue_pair.post(&shared.chain) }?;
        }
        Ok(())
    }

    #[inline]
    fn next_work(&mut self, max_inline: usize, shared: &mut Shared) -> (Work, Hold) {
        if let Some(chunk) = self.sealed.pop_front() {
            let work = self.finish_chunk(chunk, max_inline, shared);
            if !work.is_inline {
                return (work, Hold::Buffer(chunk.slot));
            }
            self.free(chunk.slot, shared);
            (work, Hold::Nothing)
        } else if std::mem::take(&mut self.owes_credit) {
            // It needs no credit and no buffer of ours, so two peers that have both run out still get going.
            self.credit_sent = self.credit_earned;
            (Work { immediate: Some(self.credit_earned), ..Work::default() }, Hold::Nothing)
        } else if std::mem::take(&mut self.owes_probe) {
            // An empty write needs no key and no receive buffer: the peer's device answers it alone.
            (Work { remote: Some(Remote { address: 0, key: 0 }), ..Work::default() }, Hold::Probe)
        } else {
            self.next_piece()
        }
    }

    #[inline]
    fn finish_chunk(&mut self, chunk: Chunk, max_inline: usize, shared: &mut Shared) -> Work {
        let (number, credit, mut len) = (self.posted, self.credit_earned, chunk.len);
        (self.posted, self.credit_sent, self.owes_credit) = (number + 1, credit, false);
        let header = Header {
            credit,
            number: number as u16,
            len: len - HEADER_LEN,
            is_ring_offer: chunk.is_ring_offer,
        };
        let bytes = shared.pools.buffers.bytes_mut(chunk.slot);
        bytes[..8].copy_from_slice(&header.encode().to_le_bytes());
        let remote = self.ring.filter(|_| len <= CELL_LEN).map(|ring| {
            bytes[len..len + 8].fill(0);
            len = len.next_multiple_of(8);
            let sum = chunk::checksum(number, header.encode(), bytes[HEADER_LEN..len].as_chunks().0);
            bytes[8..HEADER_LEN].copy_from_slice(&sum.to_le_bytes());
            let cell = number & (ring::cells(self.credits) - 1);
            Remote { address: ring.address.wrapping_add(cell * CELL_LEN as u64), ..ring }
        });
        shared.ring_writes += u64::from(remote.is_some());
        let (address, key) = (shared.pools.buffers.address(chunk.slot), shared.pools.key());
        Work { address, len, key, remote, is_inline: len <= max_inline, ..Work::default() }
    }

    /// The last piece carries the receiver's slot, and its completion there says that all have landed.
    fn next_piece(&mut self) -> (Work, Hold) {
        let write = self.writes.front_mut().expect("there is work, and it is nothing else");
        let len = write.len.min(self.max_message);
        let work =
            Work { address: write.address, len, key: write.key, remote: Some(write.to), ..Work::default() };
        (write.address, write.len) = (write.address + len, write.len - len);
        write.to.address = write.to.address.wrapping_add(len as u64);
        let Write { id, slot, lease, len: 0, .. } = *write else { return (work, Hold::Nothing) };
        self.writes.pop_front();
        (Work { immediate: Some(slot.into()), is_signalled: true, ..work }, Hold::Write { id, lease })
    }

    /// Frees the oldest request that is done, given that this one is, and returns what it held.
    #[inline]
    pub fn retire(&mut self, done: u32, shared: &mut Shared) -> Option<Hold> {
        if done.wrapping_sub(self.retired) as usize >= self.holds.len() {
            return None;
        }
        (self.retired, shared.budget) = (self.retired.wrapping_add(1), shared.budget + 1);
        let hold = self.holds.pop_front()?;
        if let Hold::Buffer(slot) = hold {
            self.free(slot, shared);
        }
        Some(hold)
    }

    /// Lets go of everything, once the queue pair has stopped. Returns how much of the budget its flushed
    /// completions may still need.
    pub fn abandon(mut self, shared: &mut Shared, mut release: impl FnMut(Lease)) -> usize {
        self.seal();
        self.sealed.iter().for_each(|chunk| shared.pools.buffers.give_back(chunk.slot));
        self.writes.iter().for_each(|write| release(write.lease));
        for hold in &self.holds {
            match *hold {
                Hold::Buffer(slot) => shared.pools.buffers.give_back(slot),
                Hold::Write { lease, .. } => release(lease),
                Hold::Nothing | Hold::Probe => {}
            }
        }
        self.holds.len()
    }
}
