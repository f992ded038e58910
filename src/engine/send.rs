//! Starting sends, and cancelling them.

use super::burst::Urgency;
use super::frame::{Frame, HEADER_LEN};
use super::outbound::{Outgoing, Send};
use super::{Engine, Envelope, Event, Host, Request};
use crate::memory::Buffer;
use crate::transport::{PeerId, Transport};

/// A small send whose bytes have been copied, so that it needs no event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copied {
    /// Names the message to [`Engine::cancel_send`].
    pub id: u32,
    /// It has yet to leave, as it is merged or found no room: see [`Engine::await_departure`].
    pub is_held: bool,
}

/// The commonest size is not worth a call to `memcpy`.
#[inline(always)]
fn copy_small(into: &mut [u8], from: &[u8]) {
    match from.len() {
        8 => into[..8].copy_from_slice(&from[..8]),
        _ => into.copy_from_slice(from),
    }
}

impl<T: Transport, H: Host> Engine<T, H> {
    /// The fast path of a standard send. `None` if the message must go through [`Self::send`].
    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        bytes: &[u8],
        urgency: Urgency,
    ) -> Option<Copied> {
        let size = bytes.len();
        let copied =
            self.try_copy(to, |id| Frame::Eager { envelope, id, size, is_sync: false }, [bytes], urgency)?;
        self.stats.eager_messages += 1;
        self.stats.eager_bytes += size as u64;
        Some(copied)
    }

    /// The fast path of a packet. `None` if it must go through [`Self::send_packet`].
    pub fn try_send_packet(&mut self, to: PeerId, parts: [&[u8]; 2], urgency: Urgency) -> Option<Copied> {
        let size = parts[0].len() + parts[1].len();
        let copied = self.try_copy(to, |_| Frame::Packet { size }, parts, urgency)?;
        self.stats.packets += 1;
        self.stats.packet_bytes += size as u64;
        Some(copied)
    }

    #[inline(always)]
    fn try_copy<const PARTS: usize>(
        &mut self,
        to: PeerId,
        frame: impl FnOnce(u32) -> Frame,
        parts: [&[u8]; PARTS],
        urgency: Urgency,
    ) -> Option<Copied> {
        let peer = self.peers.get_mut(to.index())?;
        let size: usize = parts.iter().map(|part| part.len()).sum();
        if size >= peer.copy_bound {
            return None;
        }
        let len = HEADER_LEN + size;
        let (header, mut room) = self.transport.append(to, len, len)?.split_first_chunk_mut()?;
        let id = peer.take_id();
        *header = frame(id).encode();
        for part in parts {
            copy_small(room.split_off_mut(..part.len())?, part);
        }

        let may_merge = self.merges && urgency == Urgency::Nonblocking;
        if may_merge && peer.burst.holds(self.polls, self.transport.ticks()) {
            self.stats.merged_messages += 1;
        } else if self.transport.flush(to) {
            if may_merge {
                peer.burst.flushed(self.transport.ticks());
            }
            return Some(Copied { id, is_held: false });
        }
        self.is_stirred = true;
        if !peer.is_backlogged {
            self.add_to_backlog(to);
        }
        Some(Copied { id, is_held: true })
    }

    /// Reports [`Event::Sent`] once all that has been copied for a peer so far has left this process.
    pub fn await_departure(&mut self, to: PeerId, request: Request) {
        if self.peers[to.index()].is_over() {
            return self.events.push_back(Event::Sent { request, is_ok: false });
        }
        self.departures.push(&mut self.peers[to.index()].departing, (self.transport.output(to).end, request));
        self.add_to_backlog(to);
    }

    /// Starts any send, and returns its id for [`Self::cancel_send`]. In a burst, its end may wait for the next poll.
    pub fn send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: Buffer,
        request: Request,
        is_sync: bool,
    ) -> u32 {
        let peer = &mut self.peers[to.index()];
        // Ids wrap, and a send can wait through any number of later ones.
        let id = std::iter::repeat_with(|| peer.take_id()).find(|&id| !self.awaiting.contains_key(&(to, id)));
        let id = id.expect("the search has no end");
        let is_held = peer.burst.holds(self.polls, self.transport.ticks());
        self.enqueue(to, Outgoing::Message(Send { envelope, id, data, request, is_sync }));
        if is_held {
            self.transport.cork(to);
            self.append_output(to, true);
            self.peers[to.index()].burst.resume(self.transport.ticks());
        } else {
            self.pump_now(to);
            if self.merges {
                self.peers[to.index()].burst.flushed(self.transport.ticks());
            }
        }
        id
    }

    /// Adds bytes to the packet stream. The last part of each packet brings the request, and only that part
    /// may be scattered.
    pub fn send_packet(&mut self, to: PeerId, data: Buffer, request: Option<Request>) {
        self.stats.packet_bytes += data.len() as u64;
        self.enqueue(to, Outgoing::Packet { data, request });
        if request.is_some() {
            self.stats.packets += 1;
            self.pump_now(to);
        }
    }

    /// Takes a send back if it has not been matched, and reports [`Event::CancelAnswered`] either way.
    pub fn cancel_send(&mut self, to: PeerId, envelope: Envelope, id: u32, request: Request) {
        let peer = &mut self.peers[to.index()];
        let is_it = |item: &Outgoing| matches!(item, Outgoing::Message(send) if send.request == request);
        let is_unsent = self.outgoing.remove_first(&mut peer.outbox, is_it).is_some();
        if is_unsent {
            self.events.push_back(Event::Sent { request, is_ok: true });
        }
        if is_unsent || peer.is_over() {
            return self.events.push_back(Event::CancelAnswered { request, is_cancelled: is_unsent });
        }
        self.cancels.insert((to, id), request);
        self.enqueue(to, Outgoing::Control(Frame::Cancel { envelope, id }));
        self.pump_now(to);
    }
}
