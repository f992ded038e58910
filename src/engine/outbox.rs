//! Everything on its way out: starts sends, and moves each peer's lane into the transport as room allows.

use super::burst::Urgency;
use super::frame::{BadFrame, Frame, HEADER_LEN};
use super::host::{Envelope, Event, Host, Request};
use super::lane::{Lane, Stores};
use super::outgoing::{Outgoing, Sequel};
use super::shared::Shared;
use super::unanswered::{Grant, Task, Unanswered};
use crate::memory::{SendBuffer, copy_small};
use crate::per_peer::PerPeer;
use crate::transport::{Keys, PeerId, Remote, Short, Transport};

/// A small send whose bytes have been copied, so that it needs no event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copied {
    /// Names the message to a cancel.
    pub id: u32,
    /// It has yet to leave, as it is merged or found no room.
    pub is_held: bool,
}

#[derive(Default)]
pub struct Outbox {
    lanes: PerPeer<Lane>,
    stores: Stores,
    unanswered: Unanswered,
    /// The peers with something to send.
    backlog: Vec<PeerId>,
    /// Something has been added since the backlog was last tried.
    has_news: bool,
    merges: bool,
}

impl Outbox {
    pub fn add_peer(&mut self, peer: PeerId) {
        self.lanes.set(peer, Lane::default());
    }

    /// Puts a small frame straight into the stream. `None` if it must be queued instead.
    #[inline(always)]
    pub fn try_copy<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        frame: impl Fn(u32) -> Frame,
        [first, second]: [&[u8]; 2],
        urgency: Urgency,
    ) -> Option<Copied> {
        let size = first.len() + second.len();
        let lane = self.lanes.get_mut(to).filter(|lane| lane.may_skip_queue(size))?;
        let (id, transport) = (lane.next_id(), &mut shared.transport);
        let may_merge = urgency == Urgency::Nonblocking && self.merges && !lane.is_shared_memory();
        let is_merged = may_merge && lane.burst().holds(shared.polls, transport.ticks());
        let short = match second {
            [] if !is_merged => transport.send_short(to, &frame(id).encode(), first),
            _ => Short::Refused,
        };
        if short == Short::Refused {
            let (header, room) =
                transport.append(to, HEADER_LEN + size, HEADER_LEN + size)?.split_first_chunk_mut()?;
            *header = frame(id).encode();
            let (front, back) = room.split_at_mut(first.len());
            copy_small(front, first);
            if !second.is_empty() {
                copy_small(back, second);
            }
        }
        lane.take_id();
        lane.sent.count(size);
        if is_merged {
            shared.stats.merged_messages += 1;
        } else {
            shared.stats.shm_messages += u64::from(lane.is_shared_memory());
            if short == Short::Sent || transport.flush(to) {
                if may_merge {
                    lane.burst().flushed(transport.ticks());
                }
                return Some(Copied { id, is_held: false });
            }
        }
        self.has_news = true;
        if !lane.is_backlogged() {
            self.add_to_backlog(to);
        }
        Some(Copied { id, is_held: true })
    }

    pub fn send<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        envelope: Envelope,
        data: SendBuffer,
        request: Request,
        is_sync: bool,
    ) -> u32 {
        let (id, lane) = (self.take_id(to), &mut self.lanes[to]);
        let may_merge = self.merges && !lane.is_shared_memory();
        let is_held = may_merge && lane.burst().holds(shared.polls, shared.transport.ticks());
        self.enqueue(shared, to, Outgoing::Message { envelope, id, data, request, is_sync });
        if is_held {
            shared.transport.cork(to);
            self.append_output(shared, to);
            self.lanes[to].burst().resume(shared.transport.ticks());
        } else {
            self.pump_now(shared, to);
            if may_merge {
                self.lanes[to].burst().flushed(shared.transport.ticks());
            }
        }
        id
    }

    /// Ids wrap, and a send can wait through any number of later ones.
    pub fn take_id(&mut self, to: PeerId) -> u32 {
        let mut ids = std::iter::repeat_with(|| self.lanes[to].take_id());
        ids.find(|&id| !self.unanswered.contains(to, id)).expect("the search has no end")
    }

    pub fn unanswered(&mut self) -> &mut Unanswered {
        &mut self.unanswered
    }

    pub fn cancel<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        envelope: Envelope,
        id: u32,
        request: Request,
    ) {
        let is_unsent = self.lanes[to].withdraw(&mut self.stores, request);
        if is_unsent {
            shared.events.push_back(Event::Sent { request, is_ok: true });
        }
        if is_unsent || self.is_closed(to) {
            return shared.events.push_back(Event::CancelAnswered { request, is_cancelled: is_unsent });
        }
        self.unanswered.add_cancel(to, id, request);
        self.enqueue(shared, to, Outgoing::Control(Frame::Cancel { envelope, id }));
        self.pump_now(shared, to);
    }

    pub fn enqueue<T, H>(&mut self, shared: &mut Shared<T, H>, to: PeerId, item: Outgoing) {
        if self.is_closed(to) {
            return shared.events.extend(item.failure());
        }
        self.lanes[to].push(&mut self.stores, item);
        self.add_to_backlog(to);
    }

    /// Adds a frame in its turn, with a copy of a payload that fits an append. It leaves at the next pump.
    #[inline(always)]
    pub fn send_copy<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        frame: Frame,
        bytes: &[u8],
    ) {
        let len = HEADER_LEN + bytes.len();
        if self.is_clear(shared, to)
            && let Some(room) = shared.transport.append(to, len, len)
        {
            room[..HEADER_LEN].copy_from_slice(&frame.encode());
            copy_small(&mut room[HEADER_LEN..], bytes);
            self.lanes[to].sent.count(bytes.len());
            return self.add_to_backlog(to);
        }
        let mut copy = shared.spares.take();
        copy.extend_from_slice(bytes);
        self.enqueue(shared, to, Outgoing::Owned(frame, copy));
    }

    /// Like [`Self::send_copy`], for a frame that expects no company: it leaves now, unless others wait for the pump.
    pub fn send_alone<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        frame: Frame,
        bytes: &[u8],
    ) {
        let is_alone = !self.is_backlogged(to) && self.is_clear(shared, to);
        match if is_alone { shared.transport.send_short(to, &frame.encode(), bytes) } else { Short::Refused }
        {
            Short::Refused => return self.send_copy(shared, to, frame, bytes),
            Short::Appended => self.add_to_backlog(to),
            Short::Sent => {}
        }
        self.lanes[to].sent.count(bytes.len());
    }

    /// Whether a frame may go straight into the stream.
    #[inline(always)]
    fn is_clear<T: Transport, H>(&self, shared: &Shared<T, H>, to: PeerId) -> bool {
        !self.lanes[to].has_output() && !self.is_closed(to) && shared.transport.terms(to).is_some()
    }

    pub fn merges(&self) -> bool {
        self.merges
    }

    pub fn reply(&mut self, to: PeerId, frame: Frame) {
        if !self.is_closed(to) {
            self.lanes[to].push_reply(&mut self.stores, frame);
            self.add_to_backlog(to);
        }
    }

    /// Ends a send once all that is in the peer's stream now has left this process.
    pub fn await_departure<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        request: Request,
    ) {
        if self.is_closed(to) {
            return shared.events.push_back(Event::Sent { request, is_ok: false });
        }
        self.lanes[to].await_departure(&mut self.stores, shared.transport.output(to).end, request);
        self.add_to_backlog(to);
    }

    #[inline(never)]
    pub fn add_to_backlog(&mut self, peer: PeerId) {
        self.has_news = true;
        if !self.lanes[peer].is_backlogged() {
            self.lanes[peer].set_backlogged(true);
            self.backlog.push(peer);
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    pub fn lane(&self, peer: PeerId) -> &Lane {
        &self.lanes[peer]
    }

    pub fn backlog(&self) -> &[PeerId] {
        &self.backlog
    }

    /// The sends that wait for their receiver or for room: to whom, and what is left of each.
    pub fn unfinished(&self) -> impl Iterator<Item = (PeerId, Envelope, usize)> {
        let queued = |&to: &PeerId| {
            self.lanes[to].queued(&self.stores).map(move |(envelope, size)| (to, envelope, size))
        };
        self.unanswered.sends().chain(self.backlog.iter().flat_map(queued))
    }

    pub fn is_backlogged(&self, peer: PeerId) -> bool {
        self.lanes[peer].is_backlogged()
    }

    pub fn is_closed(&self, peer: PeerId) -> bool {
        self.lanes[peer].is_closed()
    }

    pub fn pump_backlog<T: Transport, H: Host>(&mut self, shared: &mut Shared<T, H>) {
        let mut index = 0;
        while index < self.backlog.len() {
            if self.pump(shared, self.backlog[index]) {
                self.leave_backlog(index);
            } else {
                index += 1;
            }
        }
        self.has_news = false;
    }

    /// Sends to one peer without waiting for the next poll.
    pub fn pump_now<T: Transport, H: Host>(&mut self, shared: &mut Shared<T, H>, to: PeerId) {
        // Searching a long backlog would cost more than the next poll's look at a peer with nothing to send.
        if self.is_backlogged(to) && self.pump(shared, to) && self.backlog.last() == Some(&to) {
            self.leave_backlog(self.backlog.len() - 1);
        }
    }

    fn leave_backlog(&mut self, index: usize) {
        self.lanes[self.backlog.swap_remove(index)].set_backlogged(false);
    }

    /// Sends as much as the transport takes. True if that was everything.
    fn pump<T: Transport, H: Host>(&mut self, shared: &mut Shared<T, H>, to: PeerId) -> bool {
        if !self.append_output(shared, to) {
            return self.is_closed(to);
        }
        let (is_flushed, lane) = (shared.transport.flush(to), &mut self.lanes[to]);
        if lane.has_departing() {
            let unsent = if is_flushed { u64::MAX } else { shared.transport.output(to).start };
            while let Some(request) = lane.next_departed(&mut self.stores, unsent) {
                shared.events.push_back(Event::Sent { request, is_ok: true });
            }
        }
        let is_done = is_flushed && !lane.has_output();
        lane.note_stall(!is_done);
        is_done
    }

    /// Appends as much as the transport takes. False unless the connection is open.
    fn append_output<T: Transport, H: Host>(&mut self, shared: &mut Shared<T, H>, to: PeerId) -> bool {
        let Some(terms) = shared.transport.terms(to).filter(|_| !self.is_closed(to)) else {
            return false;
        };
        while let Some(sequel) = self.lanes[to].append_frame(shared, &mut self.stores, to, terms) {
            match sequel {
                Sequel::Nothing | Sequel::Lent(_) => {}
                Sequel::Owned(bytes) => shared.spares.give_back(bytes),
                Sequel::Complete(request) => self.await_departure(shared, to, request),
                Sequel::CompletePacket(request) => {
                    shared.events.push_back(Event::PacketSent { request, is_ok: true })
                }
                Sequel::AwaitAnswer { envelope, id, request, size, rest } => {
                    self.unanswered.add(to, envelope, id, request, size, rest)
                }
                Sequel::Continue(piece) if piece.data.is_empty() => self.piece_moved(shared, to, piece.id),
                Sequel::Continue(piece) => {
                    self.enqueue(shared, to, Outgoing::Piece(piece));
                    // The rank may be waiting for the lock.
                    if shared.is_in_background {
                        break;
                    }
                }
            }
        }
        true
    }

    /// Takes a frame that answers one of our sends.
    pub fn answered<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        answer: Frame,
    ) -> Result<(), BadFrame> {
        match answer {
            Frame::Matched { id } => self.unanswered.matched(shared, to, id),
            Frame::CancelAnswer { id, is_cancelled } => {
                self.unanswered.cancel_answered(shared, to, id, is_cancelled)
            }
            Frame::Grant { id, transfer, len, is_last, remote } => {
                let remote = remote.map(|(address, key)| Remote { address, keys: Keys::first(key) });
                let grant = Grant { transfer, len: len as usize, is_last, remote };
                self.unanswered.granted(shared, to, id, grant).map(|task| self.perform(shared, to, task))
            }
            Frame::Keys { id, keys } => self.unanswered.take_keys(to, id, keys),
            Frame::Recall { id, ticket } => {
                let (request, data) = self.unanswered.take_unmatched(to, id)?;
                self.enqueue(shared, to, Outgoing::Recalled { ticket, data, request });
                Ok(())
            }
            Frame::Throttle(is_on) => {
                self.lanes[to].throttle(is_on);
                Ok(())
            }
            Frame::CheckpointAnswer => self.lanes[to].lead.take_answer().map(|()| self.add_to_backlog(to)),
            _ => unreachable!("{answer:?} is no answer"),
        }
    }

    pub fn piece_moved<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, to: PeerId, id: u32) {
        let task = self.unanswered.piece_moved(shared, to, id);
        self.perform(shared, to, task);
    }

    pub fn piece_unwritten<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, to: PeerId, id: u32) {
        let task = self.unanswered.piece_unwritten(shared, to, id);
        self.perform(shared, to, task);
    }

    fn perform<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, to: PeerId, task: Task) {
        match task {
            Task::Nothing => {}
            Task::Stream(piece) => self.enqueue(shared, to, Outgoing::Piece(piece)),
            Task::AwaitDeparture(request) => self.await_departure(shared, to, request),
        }
    }

    /// Fails every send to a peer, now and later.
    pub fn close<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, peer: PeerId) {
        self.lanes[peer].close(&mut self.stores, &mut shared.events);
        self.unanswered.fail(shared, peer);
    }

    pub fn set_merging(&mut self, merges: bool) {
        self.merges = merges;
    }

    /// Returns how many operations are under way.
    pub fn audit(&self) -> Result<usize, &'static str> {
        if self
            .lanes
            .values()
            .any(|lane| (lane.has_output() || lane.has_departing()) && !lane.is_backlogged())
        {
            return Err("a peer has output that nothing will send");
        }
        let in_mid_frame = self.lanes.values().filter(|lane| lane.is_in_mid_frame()).count();
        Ok(in_mid_frame + self.stores.len() + self.unanswered.len())
    }
}
