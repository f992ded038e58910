//! Every link on one wire, and the wire's completions.

use std::collections::VecDeque;
use std::ops::Range;

use super::chunk::{CELL_LEN, HEADER_LEN, Header};
use super::errand::{Hold, Probe};
use super::receiver::Receiver;
use super::ring::{self, Body, Notice, Ring};
use super::sender::{Sender, Write};
use super::shared::SharedWire;
use super::wire::{Completion, Wire};
use crate::memory::Slot;
use crate::per_peer::PerPeer;
use crate::stats::Stats;
use crate::transport::traits::{
    HEADER_LEN as FRAME_HEADER_LEN, Near, PeerId, Reach, Repose, Short, Signal, Signals,
};

/// How many completions a poll takes, and how many chunks from rings, which a fast sender could refill for ever.
const QUOTA: usize = 32;
/// How many polls in a row may leave the wire's completions for later, because a ring has something to deliver.
const MAX_HURRIED_POLLS: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How many chunks each peer may have on their way here.
    pub credits: u32,
    pub rings: usize,
    /// A peer is offered a ring after this many small chunks.
    pub busy_chunks: u32,
}

/// The channel drops first, and then the ring that it could write.
struct Link<W: Wire> {
    channel: W::Channel,
    sender: Sender,
    receiver: Receiver<W::RingMemory>,
    state: State,
    /// Set when the channel breaks, and reported once all that arrived before has been read.
    failure: Option<Box<str>>,
    is_crowded: bool,
    is_signalled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Open,
    Lost,
}

impl<W: Wire> Link<W> {
    #[inline]
    fn signal(&mut self, peer: PeerId, signals: &mut Signals) {
        if self.state == State::Open && !std::mem::replace(&mut self.is_signalled, true) {
            signals.push_back(Signal::Readable(peer));
        }
    }
}

pub struct Links<W: Wire> {
    links: PerPeer<Option<Box<Link<W>>>>,
    shared: SharedWire<W>,
    tuning: Tuning,
    count: usize,
    /// The links that have a ring, and those with requests that found no room.
    ringed: Vec<PeerId>,
    crowded: VecDeque<PeerId>,
    ring_quota: usize,
    hurried_polls: u32,
    probes: Vec<(PeerId, Result<(), String>)>,

    /// The chunk last read: its length, and its receive buffer unless it is in `cell`.
    inbox_len: usize,
    inbox_slot: Option<Slot>,
    cell: Body,
}

#[inline(always)]
fn find<W: Wire>(links: &mut PerPeer<Option<Box<Link<W>>>>, peer: PeerId) -> &mut Link<W> {
    links[peer].as_mut().expect("the peer has a link")
}

impl<W: Wire> Links<W> {
    pub fn new(wire: W, tuning: Tuning) -> Self {
        Self {
            links: PerPeer::default(),
            shared: SharedWire::new(wire),
            tuning,
            count: 0,
            ringed: Vec::new(),
            crowded: VecDeque::new(),
            ring_quota: 0,
            hurried_polls: 0,
            probes: Vec::new(),
            inbox_len: 0,
            inbox_slot: None,
            cell: [[0; 8]; _],
        }
    }

    pub fn wire(&self) -> &W {
        &self.shared.wire
    }

    pub fn wire_mut(&mut self) -> &mut W {
        &mut self.shared.wire
    }

    /// Starts a link, which keeps what arrives until [`Self::open`].
    pub fn add(&mut self, peer: PeerId, channel: W::Channel) {
        let link = Link {
            channel,
            sender: Sender::default(),
            receiver: Receiver::default(),
            state: State::Connecting,
            failure: None,
            is_crowded: false,
            is_signalled: false,
        };
        self.links.set(peer, Some(Box::new(link)));
        self.count += 1;
    }

    pub fn channel(&self, peer: PeerId) -> Option<&W::Channel> {
        Some(&self.links.get(peer)?.as_ref()?.channel)
    }

    /// Takes the peer's window, and the largest message that both ends allow, once the channel is connected.
    pub fn connected(&mut self, peer: PeerId, credits: u32, max_message: usize) {
        find(&mut self.links, peer).sender = Sender::new(credits, max_message);
    }

    /// Finds out whether packets really get there and back: see [`Self::next_probe`].
    pub fn probe(&mut self, peer: PeerId, probe: Probe, signals: &mut Signals) {
        let link = find(&mut self.links, peer);
        match &link.failure {
            Some(cause) => self.probes.push((peer, Err(cause.to_string()))),
            None => link.sender.probe(probe),
        }
        self.post(peer, signals);
    }

    #[inline]
    pub fn next_probe(&mut self) -> Option<(PeerId, Result<(), String>)> {
        self.probes.pop()
    }

    pub fn open(&mut self, peer: PeerId, signals: &mut Signals) {
        let link = find(&mut self.links, peer);
        link.state = State::Open;
        link.signal(peer, signals);
    }

    pub fn release(&mut self, peer: PeerId) {
        let Some(link) = self.links.take(peer) else { return };
        let Link { channel, sender, mut receiver, .. } = *link;
        sender.close(channel, &mut self.shared);
        receiver.discard().for_each(|slot| self.shared.wire.recycle(slot));
        self.count -= 1;
        self.ringed.retain(|&other| other != peer);
        self.crowded.retain(|&other| other != peer);
        self.probes.retain(|&(other, _)| other != peer);
    }

    /// Drops every channel, trusting no bookkeeping and freeing no buffer. Nothing else may be called afterwards.
    pub fn halt(&mut self) {
        self.links = PerPeer::default();
    }

    #[inline(always)]
    pub fn send_short(
        &mut self,
        peer: PeerId,
        header: &[u8; FRAME_HEADER_LEN],
        body: &[u8],
        signals: &mut Signals,
    ) -> Short {
        let link = find(&mut self.links, peer);
        if link.failure.is_some() {
            return Short::Refused;
        }
        match link.sender.post_short(&link.channel, &mut self.shared, header, body) {
            Some(Ok(())) => Short::Sent,
            Some(Err(cause)) => {
                self.fail(peer, cause, signals);
                Short::Refused
            }
            None => Short::Refused,
        }
    }

    #[inline(always)]
    pub fn append(
        &mut self,
        peer: PeerId,
        least: usize,
        most: usize,
        signals: &mut Signals,
    ) -> Option<&mut [u8]> {
        let (slot, range) = match find(&mut self.links, peer).sender.extend(least, most) {
            Some(room) => room,
            None => self.next_chunk(peer, least, most, signals)?,
        };
        Some(&mut self.shared.wire.send_buffers().bytes_mut(slot)[range])
    }

    #[inline(never)]
    fn next_chunk(
        &mut self,
        peer: PeerId,
        least: usize,
        most: usize,
        signals: &mut Signals,
    ) -> Option<(Slot, Range<usize>)> {
        let sender = &mut find(&mut self.links, peer).sender;
        sender.seal();
        if sender.is_ripe() {
            self.post(peer, signals);
        }
        let link = Some(find(&mut self.links, peer)).filter(|link| link.failure.is_none())?;
        link.sender.begin_chunk(&mut self.shared).then(|| link.sender.extend(least, most))?
    }

    pub fn write_remote(&mut self, peer: PeerId, write: Write, signals: &mut Signals) {
        find(&mut self.links, peer).sender.write(write);
        self.flush(peer, signals);
    }

    pub fn reach(&mut self, peer: PeerId, reach: Reach, near: Near<'_>) -> bool {
        let link = find(&mut self.links, peer);
        link.failure.is_none() && link.sender.reach(&mut self.shared, reach, near).is_some()
    }

    #[inline]
    pub fn flush(&mut self, peer: PeerId, signals: &mut Signals) -> bool {
        find(&mut self.links, peer).sender.seal();
        self.post(peer, signals)
    }

    /// Nothing more leaves a link that has failed.
    pub fn output(&self, peer: PeerId) -> Range<u64> {
        let link = self.links[peer].as_ref().filter(|link| link.failure.is_none());
        link.map_or(0..u64::MAX, |link| link.sender.output())
    }

    pub fn drain(&mut self, peer: PeerId, signals: &mut Signals) -> bool {
        let is_drained = self.flush(peer, signals) && find(&mut self.links, peer).sender.drain();
        self.post(peer, signals) && is_drained
    }

    /// False if something is left, which later polls will post unless the link has failed.
    fn post(&mut self, peer: PeerId, signals: &mut Signals) -> bool {
        let link = find(&mut self.links, peer);
        if link.failure.is_some() {
            return false;
        } else if let Err(cause) = link.sender.post(&link.channel, &mut self.shared) {
            self.fail(peer, cause, signals);
            return false;
        }
        let is_left = link.sender.has_unposted();
        if is_left && !std::mem::replace(&mut link.is_crowded, true) {
            self.shared.stats.buffer_stalls += 1;
            self.crowded.push_back(peer);
        }
        !is_left
    }

    #[inline]
    pub fn poll(&mut self, signals: &mut Signals) {
        if self.count == 0 && self.outstanding() == 0 {
            return;
        }
        self.ring_quota = QUOTA;
        let mut has_ring_news = false;
        for &peer in &self.ringed {
            let link = find(&mut self.links, peer);
            if link.receiver.has_next_in_ring() {
                link.signal(peer, signals);
                has_ring_news = true;
            }
        }
        if has_ring_news && self.hurried_polls < MAX_HURRIED_POLLS {
            self.hurried_polls += 1;
            return;
        }
        self.hurried_polls = 0;
        self.take_completions(QUOTA, signals);
        for _ in 0..self.crowded.len() {
            let Some(peer) = self.crowded.pop_front() else { break };
            if self.post(peer, signals) || find(&mut self.links, peer).failure.is_some() {
                find(&mut self.links, peer).is_crowded = false;
            } else {
                self.crowded.push_back(peer);
            }
        }
    }

    #[inline(always)]
    fn take_completions(&mut self, most: usize, signals: &mut Signals) {
        for _ in 0..most {
            let Some(completion) = self.shared.wire.next_completion() else { return };
            self.complete(completion, signals);
        }
    }

    /// Takes every completion that is there now: one for each request, and each receive buffer, at most.
    pub fn drain_completions(&mut self, signals: &mut Signals) {
        // The first run may end with a batch that the wire fetched long ago.
        for _ in 0..2 {
            self.take_completions(self.shared.limits.budget + usize::from(u16::MAX), signals);
        }
    }

    #[inline(never)]
    fn complete(&mut self, completion: Completion, signals: &mut Signals) {
        match completion {
            Completion::Done(peer, id) => {
                find(&mut self.links, peer).sender.retire(id, &mut self.shared, |hold| match hold {
                    Hold::Write(id) => signals.push_back(Signal::Written { peer, id }),
                    Hold::Probe => self.probes.push((peer, Ok(()))),
                    Hold::Reach(window, _) => signals.push_back(Signal::Reached { peer, window }),
                    Hold::Buffer(_) => {}
                });
            }
            Completion::Received(peer, slot, len) => {
                if let Err(what) = self.keep_chunk(peer, slot, len, signals) {
                    self.shared.wire.recycle(slot);
                    self.reject(peer, what, signals);
                }
            }
            Completion::SendImmediate(peer, credit) => {
                if let Err(what) = find(&mut self.links, peer).sender.replenish(credit) {
                    self.reject(peer, what, signals);
                }
            }
            Completion::WriteImmediate(peer, _) if find(&mut self.links, peer).state == State::Lost => {}
            Completion::WriteImmediate(peer, word) => match Notice::decode(word) {
                Some(notice) => self.heed(peer, notice, signals),
                None => signals.push_back(Signal::Landed { peer, transfer: word as u16 }),
            },
            Completion::Failed(peer, cause) => self.fail(peer, cause, signals),
            Completion::PortFailed(cause) => self.fail_all(&cause, signals),
            Completion::Closed(requests) => self.shared.budget += requests,
        }
    }

    #[cold]
    fn heed(&mut self, peer: PeerId, notice: Notice, signals: &mut Signals) {
        let Link { sender, receiver, .. } = find(&mut self.links, peer);
        match notice {
            Notice::Resume => sender.pause_ring(false),
            Notice::Pause => {
                sender.pause_ring(true);
                sender.notify(Notice::Paused);
                self.post(peer, signals);
            }
            Notice::Paused => receiver.ring_paused().unwrap_or_else(|what| self.reject(peer, what, signals)),
        }
    }

    /// Has whatever comes next end in a completion, and that wake this process.
    pub fn prepare_to_sleep(&mut self, signals: &mut Signals) -> Repose {
        let mut repose = Repose::Deep;
        for index in 0..self.ringed.len() {
            let peer = self.ringed[index];
            let link = find(&mut self.links, peer);
            if link.state == State::Open && link.receiver.has_next_in_ring() {
                return Repose::None;
            } else if link.failure.is_some() {
                continue;
            }
            let must_tell = link.receiver.pause_ring();
            if link.receiver.is_ring_used() {
                repose = Repose::Light;
            }
            if must_tell {
                link.sender.notify(Notice::Pause);
                self.post(peer, signals);
            }
        }
        if self.count > 0 || self.outstanding() > 0 {
            self.shared.wire.arm();
            if let Some(completion) = self.shared.wire.next_completion() {
                self.complete(completion, signals);
                return Repose::None;
            }
        }
        let can_post = |&peer| self.links[peer].as_ref().is_some_and(|it| it.sender.room(&self.shared) > 0);
        if self.crowded.iter().any(can_post) { Repose::None } else { repose }
    }

    fn keep_chunk(
        &mut self,
        peer: PeerId,
        slot: Slot,
        len: usize,
        signals: &mut Signals,
    ) -> Result<(), &'static str> {
        let link = find(&mut self.links, peer);
        if link.state == State::Lost {
            return Err("a chunk after its end");
        }
        let header =
            self.shared.wire.received(slot).get(..len).and_then(Header::of).ok_or("a malformed chunk")?;
        link.sender.replenish(header.credit)?;
        link.receiver.arrive(slot, header, self.tuning.credits)?;
        link.signal(peer, signals);
        Ok(())
    }

    /// Puts the stream's next chunk in the inbox, if it is here.
    #[inline]
    pub fn read(&mut self, peer: PeerId, signals: &mut Signals) {
        if let Err(what) = self.load_chunk(peer, signals) {
            self.clear_inbox();
            self.reject(peer, what, signals);
        }
    }

    #[inline(always)]
    fn load_chunk(&mut self, peer: PeerId, signals: &mut Signals) -> Result<(), &'static str> {
        let link = find(&mut self.links, peer);
        link.is_signalled = false;
        if link.state != State::Open {
            return Ok(());
        }
        let Some((header, slot)) = link.receiver.take(&mut self.cell)? else {
            self.report_failure(peer, signals);
            return Ok(());
        };
        (self.inbox_len, self.inbox_slot) = (header.len, slot);
        // A buffer's credit was taken when it arrived, and may be too old by now to be told from a wrong one.
        if slot.is_none() {
            link.sender.replenish(header.credit)?;
        }
        link.sender.earn(link.receiver.consumed(), self.tuning.credits);
        self.ring_quota = self.ring_quota.saturating_sub(1);
        let has_more =
            link.receiver.has_buffered() || (self.ring_quota > 0 && link.receiver.has_next_in_ring());
        if has_more || link.failure.is_some() {
            link.signal(peer, signals);
        }
        let is_busy =
            HEADER_LEN + header.len <= CELL_LEN && link.receiver.deserves_ring(self.tuning.busy_chunks);
        if is_busy || header.is_ring_offer || link.sender.has_unposted() {
            self.answer_chunk(peer, is_busy, header.is_ring_offer, signals)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn answer_chunk(
        &mut self,
        peer: PeerId,
        is_busy: bool,
        is_ring_offer: bool,
        signals: &mut Signals,
    ) -> Result<(), &'static str> {
        if is_ring_offer {
            let offer = self.inbox().to_vec();
            self.clear_inbox();
            find(&mut self.links, peer).sender.accept_ring(&offer)?;
        }
        let link = find(&mut self.links, peer);
        if is_busy && link.receiver.resume_ring() {
            link.sender.notify(Notice::Resume);
        } else if is_busy && self.ringed.len() < self.tuning.rings {
            self.offer_ring(peer);
        }
        self.post(peer, signals);
        Ok(())
    }

    fn offer_ring(&mut self, peer: PeerId) {
        let Some((memory, start)) = self.shared.wire.open_ring(ring::words(self.tuning.credits)) else {
            // There is locked memory for no more.
            self.tuning.rings = self.ringed.len();
            return;
        };
        let link = find(&mut self.links, peer);
        if link.sender.offer_ring(&mut self.shared, start) {
            link.receiver.adopt(Ring::new(memory, self.tuning.credits));
            self.ringed.push(peer);
        }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &[u8] {
        match self.inbox_slot {
            Some(slot) => &self.shared.wire.received(slot)[HEADER_LEN..][..self.inbox_len],
            None => &self.cell.as_flattened()[..self.inbox_len],
        }
    }

    #[inline]
    pub fn clear_inbox(&mut self) {
        self.inbox_len = 0;
        if let Some(slot) = self.inbox_slot.take() {
            self.shared.wire.recycle(slot);
        }
    }

    /// The peer is known to have gone. What it sent before that may still be among the wire's completions.
    pub fn hang_up(&mut self, peer: PeerId, cause: Box<str>, signals: &mut Signals) {
        self.drain_completions(signals);
        self.fail(peer, cause, signals);
    }

    #[cold]
    pub fn fail(&mut self, peer: PeerId, cause: Box<str>, signals: &mut Signals) {
        let link = find(&mut self.links, peer);
        if link.failure.is_none() {
            if link.state == State::Connecting {
                self.probes.push((peer, Err(cause.to_string())));
            }
            link.failure = Some(cause);
            link.signal(peer, signals);
        }
    }

    pub fn fail_all(&mut self, cause: &str, signals: &mut Signals) {
        for peer in self.links.peers() {
            if self.links[peer].is_some() {
                self.fail(peer, cause.into(), signals);
            }
        }
    }

    /// Fails a peer that has broken the protocol, and reads no more from it.
    #[cold]
    fn reject(&mut self, peer: PeerId, what: &str, signals: &mut Signals) {
        self.fail(peer, format!("it broke the protocol with {what}").into(), signals);
        self.report_failure(peer, signals);
    }

    fn report_failure(&mut self, peer: PeerId, signals: &mut Signals) {
        let link = find(&mut self.links, peer);
        if let (State::Open, Some(cause)) = (link.state, &link.failure) {
            signals.push_back(Signal::Lost(peer, cause.clone()));
            link.state = State::Lost;
            link.receiver.discard().for_each(|slot| self.shared.wire.recycle(slot));
        }
    }

    /// How many requests count against the wire's budget.
    pub fn outstanding(&self) -> usize {
        self.shared.limits.budget - self.shared.budget
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.add(&self.shared.stats);
    }
}
