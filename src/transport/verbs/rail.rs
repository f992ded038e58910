//! A port in use: its queue pairs, all on one completion queue, and its alarms.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rdma_sys::ibv_sge;
use rdma_sys::ibv_wc_status::{IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS};
use rustc_hash::FxHashMap;

use super::address::{self, Path};
use super::datagrams::Datagrams;
use super::peer_queues::{self, PeerQueues};
use super::pools::{Pools, receive_slot};
use super::port::Port;
use super::queue_pair::{QueuePair, Request, Service};
use super::sizes::Sizes;
use super::stopped::Stopped;
use super::sys::{
    self, Alarm, Batch, CompletionQueue, Domain, Registration, VerbsError, WorkCompletion, WriteOrder,
};
use crate::card::PortAddress;
use crate::config::Settings;
use crate::memory::{Access, BufferPool, SharedWords, Slot, USUAL_ENTRIES};
use crate::transport::link::chunk::{BUFFER_LEN, CELL_LEN};
use crate::transport::link::{
    Body, ChannelAddress, Completion, Limits, Operation, Parcel, Payload, RailId, Spot,
};
use crate::transport::traits::PeerId;

const MAX_READ_DEPTH: i32 = 16;
const MAX_MESSAGE: u32 = 1 << 30;
const MAX_ALARMS: usize = 32;

/// The fields drop in this order: queue pairs first, then the memory that they could reach.
pub struct Rail {
    stopped: Stopped,
    pub datagrams: Datagrams,
    /// Set if there is no shared receive queue.
    peer_queues: Option<Box<PeerQueues>>,
    pub pools: Pools,
    completions: Arc<CompletionQueue>,
    pub domain: Arc<Domain>,
    batch: Batch,
    /// By the number of its queue pair, with whether that has been connected.
    peers: FxHashMap<u32, (PeerId, bool)>,
    /// From a request for a wake-up until that is taken.
    is_armed: bool,
    /// What the link layer has yet to hear, once the completion queue is empty.
    news: VecDeque<Completion>,

    id: RailId,
    /// As they were when it was last fit for use.
    pub port: Port,
    pub address: PortAddress,
    is_up: bool,
    /// The device, or a queue that all peers share, can be used no more.
    pub has_failed: bool,
    settings: Settings,
    pub limits: Limits,
    pub sizes: Sizes,
    /// Whether those are smaller than the settings ask, for want of memory.
    pub has_shrunk: bool,
    read_depth: u8,
}

pub struct Channel {
    /// A peer's own receive queue holds it weakly.
    pub(super) queue_pair: Arc<QueuePair>,
    pub(super) rail: RailId,
    route: usize,
    address: ChannelAddress,
}

impl Channel {
    #[inline(always)]
    pub fn post_inline(&self, operation: Operation, bytes: &[u8]) -> Result<(), Box<str>> {
        self.queue_pair.post_inline(operation, bytes).map_err(cause)
    }

    /// One that will not stop is destroyed when it is closed.
    pub fn stop(&self) {
        _ = self.queue_pair.stop();
    }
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

#[cold]
fn cause(error: VerbsError) -> Box<str> {
    error.to_string().into()
}

/// Setting up.
impl Rail {
    /// `before` are the ports that have been opened already, and `pin_limit` is this one's share of locked memory.
    /// Whatever was made before a step fails is dropped in reverse order.
    pub fn new(
        context: sys::Context,
        port: Port,
        before: &[Self],
        pin_limit: Option<usize>,
        settings: &Settings,
    ) -> sys::Result<Self> {
        sys::prepare_for_fork();
        let (domain, order) = (Domain::new(context)?, WriteOrder::for_buffers(settings));
        let device = domain.context().attributes()?;
        let wanted = Sizes::new(&device, settings);
        let max_inline = QueuePair::max_inline(Service::Reliable, &domain, wanted.depth, CELL_LEN)?;
        let datagram_inline = QueuePair::max_inline(Service::Datagram, &domain, wanted.depth, max_inline)?;
        let mut sizes = pin_limit.map_or(wanted, |limit| wanted.within(limit));
        // Real cards pin their queues as well as the pools, so all shrink until they fit the limit together.
        let (completions, pools, mut datagrams) = loop {
            let made = CompletionQueue::new(&domain, sizes.completions()).and_then(|completions| {
                let pools = Pools::new(&domain, &sizes, before.first().map(|it| &it.pools), settings)?;
                let datagrams = Datagrams::new(&domain, &completions, &sizes, datagram_inline, order)?;
                // A trial, so that a device that cannot make queue pairs is known now and not at the first send.
                QueuePair::new(Service::Reliable, &completions, pools.receives(), sizes.depth, max_inline)?;
                Ok((completions, pools, datagrams))
            });
            match made {
                Err(error) if error.is_out_of_memory() => sizes = sizes.halved().ok_or(error)?,
                made => break made?,
            }
        };
        log::debug!("{} takes {max_inline} bytes inline, and has {sizes:?}", port.name());
        datagrams.start(port.number, pkey_index(&port, settings))?;
        Ok(Self {
            address: PortAddress { queue_pair: datagrams.number(), ..address::of(&port, settings) },
            stopped: Stopped::default(),
            datagrams,
            peer_queues: sizes
                .peer_queues
                .map(|most| Box::new(PeerQueues::new(most, sizes.receive_depth, order))),
            pools,
            completions,
            domain,
            batch: Batch::default(),
            peers: FxHashMap::default(),
            is_armed: false,
            news: VecDeque::with_capacity(USUAL_ENTRIES),
            id: before.len() as RailId,
            port,
            is_up: true,
            has_failed: false,
            settings: settings.clone(),
            limits: Limits { depth: sizes.depth, budget: sizes.budget, max_inline },
            sizes,
            has_shrunk: sizes != wanted,
            read_depth: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(MAX_READ_DEPTH) as u8,
        })
    }

    /// The most chunks that a peer should have on their way here.
    pub fn max_credits(&self) -> usize {
        self.peer_queues.as_ref().map_or(usize::MAX, |queues| peer_queues::credits(queues.depth()))
    }

    pub fn max_channels(&self) -> usize {
        self.settings.queue_pairs.min(self.peer_queues.as_ref().map_or(usize::MAX, |queues| queues.most()))
    }

    pub fn path(&self, to: &PortAddress) -> Result<Path, String> {
        address::path(&self.address, to, &self.port, &self.settings)
    }

    /// Closed queue pairs count until they are destroyed.
    pub fn may_open_channel(&self) -> bool {
        self.is_up && self.peers.len() + self.stopped.len() < self.max_channels()
    }

    /// Whether closed queue pairs, which the device has yet to let go, take the last of the room.
    pub fn is_clogged(&self) -> bool {
        self.stopped.len() > 0 && self.peers.len() + self.stopped.len() >= self.max_channels()
    }

    pub fn open_channel(&mut self, peer: PeerId, route: usize) -> sys::Result<(Channel, ChannelAddress)> {
        let Limits { depth, max_inline, .. } = self.limits;
        let queue_pair =
            QueuePair::new(Service::Reliable, &self.completions, self.pools.receives(), depth, max_inline)?;
        if let Some(queues) = &mut self.peer_queues {
            queues.assign(queue_pair.number(), &self.domain, &self.pools)?;
        }
        self.peers.insert(queue_pair.number(), (peer, false));
        let address = ChannelAddress {
            queue_pair: queue_pair.number(),
            // A random start keeps stray packets of an earlier connection out of this one.
            psn: getrandom::u32().unwrap_or(0) & 0xff_ffff,
            read_depth: self.read_depth,
            max_message: self.port.max_message.min(MAX_MESSAGE),
        };
        Ok((Channel { queue_pair: Arc::new(queue_pair), rail: self.id, route, address }, address))
    }

    pub fn connect(
        &mut self,
        channel: &Channel,
        theirs: ChannelAddress,
        mtu: u32,
    ) -> Result<(), Option<String>> {
        let path = self.path(self.datagrams.handles.address(channel.route))?;
        let path = Path { mtu: mtu.min(path.mtu), ..path };
        log::debug!("connecting over {}: {path:?}", self.port.name());
        let connected =
            channel.queue_pair.connect(&path, [channel.address, theirs], &self.settings).and_then(|()| {
                self.peers
                    .entry(channel.address.queue_pair)
                    .and_modify(|(_, is_connected)| *is_connected = true);
                self.peer_queues
                    .as_mut()
                    .map_or(Ok(()), |queues| queues.start(&channel.queue_pair, &self.pools))
            });
        // On RoCE the kernel waits for ARP here, and for only a second.
        let is_late = |error: &VerbsError| error.source.kind() == std::io::ErrorKind::TimedOut;
        connected.map_err(|error| (!is_late(&error)).then(|| format!("{error} on {}", self.port.name())))
    }

    pub fn close(&mut self, channel: Channel, outstanding: usize) {
        let queue_pair = Arc::into_inner(channel.queue_pair).expect("only its link holds a channel");
        let number = queue_pair.number();
        let (peer, is_connected) = self.peers.remove(&number).expect("it was opened here");
        self.news.retain(|news| !matches!(news, Completion::Failed(failed, _) if *failed == peer));
        self.peer_queues.iter_mut().for_each(|queues| queues.close(number));
        if !self.stopped.add(
            queue_pair,
            outstanding,
            is_connected && self.peer_queues.is_none() && !self.has_failed,
        ) {
            self.peer_queues.iter_mut().for_each(|queues| queues.vacate(number));
        }
    }

    pub fn open_ring(&mut self, words: usize) -> Option<(RingMemory, Spot)> {
        let mapping = SharedWords::new(words).ok()?;
        let bytes = mapping.words().as_ptr_range();
        let bytes = bytes.start.expose_provenance()..bytes.end.addr();
        // No completion follows these writes. A checksum passes once the bytes are right, which old ones may be by
        // chance; and the part that was still on its way could then land on top of the next lap.
        let registration =
            self.domain.register(bytes.clone(), Access::RemoteWrite, WriteOrder::Strict).ok()?;
        let start = Spot { address: bytes.start as u64, key: registration.remote_key() };
        Some((RingMemory { _registration: registration, mapping }, start))
    }
}

fn pkey_index(port: &Port, settings: &Settings) -> u16 {
    port.partition(settings).map_or(0, |(index, _)| index)
}

/// Traffic.
impl Rail {
    /// False if there is no room for it yet. The body is in this port's send buffers, unless `buffers` are given.
    #[inline]
    pub fn send_datagram(
        &mut self,
        to: (usize, u32),
        header: &[u8],
        body: Body<'_>,
        buffers: Option<&BufferPool<BUFFER_LEN>>,
    ) -> bool {
        let Self { datagrams, address, port, settings, pools, .. } = self;
        let body = body.bytes(buffers.unwrap_or(pools.buffers()));
        let is_lost = !self.is_up || header.len() + body.len() > address.mtu as usize;
        is_lost
            || datagrams.send(to, [header, body], |peer| address::path(address, peer, port, settings).ok())
    }

    pub fn post(&mut self, channel: &Channel, chain: &[(Operation, Payload)]) -> Result<(), Box<str>> {
        let requests = chain.iter().map(|&(operation, payload)| {
            let entry = match payload {
                Payload::Empty => ibv_sge { addr: 0, length: 0, lkey: 0 },
                Payload::Inline(slot, len) | Payload::Buffer(slot, len) => self.pools.send_entry(slot, len),
                Payload::Pinned(from, len) => {
                    ibv_sge { addr: from.address, length: len as u32, lkey: from.key }
                }
                Payload::Scratch => self.datagrams.scratch(),
            };
            Request { operation, entry, is_inline: matches!(payload, Payload::Inline(..)) }
        });
        // SAFETY: inline bytes lie in the first port's pool, which outlives every port.
        unsafe { channel.queue_pair.post(requests) }.map_err(cause)
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        if !self.has_failed
            && let Err(error) = self.pools.repost()
        {
            self.fail(&error.to_string());
        }
        while !self.has_failed {
            match self.batch.next(&self.completions) {
                Ok(Some(done)) => match self.interpret(done) {
                    None => {}
                    completion => return completion,
                },
                Ok(None) => break,
                Err(error) => self.fail(&error.to_string()),
            }
        }
        self.news.pop_front()
    }

    /// `None` for a closed channel's.
    #[inline]
    fn interpret(&mut self, done: WorkCompletion) -> Option<Completion> {
        if Datagrams::owns(done.id) {
            let (slot, len) = self.datagrams.complete(done)?;
            return Some(Completion::Packet(Parcel::Datagram(self.id, slot), len));
        }
        let (peer, slot) = (self.peer_of(done.queue_pair), receive_slot(done.id));
        if let (Some(slot), Some(queues)) = (slot, &mut self.peer_queues) {
            queues.completed(slot, done.status != IBV_WC_SUCCESS);
        }
        if let (Some(peer), Some(slot), IBV_WC_SUCCESS, None) = (peer, slot, done.status, done.immediate) {
            return Some(Completion::Received(peer, Parcel::Chunk(self.id, slot), done.len));
        } else if let Some(slot) = slot {
            self.recycle(slot);
        }
        Some(match (done.status, done.immediate) {
            (IBV_WC_SUCCESS, None) => Completion::Done(peer?, self.id, done.id as u32),
            (IBV_WC_SUCCESS, Some(word)) => Completion::Immediate(peer?, self.id, word),
            (status, _) => Completion::Failed(peer?, self.describe(status)),
        })
    }

    #[inline]
    fn peer_of(&self, queue_pair: u32) -> Option<PeerId> {
        self.peers.get(&queue_pair).map(|&(peer, _)| peer)
    }

    #[cold]
    fn describe(&self, status: u32) -> Box<str> {
        let hint = if status == IBV_WC_RETRY_EXC_ERR { ": the peer or the path to it is down" } else { "" };
        format!("{} reported \"{}\"{hint}", self.port.name(), sys::describe_status(status)).into()
    }

    /// For a channel's buffer.
    #[inline]
    pub fn recycle(&mut self, slot: Slot) {
        if self.peer_queues.is_some() { self.recycle_to_peer(slot) } else { self.pools.recycle(slot) }
    }

    #[inline(never)]
    fn recycle_to_peer(&mut self, slot: Slot) {
        if let Some(queues) = &mut self.peer_queues
            && let Err((number, error)) = queues.recycle(slot, &self.pools)
        {
            self.news.extend(self.peer_of(number).map(|peer| Completion::Failed(peer, cause(error))));
        }
    }

    pub fn look_again(&mut self) {
        self.batch.look_again();
    }

    /// A wake-up that has been given and not taken ends the sleep just as well.
    pub fn arm(&mut self) {
        self.look_again();
        if !self.has_failed
            && !std::mem::replace(&mut self.is_armed, true)
            && let Err(error) = self.completions.arm()
        {
            self.fail(&error.to_string());
        }
    }

    /// These become readable when there is something for [`Self::handle_alarms`] and [`Self::take_wakeup`].
    pub fn descriptors(&self) -> std::io::Result<[BorrowedFd<'_>; 2]> {
        Ok([self.domain.context().alarms().map_err(|error| error.source)?, self.completions.wakeups()])
    }

    pub fn take_wakeup(&mut self) {
        self.is_armed &= !self.completions.take_wakeup();
    }
}

/// Changes and faults.
impl Rail {
    /// Says whether [`Self::clear_up`] has work, before and after which every completion must be taken.
    pub fn tick(&mut self, now: Duration) -> bool {
        self.datagrams.tick();
        self.stopped.tick(now) || (self.is_up && self.datagrams.is_broken())
    }

    pub fn clear_up(&mut self, now: Duration) {
        self.stopped.destroy_due(now, |number, outstanding| {
            self.peer_queues.iter_mut().zip(number).for_each(|(queues, number)| queues.vacate(number));
            self.news.push_back(Completion::Closed(outstanding));
        });
        if self.is_up
            && self.datagrams.is_broken()
            && let Err(error) =
                self.datagrams.restart(self.port.number, pkey_index(&self.port, &self.settings))
        {
            // The device still works, so its other queue pairs' last completions must be taken.
            self.report(Some(format!("its datagram queue pair cannot be restarted: {error}")));
        }
    }

    pub fn handle_alarms(&mut self) {
        let mut has_changed = false;
        for _ in 0..MAX_ALARMS {
            match self.domain.context().next_alarm() {
                None => break,
                Some(Alarm::PortChanged(number)) => has_changed |= number == self.port.number,
                Some(Alarm::Device(what)) => self.fail(what),
                Some(Alarm::QueuePair { number, .. }) if number == self.datagrams.number() => {
                    self.datagrams.mark_broken()
                }
                Some(Alarm::QueuePair { number, what }) => {
                    let cause = format!("the queue pair on {} had {what}", self.port.name());
                    self.news.extend(self.peer_of(number).map(|peer| Completion::Failed(peer, cause.into())));
                }
                Some(Alarm::Flushed(number)) => self.stopped.mark_flushed(number),
                Some(Alarm::Harmless) => {}
            }
        }
        if has_changed && !self.has_failed {
            self.read_port();
        }
    }

    /// An alarm may be hours old, so only this says how the port is now.
    fn read_port(&mut self) {
        let mut port = self.port.clone();
        let read = port.refresh(self.domain.context());
        let obstacle = read.map_or_else(|error| Some(error.to_string()), |()| port.obstacle(&self.settings));
        if obstacle.is_none() {
            let address =
                PortAddress { queue_pair: self.address.queue_pair, ..address::of(&port, &self.settings) };
            if (&address, &port.pkeys) != (&self.address, &self.port.pkeys) {
                self.datagrams.handles.forget_all();
            }
            // The queue pair holds nothing else of the port's.
            if port.partition(&self.settings) != self.port.partition(&self.settings) {
                self.datagrams.mark_broken();
            }
            (self.port, self.address) = (port, address);
        }
        self.report(obstacle);
    }

    fn report(&mut self, fault: Option<String>) {
        if std::mem::replace(&mut self.is_up, fault.is_none()) != self.is_up {
            self.news.push_back(Completion::Rail(self.id, fault.map(Into::into)));
        }
    }

    #[cold]
    fn fail(&mut self, what: &str) {
        self.has_failed = true;
        self.report(Some(format!("its device failed: {what}")));
    }
}
