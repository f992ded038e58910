//! The registered buffers that all peers share.

use std::sync::Arc;

use rdma_sys::ibv_sge;

use super::chunk::BUFFER_LEN;
use super::sys::{self, CHAIN, Domain, ReceiveQueue, Registration, VerbsError};
use crate::memory::{Access, BufferPool, Slot};

/// Marks a completion as a receive's: a failed one does not say.
pub const RECEIVE_BIT: u64 = 1 << 63;

/// One mapping and one registration for both directions.
pub struct Pools {
    pub queue: Arc<ReceiveQueue>,
    registration: Registration,
    /// Its free list holds the send buffers. The receive buffers go round through `queue` and `spent`.
    pub buffers: BufferPool<BUFFER_LEN>,
    pub send_count: usize,
    spent: Vec<Slot>,
    batch: usize,
}

impl Pools {
    pub fn new(domain: &Arc<Domain>, sends: usize, receives: usize, wants_huge: bool) -> sys::Result<Self> {
        let mapped = BufferPool::new(sends + receives, wants_huge);
        let mut buffers = mapped.map_err(|source| VerbsError { verb: "mmap", source })?;
        let registration = domain.register(buffers.span(), Access::Local)?;
        let spent = std::iter::from_fn(|| buffers.take()).take(receives).collect();
        let (queue, batch) = (ReceiveQueue::new(domain, receives)?, (receives / 16).clamp(1, CHAIN));
        let mut pools = Self { queue, registration, buffers, send_count: sends, spent, batch };
        pools.repost()?;
        Ok(pools)
    }

    pub fn bytes(&self) -> usize {
        self.buffers.count() * BUFFER_LEN
    }

    #[inline]
    pub fn key(&self) -> u32 {
        self.registration.local_key()
    }

    /// The last quarter is for peers that hold none, so that a few that do not read cannot stop the rest.
    #[inline]
    pub fn take_for_send(&mut self, already_held: usize) -> Option<Slot> {
        let reserved = if already_held > 0 { self.send_count / 4 } else { 0 };
        if self.buffers.free() > reserved { self.buffers.take() } else { None }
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
            let lkey = self.registration.local_key();
            let buffers = self.spent.drain(first..).map(|slot| {
                let entry =
                    ibv_sge { addr: self.buffers.address(slot) as u64, length: BUFFER_LEN as u32, lkey };
                (RECEIVE_BIT | u64::from(slot.0), entry)
            });
            // SAFETY: a slot is read only between its completion and `recycle`, and `Verbs` destroys its queue
            // pairs before its pools.
            unsafe { self.queue.post(buffers) }?;
        }
        Ok(())
    }
}
