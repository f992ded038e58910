//! A port's datagram queue pair, and its buffers.

use std::sync::Arc;

use rdma_sys::ibv_sge;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;

use super::address::Path;
use super::handles::{Handles, Lookup};
use super::queue_pair::{QueuePair, Receives, Request, Service};
use super::sizes::{DATAGRAM_LEN, Sizes};
use super::sys::{self, CompletionQueue, Domain, Registration, VerbsError, WorkCompletion, WriteOrder};
use crate::card::{MAX_MTU, PortAddress};
use crate::memory::{Access, BufferPool, Slot};
use crate::transport::link::Operation;

/// Every receive begins with room for a global header.
const GRH_LEN: usize = 40;
/// Before rdma-core 46, bnxt_re leaves other fields of the completion above these bits of its length.
const LENGTH_BITS: usize = 0x3fff;
/// A request's id has these bits, then how often the queue pair had been restarted, and then its slot or number.
const DATAGRAM_BIT: u64 = 1 << 62;
const RECEIVE_BIT: u64 = 1 << 61;

/// The queue pair drops first, and then all that it uses.
pub struct Datagrams {
    queue_pair: QueuePair,
    pub handles: Handles,
    registration: Registration,
    /// The receive buffers, the send buffers, and one for scratch.
    buffers: BufferPool<DATAGRAM_LEN>,
    /// For each receive buffer: whether it is between its completion and [`Self::recycle`].
    is_lent: Vec<bool>,
    depth: u64,
    max_inline: usize,
    /// The numbers of the sends that are not known to be done.
    sends: std::ops::Range<u64>,
    restarts: u16,
    /// Any error stops the queue pair, even a send on a link that is down.
    is_broken: bool,
    pub sent: u64,
}

impl Datagrams {
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        sizes: &Sizes,
        max_inline: usize,
        order: WriteOrder,
    ) -> sys::Result<Self> {
        let (receives, depth) = (sizes.datagram_receives, sizes.datagram_sends);
        let mapped = BufferPool::new(receives + depth + 1, false);
        let buffers = mapped.map_err(|source| VerbsError { verb: "mmap", source })?;
        let mut span = buffers.span(0..receives + depth);
        span.end += 1;
        let registration = domain.register(span, Access::Local, order)?;
        Ok(Self {
            queue_pair: QueuePair::new(
                Service::Datagram,
                completions,
                &Receives::Own(receives),
                depth,
                max_inline,
            )?,
            handles: Handles::new(domain),
            registration,
            buffers,
            is_lent: vec![false; receives],
            depth: depth as u64,
            max_inline,
            sends: 1..1,
            restarts: 0,
            is_broken: true,
            sent: 0,
        })
    }

    pub fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn mark_broken(&mut self) {
        self.is_broken = true;
    }

    /// What was on its way is lost.
    pub fn restart(&mut self, port: u8, pkey_index: u16) -> sys::Result<()> {
        self.restarts = self.restarts.wrapping_add(1);
        self.queue_pair.reset()?;
        self.sends.start = self.sends.end;
        self.start(port, pkey_index)
    }

    pub fn start(&mut self, port: u8, pkey_index: u16) -> sys::Result<()> {
        self.queue_pair.start(port, pkey_index)?;
        let mut free = (0..self.is_lent.len()).filter(|&slot| !self.is_lent[slot]);
        free.try_for_each(|slot| self.post_receive(Slot(slot as u16)))?;
        self.is_broken = false;
        Ok(())
    }

    pub fn tick(&mut self) {
        self.handles.collect(self.sends.start);
    }

    #[inline]
    fn id(&self, low: u32) -> u64 {
        DATAGRAM_BIT | u64::from(self.restarts) << 32 | u64::from(low)
    }

    #[inline]
    fn entry(&self, slot: Slot, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.buffers.address(slot) as u64,
            length: len as u32,
            lkey: self.registration.local_key(),
        }
    }

    /// A byte that the device may write.
    pub fn scratch(&self) -> ibv_sge {
        self.entry(Slot(self.is_lent.len() as u16 + self.depth as u16), 1)
    }

    #[inline]
    fn post_receive(&self, slot: Slot) -> sys::Result<()> {
        let (id, entry) =
            (RECEIVE_BIT | self.id(slot.0.into()), self.entry(slot, GRH_LEN + MAX_MTU as usize));
        // SAFETY: a slot is read only while it is lent, and the queue pair is destroyed before the buffers.
        unsafe { self.queue_pair.post_receive(id, entry) }
    }

    /// False if there is no room, or no address handle yet. The two parts must fit the port's MTU together.
    #[inline]
    pub fn send(
        &mut self,
        (route, queue_pair): (usize, u32),
        [header, body]: [&[u8]; 2],
        path: impl FnOnce(&PortAddress) -> Option<Path>,
    ) -> bool {
        if self.is_broken || self.sends.end - self.sends.start == self.depth {
            return self.is_broken;
        }
        let (number, len) = (self.sends.end, header.len() + body.len());
        let slot = Slot((self.is_lent.len() as u64 + number % self.depth) as u16);
        let (front, back) = self.buffers.bytes_mut(slot)[..len].split_at_mut(header.len());
        front.copy_from_slice(header);
        back.copy_from_slice(body);
        let operation = Operation {
            is_signalled: number % self.depth.div_ceil(4) == 0 || self.handles.are_scarce,
            ..Operation::default()
        };
        let request = Request { operation, entry: self.entry(slot, len), is_inline: len <= self.max_inline };
        let id = self.id(number as u32);
        let handle = match self.handles.find(route, self.sends.clone(), path) {
            Lookup::Found(handle) => handle,
            lookup => return matches!(lookup, Lookup::Failed),
        };
        // SAFETY: the bytes lie in the pool. A handle is dropped only once `sends` has passed its last use.
        self.is_broken = unsafe { self.queue_pair.post_datagram(request, id, handle, queue_pair) }.is_err();
        (self.sends.end, self.sent) = (number + 1, self.sent + 1);
        true
    }

    #[inline]
    pub fn owns(id: u64) -> bool {
        id & DATAGRAM_BIT != 0
    }

    /// Returns the buffer and the length of a datagram that has arrived.
    #[inline]
    pub fn complete(&mut self, done: WorkCompletion) -> Option<(Slot, usize)> {
        if (done.id >> 32) as u16 != self.restarts {
            return None;
        } else if done.status != IBV_WC_SUCCESS {
            self.is_broken = true;
            return None;
        } else if done.id & RECEIVE_BIT == 0 {
            self.sends.start += u64::from((done.id as u32).wrapping_sub(self.sends.start as u32)) + 1;
            return None;
        }
        self.is_lent[usize::from(done.id as u16)] = true;
        Some((Slot(done.id as u16), (done.len & LENGTH_BITS).saturating_sub(GRH_LEN)))
    }

    #[inline]
    pub fn received(&self, slot: Slot) -> &[u8] {
        &self.buffers.bytes(slot)[GRH_LEN..]
    }

    #[inline]
    pub fn recycle(&mut self, slot: Slot) {
        self.is_lent[usize::from(slot.0)] = false;
        self.is_broken = self.is_broken || self.post_receive(slot).is_err();
    }
}
