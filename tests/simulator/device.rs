//! Made-up RDMA devices and the cables between them, in virtual time. They take every liberty that a real one may,
//! and refuse what a real one would get wrong.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Weak;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use ferry::memory::Slot;
use ferry::transport::link::chunk::Header;
use ferry::transport::link::{Completion, Operation};
use ferry::transport::{PeerId, Remote};
use slab::Slab;

use crate::plan::Plan;

/// In ticks of virtual time: the longest that any one thing takes, and the retries on a cut cable.
pub const MAX_DELAY: u64 = 20;
/// Marks the key of a ring, as opposed to a region's.
pub const RING_KEY: u32 = 1 << 31;

/// The bytes of a request.
pub enum Source {
    Copied(Vec<u8>),
    /// Read only when the request is carried out.
    Buffer(Range<usize>),
    Region(Remote, usize),
}

struct Request {
    operation: Operation,
    source: Source,
}

/// One end of a connection, under the same index as in the fabric.
struct QueuePair {
    rank: usize,
    peer: PeerId,
    is_broken: bool,
    queued: VecDeque<Request>,
    /// When the oldest request next moves.
    due: u64,
    /// The words of a write into a ring that have yet to land, in any order.
    landing: Vec<(usize, u64)>,
    /// Carried out, and when each is acknowledged.
    unacknowledged: VecDeque<(u64, Request)>,
    /// Writes into a window, which may be acknowledged before they are in memory.
    unplaced: Vec<(usize, Vec<u8>)>,
    /// The ids that hold a place in the send queue: until a completion at or after them has been polled.
    occupied: VecDeque<u32>,
    stream_bytes_posted: usize,
}

impl QueuePair {
    fn place(&mut self) {
        self.unplaced.drain(..).for_each(|(start, bytes)| store(start, &bytes));
    }
}

/// A completion, with the bytes of a receive.
type Entry = (Option<usize>, Completion, Vec<u8>);

#[derive(Default)]
struct Port {
    free_buffers: Vec<Slot>,
    completions: VecDeque<Entry>,
    /// The requests of closed queue pairs, and when they stop counting.
    closing: VecDeque<(u64, usize)>,
    /// Requests that could still complete.
    outstanding: usize,
    /// Until a completion is added.
    is_armed: bool,
    has_woken: bool,
}

impl Port {
    fn complete(&mut self, entry: Entry) {
        self.completions.push_back(entry);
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
    rng: Rng,
    now: u64,
    ports: Vec<Port>,
    queue_pairs: Vec<Option<QueuePair>>,
    /// By key.
    pub regions: Slab<Pinned>,
    pub rings: Vec<Weak<[AtomicU64]>>,
    pub motion: u64,
    pub tally: Vec<&'static str>,
}

impl Devices {
    pub fn new(plan: Plan, rng: Rng) -> Self {
        let port = |_| Port {
            free_buffers: (0..plan.receive_buffers as u16).map(Slot).collect(),
            ..Port::default()
        };
        let (queue_pairs, regions, rings, tally) = Default::default();
        Self {
            ports: (0..plan.ranks).map(port).collect(),
            plan,
            rng,
            now: 0,
            queue_pairs,
            regions,
            rings,
            motion: 0,
            tally,
        }
    }

    pub fn create(&mut self, index: usize, rank: usize, peer: PeerId) {
        self.queue_pairs.resize_with(self.queue_pairs.len().max((index | 1) + 1), || None);
        let (queued, landing, unacknowledged, unplaced, occupied) = Default::default();
        self.queue_pairs[index] = Some(QueuePair {
            rank,
            peer,
            is_broken: false,
            queued,
            due: 0,
            landing,
            unacknowledged,
            unplaced,
            occupied,
            stream_bytes_posted: 0,
        });
    }

    /// Nothing more gets through from this end, or to it.
    pub fn cut(&mut self, index: usize) {
        if let Some(Some(queue_pair)) = self.queue_pairs.get_mut(index) {
            queue_pair.is_broken = true;
        }
    }

    pub fn close(&mut self, index: usize, outstanding: usize) {
        let queue_pair = self.queue_pairs[index].take().expect("a channel was closed twice");
        assert_eq!(outstanding, queue_pair.occupied.len(), "the link has miscounted its requests");
        let port = &mut self.ports[queue_pair.rank];
        for (_, completion, _) in port.completions.iter().filter(|(owner, ..)| *owner == Some(index)) {
            port.free_buffers.extend(if let Completion::Received(_, slot, _) = completion {
                Some(*slot)
            } else {
                None
            });
        }
        port.completions.retain(|(owner, ..)| *owner != Some(index));
        port.closing.push_back((self.now + self.rng.u64(..MAX_DELAY), outstanding));
    }

    pub fn post(&mut self, index: usize, operation: Operation, source: Source) {
        let queue_pair = self.queue_pairs[index].as_mut().expect("a post on a closed channel");
        let port = &mut self.ports[queue_pair.rank];
        queue_pair.occupied.push_back(operation.id);
        port.outstanding += 1;
        assert!(queue_pair.occupied.len() <= self.plan.queue_depth, "a send queue has overflowed");
        assert!(port.outstanding <= self.plan.budget, "the completion queue could overrun");
        match &source {
            Source::Copied(bytes) => assert!(bytes.len() <= self.plan.max_inline, "too much is inline"),
            Source::Region(_, len) => assert!(*len <= self.plan.max_message, "a write is too long"),
            Source::Buffer(_) => {}
        }
        if operation.remote.is_none_or(|to| to.key & RING_KEY != 0)
            && let Some(word) = read(&source, &self.regions).first_chunk()
        {
            let header = Header::decode(u64::from_le_bytes(*word));
            queue_pair.stream_bytes_posted += if header.is_ring_offer { 0 } else { header.len };
        }
        if queue_pair.queued.is_empty() {
            queue_pair.due = self.now + self.rng.u64(..MAX_DELAY);
        }
        queue_pair.queued.push_back(Request { operation, source });
        self.motion += 1;
    }

    pub fn stream_bytes_posted(&self, index: usize) -> usize {
        self.queue_pairs[index].as_ref().map_or(0, |it| it.stream_bytes_posted)
    }

    pub fn poll(&mut self, rank: usize) -> Option<(Completion, Vec<u8>)> {
        let port = &mut self.ports[rank];
        let (owner, completion, bytes) = port.completions.pop_front()?;
        match completion {
            Completion::Done(_, id) => {
                let occupied = &mut self.queue_pairs[owner?].as_mut()?.occupied;
                let count = 1 + occupied.iter().position(|&it| it == id).expect("it was posted");
                port.outstanding -= occupied.drain(..count).count();
            }
            Completion::Closed(requests) => port.outstanding -= requests,
            _ => {}
        }
        self.motion += 1;
        Some((completion, bytes))
    }

    pub fn arm(&mut self, rank: usize) {
        (self.ports[rank].is_armed, self.ports[rank].has_woken) = (true, false);
    }

    pub fn is_woken(&self, rank: usize) -> bool {
        self.ports[rank].has_woken
    }

    pub fn recycle(&mut self, rank: usize, slot: Slot) {
        assert!(!self.ports[rank].free_buffers.contains(&slot), "a receive buffer was recycled twice");
        self.ports[rank].free_buffers.push(slot);
        self.motion += 1;
    }

    pub fn free_buffers(&self, rank: usize) -> usize {
        self.ports[rank].free_buffers.len()
    }

    /// Lets this much time pass, in which each queue pair takes a step if one is due.
    pub fn advance(&mut self, ticks: u64) {
        self.now += ticks;
        for port in &mut self.ports {
            while let Some(&(_, requests)) = port.closing.front().filter(|(due, _)| *due <= self.now) {
                port.closing.pop_front();
                port.complete((None, Completion::Closed(requests), Vec::new()));
                self.motion += 1;
            }
        }
        for index in 0..self.queue_pairs.len() {
            let Some(mut queue_pair) = self.queue_pairs[index].take() else { continue };
            self.acknowledge(index, &mut queue_pair);
            if !queue_pair.unplaced.is_empty() && !queue_pair.is_broken && self.rng.u8(..16) == 0 {
                queue_pair.place();
            }
            if !queue_pair.queued.is_empty() && queue_pair.due <= self.now {
                self.carry_out(index, &mut queue_pair);
                queue_pair.due = self.now + self.rng.u64(..MAX_DELAY / 4);
            }
            self.queue_pairs[index] = Some(queue_pair);
        }
    }

    fn acknowledge(&mut self, index: usize, sender: &mut QueuePair) {
        let due = sender.unacknowledged.iter().take_while(|(due, _)| *due <= self.now).count();
        for (_, Request { operation, source }) in sender.unacknowledged.drain(..due) {
            // Later requests may pass a read.
            if let Some(from) = operation.remote.filter(|_| operation.is_read) {
                let into = addresses(&source, &self.regions).expect("a read is never inline");
                store(into.start, &read(&Source::Region(from, into.len()), &self.regions));
                self.tally.push("read of a window");
            }
            let done = (Some(index), Completion::Done(sender.peer, operation.id), Vec::new());
            if operation.is_signalled {
                self.ports[sender.rank].complete(done);
            }
            self.motion += 1;
        }
    }

    fn carry_out(&mut self, index: usize, sender: &mut QueuePair) {
        let receiver = self.queue_pairs[index ^ 1].as_ref().filter(|it| !it.is_broken && !sender.is_broken);
        let Some(&QueuePair { rank, peer, .. }) = receiver else {
            // A write may fail, and yet have landed.
            sender.unacknowledged.clear();
            sender.queued.clear();
            sender.is_broken = true;
            let failure = Completion::Failed(sender.peer, "the retries ran out".into());
            self.ports[sender.rank].complete((Some(index), failure, Vec::new()));
            self.motion += 1;
            return;
        };
        let Request { operation, source } = sender.queued.front().expect("there is a request");
        let (operation, bytes) = (*operation, read(source, &self.regions));
        // Any request but a plain write needs a receive buffer, although only a chunk fills it.
        if (operation.remote.is_none() || operation.immediate.is_some())
            && self.ports[rank].free_buffers.is_empty()
        {
            return self.tally.push("receiver not ready");
        }
        self.motion += 1;
        let is_window = |to: Remote| self.regions.get(to.key as usize).is_some_and(|it| it.peer.is_none());
        if operation.is_read || !operation.remote.is_some_and(is_window) {
            sender.place();
        }
        let completion = match (operation.remote, operation.immediate) {
            (None, None) => {
                self.ports[rank].free_buffers.pop().map(|slot| Completion::Received(peer, slot, bytes.len()))
            }
            (None, Some(word)) => {
                self.tally.push("credit without a chunk");
                Some(Completion::SendImmediate(peer, word))
            }
            (Some(_), Some(word)) if bytes.is_empty() => {
                self.tally.push("notice about a ring");
                Some(Completion::WriteImmediate(peer, word))
            }
            (Some(to), _) if to.key & RING_KEY != 0 => {
                if !self.write_ring(&mut sender.landing, to, &bytes) {
                    return;
                }
                None
            }
            (Some(to), None) if is_window(to) => {
                let start = self.check_region(rank, None, to, bytes.len());
                sender.unplaced.extend((!operation.is_read).then(|| (start, bytes.clone())));
                self.tally.extend((!operation.is_read).then_some("write into a window"));
                None
            }
            (Some(to), word) => {
                store(self.check_region(rank, Some(peer), to, bytes.len()), &bytes);
                word.map(|word| Completion::WriteImmediate(peer, word))
            }
        };
        if let Some(completion) = completion {
            self.ports[rank].complete((Some(index ^ 1), completion, bytes));
        }
        let request = sender.queued.pop_front().expect("there is a request");
        let earliest = sender.unacknowledged.back().map_or(0, |&(due, _)| due);
        sender.unacknowledged.push_back((earliest.max(self.now + self.rng.u64(..MAX_DELAY)), request));
    }

    /// Lands some of a write's words. True if those were the last.
    fn write_ring(&mut self, landing: &mut Vec<(usize, u64)>, to: Remote, bytes: &[u8]) -> bool {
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

    fn check_region(&self, rank: usize, peer: Option<PeerId>, to: Remote, len: usize) -> usize {
        let region = self.regions.get(to.key as usize).expect("a request for no region");
        assert!(
            region.is_exposed && (region.rank, region.peer) == (rank, peer),
            "a request for another's region"
        );
        addresses(&Source::Region(to, len), &self.regions).expect("it is not inline").start
    }
}

fn addresses(source: &Source, regions: &Slab<Pinned>) -> Option<Range<usize>> {
    match *source {
        Source::Copied(_) => None,
        Source::Buffer(ref addresses) => Some(addresses.clone()),
        Source::Region(Remote { address, key }, len) => {
            let (region, start) = (regions.get(key as usize).expect("a key of no region"), address as usize);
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
