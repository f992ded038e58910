//! Reads the peers' streams, however they are cut up, one inbox at a time.

mod parser;
mod payload;

use self::parser::Parser;
use self::payload::{Payload, Sink};
use super::frame::{BadFrame, Frame, HEADER_LEN};
use super::host::{Envelope, Event, Host, Status};
use super::outbox::Outbox;
use super::peers::Peers;
use super::receives::Receives;
use super::shared::Shared;
use super::traffic::Traffic;
use super::window::Windows;
use crate::memory::copy_small;
use crate::per_peer::PerPeer;
use crate::transport::{Look, PeerId, Transport};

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
