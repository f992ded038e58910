//! One port as the link layer sees it: reliable queue pairs, all on one completion queue.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rdma_sys::ibv_sge;
use rdma_sys::ibv_wc_status::{IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS};
use rustc_hash::FxHashMap;

use super::peer_queues::{self, PeerQueues};
use super::pools::{Pools, receive_slot};
use super::queue_pair::{QueuePair, Request};
use super::sizes::Sizes;
use super::stopped::Stopped;
use super::sys::{
    self, Batch, CompletionQueue, Domain, Registration, VerbsError, WorkCompletion, WriteOrder,
};
use crate::config::Settings;
use crate::memory::{Access, BufferPool, SharedWords, Slot, locked_memory_limit};
use crate::transport::link::chunk::{BUFFER_LEN, CELL_LEN};
use crate::transport::link::{Completion, Limits, Operation, Payload, Wire};
use crate::transport::traits::{PeerId, Remote};

/// The fields drop in this order: queue pairs first, then the memory that they could reach.
pub struct ReliableWire {
    stopped: Stopped,
    /// Set if there is no shared receive queue.
    peer_queues: Option<Box<PeerQueues>>,
    pools: Pools,
    completions: Arc<CompletionQueue>,
    domain: Arc<Domain>,
    batch: Batch,
    peers: FxHashMap<u32, PeerId>,
    limits: Limits,
    peer_bytes: usize,
    has_shrunk: bool,
    /// From a request for a wake-up until that is taken.
    is_armed: bool,
    /// What the link layer has yet to hear, once the completion queue is empty.
    news: VecDeque<Completion>,
    /// Why the completion queue or the receive queue cannot be used.
    failure: Option<String>,
    name: String,
}

/// Each is registered alone, so that its key opens nothing else.
pub struct RingMemory {
    _registration: Registration,
    mapping: SharedWords,
}

impl AsRef<[AtomicU64]> for RingMemory {
    #[inline]
    fn as_ref(&self) -> &[AtomicU64] {
        self.mapping.words()
    }
}

impl ReliableWire {
    pub(super) fn new(domain: &Arc<Domain>, name: String, settings: &Settings) -> sys::Result<Self> {
        let wanted = Sizes::new(&domain.context().attributes()?, settings);
        let max_inline = QueuePair::max_inline(domain, wanted.depth, CELL_LEN)?;
        let mut sizes = locked_memory_limit().map_or(wanted, |limit| wanted.within(limit));
        // Real cards pin their queues as well as the pools, so all shrink until they fit the limit together.
        let (completions, pools) = loop {
            let entries = sizes.receive_buffers() + sizes.budget;
            let made = CompletionQueue::new(domain, entries).and_then(|completions| {
                let pools = Pools::new(domain, &sizes, settings)?;
                // A trial, so that a device that cannot make queue pairs is known now and not at the first send.
                QueuePair::new(&completions, pools.receives(), sizes.depth, max_inline)?;
                Ok((completions, pools))
            });
            match made {
                Err(error) if error.is_out_of_memory() => sizes = sizes.halved().ok_or(error)?,
                made => break made?,
            }
        };
        log::debug!("{name} takes {max_inline} bytes inline, and has {sizes:?}");
        let order = WriteOrder::for_buffers(settings);
        Ok(Self {
            stopped: Stopped::default(),
            peer_queues: sizes
                .peer_queues
                .map(|most| Box::new(PeerQueues::new(most, sizes.receive_depth, order))),
            pools,
            completions,
            domain: Arc::clone(domain),
            batch: Batch::default(),
            peers: FxHashMap::default(),
            limits: Limits { depth: sizes.depth, budget: sizes.budget, max_inline },
            peer_bytes: sizes.peer_bytes(),
            has_shrunk: sizes != wanted,
            is_armed: false,
            news: VecDeque::new(),
            failure: None,
            name,
        })
    }

    /// Whether the pools are smaller than the settings ask, for want of memory.
    pub(super) fn has_shrunk(&self) -> bool {
        self.has_shrunk
    }

    /// The most that a new channel pins.
    pub(super) fn peer_bytes(&self) -> usize {
        self.peer_bytes
    }

    /// The most chunks that a peer should have on their way here.
    pub(super) fn max_credits(&self) -> usize {
        self.peer_queues.as_ref().map_or(usize::MAX, |queues| peer_queues::credits(queues.depth()))
    }

    pub(super) fn create_channel(&mut self, peer: PeerId) -> sys::Result<Arc<QueuePair>> {
        let Limits { depth, max_inline, .. } = self.limits;
        let queue_pair = QueuePair::new(&self.completions, self.pools.receives(), depth, max_inline)?;
        if let Some(queues) = &mut self.peer_queues {
            queues.assign(queue_pair.number(), &self.domain, &self.pools)?;
        }
        self.peers.insert(queue_pair.number(), peer);
        Ok(Arc::new(queue_pair))
    }

    /// Must follow each time that a channel is connected.
    pub(super) fn start_receiving(&mut self, channel: &Arc<QueuePair>) -> sys::Result<()> {
        self.peer_queues.as_mut().map_or(Ok(()), |queues| queues.start(channel, &self.pools))
    }

    /// Becomes readable when there is something for [`Self::take_wakeup`].
    pub fn wakeups(&self) -> BorrowedFd<'_> {
        self.completions.wakeups()
    }

    pub fn take_wakeup(&mut self) {
        self.is_armed &= !self.completions.take_wakeup();
    }

    pub(super) fn peer_of(&self, queue_pair: u32) -> Option<PeerId> {
        self.peers.get(&queue_pair).copied()
    }

    pub(super) fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub(super) fn huge_bytes(&self) -> usize {
        self.pools.buffers().huge_bytes()
    }

    /// Whether [`Self::destroy_stopped`] has work, before which every completion must be taken.
    pub(super) fn tick(&mut self, now: Duration) -> bool {
        self.stopped.tick(now)
    }

    /// The device has reported that a queue pair will complete no more shared receives.
    pub(super) fn mark_flushed(&mut self, queue_pair: u32) {
        self.stopped.mark_flushed(queue_pair);
    }

    pub(super) fn destroy_stopped(&mut self, now: Duration) {
        self.stopped.destroy_due(now, |number, outstanding| {
            self.peer_queues.iter_mut().zip(number).for_each(|(queues, number)| queues.vacate(number));
            self.news.push_back(Completion::Closed(outstanding));
        });
    }

    /// `None` for a closed channel's.
    #[inline]
    fn interpret(&mut self, done: WorkCompletion) -> Option<Completion> {
        let (peer, slot) = (self.peer_of(done.queue_pair), receive_slot(done.id));
        if let (Some(slot), Some(queues)) = (slot, &mut self.peer_queues) {
            queues.completed(slot, done.status != IBV_WC_SUCCESS);
        }
        if let (Some(peer), Some(slot), IBV_WC_SUCCESS, None) = (peer, slot, done.status, done.immediate) {
            return Some(Completion::Received(peer, slot, done.len));
        } else if let Some(slot) = slot {
            self.recycle(slot);
        }
        Some(match (done.status, done.immediate) {
            (IBV_WC_SUCCESS, None) => Completion::Done(peer?, done.id as u32),
            (IBV_WC_SUCCESS, Some(word)) if done.is_remote_write => Completion::WriteImmediate(peer?, word),
            (IBV_WC_SUCCESS, Some(word)) => Completion::SendImmediate(peer?, word),
            (status, _) => Completion::Failed(peer?, self.describe(status)),
        })
    }

    #[inline(never)]
    fn recycle_to_peer(&mut self, slot: Slot) {
        if let Some(queues) = &mut self.peer_queues
            && let Err((number, error)) = queues.recycle(slot, &self.pools)
        {
            self.news.extend(self.peer_of(number).map(|peer| Completion::Failed(peer, cause(error))));
        }
    }

    #[cold]
    fn describe(&self, status: u32) -> Box<str> {
        let hint = if status == IBV_WC_RETRY_EXC_ERR { ": the peer or the path to it is down" } else { "" };
        format!("{} reported \"{}\"{hint}", self.name, sys::describe_status(status)).into()
    }

    #[cold]
    fn fail(&mut self, error: &VerbsError) -> Option<Completion> {
        let is_news = self.failure.replace(error.to_string()).is_none();
        is_news.then(|| Completion::PortFailed(error.to_string().into()))
    }
}

#[cold]
fn cause(error: VerbsError) -> Box<str> {
    error.to_string().into()
}

impl Wire for ReliableWire {
    /// A peer's own receive queue holds it weakly.
    type Channel = Arc<QueuePair>;
    type RingMemory = RingMemory;

    fn limits(&self) -> Limits {
        self.limits
    }

    #[inline]
    fn send_buffers(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        self.pools.buffers_mut()
    }

    fn post(&mut self, channel: &Self::Channel, chain: &[(Operation, Payload)]) -> Result<(), Box<str>> {
        let requests = chain.iter().map(|&(operation, payload)| {
            let entry = match payload {
                Payload::Empty => ibv_sge { addr: 0, length: 0, lkey: 0 },
                Payload::Inline(slot, len) | Payload::Buffer(slot, len) => self.pools.entry(slot, len),
                Payload::Pinned(from, len) => {
                    ibv_sge { addr: from.address, length: len as u32, lkey: from.key }
                }
            };
            Request { operation, entry, is_inline: matches!(payload, Payload::Inline(..)) }
        });
        // SAFETY: inline bytes lie in the pool.
        unsafe { channel.post(requests) }.map_err(cause)
    }

    #[inline(always)]
    fn post_inline(
        &mut self,
        channel: &Self::Channel,
        operation: Operation,
        bytes: &[u8],
    ) -> Result<(), Box<str>> {
        channel.post_inline(operation, bytes).map_err(cause)
    }

    #[inline]
    fn next_completion(&mut self) -> Option<Completion> {
        if let Err(error) = self.pools.repost() {
            return self.fail(&error);
        }
        loop {
            match self.batch.next(&self.completions) {
                Ok(Some(done)) => match self.interpret(done) {
                    None => {}
                    completion => return completion,
                },
                Ok(None) => return self.news.pop_front(),
                Err(error) => return self.fail(&error),
            }
        }
    }

    /// A wake-up that has been given and not taken ends the sleep just as well.
    fn arm(&mut self) {
        self.batch.look_again();
        if !std::mem::replace(&mut self.is_armed, true)
            && let Err(error) = self.completions.arm()
        {
            let failure = self.fail(&error);
            self.news.extend(failure);
        }
    }

    #[inline]
    fn received(&self, slot: Slot) -> &[u8] {
        self.pools.buffers().bytes(slot)
    }

    #[inline]
    fn recycle(&mut self, slot: Slot) {
        if self.peer_queues.is_some() { self.recycle_to_peer(slot) } else { self.pools.recycle(slot) }
    }

    fn open_ring(&mut self, words: usize) -> Option<(RingMemory, Remote)> {
        let mapping = SharedWords::new(words).ok()?;
        let bytes = mapping.words().as_ptr_range();
        let bytes = bytes.start.expose_provenance()..bytes.end.addr();
        // No completion follows these writes. A checksum passes once the bytes are right, which old ones may be by
        // chance; and the part that was still on its way could then land on top of the next lap.
        let registration =
            self.domain.register(bytes.clone(), Access::RemoteWrite, WriteOrder::Strict).ok()?;
        let start = Remote { address: bytes.start as u64, key: registration.remote_key() };
        Some((RingMemory { _registration: registration, mapping }, start))
    }

    fn close(&mut self, channel: Self::Channel, outstanding: usize) {
        let channel = Arc::into_inner(channel).expect("only its link holds a channel");
        let (number, peer) = (channel.number(), self.peers.remove(&channel.number()));
        self.news.retain(|news| !matches!(news, Completion::Failed(failed, _) if Some(*failed) == peer));
        self.peer_queues.iter_mut().for_each(|queues| queues.close(number));
        if !self.stopped.add(channel, outstanding, self.peer_queues.is_none()) {
            self.peer_queues.iter_mut().for_each(|queues| queues.vacate(number));
        }
    }
}
