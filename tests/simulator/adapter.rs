//! A rank's way into the fabric. It takes every liberty that `Transport` allows, and checks how it is used.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ferry::card::Card;
use ferry::memory::{Buffer, Lease};
use ferry::stats::Stats;
use ferry::transport::{Answer, Caller, Knock, MAX_APPEND, PeerId, Remote, Signal, Transport, Window};

use crate::fabric::{Exposure, Fabric, Phase, Write};

pub struct Adapter {
    rank: usize,
    fabric: Rc<RefCell<Fabric>>,
    /// The bytes that the engine was last given to fill in, and the end that they are for.
    appended: Vec<u8>,
    writing: usize,
    inbox: Vec<u8>,
    /// The end that the inbox was read at.
    reading: usize,
    clock: Cell<u64>,
}

impl Adapter {
    pub fn new(rank: usize, fabric: Rc<RefCell<Fabric>>) -> Self {
        Self {
            rank,
            fabric,
            appended: Vec::new(),
            writing: 0,
            inbox: Vec::new(),
            reading: 0,
            clock: Cell::new(0),
        }
    }

    /// Reports the marks in the inbox's first `len` bytes, which the engine has parsed.
    pub fn note_parsed(&mut self, len: usize) {
        let Fabric { ends, parsed, .. } = &mut *self.fabric.borrow_mut();
        if ends[self.reading].phase != Phase::Released {
            let sender = &mut ends[self.reading ^ 1];
            let position = sender.output.bytes_read - self.inbox.len() + len;
            parsed.extend(std::iter::from_fn(|| Some((sender.rank, sender.output.mark_within(position)?))));
        }
    }

    /// Hands the fabric the bytes that the engine has filled in.
    pub fn settle(&mut self) {
        if !self.appended.is_empty() {
            self.fabric.borrow_mut().append(self.writing, &self.appended);
            self.appended.clear();
        }
    }

    /// Runs something on a peer's end, if that is open.
    fn with_end<R>(&self, peer: PeerId, act: impl FnOnce(&mut Fabric, usize) -> Option<R>) -> Option<R> {
        let fabric = &mut *self.fabric.borrow_mut();
        let index = fabric.find(self.rank, peer).filter(|&index| fabric.ends[index].phase == Phase::Open)?;
        act(fabric, index)
    }
}

impl Fabric {
    /// Starts a chunk, if there is a credit and a buffer for it.
    fn begin_chunk(&mut self, index: usize, least: usize) -> Option<()> {
        let held: usize = self.ends_of(self.ends[index].rank).map(|end| end.output.buffers_held()).sum();
        let output = &mut self.ends[index].output;
        (held < self.plan.buffers && output.credits_used() < self.plan.credits).then(|| {
            output.staged.push_back(Vec::new());
            output.room = self.rng.usize(1..=self.plan.max_chunk).max(least);
        })
    }

    fn append(&mut self, index: usize, bytes: &[u8]) {
        let (from, to) = (self.ends[index].rank, self.ends[index ^ 1].rank);
        let output = &mut self.ends[index].output;
        output.room -= bytes.len();
        self.messages_begun[from][to] += output.append(bytes);
        self.motion += 1;
    }

    fn flush(&mut self, index: usize) -> bool {
        let output = &mut self.ends[index].output;
        output.room = 0;
        while output.flying.len() < self.plan.queue_depth
            && let Some(chunk) = output.staged.pop_front()
        {
            output.flying.extend(Some(chunk).filter(|chunk| !chunk.is_empty()));
            self.motion += 1;
        }
        output.staged.is_empty()
    }

    fn can_register(&mut self, index: usize) -> bool {
        self.ends[index].is_verbs && !self.chance(self.plan.refusal_share)
    }
}

impl Transport for Adapter {
    /// A card's port stands for its rank.
    fn dial(&mut self, peer: PeerId, card: Card, _: Caller) {
        let fabric = &mut *self.fabric.borrow_mut();
        assert_eq!(fabric.find(self.rank, peer), None, "an id was reused before its release");
        fabric.call(self.rank, peer, card.port.into());
    }

    /// Of two calls that cross, the lower rank's wins.
    fn answer(&mut self, Knock(index): Knock, answer: Answer) {
        let (fabric, index) = (&mut *self.fabric.borrow_mut(), index as usize);
        match answer {
            Answer::Later => fabric.motion += 1,
            Answer::Refuse => fabric.release(index),
            Answer::Admit(peer) => {
                if let Some(own) = fabric.find(self.rank, peer) {
                    if fabric.ends[own].phase != Phase::Calling || self.rank < fabric.ends[index ^ 1].rank {
                        return;
                    }
                    fabric.release(own);
                    fabric.calls_given_up += 1;
                }
                (fabric.ends[index].peer, fabric.ends[index].phase) = (Some(peer), Phase::Admitted);
                fabric.motion += 1;
            }
        }
    }

    fn release(&mut self, peer: PeerId) {
        let fabric = &mut *self.fabric.borrow_mut();
        fabric.release(fabric.find(self.rank, peer).expect("a connection was released twice"));
    }

    fn poll(&mut self) {
        let fabric = &mut *self.fabric.borrow_mut();
        let (count, first) = (fabric.ends.len(), fabric.rng.usize(..1000));
        for index in (0..count).map(|step| (first + step) % count) {
            if fabric.ends[index].rank != self.rank {
                continue;
            }
            let is_dry = fabric.has_run_dry(index);
            let is_readable = !fabric.ends[index ^ 1].output.arrived.is_empty() || fabric.chance(5);
            let (end, signals) = (&mut fabric.ends[index], &mut fabric.signals[self.rank]);
            match (end.phase, end.peer) {
                (Phase::Calling | Phase::Admitted | Phase::Open, Some(peer)) if is_dry => {
                    end.phase = Phase::Lost;
                    signals.push_back(Signal::Lost(peer, "the other end has gone".into()));
                    fabric.cut(index);
                }
                (Phase::Open, Some(peer)) if is_readable => signals.push_back(Signal::Readable(peer)),
                _ => {}
            }
        }
        // Callers come last, and only once: a background poll leaves its signals in the queue.
        fabric.signals[self.rank].retain(|signal| !matches!(signal, Signal::Knock(..)));
        for (index, [caller, callee]) in fabric.ends.as_chunks().0.iter().enumerate() {
            if callee.rank == self.rank && callee.phase == Phase::Knocking && !caller.is_cut {
                let caller = Caller::Rank { group: String::new(), rank: caller.rank as u32 };
                fabric.signals[self.rank]
                    .push_back(Signal::Knock(Knock(2 * index as u32 + 1), caller.into()));
            }
        }
    }

    fn next_signal(&mut self) -> Option<Signal> {
        self.fabric.borrow_mut().signals[self.rank].pop_front()
    }

    fn read(&mut self, peer: PeerId, direct: &mut [u8], _: usize) -> usize {
        assert!(self.inbox.is_empty(), "a read before the inbox was cleared");
        let mut bytes = std::mem::take(&mut self.inbox);
        let read = self.with_end(peer, |fabric, index| {
            fabric.ends[index ^ 1].output.read(fabric.rng.usize(1..=fabric.plan.max_read), &mut bytes);
            fabric.motion += bytes.len() as u64;
            if !bytes.is_empty() && fabric.chance(70) {
                fabric.signals[self.rank].push_back(Signal::Readable(peer));
            }
            let most = direct.len().min(bytes.len());
            Some((index, if fabric.chance(50) { most } else { fabric.rng.usize(..=most) }))
        });
        let Some((index, len)) = read else { return 0 };
        direct[..len].copy_from_slice(bytes.drain(..len).as_slice());
        (self.reading, self.inbox) = (index, bytes);
        len
    }

    fn inbox(&self) -> &[u8] {
        &self.inbox
    }

    fn clear_inbox(&mut self) {
        self.note_parsed(self.inbox.len());
        self.inbox.clear();
    }

    fn eager_limit(&self, peer: PeerId) -> Option<usize> {
        self.with_end(peer, |fabric, _| Some(fabric.plan.eager_limit))
    }

    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        assert!((1..=MAX_APPEND).contains(&least) && least <= most);
        self.settle();
        let (index, len) = self.with_end(peer, |fabric, index| {
            if fabric.ends[index].output.room < least {
                fabric.begin_chunk(index, least)?;
            }
            Some((index, fabric.ends[index].output.room.min(most)))
        })?;
        self.writing = index;
        self.appended.resize(len, 0);
        Some(&mut self.appended)
    }

    fn write(&mut self, peer: PeerId, bytes: &[u8]) -> Option<usize> {
        self.settle();
        self.with_end(peer, |fabric, index| {
            if fabric.ends[index].is_verbs || bytes.len() < fabric.plan.max_size / 8 {
                return None;
            } else if !fabric.flush(index) || fabric.begin_chunk(index, 1).is_none() {
                return Some(0);
            }
            let len = bytes.len().min(fabric.ends[index].output.room);
            fabric.append(index, &bytes[..len]);
            Some(len)
        })
    }

    fn flush(&mut self, peer: PeerId) -> bool {
        self.settle();
        self.with_end(peer, |fabric, index| Some(fabric.flush(index))) == Some(true)
    }

    fn output(&self, peer: PeerId) -> std::ops::Range<u64> {
        let output = self.with_end(peer, |fabric, index| {
            let unsettled = if self.writing == index { self.appended.len() } else { 0 };
            let unsent = fabric.ends[index].output.unsent();
            Some(unsent.start as u64..(unsent.end + unsettled) as u64)
        });
        output.unwrap_or(0..u64::MAX)
    }

    fn drain(&mut self, peer: PeerId) -> bool {
        let is_idle = |fabric: &mut Fabric, index: usize| {
            Some(fabric.ends[index].output.flying.is_empty() && fabric.ends[index].writes.is_empty())
        };
        self.flush(peer) && self.with_end(peer, is_idle) == Some(true)
    }

    fn expose(&mut self, peer: PeerId, buffer: &Buffer) -> Option<Window> {
        self.with_end(peer, |fabric, index| {
            let start = buffer.address().filter(|_| fabric.can_register(index))?;
            let len = buffer.len().min(fabric.rng.usize(1..=fabric.plan.max_window));
            let key =
                fabric.windows.insert(Exposure { rank: self.rank, peer, addresses: start..start + len });
            Some(Window {
                remote: Remote { address: start as u64, key: key as u32 },
                len,
                lease: Lease(key as u32),
            })
        })
    }

    fn conceal(&mut self, Lease(key): Lease) {
        let window = self.fabric.borrow_mut().windows.try_remove(key as usize);
        assert!(window.is_some_and(|window| window.rank == self.rank), "a lease was returned twice");
    }

    fn write_remote(&mut self, peer: PeerId, data: &Buffer, to: Remote, id: u32, slot: u16) -> bool {
        let started = self.with_end(peer, |fabric, index| {
            let start = data.address().filter(|_| fabric.can_register(index))?;
            let write =
                Write { source: start..start + data.len(), bytes: data.bytes()?.into(), to, id, slot };
            fabric.ends[index].writes.push_back(write);
            fabric.motion += 1;
            Some(())
        });
        started.is_some()
    }

    /// Mostly steady, so that bursts form, with a pause now and then.
    fn ticks(&self) -> u64 {
        self.clock.set(self.clock.get() + if self.fabric.borrow_mut().chance(3) { 100 } else { 1 });
        self.clock.get()
    }

    fn add_stats(&self, _: &mut Stats) {}
}
