//! What waits to be sent to a peer, and the frame that it becomes.

use super::frame::Frame;
use super::host::{Envelope, Event, Request};
use crate::memory::SendBuffer;
use crate::stats::Stats;
use crate::transport::Terms;

/// The most of a large message that goes out before other traffic gets a turn.
const MAX_DATA_FRAME: usize = 4 << 20;

/// A large payload starts 96 bytes into its packet, not 24. The kernel copies it from the user's buffer to a fresh
/// page and out again, and at 96 neither copy is slow (see `SKEW` in the pools) for a buffer aligned in a usual way.
const PADDING_FRAMES: usize = 3;
const MIN_PADDED_PAYLOAD: usize = 16 << 10;

pub enum Outgoing {
    /// Eager or offered: that depends on the transport, which is not known until the connection is open.
    Message {
        envelope: Envelope,
        id: u32,
        data: SendBuffer,
        request: Request,
        is_sync: bool,
    },
    Packet {
        data: SendBuffer,
        request: Option<Request>,
    },
    Control(Frame),
    Piece(Piece),
}

/// Granted bytes of a large message, to be streamed.
pub struct Piece {
    pub id: u32,
    pub transfer: u16,
    pub data: SendBuffer,
    pub request: Request,
}

/// What is left to do once a frame is wholly in the stream.
pub enum Sequel {
    Nothing,
    Complete(Request),
    CompletePacket(Request),
    AwaitAnswer {
        id: u32,
        request: Request,
        rest: SendBuffer,
    },
    /// The rest of the piece, which may be empty.
    Continue(Piece),
}

impl Outgoing {
    /// What goes before its own frame, and how many times.
    pub fn prelude(&self, terms: Terms) -> (Frame, usize) {
        let payload_len = match self {
            Self::Message { data, .. } if data.len() > terms.eager_limit => {
                let address = data.address().filter(|_| terms.is_shared_memory);
                return (Frame::Address(address.unwrap_or(0) as u64), address.is_some().into());
            }
            Self::Message { data, .. } | Self::Packet { data, .. } | Self::Piece(Piece { data, .. }) => {
                data.len()
            }
            Self::Control(_) => 0,
        };
        let is_padded = payload_len >= MIN_PADDED_PAYLOAD && !terms.is_shared_memory;
        (Frame::Padding, if is_padded { PADDING_FRAMES } else { 0 })
    }

    /// The header, the payload, and what follows.
    pub fn into_frame(self, eager_limit: usize, stats: &mut Stats) -> (Frame, SendBuffer, Sequel) {
        let nothing = || SendBuffer::scattered(0);
        match self {
            Self::Control(frame) => (frame, nothing(), Sequel::Nothing),
            Self::Packet { data, request } => (
                Frame::Packet { size: data.len() },
                data,
                request.map_or(Sequel::Nothing, Sequel::CompletePacket),
            ),
            Self::Message { envelope, id, data, request, is_sync } if data.len() <= eager_limit => {
                stats.eager_messages += 1;
                stats.eager_bytes += data.len() as u64;
                let sequel = if is_sync {
                    Sequel::AwaitAnswer { id, request, rest: nothing() }
                } else {
                    Sequel::Complete(request)
                };
                (Frame::Eager { envelope, id, size: data.len(), is_sync }, data, sequel)
            }
            Self::Message { envelope, id, data, request, .. } => {
                stats.rendezvous_messages += 1;
                let offer =
                    Frame::Offer { envelope, id, size: data.len(), is_contiguous: data.address().is_some() };
                (offer, nothing(), Sequel::AwaitAnswer { id, request, rest: data })
            }
            Self::Piece(mut piece) => {
                let data = piece.data.split_off_front(MAX_DATA_FRAME);
                (Frame::Data { transfer: piece.transfer, size: data.len() }, data, Sequel::Continue(piece))
            }
        }
    }

    /// The event that ends it when its peer has gone. A piece's request is failed with the unanswered sends.
    pub fn failure(&self) -> Option<Event> {
        match *self {
            Self::Message { request, .. } => Some(Event::Sent { request, is_ok: false }),
            Self::Packet { request, .. } => {
                request.map(|request| Event::PacketSent { request, is_ok: false })
            }
            Self::Control(_) | Self::Piece(_) => None,
        }
    }
}

impl Sequel {
    /// Whose payload the frame carries.
    pub fn request(&self) -> Option<Request> {
        match *self {
            Self::Nothing => None,
            Self::Complete(request) | Self::CompletePacket(request) => Some(request),
            Self::AwaitAnswer { request, .. } | Self::Continue(Piece { request, .. }) => Some(request),
        }
    }

    /// As [`Outgoing::failure`].
    pub fn failure(&self) -> Option<Event> {
        match *self {
            Self::Complete(request) | Self::AwaitAnswer { request, .. } => {
                Some(Event::Sent { request, is_ok: false })
            }
            Self::CompletePacket(request) => Some(Event::PacketSent { request, is_ok: false }),
            Self::Nothing | Self::Continue(_) => None,
        }
    }
}
