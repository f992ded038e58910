//! What comes from the device: completions, chunks in rings, and alarms.

use std::collections::VecDeque;
use std::time::Duration;

use rdma_sys::ibv_port_state::IBV_PORT_ACTIVE;
use rdma_sys::ibv_wc_status::{IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS};

use super::channels::find;
use super::chunk::{CELL_LEN, HEADER_LEN, Header};
use super::pools::RECEIVE_BIT;
use super::sender::Hold;
use super::sys::{self, Alarm, Completion, POLL_BATCH};
use super::{Channel, Inbox, State, Verbs};
use crate::memory::Slot;
use crate::transport::{PeerId, Signal};

/// A peer counts as busy, and is offered a ring, after this many small chunks.
const BUSY_CHUNKS: u32 = 16;

impl Channel {
    #[inline]
    pub(super) fn signal(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) {
        if self.state == State::Open && !std::mem::replace(&mut self.is_signalled, true) {
            signals.push_back(Signal::Readable(peer));
        }
    }
}

impl Verbs {
    #[inline]
    pub fn poll(&mut self, signals: &mut VecDeque<Signal>) {
        if self.by_number.is_empty() {
            return;
        }
        self.ring_quota = POLL_BATCH;
        for &peer in &self.ringed {
            let channel = find(&mut self.channels, peer);
            if channel.ring.as_ref().is_some_and(|ring| self.rings.has_begun(ring, channel.next)) {
                channel.signal(peer, signals);
            }
        }
        self.poll_completions(signals);
        for _ in 0..self.crowded.len() {
            let peer = self.crowded.remove(0);
            if self.post(peer, signals) || self.channel(peer).failure.is_some() {
                self.channel(peer).is_crowded = false;
            } else {
                self.crowded.push(peer);
            }
        }
    }

    /// Returns whether there may be more.
    #[inline(always)]
    fn poll_completions(&mut self, signals: &mut VecDeque<Signal>) -> bool {
        self.completions.clear();
        let polled = self.completion_queue.poll(&mut self.completions);
        for index in 0..self.completions.len() {
            self.complete(self.completions[index], signals);
        }
        if let Err(error) = polled.and_then(|()| self.shared.pools.repost()) {
            self.fail_all(error.to_string(), signals);
        }
        self.completions.len() == POLL_BATCH
    }

    /// Takes every completion that is there now.
    fn drain_completions(&mut self, signals: &mut VecDeque<Signal>) {
        let most = self.shared.full_budget + self.shared.pools.buffers.count();
        for _ in 0..=most / POLL_BATCH {
            if !self.poll_completions(signals) {
                break;
            }
        }
    }

    #[inline(never)]
    fn complete(&mut self, completion: Completion, signals: &mut VecDeque<Signal>) {
        let mut slot = (completion.id & RECEIVE_BIT != 0).then_some(Slot(completion.id as u16));
        match self.by_number.get(&completion.queue_pair) {
            None => {}
            Some(&peer) if completion.status != IBV_WC_SUCCESS => {
                let hint = if completion.status == IBV_WC_RETRY_EXC_ERR {
                    ": the peer or the path to it is down"
                } else {
                    ""
                };
                let status = sys::describe_status(completion.status);
                self.fail(peer, format!("{} reported \"{status}\"{hint}", self.port.name()), signals);
            }
            Some(&peer) if slot.is_none() => self.sent(peer, completion.id as u32, signals),
            Some(&peer) => {
                if let Err(what) = self.received(peer, completion, &mut slot, signals) {
                    self.reject(peer, what, signals);
                }
            }
        }
        slot.into_iter().for_each(|slot| self.shared.pools.recycle(slot));
    }

    fn sent(&mut self, peer: PeerId, id: u32, signals: &mut VecDeque<Signal>) {
        let sender = &mut find(&mut self.channels, peer).sender;
        while let Some(hold) = sender.retire(id, &mut self.shared) {
            match hold {
                Hold::Write { id, lease } => {
                    self.cache.release(lease);
                    signals.push_back(Signal::Written { peer, id });
                }
                Hold::Probe => self.probes.push((peer, Ok(()))),
                Hold::Nothing | Hold::Buffer(_) => {}
            }
        }
    }

    /// Takes the slot if it holds a chunk.
    fn received(
        &mut self,
        peer: PeerId,
        completion: Completion,
        slot: &mut Option<Slot>,
        signals: &mut VecDeque<Signal>,
    ) -> Result<(), &'static str> {
        let channel = find(&mut self.channels, peer);
        match (completion.immediate, *slot) {
            _ if channel.state == State::Lost => {}
            (Some(slot), _) if completion.is_remote_write => {
                signals.push_back(Signal::Landed { peer, slot: slot as u16 })
            }
            (Some(credit), _) => channel.sender.credited(credit)?,
            (None, buffer) => {
                let chunk =
                    buffer.and_then(|slot| self.shared.pools.buffers.bytes(slot).get(..completion.len));
                let header = chunk.and_then(Header::of).ok_or("a malformed chunk")?;
                if channel.arrived.len() >= self.settings.credits {
                    return Err("more chunks than it has credit for");
                }
                channel.sender.credited(header.credit)?;
                channel.arrived.extend(slot.take().map(|slot| (slot, header)));
                channel.signal(peer, signals);
            }
        }
        Ok(())
    }

    /// Puts the stream's next chunk in the inbox, if it is here.
    #[inline]
    pub fn read(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) {
        self.channel(peer).is_signalled = false;
        match self.load_chunk(peer) {
            Err(what) => {
                self.clear_inbox();
                self.reject(peer, what, signals);
            }
            Ok(Some(len)) => self.consumed(peer, len, signals),
            Ok(None) => self.report_failure(peer, signals),
        }
    }

    #[inline]
    fn load_chunk(&mut self, peer: PeerId) -> Result<Option<usize>, &'static str> {
        let channel = find(&mut self.channels, peer);
        let header = match (channel.arrived.front(), &channel.ring) {
            _ if channel.state != State::Open => return Ok(None),
            (Some(&(slot, header)), _) if header.number == channel.next as u16 => {
                channel.arrived.pop_front();
                self.inbox = Inbox::Buffer(slot, header.len);
                header
            }
            (_, Some(ring)) => {
                let Some(header) = self.rings.read(ring, channel.next) else { return Ok(None) };
                self.inbox = Inbox::Cell(header.len);
                channel.sender.credited(header.credit)?;
                header
            }
            (Some(_), None) => return Err("a chunk out of order"),
            (None, None) => return Ok(None),
        };
        channel.next += 1;
        if header.is_ring_offer {
            let body = self.inbox().to_vec();
            self.clear_inbox();
            self.channel(peer).sender.accept_ring(&body)?;
        }
        Ok(Some(header.len))
    }

    /// Gives credit for a chunk, and sees whether another is waiting.
    #[inline]
    fn consumed(&mut self, peer: PeerId, len: usize, signals: &mut VecDeque<Signal>) {
        let channel = find(&mut self.channels, peer);
        channel.sender.credit_earned = channel.next as u32;
        // Half the window, so that the sender never runs dry while the credit is on its way.
        channel.sender.owes_credit |=
            channel.sender.credit_unsent() as usize >= self.settings.credits.div_ceil(2);
        self.ring_quota = self.ring_quota.saturating_sub(1);
        let in_ring = channel.ring.as_ref().is_some_and(|ring| self.rings.has_begun(ring, channel.next));
        if !channel.arrived.is_empty() || channel.failure.is_some() || (in_ring && self.ring_quota > 0) {
            channel.signal(peer, signals);
        }
        if channel.ring.is_none() && HEADER_LEN + len <= CELL_LEN {
            self.count_small_chunk(peer);
        }
        if self.channel(peer).sender.has_unposted() {
            self.post(peer, signals);
        }
    }

    fn count_small_chunk(&mut self, peer: PeerId) {
        let channel = find(&mut self.channels, peer);
        channel.small_chunks = (channel.small_chunks + 1) % BUSY_CHUNKS;
        let Some(ring) = (channel.small_chunks == 0).then(|| self.rings.take(&self.domain)).flatten() else {
            return;
        };
        if channel.sender.offer_ring(&mut self.shared, ring.remote) {
            channel.ring = Some(ring);
            self.ringed.push(peer);
        } else {
            self.rings.give_back(ring);
        }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &[u8] {
        match self.inbox {
            Inbox::Empty => &[],
            Inbox::Buffer(slot, len) => &self.shared.pools.buffers.bytes(slot)[HEADER_LEN..][..len],
            Inbox::Cell(len) => self.rings.body(len),
        }
    }

    #[inline]
    pub fn clear_inbox(&mut self) {
        if let Inbox::Buffer(slot, _) = std::mem::replace(&mut self.inbox, Inbox::Empty) {
            self.shared.pools.recycle(slot);
        }
    }

    /// The peer's socket has closed. What it sent before that may still be in the completion queue.
    pub fn hang_up(&mut self, peer: PeerId, cause: String, signals: &mut VecDeque<Signal>) {
        self.drain_completions(signals);
        self.fail(peer, cause, signals);
    }

    pub(super) fn fail(&mut self, peer: PeerId, cause: String, signals: &mut VecDeque<Signal>) {
        let channel = find(&mut self.channels, peer);
        if channel.failure.is_none() {
            if channel.state == State::Connecting {
                self.probes.push((peer, Err(cause.clone())));
            }
            channel.failure = Some(cause);
            channel.signal(peer, signals);
        }
    }

    /// Fails a peer that has broken the protocol, and reads no more from it.
    fn reject(&mut self, peer: PeerId, what: &str, signals: &mut VecDeque<Signal>) {
        self.fail(peer, format!("it broke the protocol with {what}"), signals);
        self.report_failure(peer, signals);
    }

    fn report_failure(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) {
        let channel = find(&mut self.channels, peer);
        if let (State::Open, Some(cause)) = (channel.state, &channel.failure) {
            signals.push_back(Signal::Lost(peer, cause.as_str().into()));
            channel.state = State::Lost;
            channel.arrived.drain(..).for_each(|(slot, _)| self.shared.pools.recycle(slot));
        }
    }

    fn fail_all(&mut self, cause: String, signals: &mut VecDeque<Signal>) {
        for peer in self.by_number.values().copied().collect::<Vec<_>>() {
            self.fail(peer, cause.clone(), signals);
        }
        self.outage = Some(cause);
    }

    fn is_port_active(&self) -> bool {
        self.domain.context.port(self.port.number).is_ok_and(|port| port.state == IBV_PORT_ACTIVE)
    }

    pub fn handle_alarms(&mut self, signals: &mut VecDeque<Signal>) {
        self.drain_completions(signals);
        let name = self.port.name();
        let port_down = format!("the port {name} went down");
        for _ in 0..POLL_BATCH {
            match self.domain.context.next_alarm() {
                None => break,
                // The news may be hours old, and the queue pairs can outlive a short outage.
                Some(Alarm::PortDown(port)) if port == self.port.number && !self.is_port_active() => {
                    self.fail_all(port_down.clone(), signals)
                }
                Some(Alarm::PortUp(port)) if port == self.port.number => {
                    drop(self.outage.take_if(|it| *it == port_down))
                }
                Some(Alarm::Device(what)) => {
                    self.fail_all(format!("the device {name} failed: {what}"), signals)
                }
                Some(Alarm::QueuePair { number, what }) => {
                    if let Some(&peer) = self.by_number.get(&number) {
                        self.fail(peer, format!("the queue pair on {name} had {what}"), signals);
                    }
                }
                Some(_) => {}
            }
        }
    }

    pub fn tick(&mut self, now: Duration, signals: &mut VecDeque<Signal>) {
        self.cache.apply_changes();
        let due = self.stopped.partition_point(|stopped| stopped.until < now);
        if due > 0 {
            self.drain_completions(signals);
            self.shared.budget += self.stopped.drain(..due).map(|stopped| stopped.budget).sum::<usize>();
        }
    }
}
