//! Steers the bytes of a payload to their place, as they come.

use super::Consumers;
use crate::engine::frame::WindowFrame;
use crate::engine::host::{Chore, Envelope, Event, Host, Status};
use crate::engine::matching::Receive;
use crate::engine::window::Arrival;
use crate::transport::{MAX_APPEND, PeerId, Transport};

/// The part of a frame's payload that has yet to arrive.
pub struct Payload {
    pub left: usize,
    pub sink: Sink,
}

pub enum Sink {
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

impl Payload {
    /// Returns how many bytes went straight to their place.
    #[inline(never)]
    pub fn read<T: Transport, H>(&mut self, to: &mut Consumers<'_, T, H>, peer: PeerId) -> usize {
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
    pub fn take<T: Transport, H: Host>(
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
