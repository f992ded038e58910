//! Parses a peer's stream, however it is cut up, and steers each payload to its place.

use std::num::NonZeroU64;

use super::frame::{BadFrame, Frame, HEADER_LEN, WindowFrame};
use super::host::{Chore, Envelope, Event, Host, Status};
use super::matching::{Body, Message, Offer, Receive, try_allocate};
use super::outbox::Outbox;
use super::peers::Peers;
use super::receives::{NoMemory, Receives};
use super::shared::Shared;
use super::traffic::Traffic;
use super::window::{Arrival, Tools, Windows};
use crate::memory::copy_small;
use crate::per_peer::PerPeer;
use crate::transport::{Look, MAX_APPEND, PeerId, Transport};

/// The parts of the engine that frames are handed to.
pub struct Consumers<'a, T, H> {
    pub shared: &'a mut Shared<T, H>,
    pub outbox: &'a mut Outbox,
    pub receives: &'a mut Receives,
    pub peers: &'a Peers,
    pub windows: &'a mut Windows,
}

/// Why a peer's next frame could not be taken directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// Nothing has come, from anywhere.
    Late,
    /// There is work for a round.
    Other,
}

/// The part of a frame's payload that has yet to arrive.
struct Payload {
    left: usize,
    sink: Sink,
}

enum Sink {
    Matched {
        receive: Receive,
        status: Status,
        answer: Option<u32>,
    },
    /// It joins the queues only when it is whole, and is matched again then.
    Unmatched {
        envelope: Envelope,
        id: u32,
        is_sync: bool,
        bytes: Box<[u8]>,
    },
    Recalled {
        ticket: u64,
        bytes: Box<[u8]>,
    },
    Transfer(u16),
    Window(WindowFrame, Arrival),
    Packet,
}

/// How far one peer's stream has been parsed.
#[derive(Default)]
struct Parser {
    /// The start of a header that arrived in pieces.
    header: [u8; HEADER_LEN],
    header_len: u8,
    payload: Option<Payload>,
    /// That of the next offer.
    address: Option<NonZeroU64>,
    is_closed: bool,
    received: Traffic,
}

#[derive(Default)]
pub struct Inbound {
    parsers: PerPeer<Parser>,
    /// Whose bytes are in the transport's inbox, and how many have been parsed.
    reading: Option<(PeerId, usize)>,
    /// The host may be reading a packet there.
    is_lent: bool,
}

impl Inbound {
    pub fn add_peer(&mut self, peer: PeerId) {
        self.parsers.set(peer, Parser::default());
    }

    #[inline]
    pub fn reading(&self) -> Option<PeerId> {
        self.reading.map(|(peer, _)| peer)
    }

    pub fn received(&self, peer: PeerId) -> Traffic {
        self.parsers[peer].received
    }

    /// Whether a payload of this peer's has begun to arrive.
    pub fn is_in_mid_frame(&self, peer: PeerId) -> bool {
        self.parsers[peer].payload.is_some()
    }

    pub fn is_lent(&self) -> bool {
        self.is_lent
    }

    /// The host has finished with its packet.
    pub fn take_back(&mut self) {
        self.is_lent = false;
    }

    /// Reads from a peer: straight into the payload's place, if it has one, and then into the inbox.
    #[inline(always)]
    pub fn read<T: Transport, H>(&mut self, to: &mut Consumers<'_, T, H>, peer: PeerId) {
        let direct_len = match &mut self.parsers[peer].payload {
            None => to.shared.transport.read(peer, &mut [], 0),
            Some(payload) => payload.read(to, peer),
        };
        if direct_len > 0 || !to.shared.transport.inbox().is_empty() {
            to.shared.was_busy = true;
            self.reading = Some((peer, 0));
        }
    }

    /// Parses until the inbox is empty, or up to a packet, whose bytes the host must take first. After an error,
    /// close the peer that is being read.
    #[inline(always)]
    pub fn parse<T: Transport, H: Host>(&mut self, to: &mut Consumers<'_, T, H>) -> Result<(), BadFrame> {
        let Some((peer, mut offset)) = self.reading else { return Ok(()) };
        let (parser, end) = (&mut self.parsers[peer], to.shared.transport.inbox().len());
        while !parser.is_closed {
            match &mut parser.payload {
                None if offset == end => break,
                None => parser.take_header(to, peer, &mut offset)?,
                Some(Payload { left: 0, .. }) => parser.finish_payload(to, peer)?,
                Some(_) if offset == end => break,
                Some(payload) => {
                    let bytes = offset..end.min(offset + payload.left);
                    offset = bytes.end;
                    payload.take(to, peer, bytes.clone());
                    if let (Sink::Packet, false) = (&payload.sink, to.shared.is_in_background)
                        && let Some(endpoint) = to.peers.endpoint(peer)
                    {
                        (self.reading, self.is_lent) = (Some((peer, offset)), true);
                        to.shared.events.push_back(Event::Packet { endpoint, bytes });
                        return Ok(());
                    }
                }
            }
        }
        self.reading = None;
        to.shared.transport.clear_inbox();
        Ok(())
    }

    /// Copies out a peer's next frame, if it is a whole plain message that is accepted and fits.
    #[inline(always)]
    pub fn take_next(
        &mut self,
        transport: &mut impl Transport,
        peer: PeerId,
        looks: u32,
        accepts: impl Fn(Envelope) -> bool,
        into: &mut [u8],
    ) -> Result<Status, Miss> {
        let parser =
            self.parsers.get_mut(peer).filter(|parser| parser.is_between_frames()).ok_or(Miss::Other)?;
        let offset = match self.reading {
            Some((reading, offset)) if reading == peer => offset,
            Some(_) => return Err(Miss::Other),
            None => await_input(transport, peer, looks).map(|()| 0)?,
        };
        let inbox = transport.inbox();
        let message = copy_message(&inbox[offset..], accepts, into);
        let offset = offset + message.map_or(0, |status| HEADER_LEN + status.size);
        self.reading = (offset < inbox.len()).then_some((peer, offset));
        if self.reading.is_none() {
            transport.clear_inbox();
        }
        message.inspect(|status| parser.received.count(status.size)).ok_or(Miss::Other)
    }

    /// Parses no more of this peer's.
    pub fn stop(&mut self, peer: PeerId) {
        self.parsers[peer].is_closed = true;
    }

    /// Also fails the receive that is being filled.
    pub fn close<T, H>(&mut self, shared: &mut Shared<T, H>, peer: PeerId) {
        self.stop(peer);
        if let Some(Payload { sink: Sink::Matched { receive, status, .. }, .. }) =
            self.parsers[peer].payload.take()
        {
            shared.events.push_back(Event::ReceiveFailed { request: receive.request, source: status.source });
        }
    }

    /// How many peers are in the middle of a payload.
    pub fn unfinished(&self) -> usize {
        self.parsers.values().filter(|parser| parser.payload.is_some()).count()
    }
}

#[inline(always)]
fn copy_message(stream: &[u8], accepts: impl Fn(Envelope) -> bool, into: &mut [u8]) -> Option<Status> {
    let (header, rest) = stream.split_first_chunk()?;
    let (envelope, _, size) = Frame::decode_plain_eager(header)?;
    if !accepts(envelope) {
        return None;
    }
    copy_small(into.get_mut(..size)?, rest.get(..size)?);
    Some(Status { source: envelope.source, tag: envelope.tag, size })
}

/// Fills the inbox from one peer, unless other news comes first.
#[inline(always)]
fn await_input(transport: &mut impl Transport, peer: PeerId, looks: u32) -> Result<(), Miss> {
    for look in 0..looks {
        if look > 0 {
            transport.poll(Look::Quick);
        }
        if !transport.claim_input(peer) {
            return Err(Miss::Other);
        }
        transport.read(peer, &mut [], 0);
        if !transport.inbox().is_empty() {
            return Ok(());
        }
    }
    Err(Miss::Late)
}

impl Parser {
    #[inline(always)]
    fn is_between_frames(&self) -> bool {
        self.header_len == 0 && self.payload.is_none() && !self.is_closed
    }

    #[inline(always)]
    fn take_header<T: Transport, H: Host>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        offset: &mut usize,
    ) -> Result<(), BadFrame> {
        let bytes = &to.shared.transport.inbox()[*offset..];
        let header = if let (0, Some(header)) = (self.header_len, bytes.first_chunk()) {
            *offset += HEADER_LEN;
            header
        } else {
            let start = usize::from(self.header_len);
            let len = bytes.len().min(HEADER_LEN - start);
            self.header[start..][..len].copy_from_slice(&bytes[..len]);
            *offset += len;
            self.header_len = ((start + len) % HEADER_LEN) as u8;
            if self.header_len > 0 {
                return Ok(());
            }
            &self.header
        };
        match Frame::decode_plain_eager(header) {
            Some((envelope, id, size)) => self.begin_eager(to, peer, envelope, id, size, false, offset),
            None if Frame::is_for_window(header) => {
                let header = *header;
                *offset = self.begin_window(to, peer, &header, *offset)?;
            }
            None => {
                let frame = Frame::decode(header)?;
                *offset = self.begin_other(to, peer, frame, *offset)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "a frame's fields")]
    fn begin_eager<T: Transport, H: Host>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        envelope: Envelope,
        id: u32,
        size: usize,
        is_sync: bool,
        offset: &mut usize,
    ) {
        self.received.count(size);
        let receive = to.receives.take_receive(to.shared, envelope);
        let whole = to.shared.transport.inbox().get(*offset..*offset + size);
        *offset += whole.map_or(0, <[u8]>::len);
        let (status, answer) =
            (Status { source: envelope.source, tag: envelope.tag, size }, is_sync.then_some(id));
        let sink = match (receive, whole) {
            (Some(mut receive), Some(bytes)) => {
                receive.fill(&mut to.shared.host, bytes);
                return finish_eager(to, peer, &receive, status, answer);
            }
            (None, Some(bytes)) => {
                let message =
                    Body::copied(bytes, is_sync).map(|body| Message { peer, id, tag: envelope.tag, body });
                let kept = message
                    .ok_or(NoMemory)
                    .and_then(|it| to.receives.keep(to.shared, to.outbox, envelope, it));
                return self.check(to, peer, kept).unwrap_or_default();
            }
            (Some(receive), None) => Sink::Matched { receive, status, answer },
            (None, None) => {
                return self.copy_aside(to, peer, size, |bytes| Sink::Unmatched {
                    envelope,
                    id,
                    is_sync,
                    bytes,
                });
            }
        };
        self.payload = Some(Payload { left: size, sink });
    }

    #[inline(never)]
    fn copy_aside<T, H>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        size: usize,
        sink: impl FnOnce(Box<[u8]>) -> Sink,
    ) {
        let bytes = try_allocate(size, |bytes| bytes.resize(size, 0)).ok_or(NoMemory);
        self.payload = self.check(to, peer, bytes).map(|bytes| Payload { left: size, sink: sink(bytes) });
    }

    /// A stream cannot go on without one of its messages.
    #[inline(always)]
    fn check<T, H, R>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        kept: Result<R, NoMemory>,
    ) -> Option<R> {
        kept.inspect_err(|NoMemory| self.give_up(to, peer)).ok()
    }

    #[cold]
    fn give_up<T, H>(&mut self, to: &mut Consumers<'_, T, H>, peer: PeerId) {
        to.receives.budget_mut().free_spare();
        let (count, mebibytes) = (to.shared.stats.unexpected_depth, to.shared.stats.unexpected_bytes >> 20);
        let cause = format!(
            "its message found this rank out of memory, with {count} unexpected ones in {mebibytes} MiB: \
             post receives sooner"
        );
        to.shared.events.push_back(Event::Parked(peer, Chore::Lost(cause.into())));
        self.is_closed = true;
    }

    /// Returns the new offset.
    #[inline(never)]
    fn begin_other<T: Transport, H: Host>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        frame: Frame,
        mut offset: usize,
    ) -> Result<usize, BadFrame> {
        match frame {
            Frame::Eager { envelope, id, size, is_sync } => {
                self.begin_eager(to, peer, envelope, id, size, is_sync, &mut offset);
            }
            Frame::Offer { envelope, id, size, is_contiguous, is_held } => {
                self.received.count(size);
                let body =
                    Body::Offered(Offer { size, is_contiguous, is_held, address: self.address.take() });
                let message = Message { peer, id, tag: envelope.tag, body };
                let kept = to.receives.arrived(to.shared, to.outbox, envelope, message);
                self.check(to, peer, kept);
            }
            Frame::Recalled { ticket, size } => {
                to.receives.budget().expect(peer, ticket, size)?;
                self.copy_aside(to, peer, size, |bytes| Sink::Recalled { ticket, bytes });
            }
            Frame::Pushed { transfer } => {
                to.receives.transfers_mut().landed(to.shared, to.outbox, peer, transfer)?
            }
            Frame::Address(address) => self.address = NonZeroU64::new(address),
            Frame::Matched { .. }
            | Frame::Keys { .. }
            | Frame::Grant { .. }
            | Frame::CancelAnswer { .. }
            | Frame::CheckpointAnswer
            | Frame::Recall { .. }
            | Frame::Throttle(_) => {
                to.outbox.answered(to.shared, peer, frame)?;
            }
            Frame::Data { transfer, size } => {
                to.receives.transfers_mut().expect_data(to.shared, peer, transfer, size)?;
                self.payload = Some(Payload { left: size, sink: Sink::Transfer(transfer) });
            }
            Frame::Packet { size } => {
                self.received.count(size);
                self.payload = Some(Payload { left: size, sink: Sink::Packet });
            }
            Frame::Cancel { envelope, id } => {
                let is_cancelled = to.receives.withdraw(to.shared, to.outbox, peer, envelope, id);
                to.outbox.reply(peer, Frame::CancelAnswer { id, is_cancelled });
            }
            Frame::Checkpoint => to.outbox.reply(peer, Frame::CheckpointAnswer),
            Frame::Window(_) => unreachable!("see begin_window"),
            Frame::Padding => {}
        }
        Ok(offset)
    }

    /// Returns the offset behind what it has taken, which is all of the frame if that is here.
    #[inline(never)]
    fn begin_window<T: Transport, H: Host>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        header: &[u8; HEADER_LEN],
        offset: usize,
    ) -> Result<usize, BadFrame> {
        let frame = WindowFrame::decode(header)?;
        self.received.count(frame.size);
        let mut arrival =
            to.windows.begin(&mut Tools { shared: to.shared, outbox: to.outbox }, peer, frame)?;
        let inbox = to.shared.transport.inbox();
        let is_last = offset + frame.size == inbox.len();
        let Some(bytes) = inbox.get(offset..offset + frame.size) else {
            self.payload = Some(Payload { left: frame.size, sink: Sink::Window(frame, arrival) });
            return Ok(offset);
        };
        to.windows.take(&mut to.shared.host, peer, frame, &mut arrival, bytes);
        to.windows.arrived(
            &mut Tools { shared: to.shared, outbox: to.outbox },
            peer,
            frame,
            arrival,
            is_last,
        )?;
        Ok(offset + frame.size)
    }

    #[inline(never)]
    fn finish_payload<T: Transport, H: Host>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
    ) -> Result<(), BadFrame> {
        match self.payload.take().expect("there is a payload").sink {
            Sink::Matched { receive, status, answer } => finish_eager(to, peer, &receive, status, answer),
            Sink::Unmatched { envelope, id, is_sync, bytes } => {
                let message = Message { peer, id, tag: envelope.tag, body: Body::Heap { bytes, is_sync } };
                let kept = to.receives.arrived(to.shared, to.outbox, envelope, message);
                self.check(to, peer, kept);
            }
            Sink::Recalled { ticket, bytes } => {
                to.receives.budget_mut().arrived(to.shared, to.outbox, ticket, bytes)
            }
            Sink::Transfer(index) => to.receives.transfers_mut().advance(to.shared, to.outbox, index),
            Sink::Packet => {}
            Sink::Window(frame, arrival) => {
                to.windows.arrived(
                    &mut Tools { shared: to.shared, outbox: to.outbox },
                    peer,
                    frame,
                    arrival,
                    false,
                )?;
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn finish_eager<T, H>(
    to: &mut Consumers<'_, T, H>,
    peer: PeerId,
    receive: &Receive,
    status: Status,
    answer: Option<u32>,
) {
    to.shared.events.push_back(Event::Received { request: receive.request, status });
    if let Some(id) = answer {
        to.outbox.reply(peer, Frame::Matched { id });
    }
}

impl Payload {
    /// Returns how many bytes went straight to their place.
    #[inline(never)]
    fn read<T: Transport, H>(&mut self, to: &mut Consumers<'_, T, H>, peer: PeerId) -> usize {
        let (transport, left) = (&mut to.shared.transport, self.left);
        let mut read_into = |Receive { buffer, .. }: &mut Receive| {
            let room = buffer.bytes_mut().unwrap_or_default();
            let fitting = room.len().min(left);
            let len = transport.read(peer, &mut room[..fitting], left);
            buffer.split_off_front(len).len()
        };
        let len = match &mut self.sink {
            Sink::Matched { receive, .. } | Sink::Window(_, Arrival::Place(receive)) => read_into(receive),
            Sink::Window(frame, Arrival::Fetch) => read_into(to.windows.fetch(frame.window, peer)),
            // More pieces are likely to follow.
            Sink::Window(_, Arrival::Gather(_)) => transport.read(peer, &mut [], 16 * MAX_APPEND),
            Sink::Transfer(index) => read_into(to.receives.transfers_mut().receive(*index)),
            Sink::Unmatched { bytes, .. } | Sink::Recalled { bytes, .. } => {
                transport.read(peer, last(bytes, left), left)
            }
            Sink::Packet => transport.read(peer, &mut [], left),
        };
        self.left -= len;
        len
    }

    /// Takes these bytes of the inbox.
    #[inline(never)]
    fn take<T: Transport, H: Host>(
        &mut self,
        to: &mut Consumers<'_, T, H>,
        peer: PeerId,
        range: std::ops::Range<usize>,
    ) {
        let (from, host) = (&to.shared.transport.inbox()[range], &mut to.shared.host);
        match &mut self.sink {
            Sink::Matched { receive, .. } => receive.fill(host, from),
            Sink::Window(frame, arrival) => to.windows.take(host, peer, *frame, arrival, from),
            Sink::Transfer(index) => to.receives.transfers_mut().receive(*index).fill(host, from),
            Sink::Unmatched { bytes, .. } | Sink::Recalled { bytes, .. } => {
                last(bytes, self.left)[..from.len()].copy_from_slice(from)
            }
            Sink::Packet if to.shared.is_in_background => {
                let chore = Chore::Packet(from.into());
                to.shared.parked_bytes += chore.weight();
                to.shared.events.push_back(Event::Parked(peer, chore));
            }
            Sink::Packet => {}
        }
        self.left -= from.len();
    }
}

fn last(bytes: &mut [u8], len: usize) -> &mut [u8] {
    let start = bytes.len() - len;
    &mut bytes[start..]
}
