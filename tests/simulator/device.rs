//! Made-up RDMA devices, in virtual time. They take every liberty that a real one may, and refuse what a real one would
//! get wrong.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Weak;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use ferry::memory::Slot;
use ferry::transport::PeerId;
use ferry::transport::link::{Completion, Operation, Parcel, Spot};
use slab::Slab;

use crate::cables::{Cables, Plug, State};
use crate::plan::Plan;
use crate::sockets::Sockets;

/// In ticks of virtual time: the longest that any one thing takes.
pub const MAX_DELAY: u64 = 20;
/// Marks the key of a ring. That of a region has its port above this many bits.
pub const RING_KEY: u32 = 1 << 31;
pub const KEY_BITS: u32 = 24;
const DATAGRAM_BUFFERS: u16 = 12;

/// The bytes of a request.
pub enum Source {
    Copied(Vec<u8>),
    /// Read only when the request is carried out.
    Buffer(Range<usize>),
    Region(Spot, usize),
}

struct Request {
    operation: Operation,
    source: Source,
}

/// One end of a channel.
struct QueuePair {
    plug: Plug,
    peer: PeerId,
    /// Once it is connected.
    other: Option<usize>,
    is_stopped: bool,
    queued: VecDeque<Request>,
    /// When the oldest request next moves, and how often it has found no path.
    due: u64,
    retries: u32,
    /// The words of a write into a ring that have yet to land, in any order.
    landing: Vec<(usize, u64)>,
    /// Carried out, and when each is acknowledged.
    unacknowledged: VecDeque<(u64, Request)>,
    /// Writes into a window, which may be acknowledged before they are in memory.
    unplaced: Vec<(usize, Vec<u8>)>,
    /// The ids that hold a place in the send queue: until a completion at or after them has been polled.
    occupied: VecDeque<u32>,
}

impl QueuePair {
    fn place(&mut self) {
        self.unplaced.drain(..).for_each(|(start, bytes)| store(start, &bytes));
    }
}

/// A write that had left when its sender stopped. It lands unless its receiver has stopped too.
struct Straggler {
    due: u64,
    receiver: usize,
    to: Spot,
    bytes: Vec<u8>,
}

/// A completion, with its queue pair and the bytes of a receive.
type Entry = (Option<usize>, Completion, Vec<u8>);

/// A rank's ports together.
#[derive(Default)]
struct Host {
    free_buffers: Vec<Slot>,
    free_datagrams: Vec<Slot>,
    /// By port. Nothing orders two.
    completions: Vec<VecDeque<Entry>>,
    /// The requests of closed queue pairs, and when they stop counting.
    closing: VecDeque<(u64, usize)>,
    /// Requests that could still complete.
    outstanding: usize,
    /// Until a completion is added.
    is_armed: bool,
    has_woken: bool,
}

impl Host {
    fn complete(&mut self, rail: u8, entry: Entry) {
        self.completions[usize::from(rail)].push_back(entry);
        self.has_woken |= std::mem::take(&mut self.is_armed);
    }
}

/// Pinned memory of the user's.
pub struct Pinned {
    pub rank: usize,
    /// A window is open to all.
    pub peer: Option<PeerId>,
    pub addresses: Range<usize>,
    pub is_exposed: bool,
}

pub struct Devices {
    plan: Plan,
    pub rng: Rng,
    now: u64,
    /// What the links are told of time. It stands still while all of them are settled.
    pub clock: Duration,
    pub is_settled: Vec<bool>,
    pub cables: Cables,
    pub sockets: Sockets,
    hosts: Vec<Host>,
    /// By number. None is used twice.
    queue_pairs: BTreeMap<usize, QueuePair>,
    made: usize,
    stragglers: Vec<Straggler>,
    /// By key.
    pub regions: Slab<Pinned>,
    pub rings: Vec<Weak<[AtomicU64]>>,
    pub motion: u64,
    pub tally: Vec<&'static str>,
}

impl Devices {
    pub fn new(plan: Plan, mut rng: Rng) -> Self {
        let host = |_| Host {
            free_buffers: (0..plan.receive_buffers as u16).map(Slot).collect(),
            free_datagrams: (0..DATAGRAM_BUFFERS * u16::from(plan.rails)).map(Slot).collect(),
            completions: (0..plan.rails).map(|_| VecDeque::new()).collect(),
            ..Host::default()
        };
        let (now, clock, queue_pairs, made, stragglers, regions, rings, motion, tally) = Default::default();
        Self {
            hosts: (0..plan.ranks).map(host).collect(),
            is_settled: vec![true; plan.ranks],
            cables: Cables::new(plan.clone(), rng.fork()),
            sockets: Sockets::new(plan.ranks),
            plan,
            rng,
            now,
            clock,
            queue_pairs,
            made,
            stragglers,
            regions,
            rings,
            motion,
            tally,
        }
    }

    pub fn create(&mut self, plug: Plug, peer: PeerId) -> usize {
        let (other, is_stopped, queued, due, retries, landing, unacknowledged, unplaced, occupied) =
            Default::default();
        self.made += 1;
        let new = QueuePair {
            plug,
            peer,
            other,
            is_stopped,
            queued,
            due,
            retries,
            landing,
            unacknowledged,
            unplaced,
            occupied,
        };
        self.queue_pairs.insert(self.made, new);
        assert!(
            self.queue_pairs.values().filter(|it| it.plug == plug).count() <= self.plan.bundles,
            "too many queue pairs"
        );
        self.made
    }

    fn get(&mut self, number: usize) -> &mut QueuePair {
        self.queue_pairs.get_mut(&number).expect("a closed channel was used")
    }

    pub fn connect(&mut self, number: usize, other: usize, mtu: u32) {
        assert!(mtu <= self.plan.path_mtu, "a channel would lose its full packets");
        self.get(number).other = Some(other);
    }

    pub fn stop(&mut self, number: usize) {
        let Some(mut it) = self.queue_pairs.remove(&number) else { return };
        for Request { operation, source } in &it.queued {
            if let (Some(to), false, Source::Region(..), Some(receiver)) =
                (operation.remote, operation.is_read, source, it.other)
            {
                let (due, bytes) = (self.now + self.rng.u64(..10 * MAX_DELAY), read(source, &self.regions));
                self.stragglers.push(Straggler { due, receiver, to, bytes });
            }
        }
        it.place();
        it.other.and_then(|other| self.queue_pairs.get_mut(&other)).into_iter().for_each(QueuePair::place);
        it.is_stopped = true;
        it.queued.clear();
        it.unacknowledged.clear();
        self.queue_pairs.insert(number, it);
    }

    fn fail(&mut self, number: usize) {
        self.stop(number);
        let QueuePair { plug: (rank, rail), peer, .. } = *self.get(number);
        self.hosts[rank].complete(
            rail,
            (Some(number), Completion::Failed(peer, "the retries ran out".into()), Vec::new()),
        );
        self.tally.push("failed channel");
        self.motion += 1;
    }

    pub fn close(&mut self, number: usize, outstanding: usize) {
        self.stop(number);
        let QueuePair { plug: (rank, rail), occupied, .. } =
            self.queue_pairs.remove(&number).expect("a channel was closed twice");
        assert_eq!(outstanding, occupied.len(), "the link has miscounted its requests");
        let host = &mut self.hosts[rank];
        host.completions[usize::from(rail)].retain(|(owner, completion, _)| {
            if let (Completion::Received(_, Parcel::Chunk(_, slot), _), true) =
                (completion, *owner == Some(number))
            {
                host.free_buffers.push(*slot);
            }
            *owner != Some(number)
        });
        host.closing.push_back((self.now + self.rng.u64(..MAX_DELAY), outstanding));
    }

    /// Its devices do nothing more.
    pub fn bury(&mut self, rank: usize) {
        (self.cables.is_dead[rank], self.is_settled[rank]) = (true, true);
        self.sockets.bury(rank);
        for queue_pair in self.queue_pairs.values_mut().filter(|it| it.plug.0 == rank) {
            queue_pair.is_stopped = true;
            queue_pair.queued.clear();
            queue_pair.unacknowledged.clear();
            queue_pair.unplaced.clear();
        }
    }

    pub fn set_port(&mut self, (rank, rail): Plug, state: State) {
        let was = std::mem::replace(&mut self.cables.states[rank][usize::from(rail)], state);
        if (was == State::Down) != (state == State::Down) {
            let news = Completion::Rail(rail, (state == State::Down).then(|| "it is down".into()));
            self.hosts[rank].complete(rail, (None, news, Vec::new()));
            self.motion += 1;
        }
    }

    /// Fails a channel, or fails or mends a port.
    pub fn upset(&mut self) {
        let live = self.queue_pairs.iter().filter(|(_, it)| !it.is_stopped && it.other.is_some());
        let live = Vec::from_iter(live.map(|(&number, _)| number));
        let plug = (self.rng.usize(..self.plan.ranks), self.rng.u8(..self.plan.rails));
        match (self.rng.u8(..8), self.rng.choice(live)) {
            (0..2, Some(number)) => self.fail(number),
            (2 | 3, _) => self.set_port(plug, State::Down),
            (4 | 5, _) => self.set_port(plug, State::Silent),
            _ => self.mend(),
        }
    }

    pub fn mend(&mut self) {
        for rank in 0..self.plan.ranks {
            (0..self.plan.rails).for_each(|rail| self.set_port((rank, rail), State::Up));
        }
    }

    pub fn send_datagram(&mut self, from: Plug, to: Plug, bytes: &[u8]) {
        self.cables.send(self.now, from, to, bytes, &mut self.tally);
        self.motion += 1;
    }

    pub fn post(&mut self, number: usize, operation: Operation, source: Source) {
        let queue_pair = self.queue_pairs.get_mut(&number).expect("a post on a closed channel");
        let host = &mut self.hosts[queue_pair.plug.0];
        queue_pair.occupied.push_back(operation.id);
        host.outstanding += 1;
        assert!(queue_pair.other.is_some(), "a post before the channel was connected");
        assert!(queue_pair.occupied.len() <= self.plan.queue_depth, "a send queue has overflowed");
        assert!(host.outstanding <= self.plan.budget, "the completion queue could overrun");
        match &source {
            Source::Copied(bytes) => assert!(bytes.len() <= self.plan.max_inline, "too much is inline"),
            Source::Region(from, len) => {
                assert!(*len <= self.plan.max_message, "a write is too long");
                assert_eq!(from.key >> KEY_BITS, u32::from(queue_pair.plug.1), "a key of another port's");
            }
            Source::Buffer(_) => {}
        }
        if queue_pair.queued.is_empty() {
            queue_pair.due = self.now + self.rng.u64(..MAX_DELAY);
        }
        if !queue_pair.is_stopped {
            queue_pair.queued.push_back(Request { operation, source });
        }
        self.motion += 1;
    }

    pub fn poll(&mut self, rank: usize) -> Option<(Completion, Vec<u8>)> {
        let host = &mut self.hosts[rank];
        let (rails, first) = (host.completions.len(), self.rng.usize(..12));
        let (owner, completion, bytes) =
            (first..first + rails).find_map(|rail| host.completions[rail % rails].pop_front())?;
        match completion {
            Completion::Done(_, _, id) => {
                let occupied = &mut self.queue_pairs.get_mut(&owner?)?.occupied;
                let count = 1 + occupied.iter().position(|&it| it == id).expect("it was posted");
                host.outstanding -= occupied.drain(..count).count();
            }
            Completion::Closed(requests) => host.outstanding -= requests,
            _ => {}
        }
        self.motion += 1;
        Some((completion, bytes))
    }

    pub fn arm(&mut self, rank: usize) {
        (self.hosts[rank].is_armed, self.hosts[rank].has_woken) = (true, false);
    }

    pub fn is_woken(&self, rank: usize) -> bool {
        self.hosts[rank].has_woken || self.sockets.has_news(rank)
    }

    pub fn recycle(&mut self, rank: usize, parcel: Parcel) {
        let (free, slot) = match parcel {
            Parcel::Chunk(_, slot) => (&mut self.hosts[rank].free_buffers, slot),
            Parcel::Datagram(_, slot) => (&mut self.hosts[rank].free_datagrams, slot),
            Parcel::Socket(_) => return,
        };
        assert!(!free.contains(&slot), "a receive buffer was recycled twice");
        free.push(slot);
        self.motion += 1;
    }

    pub fn has_all_buffers(&self, rank: usize) -> bool {
        let Host { free_buffers, free_datagrams, .. } = &self.hosts[rank];
        let all = (self.plan.receive_buffers, usize::from(DATAGRAM_BUFFERS * u16::from(self.plan.rails)));
        (free_buffers.len(), free_datagrams.len()) == all
    }

    /// Lets this much time pass, in which each queue pair takes a step if one is due.
    pub fn advance(&mut self, ticks: u64) {
        self.now += ticks;
        if self.is_settled.contains(&false) {
            self.clock += self.plan.tick * ticks as u32 / MAX_DELAY as u32;
            self.motion += 1;
        }
        for host in &mut self.hosts {
            while let Some(&(_, requests)) = host.closing.front().filter(|(due, _)| *due <= self.now) {
                host.closing.pop_front();
                host.complete(0, (None, Completion::Closed(requests), Vec::new()));
                self.motion += 1;
            }
        }
        while let Some(packet) = self.cables.next_arrival(self.now) {
            let (host, rail) = (&mut self.hosts[packet.to.0], packet.to.1);
            match host.free_datagrams.pop() {
                Some(slot) => host.complete(
                    rail,
                    (
                        None,
                        Completion::Packet(Parcel::Datagram(rail, slot), packet.bytes.len()),
                        packet.bytes,
                    ),
                ),
                None => self.tally.push("datagram with no buffer"),
            }
            self.motion += 1;
        }
        for Straggler { receiver, to, bytes, .. } in
            Vec::from_iter(self.stragglers.extract_if(.., |it| it.due <= self.now))
        {
            let receiver = self.queue_pairs.get(&receiver).filter(|it| !it.is_stopped);
            self.tally.push(if receiver.is_some() {
                "late write that lands"
            } else {
                "late write that is kept out"
            });
            receiver.into_iter().for_each(|it| store(self.check_region(it, to, bytes.len()), &bytes));
        }
        for number in Vec::from_iter(self.queue_pairs.keys().copied()) {
            let mut queue_pair = self.queue_pairs.remove(&number).expect("it was listed");
            let has_failed = !self.step(number, &mut queue_pair);
            self.queue_pairs.insert(number, queue_pair);
            if has_failed {
                self.fail(number);
            }
        }
    }

    /// False if its retries have run out. A write may then have landed all the same.
    fn step(&mut self, number: usize, sender: &mut QueuePair) -> bool {
        if !sender.unplaced.is_empty() && self.rng.u8(..16) == 0 {
            sender.place();
        }
        if sender.queued.is_empty() && sender.unacknowledged.is_empty() {
            return true;
        }
        let receiver = sender.other.and_then(|other| self.queue_pairs.get(&other));
        if !receiver.is_some_and(|it| {
            it.other == Some(number) && !it.is_stopped && self.cables.reaches(sender.plug, it.plug)
        }) {
            (sender.retries, self.motion) = (sender.retries + 1, self.motion + 1);
            return sender.retries <= self.plan.retries;
        }
        // Few steps fall in the middle of a transfer, where a failure matters most.
        let mut requests = sender.queued.iter().chain(sender.unacknowledged.iter().map(|(_, it)| it));
        if requests.any(|it| matches!(it.source, Source::Region(..)))
            && self.rng.u16(..300) < self.plan.upsets
        {
            return false;
        }
        sender.retries = 0;
        self.acknowledge(number, sender);
        if !sender.queued.is_empty() && sender.due <= self.now {
            self.carry_out(sender);
            sender.due = self.now + self.rng.u64(..MAX_DELAY / 4);
        }
        true
    }

    fn acknowledge(&mut self, number: usize, sender: &mut QueuePair) {
        let due = sender.unacknowledged.iter().take_while(|(due, _)| *due <= self.now).count();
        for (_, Request { operation, source }) in sender.unacknowledged.drain(..due) {
            // Later requests may pass a read.
            if let (Some(from), true, Some(into)) =
                (operation.remote, operation.is_read, addresses(&source, &self.regions))
            {
                store(into.start, &read(&Source::Region(from, into.len()), &self.regions));
                self.tally.push("read of a window");
            }
            let (rank, rail) = sender.plug;
            if operation.is_signalled {
                self.hosts[rank].complete(
                    rail,
                    (Some(number), Completion::Done(sender.peer, rail, operation.id), Vec::new()),
                );
            }
            self.motion += 1;
        }
    }

    fn carry_out(&mut self, sender: &mut QueuePair) {
        let number = sender.other.expect("it is connected");
        let QueuePair { plug: (rank, rail), peer, .. } = self.queue_pairs[&number];
        let Request { operation, source } = sender.queued.front().expect("there is a request");
        let (operation, bytes) = (*operation, read(source, &self.regions));
        // Any request but a plain write needs a receive buffer, although only a chunk fills it.
        if (operation.remote.is_none() || operation.immediate.is_some())
            && self.hosts[rank].free_buffers.is_empty()
        {
            return self.tally.push("receiver not ready");
        }
        self.motion += 1;
        let is_window = |to: Spot| {
            !bytes.is_empty() && to.key & RING_KEY == 0 && region(&self.regions, to).peer.is_none()
        };
        if operation.is_read || !operation.remote.is_some_and(is_window) {
            sender.place();
        }
        let completion = match (operation.remote, operation.immediate) {
            (None, None) => {
                let slot = self.hosts[rank].free_buffers.pop();
                slot.map(|slot| Completion::Received(peer, Parcel::Chunk(rail, slot), bytes.len()))
            }
            (None, Some(word)) => {
                self.tally.push("credit without a chunk");
                Some(Completion::Immediate(peer, rail, word))
            }
            (Some(_), word) if bytes.is_empty() => {
                self.tally.push(if word.is_some() { "notice about a ring" } else { "heartbeat" });
                word.map(|word| Completion::Immediate(peer, rail, word))
            }
            (Some(to), _) if to.key & RING_KEY != 0 => {
                if !self.write_ring(&mut sender.landing, to, &bytes) {
                    return;
                }
                None
            }
            (Some(to), None) if is_window(to) => {
                let start = self.check_region(&self.queue_pairs[&number], to, bytes.len());
                sender.unplaced.extend((!operation.is_read).then(|| (start, bytes.clone())));
                self.tally.extend((!operation.is_read).then_some("write into a window"));
                None
            }
            (Some(to), word) => {
                store(self.check_region(&self.queue_pairs[&number], to, bytes.len()), &bytes);
                self.tally.extend(word.filter(|word| word >> 16 > 1).map(|_| "stripe"));
                word.map(|word| Completion::Immediate(peer, rail, word))
            }
        };
        if let Some(completion) = completion {
            self.hosts[rank].complete(rail, (Some(number), completion, bytes));
        }
        let request = sender.queued.pop_front().expect("there is a request");
        let earliest = sender.unacknowledged.back().map_or(0, |&(due, _)| due);
        sender.unacknowledged.push_back((earliest.max(self.now + self.rng.u64(..MAX_DELAY)), request));
    }

    /// Lands some of a write's words. True if those were the last.
    fn write_ring(&mut self, landing: &mut Vec<(usize, u64)>, to: Spot, bytes: &[u8]) -> bool {
        let ring = self.rings[(to.key & !RING_KEY) as usize].upgrade().expect("a write into a freed ring");
        let (words, []) = bytes.as_chunks() else { panic!("a cell ends inside a word") };
        if landing.is_empty() {
            landing
                .extend((to.address as usize / 8..).zip(words.iter().map(|word| u64::from_ne_bytes(*word))));
            self.rng.shuffle(landing);
            self.tally.push("ring write");
        }
        let left = if self.rng.bool() { 0 } else { self.rng.usize(..landing.len()) };
        for (index, word) in landing.drain(left..) {
            ring[index].store(word, Ordering::Relaxed);
        }
        self.tally.extend((left > 0).then_some("torn ring write"));
        left == 0
    }

    fn check_region(&self, receiver: &QueuePair, to: Spot, len: usize) -> usize {
        let Pinned { rank, peer, is_exposed, .. } = *region(&self.regions, to);
        let is_its_own = (rank, to.key >> KEY_BITS) == (receiver.plug.0, receiver.plug.1.into());
        assert!(
            is_exposed && is_its_own && peer.is_none_or(|it| it == receiver.peer),
            "a request for another's region"
        );
        addresses(&Source::Region(to, len), &self.regions).expect("it is not inline").start
    }
}

fn region(regions: &Slab<Pinned>, spot: Spot) -> &Pinned {
    regions.get(spot.key as usize % (1 << KEY_BITS)).expect("a key of no region")
}

fn addresses(source: &Source, regions: &Slab<Pinned>) -> Option<Range<usize>> {
    match *source {
        Source::Copied(_) => None,
        Source::Buffer(ref addresses) => Some(addresses.clone()),
        Source::Region(spot, len) => {
            let (region, start) = (region(regions, spot), spot.address as usize);
            assert!(region.addresses.start <= start && start + len <= region.addresses.end);
            Some(start..start + len)
        }
    }
}

fn read(source: &Source, regions: &Slab<Pinned>) -> Vec<u8> {
    match (source, addresses(source, regions)) {
        (Source::Copied(bytes), _) => bytes.clone(),
        // SAFETY: the bytes lie in a pool, a window or a request's buffer, all of which last as long as the run.
        (_, it) => it.map_or(Vec::new(), |it| unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(it.start), it.len()).into()
        }),
    }
}

fn store(start: usize, bytes: &[u8]) {
    // SAFETY: as in `read`.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(start).copy_from(bytes.as_ptr(), bytes.len()) };
}
