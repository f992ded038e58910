//! A receive queue for each peer, on a device that has no shared one.
//!
//! Each has a fixed block of the pool's buffers, pinned only while a queue pair has it. So no peer can take
//! another's buffers, and none goes missing with a queue pair, whatever the device says about them as it closes.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use rdma_sys::ibv_sge;

use super::pools::{Pools, receive_id};
use super::queue_pair::QueuePair;
use super::sys::{self, Domain, Registration, VerbsError, WriteOrder};
use crate::config::named;
use crate::memory::{Access, Slot};

/// The chunks that a peer may send into a queue of this depth. News of credit and of writes takes a buffer too, and
/// no credit, so a third is left for that. Beyond it, the sender's device waits for the next buffer.
pub fn credits(depth: usize) -> usize {
    depth - depth / 3
}

#[derive(Default)]
struct Block {
    /// The number of the queue pair that has it, and its registration.
    tenancy: Option<(u32, Registration)>,
    /// Set while that queue pair takes buffers.
    receiver: Weak<QueuePair>,
    is_started: bool,
    /// Buffers between their completion and [`PeerQueues::recycle`]. One may still be read after its peer has gone.
    lent: usize,
}

pub struct PeerQueues {
    /// Block `n` has the slots from `n * depth`.
    blocks: Vec<Block>,
    most: usize,
    depth: usize,
    order: WriteOrder,
}

impl PeerQueues {
    pub fn new(most: usize, depth: usize, order: WriteOrder) -> Self {
        Self { blocks: Vec::new(), most, depth, order }
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn most(&self) -> usize {
        self.most
    }

    fn slots(&self, block: usize) -> Range<usize> {
        block * self.depth..(block + 1) * self.depth
    }

    fn block_of(&mut self, slot: Slot) -> &mut Block {
        &mut self.blocks[usize::from(slot.0) / self.depth]
    }

    fn find(&self, number: u32) -> Option<usize> {
        self.blocks.iter().position(|block| block.tenancy.as_ref().is_some_and(|(it, _)| *it == number))
    }

    /// Pins a block for a new queue pair.
    pub fn assign(&mut self, number: u32, domain: &Arc<Domain>, pools: &Pools) -> sys::Result<()> {
        let vacant = self.blocks.iter().position(|block| block.tenancy.is_none() && block.lent == 0);
        let index = vacant.unwrap_or(self.blocks.len());
        if index == self.most {
            let why =
                format!("{} and the device allow {}, and all are in use", named("PEER_QUEUES"), self.most);
            return Err(VerbsError { verb: "making a receive queue", source: io::Error::other(why) });
        }
        let registration =
            domain.register(pools.buffers().span(self.slots(index)), Access::Local, self.order)?;
        self.blocks.resize_with(self.blocks.len().max(index + 1), Block::default);
        self.blocks[index].tenancy = Some((number, registration));
        Ok(())
    }

    /// Fills the queue of a queue pair that has just been connected.
    pub fn start(&mut self, queue_pair: &Arc<QueuePair>, pools: &Pools) -> sys::Result<()> {
        let index = self.find(queue_pair.number()).expect("every queue pair has a block");
        let (mut slots, block) = (self.slots(index), &mut self.blocks[index]);
        (block.receiver, block.is_started) = (Arc::downgrade(queue_pair), true);
        slots.try_for_each(|slot| block.post(Slot(slot as u16), pools))
    }

    /// Counts a buffer's completion. After a failed one, the queue pair would only flush what it was given.
    #[inline(never)]
    pub fn completed(&mut self, slot: Slot, has_failed: bool) {
        let block = self.block_of(slot);
        block.lent += 1;
        if has_failed {
            block.receiver = Weak::new();
        }
    }

    /// Posts a buffer again at once: its credit may be on its way already, and this rank about to leave MPI.
    /// An error comes with the queue pair's number.
    pub fn recycle(&mut self, slot: Slot, pools: &Pools) -> Result<(), (u32, VerbsError)> {
        let block = self.block_of(slot);
        block.lent -= 1;
        let Some((number, _)) = block.tenancy else { return Ok(()) };
        block.post(slot, pools).map_err(|error| (number, error))
    }

    /// Frees the block of a closed queue pair now, if the device never had it.
    pub fn close(&mut self, number: u32) {
        if self.find(number).is_some_and(|index| !self.blocks[index].is_started) {
            self.vacate(number);
        }
    }

    /// Frees the block of a destroyed queue pair. Its last completions must be taken before the next is assigned.
    pub fn vacate(&mut self, number: u32) {
        if let Some(index) = self.find(number) {
            self.blocks[index] = Block { lent: self.blocks[index].lent, ..Block::default() };
        }
    }
}

impl Block {
    fn post(&self, slot: Slot, pools: &Pools) -> sys::Result<()> {
        let (Some(queue_pair), Some((_, registration))) = (self.receiver.upgrade(), &self.tenancy) else {
            return Ok(());
        };
        let entry = ibv_sge { lkey: registration.local_key(), ..pools.receive_entry(slot) };
        // SAFETY: a slot is read only while it is lent, and a block changes hands only when none is. The wire's
        // queue pairs are destroyed before its pools.
        unsafe { queue_pair.post_receive(receive_id(slot), entry) }
    }
}
