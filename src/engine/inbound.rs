//! Parses a peer's stream, however it is cut up, and steers each payload to its place.

use super::frame::{BadFrame, Frame, HEADER_LEN};
use super::matching::{Body, Message, Receive};
use super::outbound::Grant;
use super::{Engine, Envelope, Event, Host, Status};
use crate::transport::{PeerId, Transport};

/// The part of a frame's payload that has yet to arrive.
pub struct Payload {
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
    Transfer {
        slot: u16,
    },
    Packet,
}

impl<T: Transport, H: Host> Engine<T, H> {
    /// Reads from a peer: straight into the payload's place, if it has one, and then into the inbox.
    #[inline]
    pub(super) fn read(&mut self, id: PeerId) {
        let direct_len = match &mut self.peers[id.index()].payload {
            None => self.transport.read(id, &mut [], 0),
            Some(Payload { left, sink }) => {
                let receive = match sink {
                    Sink::Matched { receive, .. } => Some(receive),
                    Sink::Transfer { slot } => Some(self.transfers.receive(*slot)),
                    Sink::Unmatched { .. } | Sink::Packet => None,
                };
                let len = match receive {
                    Some(Receive { buffer, .. }) => {
                        let room = buffer.bytes_mut().unwrap_or_default();
                        let fitting = room.len().min(*left);
                        let len = self.transport.read(id, &mut room[..fitting], *left);
                        buffer.split_off_front(len).len()
                    }
                    None => self.transport.read(id, sink.room(*left), *left),
                };
                *left -= len;
                len
            }
        };
        if direct_len > 0 || !self.transport.inbox().is_empty() {
            self.was_busy = true;
            self.reading = Some((id, 0));
        }
    }

    /// Parses until the inbox is empty, or up to a packet, whose bytes the host must take first.
    #[inline]
    pub(super) fn parse_inbox(&mut self, id: PeerId, mut offset: usize) {
        let end = self.transport.inbox().len();
        loop {
            let peer = &mut self.peers[id.index()];
            match &mut peer.payload {
                Some(Payload { left: 0, .. }) => self.finish_payload(id),
                _ if offset == end => break,
                Some(Payload { left, sink }) => {
                    let range = offset..end.min(offset + *left);
                    let bytes = &self.transport.inbox()[range.clone()];
                    match sink {
                        Sink::Matched { receive, .. } => receive.fill(&mut self.host, bytes),
                        Sink::Transfer { slot } => self.transfers.receive(*slot).fill(&mut self.host, bytes),
                        Sink::Unmatched { .. } => sink.room(*left)[..bytes.len()].copy_from_slice(bytes),
                        Sink::Packet => {}
                    }
                    (offset, *left) = (range.end, *left - range.len());
                    if let (Sink::Packet, Some(endpoint)) = (sink, peer.endpoint) {
                        self.reading = Some((id, offset));
                        return self.events.push_back(Event::Packet { endpoint, bytes: range });
                    }
                }
                None => {
                    if peer.is_over() {
                        break;
                    } else if let Err(bad) = self.parse_header(id, &mut offset) {
                        self.lose(id, bad.to_string().into());
                    }
                }
            }
        }
        self.reading = None;
        self.transport.clear_inbox();
        self.remove_if_unused(id);
    }

    #[inline(always)]
    fn parse_header(&mut self, id: PeerId, offset: &mut usize) -> Result<(), BadFrame> {
        let peer = &mut self.peers[id.index()];
        let bytes = &self.transport.inbox()[*offset..];
        let frame = if let (0, Some(header)) = (peer.header_len, bytes.first_chunk()) {
            *offset += HEADER_LEN;
            Frame::decode(header)?
        } else {
            let len = bytes.len().min(HEADER_LEN - peer.header_len);
            peer.header[peer.header_len..][..len].copy_from_slice(&bytes[..len]);
            (*offset, peer.header_len) = (*offset + len, (peer.header_len + len) % HEADER_LEN);
            if peer.header_len > 0 {
                return Ok(());
            }
            Frame::decode(&peer.header)?
        };
        match frame {
            Frame::Eager { envelope, id: message, size, is_sync } => {
                self.begin_eager(id, envelope, message, size, is_sync, offset);
                Ok(())
            }
            _ => self.begin_other(id, frame),
        }
    }

    #[inline(always)]
    fn begin_eager(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        id: u32,
        size: usize,
        is_sync: bool,
        offset: &mut usize,
    ) {
        let receive = self.take_receive(envelope);
        let whole = self.transport.inbox().get(*offset..*offset + size);
        *offset += whole.map_or(0, <[u8]>::len);
        let (status, answer) =
            (Status { source: envelope.source, tag: envelope.tag, size }, is_sync.then_some(id));
        let sink = match (receive, whole) {
            (Some(mut receive), Some(bytes)) => {
                receive.fill(&mut self.host, bytes);
                return self.finish_eager(peer, &receive, status, answer);
            }
            (None, Some(bytes)) => {
                let body = Body::copied(bytes, is_sync);
                return self.keep(envelope, Message { peer, id, tag: envelope.tag, body });
            }
            (Some(receive), None) => Sink::Matched { receive, status, answer },
            (None, None) => Sink::Unmatched { envelope, id, is_sync, bytes: vec![0; size].into() },
        };
        self.peers[peer.index()].payload = Some(Payload { left: size, sink });
    }

    #[inline]
    fn finish_eager(&mut self, peer: PeerId, receive: &Receive, status: Status, answer: Option<u32>) {
        self.events.push_back(Event::Received { request: receive.request, status });
        if let Some(id) = answer {
            self.reply(peer, Frame::Matched { id });
        }
    }

    fn begin_other(&mut self, peer: PeerId, frame: Frame) -> Result<(), BadFrame> {
        match frame {
            Frame::Eager { .. } => unreachable!("parse_header keeps these"),
            Frame::Offer { envelope, id, size, is_contiguous } => {
                let body = Body::Offered { size, is_contiguous };
                self.arrived(envelope, Message { peer, id, tag: envelope.tag, body });
            }
            Frame::Matched { id } => self.matched(peer, id)?,
            Frame::Grant { id, slot, len, is_last, remote } => {
                self.granted(peer, id, Grant { slot, len: len as usize, is_last, remote })?;
            }
            Frame::Data { slot, size } => {
                self.expect_data(peer, slot, size)?;
                self.peers[peer.index()].payload =
                    Some(Payload { left: size, sink: Sink::Transfer { slot } });
            }
            Frame::Packet { size } => {
                self.peers[peer.index()].payload = Some(Payload { left: size, sink: Sink::Packet })
            }
            Frame::Cancel { envelope, id } => self.cancel_asked(peer, envelope, id),
            Frame::CancelAnswer { id, is_cancelled } => self.cancel_answered(peer, id, is_cancelled)?,
            Frame::Padding => {}
        }
        Ok(())
    }

    fn finish_payload(&mut self, peer: PeerId) {
        match self.peers[peer.index()].payload.take().expect("there is a payload").sink {
            Sink::Matched { receive, status, answer } => self.finish_eager(peer, &receive, status, answer),
            Sink::Unmatched { envelope, id, is_sync, bytes } => {
                self.arrived(
                    envelope,
                    Message { peer, id, tag: envelope.tag, body: Body::Heap { bytes, is_sync } },
                );
            }
            Sink::Transfer { slot } => self.advance_transfer(slot),
            Sink::Packet => {}
        }
    }

    pub(super) fn fail_payload(&mut self, id: PeerId) {
        if let Some(Payload { sink: Sink::Matched { receive, status, .. }, .. }) =
            self.peers[id.index()].payload.take()
        {
            self.events.push_back(Event::ReceiveFailed { request: receive.request, source: status.source });
        }
    }
}

impl Sink {
    /// Where the last `left` bytes of an unmatched message go.
    fn room(&mut self, left: usize) -> &mut [u8] {
        let Self::Unmatched { bytes, .. } = self else { return &mut [] };
        let filled = bytes.len() - left;
        &mut bytes[filled..]
    }
}
