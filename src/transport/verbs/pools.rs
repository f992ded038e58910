//! The registered buffers that all peers share.

use std::sync::Arc;

use rdma_sys::ibv_sge;

use super::queue_pair::Receives;
use super::sizes::Sizes;
use super::sys::{self, Domain, ReceiveQueue, Registration, VerbsError, WriteOrder};
use crate::config::Settings;
use crate::memory::{Access, BufferPool, Slot};
use crate::transport::link::MAX_CHAIN;
use crate::transport::link::chunk::BUFFER_LEN;

/// Marks a completion as a receive's: a failed one does not say.
const RECEIVE_BIT: u64 = 1 << 63;

#[inline]
pub fn receive_id(slot: Slot) -> u64 {
    RECEIVE_BIT | u64::from(slot.0)
}

/// The receive buffer that a completion's id names, if it is a receive's.
#[inline]
pub fn receive_slot(id: u64) -> Option<Slot> {
    (id & RECEIVE_BIT != 0).then_some(Slot(id as u16))
}

/// One mapping for both directions, with the receive buffers first. Where peers have queues of their own, those
/// register and post the receive buffers. All ports send from the first one's buffers.
pub struct Pools {
    receives: Receives,
    /// The second is of the first port's send buffers, if this is another.
    registrations: (Option<Registration>, Option<Registration>),
    /// The address of the send buffer with slot 0, and its key.
    sends: (usize, u32),
    /// Its free list holds the send buffers. The receive buffers go round through `receives` and `spent`.
    buffers: BufferPool<BUFFER_LEN>,
    spent: Vec<Slot>,
    batch: usize,
}

impl Pools {
    pub fn new(
        domain: &Arc<Domain>,
        sizes: &Sizes,
        first_port: Option<&Self>,
        settings: &Settings,
    ) -> sys::Result<Self> {
        let own_sends = if first_port.is_some() { 0 } else { sizes.send_buffers };
        let (depth, count) = (sizes.receive_depth, own_sends + sizes.receive_buffers());
        let mapped = BufferPool::new(count, settings.hugepage);
        let mut buffers = mapped.map_err(|source| VerbsError { verb: "mmap", source })?;
        let set_aside = buffers.set_aside(sizes.receive_buffers());
        let (first, spent, receives) = match sizes.peer_queues {
            None => (0, set_aside, Receives::Shared(ReceiveQueue::new(domain, depth)?)),
            Some(_) => (set_aside.len(), Vec::new(), Receives::Own(depth)),
        };
        let register = |bytes| domain.register(bytes, Access::Local, WriteOrder::for_buffers(settings));
        let own = (first < count).then(|| register(buffers.span(first..count))).transpose()?;
        let borrowed = first_port.map(|pools| register(pools.buffers.shared_span())).transpose()?;
        let key = borrowed.as_ref().or(own.as_ref()).map_or(0, Registration::local_key);
        let sends = (first_port.map_or(&buffers, |pools| &pools.buffers).address(Slot(0)), key);
        let mut pools = Self {
            receives,
            registrations: (own, borrowed),
            sends,
            buffers,
            spent,
            batch: (depth / 16).clamp(1, MAX_CHAIN),
        };
        pools.repost()?;
        Ok(pools)
    }

    pub fn receives(&self) -> &Receives {
        &self.receives
    }

    #[inline]
    pub fn buffers(&self) -> &BufferPool<BUFFER_LEN> {
        &self.buffers
    }

    #[inline]
    pub fn buffers_mut(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        &mut self.buffers
    }

    /// The front of a send buffer, as a request names it.
    #[inline]
    pub fn send_entry(&self, slot: Slot, len: usize) -> ibv_sge {
        let addr = (self.sends.0 + usize::from(slot.0) * BUFFER_LEN) as u64;
        ibv_sge { addr, length: len.min(BUFFER_LEN) as u32, lkey: self.sends.1 }
    }

    #[inline]
    pub fn receive_entry(&self, slot: Slot) -> ibv_sge {
        let lkey = self.registrations.0.as_ref().map_or(0, Registration::local_key);
        ibv_sge { addr: self.buffers.address(slot) as u64, length: BUFFER_LEN as u32, lkey }
    }

    /// Hands back a buffer of the shared queue that nothing reads any more.
    #[inline]
    pub fn recycle(&mut self, slot: Slot) {
        self.spent.push(slot);
    }

    /// Gives the device the recycled buffers, in whole batches.
    #[inline]
    pub fn repost(&mut self) -> sys::Result<()> {
        while let Some(first) = self.spent.len().checked_sub(self.batch)
            && let Receives::Shared(queue) = &self.receives
        {
            let buffers =
                self.spent[first..].iter().map(|&slot| (receive_id(slot), self.receive_entry(slot)));
            // SAFETY: a slot is read only between its completion and `recycle`, and the wire's queue pairs are
            // destroyed before its pools.
            let posted = unsafe { queue.post(buffers) };
            self.spent.truncate(first);
            posted?;
        }
        Ok(())
    }
}
