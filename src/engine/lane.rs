//! One peer's output: its queues, and the frame that is on its way into the stream.

use super::burst::Burst;
use super::fifo::{Fifo, Store};
use super::frame::{Frame, HEADER_LEN};
use super::host::{Envelope, Event, Host, Request};
use super::lead::Lead;
use super::outgoing::{Outgoing, Sequel};
use super::shared::Shared;
use super::traffic::Traffic;
use crate::memory::SendBuffer;
use crate::transport::{MAX_APPEND, PeerId, Terms, Transport};

/// What the queues of all lanes hold.
#[derive(Default)]
pub struct Stores {
    outgoing: Store<Outgoing>,
    departing: Store<(u64, Request)>,
}

impl Stores {
    pub fn len(&self) -> usize {
        self.outgoing.len() + self.departing.len()
    }
}

#[derive(Default)]
pub struct Lane {
    last_id: u32,
    /// One more than the largest message that may skip the queue: 0 unless the connection is open and the
    /// queue is empty.
    copy_bound: u32,
    is_shared_memory: bool,
    /// The peer has no room for messages that it has not asked for.
    is_throttled: bool,
    burst: Burst,
    /// Answers to the peer. They go first, between whole frames, so that its transfers never wait for ours.
    replies: Fifo,
    /// Messages and packets, in the order that they were started.
    queue: Fifo,
    /// What is left of the current frame's payload.
    current: Option<(SendBuffer, Sequel)>,
    /// Sends that are wholly in the stream, and end when it has left this process up to their position.
    departing: Fifo,
    is_backlogged: bool,
    is_closed: bool,
    pub sent: Traffic,
    pub lead: Lead,
    /// How often its output has had to wait for room, and whether it does now.
    stalls: u32,
    is_stalled: bool,
}

impl Lane {
    /// One message in 256 may not. It ends in an event, so that even a loop of short sends polls, and hears of a
    /// throttle.
    #[inline]
    pub fn may_skip_queue(&self, size: usize) -> bool {
        size < self.copy_bound as usize && self.last_id as u8 != u8::MAX
    }

    pub fn throttle(&mut self, is_on: bool) {
        (self.is_throttled, self.copy_bound) = (is_on, 0);
    }

    /// There, no sends are merged: they would share no packet.
    #[inline]
    pub fn is_shared_memory(&self) -> bool {
        self.is_shared_memory
    }

    /// The id that the next message will have, unless [`Self::take_id`] is called.
    #[inline]
    pub fn next_id(&self) -> u32 {
        self.last_id.wrapping_add(1)
    }

    #[inline]
    pub fn take_id(&mut self) -> u32 {
        self.last_id = self.next_id();
        self.last_id
    }

    #[inline]
    pub fn burst(&mut self) -> &mut Burst {
        &mut self.burst
    }

    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.is_backlogged
    }

    pub fn set_backlogged(&mut self, is_backlogged: bool) {
        self.is_backlogged = is_backlogged;
    }

    pub fn note_stall(&mut self, is_stalled: bool) {
        let was_stalled = std::mem::replace(&mut self.is_stalled, is_stalled);
        self.stalls = self.stalls.saturating_add((is_stalled && !was_stalled).into());
    }

    pub fn stalls(&self) -> (u32, bool) {
        (self.stalls, self.is_stalled && !self.is_closed)
    }

    pub fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    /// The envelope and size of each message that has not begun to go out.
    pub fn queued<'a>(&'a self, stores: &'a Stores) -> impl Iterator<Item = (Envelope, usize)> + 'a {
        stores.outgoing.iter(&self.queue).filter_map(|item| match item {
            Outgoing::Message { envelope, data, .. } => Some((*envelope, data.len())),
            _ => None,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether anything has yet to go into the stream.
    pub fn has_output(&self) -> bool {
        self.is_in_mid_frame() || !self.queue.is_empty() || !self.replies.is_empty()
    }

    pub fn is_in_mid_frame(&self) -> bool {
        self.current.is_some()
    }

    pub fn has_departing(&self) -> bool {
        !self.departing.is_empty()
    }

    pub fn push(&mut self, stores: &mut Stores, item: Outgoing) {
        self.copy_bound = 0;
        stores.outgoing.push(&mut self.queue, item);
    }

    pub fn push_reply(&mut self, stores: &mut Stores, frame: Frame) {
        self.copy_bound = 0;
        stores.outgoing.push(&mut self.replies, Outgoing::Control(frame));
    }

    /// False if the message has begun to go out.
    pub fn withdraw(&mut self, stores: &mut Stores, send: Request) -> bool {
        let is_it = |item: &Outgoing| matches!(item, Outgoing::Message { request, .. } if *request == send);
        stores.outgoing.remove_first(&mut self.queue, is_it).is_some()
    }

    /// Appends a frame, or the rest of one. `None` if there is none, or no room for all of it.
    pub fn append_frame<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        stores: &mut Stores,
        to: PeerId,
        terms: Terms,
    ) -> Option<Sequel> {
        if !self.has_output() {
            self.copy_bound =
                if self.is_throttled { 0 } else { terms.eager_limit.min(MAX_APPEND - HEADER_LEN) as u32 + 1 };
            self.is_shared_memory = terms.is_shared_memory;
            return None;
        } else if !self.is_in_mid_frame() {
            self.append_header(shared, stores, to, terms)?;
        }
        let (data, sequel) = self.current.as_mut()?;
        while !data.is_empty() {
            match data.bytes().and_then(|bytes| shared.transport.write(to, bytes)) {
                Some(0) => return None,
                Some(len) => drop(data.split_off_front(len)),
                None => {
                    let room = shared.transport.append(to, 1, data.len())?;
                    match data.split_off_front(room.len()).bytes() {
                        Some(bytes) => room.copy_from_slice(bytes),
                        None => sequel.pack(&mut shared.host, room, data.len()),
                    }
                }
            }
            shared.was_busy = true;
        }
        self.current.take().map(|(_, sequel)| sequel)
    }

    fn append_header<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        stores: &mut Stores,
        to: PeerId,
        terms: Terms,
    ) -> Option<()> {
        if terms.checkpoint_interval.is_some_and(|interval| self.lead.needs_checkpoint(self.sent, interval))
            && self.replies.is_empty()
            && let Some(Outgoing::Message { .. }) = stores.outgoing.front(&self.queue)
        {
            self.lead.add_checkpoint(self.sent)?;
            self.push_reply(stores, Frame::Checkpoint);
        }
        let queue = if self.replies.is_empty() { &mut self.queue } else { &mut self.replies };
        let (prelude, count) = stores.outgoing.front(queue)?.prelude(terms, self.is_throttled);
        let room = shared.transport.append(to, (count + 1) * HEADER_LEN, (count + 1) * HEADER_LEN)?;
        let item = stores.outgoing.pop(queue)?;
        let is_whole = matches!(item, Outgoing::Message { .. } | Outgoing::Packet { request: Some(_), .. });
        shared.stats.shm_messages += u64::from(is_whole && terms.is_shared_memory);
        let (frame, payload, sequel) =
            item.into_frame(terms.eager_limit, self.is_throttled, &mut shared.stats);
        frame.traffic().into_iter().for_each(|size| self.sent.count(size));
        if let Frame::Offer { size, .. } = frame {
            self.lead.discount_offer(size);
        }
        let (header, before) = room.as_chunks_mut().0.split_last_mut().expect("there is room for a header");
        before.fill(prelude.encode());
        *header = frame.encode();
        self.current = Some((payload, sequel));
        Some(())
    }

    pub fn await_departure(&mut self, stores: &mut Stores, position: u64, request: Request) {
        stores.departing.push(&mut self.departing, (position, request));
    }

    /// Takes the oldest send that has left, given where the stream's unsent part starts.
    pub fn next_departed(&mut self, stores: &mut Stores, unsent: u64) -> Option<Request> {
        stores.departing.front(&self.departing).filter(|&&(position, _)| position <= unsent)?;
        stores.departing.pop(&mut self.departing).map(|(_, request)| request)
    }

    /// Fails all that it holds.
    pub fn close(&mut self, stores: &mut Stores, events: &mut impl Extend<Event>) {
        (self.is_closed, self.copy_bound) = (true, 0);
        while let Some(request) = self.next_departed(stores, u64::MAX) {
            events.extend([Event::Sent { request, is_ok: false }]);
        }
        events.extend(self.current.take().and_then(|(_, sequel)| sequel.failure()));
        for queue in [&mut self.replies, &mut self.queue] {
            while let Some(item) = stores.outgoing.pop(queue) {
                events.extend(item.failure());
            }
        }
    }
}
