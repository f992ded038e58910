//! A rank's transport: the real link layer over a made-up wire and the real mailboxes, beside made-up sockets that
//! take every liberty that `Transport` allows. It checks how it is used.

use std::cell::{Cell, RefCell};
use std::num::NonZeroU64;
use std::ops::Range;
use std::rc::Rc;

use ferry::card::Card;
use ferry::memory::{Lease, ReceiveBuffer, SendBuffer, Span};
use ferry::stats::Stats;
use ferry::transport::link::{Links, Write};
use ferry::transport::mailbox::Mailboxes;
use ferry::transport::*;

use crate::device::{Devices, KEY_BITS, Pinned};
use crate::fabric::{Carrier, End, Fabric, Phase};
use crate::plan::Plan;
use crate::segment::MadeUpSegment;
use crate::station::Station;
use crate::wire::MadeUpWire;

pub struct Adapter {
    rank: usize,
    fabric: Rc<RefCell<Fabric>>,
    devices: Rc<RefCell<Devices>>,
    plan: Plan,
    station: Station,
    /// The links that the engine has heard are open.
    open_links: Vec<PeerId>,
    mailboxes: Mailboxes<MadeUpSegment>,
    /// Whether it has gone to sleep, and done nothing since.
    has_slept: bool,
    /// The room that the engine was last given to fill in, and the end that it is for.
    appended: Option<(*const [u8], usize)>,
    socket_room: Vec<u8>,
    inbox: Vec<u8>,
    /// The end that the inbox was read at.
    reading: usize,
    clock: Cell<u64>,
    window_key: Option<usize>,
}

impl Adapter {
    pub fn new(rank: usize, fabric: Rc<RefCell<Fabric>>) -> Self {
        let (plan, devices) = (fabric.borrow().plan.clone(), Rc::clone(&fabric.borrow().devices));
        let station = Station::new(rank, &devices, &plan);
        let mailboxes = Mailboxes::new(fabric.borrow().segments[rank].clone(), plan.layout);
        let (has_slept, appended, socket_room, inbox, reading, clock, window_key) = Default::default();
        Self {
            rank,
            fabric,
            devices,
            plan,
            station,
            open_links: Vec::new(),
            mailboxes,
            has_slept,
            appended,
            socket_room,
            inbox,
            reading,
            clock,
            window_key,
        }
    }

    pub fn links(&mut self) -> &mut Links<MadeUpWire> {
        &mut self.station.links
    }

    pub fn mailboxes(&mut self) -> &mut Mailboxes<MadeUpSegment> {
        &mut self.mailboxes
    }

    /// Unless a neighbour wakes it, the next poll must find no mail.
    pub fn prepare_to_sleep(&mut self) -> Repose {
        let repose = self.with_links(Links::prepare_to_sleep);
        self.has_slept = self.mailboxes.prepare_to_sleep();
        let fabric = self.fabric.borrow();
        fabric.segments[self.rank].is_asleep.set(self.has_slept);
        if self.has_slept && fabric.signals[self.rank].is_empty() { repose } else { Repose::None }
    }

    /// Whether a sleep would have ended by now. Any socket that may have news ends it.
    pub fn is_woken(&self) -> bool {
        let fabric = self.fabric.borrow();
        let has_socket_news = |(index, end): (usize, &End)| {
            let is_quiet = end.phase == Phase::Open
                && end.carrier != Carrier::Socket
                && !fabric.ends[index ^ 1].is_cut
                && !end.peer.is_some_and(|it| self.station.links.is_calling(it));
            end.rank == self.rank && end.phase != Phase::Released && !is_quiet
        };
        !fabric.segments[self.rank].is_asleep.get()
            || self.devices.borrow().is_woken(self.rank)
            || self.station.is_due()
            || !fabric.signals[self.rank].is_empty()
            || fabric.ends.iter().enumerate().any(has_socket_news)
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

    /// Reports the marks of the one message that the engine has taken from the inbox, if more is left there.
    pub fn note_message_taken(&mut self) {
        let Fabric { ends, parsed, .. } = &mut *self.fabric.borrow_mut();
        if !self.inbox.is_empty() {
            let sender = &mut ends[self.reading ^ 1];
            let marks =
                [(); 2].map(|()| sender.output.mark_within(sender.output.bytes_read).expect("it was whole"));
            parsed.extend(marks.map(|mark| (sender.rank, mark)));
        }
    }

    /// Hands the fabric the bytes that the engine has filled in.
    pub fn settle(&mut self) {
        self.has_slept = false;
        if let Some((room, index)) = self.appended.take() {
            // SAFETY: the room is in a pool, a segment or `socket_room`, and nothing has used it since.
            self.fabric.borrow_mut().append(index, unsafe { &*room });
        }
    }

    /// The end of a peer whose link is open.
    fn link_end(&self, peer: PeerId) -> Option<usize> {
        self.with_end(peer, |fabric, index| (fabric.ends[index].carrier == Carrier::Link).then_some(index))
    }

    fn mailbox_end(&self, peer: PeerId) -> Option<usize> {
        self.with_end(peer, |fabric, index| fabric.ends[index].flushed.map(|_| index))
    }

    fn may_copy_once(&self, peer: PeerId) -> bool {
        let is_allowed = self.with_end(peer, |fabric, index| {
            let is_dead = fabric.is_dead[fabric.ends[index ^ 1].rank];
            Some(
                fabric.ends[index].carrier == Carrier::Mailbox
                    && !is_dead
                    && !fabric.chance(self.plan.refusal_share),
            )
        });
        is_allowed == Some(true)
    }

    fn note_flushed(&mut self, index: usize) {
        let end = &mut self.fabric.borrow_mut().ends[index];
        end.flushed = Some(end.output.unsent().end);
    }

    fn poll_mailboxes(&mut self, has_slept: bool) {
        let fabric = &mut *self.fabric.borrow_mut();
        if fabric.chance(20) {
            self.mailboxes.tick();
        }
        let signals = &mut fabric.signals[self.rank];
        let before = signals.len();
        self.mailboxes.poll(signals);
        if has_slept {
            let is_woken = !fabric.segments[self.rank].is_asleep.get();
            assert!(is_woken || signals.len() == before, "a rank slept through its mail");
            self.devices.borrow_mut().tally.push(if is_woken {
                "sleep that is woken"
            } else {
                "sleep that nothing ends"
            });
        }
    }

    /// For bytes that a link or a mailbox has put in its own inbox.
    fn note_read(&mut self, index: usize, bytes: Vec<u8>) -> usize {
        let fabric = &mut *self.fabric.borrow_mut();
        fabric.ends[index ^ 1].output.bytes_read += bytes.len();
        fabric.motion += bytes.len() as u64;
        (self.reading, self.inbox) = (index, bytes);
        0
    }

    fn with_links<R>(&mut self, act: impl FnOnce(&mut Links<MadeUpWire>, &mut Signals) -> R) -> R {
        self.settle();
        let result = act(&mut self.station.links, &mut self.fabric.borrow_mut().signals[self.rank]);
        self.note_links();
        result
    }

    fn note_links(&mut self) {
        self.station.note_state();
        for end in self.fabric.borrow_mut().ends.iter_mut().filter(|end| end.rank == self.rank) {
            end.sent = end
                .peer
                .and_then(|peer| self.station.links.wire().taps.get(&peer.0))
                .map_or(0, |tap| tap.bytes);
        }
    }

    fn keys(&self, region: usize) -> Keys {
        let key =
            |rail| if rail < self.plan.rails.into() { (rail << KEY_BITS | region) as u32 } else { u32::MAX };
        Keys(std::array::from_fn(key))
    }

    /// Gives an end its link or its slot. Both ends have one before either opens.
    fn equip(&mut self, peer: PeerId) {
        let fabric = &mut *self.fabric.borrow_mut();
        let Some(index) = fabric.find(self.rank, peer) else { return };
        match fabric.ends[index].carrier {
            Carrier::Socket => {}
            Carrier::Link => {
                let card = self.devices.borrow().cables.card(fabric.ends[index ^ 1].rank);
                match &fabric.ends[index ^ 1].greeting {
                    Some(theirs) => self.station.admit(peer, theirs),
                    None if self.station.links.dial(peer, &card, Caller::Port { tag: 0 }).is_ok() => {}
                    None => {
                        return [index, index ^ 1]
                            .into_iter()
                            .for_each(|it| fabric.ends[it].carrier = Carrier::Socket);
                    }
                }
                fabric.ends[index].greeting = Some(self.station.links.greeting(peer));
            }
            Carrier::Mailbox => match self.mailboxes.reserve() {
                Some(slot) => fabric.ends[index].slot = slot,
                None => {
                    [index, index ^ 1].into_iter().for_each(|it| fabric.ends[it].carrier = Carrier::Socket)
                }
            },
        }
    }

    fn open(&mut self, peer: PeerId) {
        self.open_links.extend(self.station.links.knows(peer).then_some(peer));
        let fabric = &mut *self.fabric.borrow_mut();
        if let Some(index) =
            fabric.find(self.rank, peer).filter(|&it| fabric.ends[it].carrier == Carrier::Mailbox)
        {
            let (ours, theirs) = (&fabric.ends[index], &fabric.ends[index ^ 1]);
            self.mailboxes.add(
                peer,
                ours.slot,
                fabric.segments[theirs.rank].clone(),
                self.plan.layout,
                theirs.slot,
            );
            fabric.ends[index].flushed = Some(0);
            fabric.motion += 1;
        }
    }

    fn register(
        &mut self,
        peer: PeerId,
        address: Option<usize>,
        len: usize,
        is_exposed: bool,
    ) -> Option<Region> {
        let start = address.filter(|_| {
            self.station.links.has_bundle(peer) && !self.fabric.borrow_mut().chance(self.plan.refusal_share)
        })?;
        let pinned = Pinned { rank: self.rank, peer: Some(peer), addresses: start..start + len, is_exposed };
        let key = self.devices.borrow_mut().regions.insert(pinned);
        Some(Region {
            start: Remote { address: start as u64, keys: self.keys(key) },
            len,
            lease: Lease(key as u32),
        })
    }

    /// Runs something on a peer's end, if that is open.
    fn with_end<R>(&self, peer: PeerId, act: impl FnOnce(&mut Fabric, usize) -> Option<R>) -> Option<R> {
        let fabric = &mut *self.fabric.borrow_mut();
        let is_open = |end: &End| match end.carrier {
            Carrier::Link => self.open_links.contains(&peer),
            carrier => end.phase == Phase::Open && (carrier == Carrier::Socket || end.flushed.is_some()),
        };
        let index = fabric.find(self.rank, peer).filter(|&index| is_open(&fabric.ends[index]))?;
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
        let End { output, carrier, .. } = &mut self.ends[index];
        if *carrier == Carrier::Socket {
            output.room -= bytes.len();
            output.staged.back_mut().expect("a chunk has been begun").extend_from_slice(bytes);
        }
        self.messages_begun[from][to] += output.tap(bytes);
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
}

impl Transport for Adapter {
    /// A card's port stands for its rank.
    fn dial(&mut self, peer: PeerId, card: Card, _: Caller) {
        assert_eq!(self.fabric.borrow().find(self.rank, peer), None, "an id was reused before its release");
        self.fabric.borrow_mut().call(self.rank, peer, card.port.into());
        self.equip(peer);
    }

    /// Of two calls that cross, the lower rank's wins.
    fn answer(&mut self, CallId(index): CallId, answer: Answer) {
        let (mut fabric, index) = (self.fabric.borrow_mut(), index as usize);
        match answer {
            Answer::Later => fabric.motion += 1,
            Answer::Wait => {}
            Answer::Refuse => fabric.release(index),
            Answer::Admit(peer) => {
                if let Some(own) = fabric.find(self.rank, peer) {
                    if fabric.ends[own].phase != Phase::Calling || self.rank < fabric.ends[index ^ 1].rank {
                        return;
                    }
                    self.station.release(peer);
                    fabric.release(own);
                    fabric.calls_given_up += 1;
                }
                (fabric.ends[index].peer, fabric.ends[index].phase) = (Some(peer), Phase::Admitted);
                fabric.motion += 1;
                drop(fabric);
                self.equip(peer);
            }
        }
    }

    fn release(&mut self, peer: PeerId) {
        self.settle();
        self.station.release(peer);
        self.open_links.retain(|&other| other != peer);
        self.mailboxes.release(peer);
        let fabric = &mut *self.fabric.borrow_mut();
        fabric.release(fabric.find(self.rank, peer).expect("a connection was released twice"));
    }

    fn poll(&mut self, _: Look) {
        let has_slept = self.has_slept;
        self.settle();
        self.station.poll(&mut self.fabric.borrow_mut().signals[self.rank]);
        self.note_links();
        self.poll_mailboxes(has_slept);
        let fabric = &mut *self.fabric.borrow_mut();
        let (count, first) = (fabric.ends.len(), fabric.rng.usize(..1000));
        for index in (0..count).map(|step| (first + step) % count) {
            if fabric.ends[index].rank != self.rank {
                continue;
            }
            let is_dry = fabric.has_run_dry(index);
            let is_readable = !fabric.ends[index ^ 1].output.arrived.is_empty() || fabric.chance(5);
            let theirs = fabric.ends[index ^ 1].greeting.clone();
            let (end, signals) = (&mut fabric.ends[index], &mut fabric.signals[self.rank]);
            match (end.phase, end.peer) {
                (Phase::Open, Some(peer)) if self.station.links.is_calling(peer) => {
                    self.station.admit(peer, &theirs.expect("it has been admitted"))
                }
                // As a call to its listener, or the socket beside a mailbox, shows it.
                (_, Some(peer)) if end.carrier == Carrier::Link && is_dry => {
                    self.station.links.hang_up(peer, "the other end has gone".into(), signals);
                    self.station.note_state();
                    fabric.cut(index);
                }
                (Phase::Open, Some(peer)) if end.flushed.is_some() && is_dry => {
                    self.mailboxes.hang_up(peer, "the other end has gone".into(), signals);
                }
                (Phase::Open, _) if end.carrier != Carrier::Socket => {}
                (Phase::Calling | Phase::Admitted | Phase::Open, Some(peer)) if is_dry => {
                    end.phase = Phase::Lost;
                    signals.push_back(Signal::Lost(peer, "the other end has gone".into()));
                    fabric.cut(index);
                }
                (Phase::Open, Some(peer)) if is_readable => signals.push_back(Signal::Readable(peer)),
                _ => {}
            }
        }
        // Callers come last, and only once: a blocked round leaves its signals in the queue.
        fabric.signals[self.rank].retain(|signal| !matches!(signal, Signal::Call(..)));
        for (index, [caller, callee]) in fabric.ends.as_chunks().0.iter().enumerate() {
            if callee.rank == self.rank && callee.phase == Phase::Ringing && !caller.is_cut {
                let caller = Caller::Rank { group: String::new(), rank: caller.rank as u32 };
                fabric.signals[self.rank]
                    .push_back(Signal::Call(CallId(2 * index as u32 + 1), caller.into()));
            }
        }
    }

    fn next_signal(&mut self) -> Option<Signal> {
        let signal = self.fabric.borrow_mut().signals[self.rank].pop_front()?;
        if let Signal::Opened(peer) = signal {
            self.open(peer);
        }
        self.devices.borrow_mut().tally.extend(match signal {
            Signal::Unwritten { .. } => Some("write that is streamed instead"),
            Signal::Unreached { .. } => Some("reach that is done again"),
            _ => None,
        });
        Some(signal)
    }

    fn claim_input(&mut self, peer: PeerId) -> bool {
        let is_open = self.with_end(peer, |_, _| Some(())).is_some();
        is_open && claim_readable(&mut self.fabric.borrow_mut().signals[self.rank], peer)
    }

    fn read(&mut self, peer: PeerId, direct: &mut [u8], _: usize) -> usize {
        assert!(self.inbox.is_empty(), "a read before the inbox was cleared");
        if let Some(index) = self.link_end(peer) {
            self.with_links(|links, signals| links.read(peer, signals));
            return self.note_read(index, self.station.links.inbox().into());
        } else if let Some(index) = self.mailbox_end(peer) {
            self.settle();
            self.mailboxes.read(peer, &mut self.fabric.borrow_mut().signals[self.rank]);
            return self.note_read(index, self.mailboxes.inbox().into());
        }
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
        let current = self.mailboxes.inbox();
        assert!(current.is_empty() || current == self.inbox, "a buffer was reused while it was being read");
        self.inbox.clear();
        self.station.links.clear_inbox();
        self.mailboxes.clear_inbox();
    }

    fn terms(&self, peer: PeerId) -> Option<Terms> {
        let carrier = self.with_end(peer, |fabric, index| Some(fabric.ends[index].carrier))?;
        Some(Terms {
            eager_limit: self.plan.eager_limit,
            is_shared_memory: carrier == Carrier::Mailbox,
            checkpoint_interval: (carrier == Carrier::Socket).then_some(self.plan.checkpoint_interval),
        })
    }

    fn send_short(&mut self, peer: PeerId, header: &[u8; HEADER_LEN], body: &[u8]) -> Short {
        self.settle();
        let (index, short) = match (self.link_end(peer), self.mailbox_end(peer)) {
            (Some(index), _) => (index, self.with_links(|links, _| links.send_short(peer, header, body))),
            (_, Some(index)) => (index, self.mailboxes.send_short(peer, header, body)),
            _ => return Short::Refused,
        };
        if short != Short::Refused {
            self.fabric.borrow_mut().append(index, &[header, body].concat());
            self.mailbox_end(peer).inspect(|&index| self.note_flushed(index));
        }
        short
    }

    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        assert!((1..=MAX_APPEND).contains(&least) && least <= most);
        self.settle();
        if let Some(index) = self.link_end(peer) {
            let room =
                self.with_links(|links, _| links.append(peer, least, most).map(|room| &raw mut *room))?;
            self.appended = Some((room.cast_const(), index));
            // SAFETY: the room is in the pool, which nothing else uses before the next call.
            return Some(unsafe { &mut *room });
        } else if let Some(index) = self.mailbox_end(peer) {
            let room = self.mailboxes.append(peer, least, most)?;
            assert!((least..=most).contains(&room.len()));
            self.appended = Some((&raw const *room, index));
            return Some(room);
        }
        let (index, len) = self.with_end(peer, |fabric, index| {
            if fabric.ends[index].output.room < least {
                fabric.begin_chunk(index, least)?;
            }
            Some((index, fabric.ends[index].output.room.min(most)))
        })?;
        self.socket_room.resize(len, 0);
        self.appended = Some((&raw const *self.socket_room, index));
        Some(&mut self.socket_room)
    }

    fn write(&mut self, peer: PeerId, bytes: &[u8]) -> Option<usize> {
        self.settle();
        self.with_end(peer, |fabric, index| {
            if fabric.ends[index].carrier != Carrier::Socket || bytes.len() < fabric.plan.max_size / 8 {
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
        if let Some(index) = self.mailbox_end(peer) {
            self.note_flushed(index);
            return self.mailboxes.flush(peer);
        }
        match self.link_end(peer) {
            Some(_) => self.with_links(|links, _| links.flush(peer)),
            None => self.with_end(peer, |fabric, index| Some(fabric.flush(index))) == Some(true),
        }
    }

    fn output(&self, peer: PeerId) -> Range<u64> {
        let output = self.with_end(peer, |fabric, index| {
            let unsettled = self.appended.filter(|&(_, end)| end == index).map_or(0, |(room, _)| room.len());
            let End { output, carrier, .. } = &fabric.ends[index];
            Some(match carrier {
                Carrier::Socket => output.unsent().start as u64..(output.unsent().end + unsettled) as u64,
                Carrier::Link => self.station.links.output(peer),
                Carrier::Mailbox => self.mailboxes.output(peer),
            })
        });
        output.unwrap_or(0..u64::MAX)
    }

    fn drain(&mut self, peer: PeerId) -> bool {
        if self.link_end(peer).is_some() {
            return self.with_links(|links, _| links.drain(peer));
        }
        self.flush(peer)
            && self.with_end(peer, |fabric, index| Some(fabric.ends[index].output.flying.is_empty()))
                == Some(true)
    }

    /// Mostly steady, so that bursts form, with a pause now and then.
    fn ticks(&self) -> u64 {
        self.clock.set(self.clock.get() + if self.fabric.borrow_mut().chance(3) { 100 } else { 1 });
        self.clock.get()
    }

    fn add_stats(&self, stats: &mut Stats) {
        self.station.links.add_stats(stats);
        self.mailboxes.add_stats(stats);
    }
}

impl RemoteMemory for Adapter {
    fn fetch(&mut self, peer: PeerId, from: NonZeroU64, into: &mut [u8]) -> bool {
        if !self.may_copy_once(peer) {
            return false;
        }
        let from = std::ptr::with_exposed_provenance(from.get() as usize);
        // SAFETY: the bytes lie in a send's buffer, which lasts as long as the run.
        into.copy_from_slice(unsafe { std::slice::from_raw_parts(from, into.len()) });
        self.mailboxes.is_attached(peer)
    }

    fn push(&mut self, peer: PeerId, to: u64, bytes: &[u8]) -> bool {
        let write = || {
            // SAFETY: the bytes lie in a receive's buffer, which lasts as long as the run.
            unsafe {
                std::ptr::with_exposed_provenance_mut::<u8>(to as usize)
                    .copy_from(bytes.as_ptr(), bytes.len())
            };
            true
        };
        self.may_copy_once(peer) && self.mailboxes.push(peer, write)
    }

    fn expose(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region> {
        let len = buffer.len().min(self.fabric.borrow_mut().rng.usize(1..=self.plan.max_region));
        self.register(peer, buffer.address(), len, true)
    }

    fn pin(&mut self, peer: PeerId, data: &SendBuffer) -> Option<Region> {
        self.register(peer, data.address(), data.len(), false)
    }

    fn unpin(&mut self, region: Region) {
        let pinned = self.devices.borrow_mut().regions.try_remove(region.lease.0 as usize);
        assert!(pinned.is_some_and(|it| it.rank == self.rank), "a lease was returned twice");
    }

    fn write_remote(&mut self, peer: PeerId, from: &Region, to: Remote, id: u32, transfer: u16) {
        let write = Write { id, transfer, from: from.start, len: from.len, to };
        self.with_links(|links, signals| links.write_remote(peer, write, signals));
    }

    fn open_window(&mut self, _: u16, span: Span) -> Option<Keys> {
        let pinned = Pinned { rank: self.rank, peer: None, addresses: span.addresses(), is_exposed: true };
        let is_allowed = !self.fabric.borrow_mut().chance(self.plan.refusal_share);
        self.window_key = is_allowed.then(|| self.devices.borrow_mut().regions.insert(pinned));
        self.window_key.map(|key| self.keys(key))
    }

    fn close_window(&mut self, _: u16) {
        self.window_key.take().map(|key| self.devices.borrow_mut().regions.remove(key));
    }

    fn pin_writable(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region> {
        self.register(peer, buffer.address(), buffer.len(), false)
    }

    fn reach(&mut self, peer: PeerId, reach: Reach, near: Near<'_>) -> bool {
        self.link_end(peer).is_some() && self.with_links(|links, _| links.reach(peer, reach, near)).is_some()
    }
}
