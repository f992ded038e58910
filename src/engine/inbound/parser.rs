//! Turns one peer's bytes into frames, and hands each to the part of the engine that it is for.

use std::num::NonZeroU64;

use super::Consumers;
use super::payload::{Payload, Sink};
use crate::engine::frame::{BadFrame, Frame, HEADER_LEN, WindowFrame};
use crate::engine::host::{Chore, Envelope, Event, Host, Status};
use crate::engine::matching::{Body, Message, Offer, Receive, try_allocate};
use crate::engine::receives::NoMemory;
use crate::engine::traffic::Traffic;
use crate::engine::window::Tools;
use crate::transport::{PeerId, Transport};

/// How far one peer's stream has been parsed.
#[derive(Default)]
pub struct Parser {
    /// The start of a header that arrived in pieces.
    header: [u8; HEADER_LEN],
    header_len: u8,
    pub payload: Option<Payload>,
    /// That of the next offer.
    address: Option<NonZeroU64>,
    pub is_closed: bool,
    pub received: Traffic,
}

impl Parser {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.header_len == 0 && self.payload.is_none() && !self.is_closed
    }

    #[inline(always)]
    pub fn take_header<T: Transport, H: Host>(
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
    pub fn finish_payload<T: Transport, H: Host>(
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
