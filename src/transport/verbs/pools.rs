//! The registered buffers that all peers share.

use std::sync::Arc;

use rdma_sys::ibv_sge;

use super::sys::{self, Domain, ReceiveQueue, Registration, VerbsError};
use crate::memory::{Access, BufferPool, Slot};
use crate::transport::link::MAX_CHAIN;
use crate::transport::link::chunk::BUFFER_LEN;

/// Marks a completion as a receive's: a failed one does not say.
const RECEIVE_BIT: u64 = 1 << 63;

/// The receive buffer that a completion's id names, if it is a receive's.
#[inline]
pub fn receive_slot(id: u64) -> Option<Slot> {
    (id & RECEIVE_BIT != 0).then_some(Slot(id as u16))
}

/// One mapping and one registration for both directions.
pub struct Pools {
    queue: Arc<ReceiveQueue>,
    registration: Registration,
    /// Its free list holds the send buffers. The receive buffers go round through `queue` and `spent`.
    buffers: BufferPool<BUFFER_LEN>,
    spent: Vec<Slot>,
    batch: usize,
}

impl Pools {
    pub fn new(domain: &Arc<Domain>, sends: usize, receives: usize, wants_huge: bool) -> sys::Result<Self> {
        let mapped = BufferPool::new(sends + receives, wants_huge);
        let mut buffers = mapped.map_err(|source| VerbsError { verb: "mmap", source })?;
        let registration = domain.register(buffers.span(), Access::Local)?;
        let spent = buffers.set_aside(receives);
        let (queue, batch) = (ReceiveQueue::new(domain, receives)?, (receives / 16).clamp(1, MAX_CHAIN));
        let mut pools = Self { queue, registration, buffers, spent, batch };
        pools.repost()?;
        Ok(pools)
    }

    pub fn queue(&self) -> &Arc<ReceiveQueue> {
        &self.queue
    }

    #[inline]
    pub fn buffers(&self) -> &BufferPool<BUFFER_LEN> {
        &self.buffers
    }

    #[inline]
    pub fn buffers_mut(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        &mut self.buffers
    }

    /// The front of a buffer, as a request names it.
    #[inline]
    pub fn entry(&self, slot: Slot, len: usize) -> ibv_sge {
        let (addr, length) = (self.buffers.address(slot) as u64, len.min(BUFFER_LEN) as u32);
        ibv_sge { addr, length, lkey: self.registration.local_key() }
    }

    /// Hands back a receive buffer that nothing reads any more.
    #[inline]
    pub fn recycle(&mut self, slot: Slot) {
        self.spent.push(slot);
    }

    /// Gives the device the recycled buffers, in whole batches.
    #[inline]
    pub fn repost(&mut self) -> sys::Result<()> {
        while let Some(first) = self.spent.len().checked_sub(self.batch) {
            let buffers = self.spent[first..]
                .iter()
                .map(|&slot| (RECEIVE_BIT | u64::from(slot.0), self.entry(slot, BUFFER_LEN)));
            // SAFETY: a slot is read only between its completion and `recycle`, and the wire's queue pairs are
            // destroyed before its pools.
            let posted = unsafe { self.queue.post(buffers) };
            self.spent.truncate(first);
            posted?;
        }
        Ok(())
    }
}
