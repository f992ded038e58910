//! What waits to be sent to a peer, and the frame that it becomes.

use super::frame::Frame;
use super::host::{Envelope, Event, Host, Request};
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
    /// The request is only for packing: an answer will say when the bytes are free.
    Lent(Frame, SendBuffer, Request),
    Owned(Frame, Vec<u8>),
    Piece(Piece),
    /// The payload of a held message.
    Recalled {
        ticket: u64,
        data: SendBuffer,
        request: Request,
    },
}

/// Granted bytes of a large message, to be streamed. With none, it says that they have been pushed.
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
    Lent(Request),
    /// The payload comes from here.
    Owned(Vec<u8>),
    AwaitAnswer {
        envelope: Envelope,
        id: u32,
        request: Request,
        size: usize,
        rest: SendBuffer,
    },
    /// The rest of the piece, which may be empty.
    Continue(Piece),
}

impl Outgoing {
    /// What goes before its own frame, and how many times.
    pub fn prelude(&self, terms: Terms, is_throttled: bool) -> (Frame, usize) {
        let payload_len = match self {
            Self::Message { data, .. } if data.len() > terms.eager_limit || is_throttled => {
                let address = data.address().filter(|_| terms.is_shared_memory);
                return (Frame::Address(address.unwrap_or(0) as u64), address.is_some().into());
            }
            Self::Message { data, .. } | Self::Packet { data, .. } => data.len(),
            Self::Piece(Piece { data, .. }) | Self::Recalled { data, .. } | Self::Lent(_, data, _) => {
                data.len()
            }
            Self::Control(_) | Self::Owned(..) => 0,
        };
        let is_padded = payload_len >= MIN_PADDED_PAYLOAD && !terms.is_shared_memory;
        (Frame::Padding, if is_padded { PADDING_FRAMES } else { 0 })
    }

    /// The header, the payload, and what follows.
    pub fn into_frame(
        self,
        eager_limit: usize,
        is_throttled: bool,
        stats: &mut Stats,
    ) -> (Frame, SendBuffer, Sequel) {
        let nothing = || SendBuffer::scattered(0);
        match self {
            Self::Control(frame) => (frame, nothing(), Sequel::Nothing),
            Self::Lent(frame, data, request) => (frame, data, Sequel::Lent(request)),
            Self::Owned(frame, bytes) => (frame, SendBuffer::scattered(bytes.len()), Sequel::Owned(bytes)),
            Self::Packet { data, request } => (
                Frame::Packet { size: data.len() },
                data,
                request.map_or(Sequel::Nothing, Sequel::CompletePacket),
            ),
            Self::Message { envelope, id, data, request, is_sync }
                if data.len() <= eager_limit && !is_throttled =>
            {
                stats.eager_messages += 1;
                stats.eager_bytes += data.len() as u64;
                let sequel = if is_sync {
                    Sequel::AwaitAnswer { envelope, id, request, size: data.len(), rest: nothing() }
                } else {
                    Sequel::Complete(request)
                };
                (Frame::Eager { envelope, id, size: data.len(), is_sync }, data, sequel)
            }
            Self::Message { envelope, id, data, request, is_sync } => {
                let (is_contiguous, is_held) =
                    (data.address().is_some(), data.len() <= eager_limit && !is_sync);
                stats.rendezvous_messages += 1;
                stats.held_messages += u64::from(is_held);
                let offer = Frame::Offer { envelope, id, size: data.len(), is_contiguous, is_held };
                (
                    offer,
                    nothing(),
                    Sequel::AwaitAnswer { envelope, id, request, size: data.len(), rest: data },
                )
            }
            Self::Recalled { ticket, data, request } => {
                stats.streamed_bytes += data.len() as u64;
                (Frame::Recalled { ticket, size: data.len() }, data, Sequel::Complete(request))
            }
            Self::Piece(piece) if piece.data.is_empty() => {
                (Frame::Pushed { transfer: piece.transfer }, nothing(), Sequel::Continue(piece))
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
            Self::Message { request, .. } | Self::Recalled { request, .. } => {
                Some(Event::Sent { request, is_ok: false })
            }
            Self::Packet { request, .. } => {
                request.map(|request| Event::PacketSent { request, is_ok: false })
            }
            Self::Control(_) | Self::Piece(_) | Self::Lent(..) | Self::Owned(..) => None,
        }
    }
}

impl Sequel {
    /// Fills `into` with the next bytes of a scattered payload, of which `left` come after those.
    pub fn pack(&self, host: &mut impl Host, into: &mut [u8], left: usize) {
        match *self {
            Self::Nothing => unreachable!("see send_packet"),
            Self::Owned(ref bytes) => {
                into.copy_from_slice(&bytes[bytes.len() - left - into.len()..bytes.len() - left])
            }
            Self::Complete(request) | Self::CompletePacket(request) | Self::Lent(request) => {
                host.pack(request, into)
            }
            Self::AwaitAnswer { request, .. } | Self::Continue(Piece { request, .. }) => {
                host.pack(request, into)
            }
        }
    }

    /// As [`Outgoing::failure`].
    pub fn failure(&self) -> Option<Event> {
        match *self {
            Self::Complete(request) | Self::AwaitAnswer { request, .. } => {
                Some(Event::Sent { request, is_ok: false })
            }
            Self::CompletePacket(request) => Some(Event::PacketSent { request, is_ok: false }),
            Self::Nothing | Self::Continue(_) | Self::Lent(_) | Self::Owned(_) => None,
        }
    }
}
