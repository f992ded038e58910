//! Turns each peer's queue into frames, and follows a send through its receiver's answers.

use super::frame::{BadFrame, Frame, HEADER_LEN};
use super::peer::State;
use super::{Engine, Envelope, Event, Host, Request};
use crate::memory::Buffer;
use crate::transport::{MAX_APPEND, PeerId, Remote, Transport};

/// The most of a large message that goes out before other traffic gets a turn.
const MAX_DATA_FRAME: usize = 4 << 20;

/// A large payload starts 96 bytes into its packet, not 24. The kernel copies it from the user's buffer to a fresh
/// page and out again, and at 96 neither copy is slow (see `SKEW` in the pools) for a buffer aligned in a usual way.
const PADDED_HEADER_LEN: usize = 4 * HEADER_LEN;
const MIN_PADDED_PAYLOAD: usize = 16 << 10;

pub struct Send {
    pub envelope: Envelope,
    pub id: u32,
    pub data: Buffer,
    pub request: Request,
    pub is_sync: bool,
}

pub enum Outgoing {
    /// Eager or offered: that depends on the transport, which is not known until the connection is open.
    Message(Send),
    Packet {
        data: Buffer,
        request: Option<Request>,
    },
    Control(Frame),
    /// A granted window, or the rest of one.
    Window {
        id: u32,
        slot: u16,
        data: Buffer,
        request: Request,
    },
}

impl Outgoing {
    fn header_len(&self, eager_limit: usize) -> usize {
        let payload_len = match self {
            Self::Message(Send { data, .. }) if data.len() <= eager_limit => data.len(),
            Self::Packet { data, .. } | Self::Window { data, .. } => data.len(),
            Self::Message(_) | Self::Control(_) => 0,
        };
        if payload_len < MIN_PADDED_PAYLOAD { HEADER_LEN } else { PADDED_HEADER_LEN }
    }
}

/// The payload of the frame that is going out.
pub struct Sending {
    data: Buffer,
    then: Then,
}

enum Then {
    Complete(Request),
    CompletePacket(Option<Request>),
    AwaitMatch { id: u32, request: Request },
    ContinueWindow { id: u32, slot: u16, rest: Buffer, request: Request },
}

pub struct Awaiting {
    request: Request,
    /// What has not been granted yet.
    rest: Buffer,
    step: Step,
}

enum Step {
    Unanswered,
    /// A window is on its way. The grant of the next can overtake the news that it has arrived.
    Moving {
        is_last: bool,
        next: Option<Grant>,
    },
    BetweenWindows,
}

#[derive(Clone, Copy)]
pub struct Grant {
    pub slot: u16,
    pub len: usize,
    pub is_last: bool,
    pub remote: Option<Remote>,
}

impl<T: Transport, H: Host> Engine<T, H> {
    pub(super) fn enqueue(&mut self, to: PeerId, item: Outgoing) {
        let peer = &mut self.peers[to.index()];
        if peer.is_over() {
            return self.fail_outgoing(item);
        }
        peer.copy_bound = 0;
        self.outgoing.push(&mut peer.outbox, item);
        self.add_to_backlog(to);
    }

    pub(super) fn reply(&mut self, to: PeerId, frame: Frame) {
        let peer = &mut self.peers[to.index()];
        if !peer.is_over() {
            peer.copy_bound = 0;
            self.outgoing.push(&mut peer.replies, Outgoing::Control(frame));
            self.add_to_backlog(to);
        }
    }

    #[inline(never)]
    pub(super) fn add_to_backlog(&mut self, id: PeerId) {
        self.is_stirred = true;
        if !std::mem::replace(&mut self.peers[id.index()].is_backlogged, true) {
            self.backlog.push(id);
        }
    }

    #[inline]
    pub(super) fn pump_backlog(&mut self, has_host: bool) {
        let mut index = 0;
        while index < self.backlog.len() {
            if self.pump(self.backlog[index], has_host) {
                self.leave_backlog(index);
            } else {
                index += 1;
            }
        }
    }

    /// Sends to one peer without waiting for the next poll.
    pub(super) fn pump_now(&mut self, id: PeerId) {
        // Searching a long backlog would cost more than the next poll's look at a peer with nothing to send.
        if self.peers[id.index()].is_backlogged && self.pump(id, true) && self.backlog.last() == Some(&id) {
            self.leave_backlog(self.backlog.len() - 1);
        }
    }

    fn leave_backlog(&mut self, index: usize) {
        let id = self.backlog.swap_remove(index);
        self.peers[id.index()].is_backlogged = false;
        self.remove_if_unused(id);
    }

    /// Sends as much as the transport takes. True if that was everything.
    fn pump(&mut self, id: PeerId, has_host: bool) -> bool {
        if self.peers[id.index()].is_over() {
            return true;
        }
        let Some(is_appended) = self.append_output(id, has_host) else { return false };
        let is_live = self.peers[id.index()].state == State::Live;
        let is_flushed = self.transport.flush(id);
        self.complete_departed(id);
        is_flushed && is_appended && (is_live || has_host && self.finish_close(id))
    }

    fn complete_departed(&mut self, id: PeerId) {
        let departing = &mut self.peers[id.index()].departing;
        while let Some(&(end, request)) = self.departures.front(departing)
            && end <= self.transport.output(id).start
        {
            self.departures.pop(departing);
            self.events.push_back(Event::Sent { request, is_ok: true });
        }
    }

    /// Appends as much as the transport takes, and says whether that was everything. `None` unless it is open.
    pub(super) fn append_output(&mut self, id: PeerId, has_host: bool) -> Option<bool> {
        let eager_limit = self.transport.eager_limit(id).filter(|_| !self.peers[id.index()].is_over())?;
        while self.send_payload(id, has_host) && self.start_frame(id, eager_limit) {}
        let peer = &mut self.peers[id.index()];
        if !peer.has_output() {
            peer.copy_bound = eager_limit.min(MAX_APPEND - HEADER_LEN) + 1;
        }
        Some(!peer.has_output())
    }

    /// Appends the next header. False if there is none, or no room for it.
    fn start_frame(&mut self, to: PeerId, eager_limit: usize) -> bool {
        let peer = &mut self.peers[to.index()];
        let queue = if peer.replies.is_empty() { &mut peer.outbox } else { &mut peer.replies };
        let Some(len) = self.outgoing.front(queue).map(|item| item.header_len(eager_limit)) else {
            return false;
        };
        let Some(room) = self.transport.append(to, len, len) else { return false };
        let frame;
        (frame, peer.sending) = match self.outgoing.pop(queue).expect("it has a front") {
            Outgoing::Control(frame) => (frame, None),
            Outgoing::Packet { data, request } => (
                Frame::Packet { size: data.len() },
                Some(Sending { data, then: Then::CompletePacket(request) }),
            ),
            Outgoing::Message(Send { envelope, id, data, request, is_sync }) if data.len() <= eager_limit => {
                self.stats.eager_messages += 1;
                self.stats.eager_bytes += data.len() as u64;
                let then = if is_sync { Then::AwaitMatch { id, request } } else { Then::Complete(request) };
                (Frame::Eager { envelope, id, size: data.len(), is_sync }, Some(Sending { data, then }))
            }
            Outgoing::Message(Send { envelope, id, data, request, .. }) => {
                self.stats.rendezvous_messages += 1;
                let offer =
                    Frame::Offer { envelope, id, size: data.len(), is_contiguous: data.address().is_some() };
                self.awaiting.insert((to, id), Awaiting { request, rest: data, step: Step::Unanswered });
                (offer, None)
            }
            Outgoing::Window { id, slot, data: mut rest, request } => {
                let data = rest.split_off_front(MAX_DATA_FRAME);
                let then = Then::ContinueWindow { id, slot, rest, request };
                (Frame::Data { slot, size: data.len() }, Some(Sending { data, then }))
            }
        };
        let (header, padding) = room.as_chunks_mut().0.split_last_mut().expect("there is room for a header");
        padding.fill(Frame::Padding.encode());
        *header = frame.encode();
        true
    }

    /// Appends the current frame's payload. False if some is left.
    fn send_payload(&mut self, to: PeerId, has_host: bool) -> bool {
        let peer = &mut self.peers[to.index()];
        let Some(Sending { data, then }) = &mut peer.sending else { return true };
        while !data.is_empty() {
            match data.bytes().and_then(|bytes| self.transport.write(to, bytes)) {
                Some(0) => return false,
                Some(len) => drop(data.split_off_front(len)),
                None if data.address().is_none() && !has_host => return false,
                None => {
                    let Some(room) = self.transport.append(to, 1, data.len()) else { return false };
                    match data.split_off_front(room.len()).bytes() {
                        Some(bytes) => room.copy_from_slice(bytes),
                        None => self.host.pack(then.request().expect("see send_packet"), room),
                    }
                }
            }
            self.was_busy = true;
        }
        match peer.sending.take().expect("borrowed above").then {
            Then::Complete(request) => self.await_departure(to, request),
            Then::CompletePacket(request) => {
                self.events.extend(request.map(|request| Event::PacketSent { request, is_ok: true }));
            }
            Then::AwaitMatch { id, request } => {
                let rest = Buffer::scattered(0);
                self.awaiting.insert((to, id), Awaiting { request, rest, step: Step::Unanswered });
            }
            Then::ContinueWindow { id, rest, .. } if rest.is_empty() => self.window_sent(to, id, true),
            Then::ContinueWindow { id, slot, rest: data, request } => {
                self.enqueue(to, Outgoing::Window { id, slot, data, request });
            }
        }
        true
    }

    pub(super) fn granted(&mut self, to: PeerId, id: u32, grant: Grant) -> Result<(), BadFrame> {
        let send = self.awaiting.get_mut(&(to, id)).ok_or(BadFrame("a grant for no message"))?;
        if grant.len == 0 || grant.len > send.rest.len() {
            return Err(BadFrame("a grant that does not fit its message"));
        }
        match &mut send.step {
            Step::Moving { is_last: false, next: next @ None } => *next = Some(grant),
            Step::Moving { .. } => return Err(BadFrame("a grant too many")),
            Step::Unanswered | Step::BetweenWindows => self.send_window(to, id, grant),
        }
        Ok(())
    }

    fn send_window(&mut self, to: PeerId, id: u32, Grant { slot, len, is_last, remote }: Grant) {
        let send = self.awaiting.get_mut(&(to, id)).expect("a grant has a send");
        send.step = Step::Moving { is_last, next: None };
        let (data, request) = (send.rest.split_off_front(len), send.request);
        if remote.is_some_and(|remote| self.transport.write_remote(to, &data, remote, id, slot)) {
            self.stats.rdma_bytes += len as u64;
        } else {
            self.stats.streamed_bytes += len as u64;
            self.enqueue(to, Outgoing::Window { id, slot, data, request });
        }
    }

    /// A streamed window has only been appended, and a written one has arrived.
    pub(super) fn window_sent(&mut self, to: PeerId, id: u32, is_streamed: bool) {
        let Some(send) = self.awaiting.get_mut(&(to, id)) else { return };
        match std::mem::replace(&mut send.step, Step::BetweenWindows) {
            Step::Moving { is_last: true, .. } if is_streamed => {
                let request = send.request;
                self.awaiting.remove(&(to, id));
                self.await_departure(to, request);
            }
            Step::Moving { is_last: true, .. } => self.complete_send(to, id),
            Step::Moving { next: Some(grant), .. } => self.send_window(to, id, grant),
            _ => {}
        }
    }

    fn complete_send(&mut self, to: PeerId, id: u32) {
        let send = self.awaiting.remove(&(to, id));
        self.events.extend(send.map(|send| Event::Sent { request: send.request, is_ok: true }));
    }

    /// Ends a send of which the receiver wants nothing more.
    pub(super) fn matched(&mut self, to: PeerId, id: u32) -> Result<(), BadFrame> {
        let Some(Awaiting { step: Step::Unanswered, .. }) = self.awaiting.get(&(to, id)) else {
            return Err(BadFrame("an answer for no message"));
        };
        self.complete_send(to, id);
        Ok(())
    }

    pub(super) fn cancel_answered(
        &mut self,
        to: PeerId,
        id: u32,
        is_cancelled: bool,
    ) -> Result<(), BadFrame> {
        let &request = self.cancels.get(&(to, id)).ok_or(BadFrame("an answer for no cancel"))?;
        if is_cancelled && self.awaiting.contains_key(&(to, id)) {
            self.matched(to, id)?;
        }
        self.cancels.remove(&(to, id));
        self.events.push_back(Event::CancelAnswered { request, is_cancelled });
        Ok(())
    }

    pub(super) fn fail_sends(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.index()];
        while self.outgoing.pop(&mut peer.replies).is_some() {}
        while let Some((_, request)) = self.departures.pop(&mut peer.departing) {
            self.events.push_back(Event::Sent { request, is_ok: false });
        }
        self.events.extend(peer.sending.take().and_then(|sending| match sending.then {
            Then::Complete(request) | Then::AwaitMatch { request, .. } => {
                Some(Event::Sent { request, is_ok: false })
            }
            Then::CompletePacket(request) => {
                request.map(|request| Event::PacketSent { request, is_ok: false })
            }
            Then::ContinueWindow { .. } => None,
        }));
        while let Some(item) = self.outgoing.pop(&mut self.peers[id.index()].outbox) {
            self.fail_outgoing(item);
        }
        let sends = self.awaiting.extract_if(|&(to, _), _| to == id);
        self.events.extend(sends.map(|(_, send)| Event::Sent { request: send.request, is_ok: false }));
        let cancels = self.cancels.extract_if(|&(to, _), _| to == id);
        self.events
            .extend(cancels.map(|(_, request)| Event::CancelAnswered { request, is_cancelled: false }));
    }

    /// A window's request is failed with the other sends that await their receiver.
    fn fail_outgoing(&mut self, item: Outgoing) {
        self.events.extend(match item {
            Outgoing::Message(send) => Some(Event::Sent { request: send.request, is_ok: false }),
            Outgoing::Packet { request, .. } => {
                request.map(|request| Event::PacketSent { request, is_ok: false })
            }
            Outgoing::Control(_) | Outgoing::Window { .. } => None,
        });
    }
}

impl Then {
    fn request(&self) -> Option<Request> {
        match *self {
            Self::CompletePacket(request) => request,
            Self::Complete(request)
            | Self::AwaitMatch { request, .. }
            | Self::ContinueWindow { request, .. } => Some(request),
        }
    }
}
