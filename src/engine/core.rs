//! The engine itself: it runs rounds of progress, and hands the rest to its parts.

use std::collections::VecDeque;
use std::time::Duration;

use super::burst::Urgency;
use super::frame::Frame;
use super::host::{Chore, Envelope, Event, Host, Request, Status};
use super::inbound::{Consumers, Inbound, Miss};
use super::matching::Receive;
use super::outbox::{Copied, Outbox};
use super::outgoing::Outgoing;
use super::own;
use super::peers::Peers;
use super::receives::Receives;
use super::shared::{Shared, Spares};
use super::window::{Tools, Windows};
use crate::config::Settings;
use crate::memory::{SendBuffer, USUAL_ENTRIES};
use crate::stats::Stats;
use crate::transport::{Look, MAX_APPEND, PeerId, Signal, Transport};

pub struct Engine<T, H> {
    pub(super) shared: Shared<T, H>,
    pub(super) peers: Peers,
    pub(super) outbox: Outbox,
    pub(super) receives: Receives,
    pub(super) inbound: Inbound,
    pub(super) windows: Windows,
    /// This process's own.
    pub(super) group: String,
}

/// Rounds of progress.
impl<T: Transport, H: Host> Engine<T, H> {
    /// Matching overlooks `ignored_tag_bits`; a status keeps them.
    pub fn new(transport: T, host: H, settings: &Settings, group: &str, ignored_tag_bits: i32) -> Self {
        let (stats, was_busy, has_background, is_in_background, parked_bytes) = Default::default();
        let mut engine = Self {
            shared: Shared {
                transport,
                host,
                events: VecDeque::with_capacity(USUAL_ENTRIES),
                stats,
                polls: 1,
                was_busy,
                has_background,
                is_in_background,
                times_copies: settings.single_copy.is_none(),
                parked_bytes,
                spares: Spares::default(),
            },
            peers: Peers::default(),
            outbox: Outbox::default(),
            receives: Receives::new(ignored_tag_bits, settings),
            inbound: Inbound::default(),
            windows: Windows::default(),
            group: group.into(),
        };
        assert_eq!(engine.add_peer(None, None), PeerId::OWN);
        engine
    }

    /// Starts a round, and sends whatever was held back. [`Self::next_event`] carries it out.
    #[inline(always)]
    pub fn poll(&mut self, look: Look) {
        self.shared.polls += 1;
        self.shared.was_busy = false;
        self.shared.transport.poll(look);
        if self.has_backlog() || !self.peers.closing().is_empty() {
            self.pump();
        }
    }

    /// `None` ends the round.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        while self.has_event() {
            let event = match self.shared.events.pop_front()? {
                Event::Parked(peer, chore) => self.run_parked(peer, chore),
                event => Some(event),
            };
            if event.is_some() {
                return event;
            }
        }
        None
    }

    /// Takes the next event if it is a completed receive, without copying a whole [`Event`] on the way.
    #[inline(always)]
    pub fn next_received(&mut self) -> Option<(Request, Status)> {
        let &Event::Received { request, status } = self.shared.events.front()? else { return None };
        // It owns nothing, and looking at it again costs time.
        std::mem::forget(self.shared.events.pop_front());
        Some((request, status))
    }

    /// Carries the round on until there is an event to take, or it is over. The event may come to nothing.
    #[inline(always)]
    pub fn has_event(&mut self) -> bool {
        while self.shared.events.is_empty() {
            if !self.step() {
                return false;
            }
        }
        self.shared.was_busy = true;
        true
    }

    /// False if there is nothing left to do in this round.
    #[inline(always)]
    pub(super) fn step(&mut self) -> bool {
        if self.inbound.reading().is_some() {
            self.inbound.take_back();
            self.take_input(None);
        } else if let Some(signal) = self.shared.transport.next_signal() {
            match signal {
                Signal::Readable(peer) => self.take_input(Some(peer)),
                other => self.handle(other),
            }
        } else if self.outbox.has_news() {
            self.pump();
        } else {
            return false;
        }
        true
    }

    /// Reads from a peer, or else goes on with what is in the inbox.
    #[inline(never)]
    fn take_input(&mut self, readable: Option<PeerId>) {
        let Self { shared, peers, outbox, receives, inbound, windows, .. } = self;
        let consumers = &mut Consumers { shared, outbox, receives, peers, windows };
        if let Some(peer) = readable {
            inbound.read(consumers, peer);
        }
        if let Err(bad) = inbound.parse(consumers) {
            self.reject(self.inbound.reading().expect("a peer is being read"), bad);
        }
    }

    #[inline(never)]
    fn handle(&mut self, signal: Signal) {
        let Self { shared, outbox, receives, .. } = self;
        match signal {
            Signal::Readable(peer) => self.take_input(Some(peer)),
            Signal::Call(call, caller) if shared.is_in_background => self.answer_alone(call, &caller),
            Signal::Call(call, caller) => self.answer(call, &caller),
            Signal::RollCall => self.call_roll(),
            Signal::Lost(peer, cause) => self.attend(peer, Chore::Lost(cause)),
            Signal::Reached { peer, window } => {
                self.windows.reached(&mut Tools { shared, outbox }, peer, window)
            }
            Signal::Unreached { peer, window, taken } => {
                self.windows.unreached(&mut Tools { shared, outbox }, peer, window, *taken)
            }
            Signal::Unwritten { peer, id } => outbox.piece_unwritten(shared, peer, id),
            Signal::Written { peer, id } => outbox.piece_moved(shared, peer, id),
            Signal::Landed { peer, transfer } => {
                if let Err(bad) = receives.transfers_mut().landed(shared, outbox, peer, transfer) {
                    self.reject(peer, bad);
                }
            }
            Signal::Opened(peer) => {
                outbox.add_to_backlog(peer);
                self.attend(peer, Chore::Opened);
            }
            Signal::Absent(peer, cause) => self.attend(peer, Chore::Absent(cause)),
        }
    }

    #[inline(never)]
    pub(super) fn pump(&mut self) {
        if self.receives.transfers().has_undecided() {
            self.receives.transfers_mut().decide(&mut self.shared, &mut self.outbox);
        }
        self.outbox.pump_backlog(&mut self.shared);
        self.advance_closes();
    }

    /// Says whether background rounds will come. Only then is anything put off, such as the end of a merged burst.
    pub fn set_background(&mut self, has_background: bool, may_merge: bool) {
        self.shared.has_background = has_background;
        self.outbox.set_merging(has_background && may_merge);
        self.pump();
    }

    /// Whether a sender waits for room among the unexpected messages.
    #[inline]
    pub fn is_holding_senders(&self) -> bool {
        self.receives.budget().is_holding()
    }

    /// Counts time for which that was so, in or out of the host. Returns the new budget if it had to be raised.
    pub fn count_holding(&mut self, time: Duration, is_away: bool) -> Option<usize> {
        self.receives.budget_mut().wait(&mut self.shared.stats, &mut self.outbox, time, is_away)
    }

    #[inline]
    pub fn budget_needs_minding(&self) -> bool {
        self.receives.budget().needs_minding()
    }

    pub fn has_budget_turned_over(&mut self) -> bool {
        self.receives.budget_mut().has_turned_over()
    }

    /// Whether anything waits for the next round.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.outbox.has_backlog() || self.receives.transfers().has_undecided()
    }

    /// Whether there is output that no round has tried yet.
    pub fn has_unsent_news(&self) -> bool {
        self.outbox.has_news()
    }

    /// How many rounds have begun, apart from those in the background.
    pub fn polls(&self) -> u64 {
        self.shared.polls
    }

    /// Whether anything came of this round.
    #[inline]
    pub fn was_busy(&self) -> bool {
        self.shared.was_busy
    }

    pub fn inbox(&self) -> &[u8] {
        self.shared.transport.inbox()
    }

    #[inline]
    pub fn transport(&mut self) -> &mut T {
        &mut self.shared.transport
    }

    pub fn windows(&mut self) -> (&mut Windows, Tools<'_, T, H>) {
        (&mut self.windows, Tools { shared: &mut self.shared, outbox: &mut self.outbox })
    }

    /// Has the host look at its windows again, once it has taken the events so far.
    pub fn announce_windows(&mut self) {
        self.shared.events.push_back(Event::WindowNews);
    }

    pub fn host(&mut self) -> &mut H {
        &mut self.shared.host
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.shared.stats;
        self.shared.transport.add_stats(&mut stats);
        stats
    }

    /// Checks that every transfer and queue entry is accounted for, and returns how many operations are under way,
    /// apart from unmatched receives and messages.
    pub fn audit(&self) -> Result<usize, &'static str> {
        let unfinished = self.inbound.unfinished() + self.receives.budget().unfinished();
        Ok(self.outbox.audit()? + self.receives.transfers().audit()? + unfinished)
    }
}

/// Sends.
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
        let frame = |id| Frame::Eager { envelope, id, size: bytes.len(), is_sync: false };
        let Some(copied) = self.outbox.try_copy(&mut self.shared, to, frame, [bytes, &[]], urgency) else {
            let id = (to == PeerId::OWN).then(|| own::try_send(&mut self.consumers(), envelope, bytes))??;
            return Some(Copied { id, is_held: false });
        };
        self.shared.stats.eager_messages += 1;
        self.shared.stats.eager_bytes += bytes.len() as u64;
        Some(copied)
    }

    /// The fast path of a packet. `None` if it must go through [`Self::send_packet`].
    pub fn try_send_packet(&mut self, to: PeerId, parts: [&[u8]; 2], urgency: Urgency) -> Option<Copied> {
        let size = parts[0].len() + parts[1].len();
        let copied =
            self.outbox.try_copy(&mut self.shared, to, |_| Frame::Packet { size }, parts, urgency)?;
        self.shared.stats.packets += 1;
        self.shared.stats.packet_bytes += size as u64;
        Some(copied)
    }

    /// Reports [`Event::Sent`] once all that has been copied for a peer so far has left this process.
    pub fn await_departure(&mut self, to: PeerId, request: Request) {
        self.outbox.await_departure(&mut self.shared, to, request);
    }

    /// Starts any send, and returns its id for [`Self::cancel_send`]. In a burst, it may wait for the next poll.
    pub fn send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: SendBuffer,
        request: Request,
        is_sync: bool,
    ) -> u32 {
        match to {
            PeerId::OWN => own::send(&mut self.consumers(), envelope, data, request, is_sync),
            _ => self.outbox.send(&mut self.shared, to, envelope, data, request, is_sync),
        }
    }

    /// Adds bytes to the packet stream. The last part of each packet brings the request, and only that part
    /// may be scattered.
    pub fn send_packet(&mut self, to: PeerId, data: SendBuffer, request: Option<Request>) {
        self.shared.stats.packet_bytes += data.len() as u64;
        self.outbox.enqueue(&mut self.shared, to, Outgoing::Packet { data, request });
        if request.is_some() {
            self.shared.stats.packets += 1;
            // As on the fast path, which refuses some ids.
            self.outbox.take_id(to);
            self.outbox.pump_now(&mut self.shared, to);
        }
    }

    /// Takes a send back if it has not been matched, and reports [`Event::CancelAnswered`] either way.
    pub fn cancel_send(&mut self, to: PeerId, envelope: Envelope, id: u32, request: Request) {
        match to {
            PeerId::OWN => own::cancel(&mut self.consumers(), envelope, id, request),
            _ => self.outbox.cancel(&mut self.shared, to, envelope, id, request),
        }
    }

    #[inline(always)]
    fn consumers(&mut self) -> Consumers<'_, T, H> {
        let Self { shared, peers, outbox, receives, windows, .. } = self;
        Consumers { shared, outbox, receives, peers, windows }
    }
}

/// Receives and probes.
impl<T: Transport, H: Host> Engine<T, H> {
    pub fn attach(&mut self, context: u16) {
        self.receives.contexts().attach(context);
    }

    pub fn detach(&mut self, context: u16) {
        self.receives.contexts().detach(context);
    }

    /// The fast path of a blocking receive. It looks at one peer alone, up to `looks` times, and takes its next
    /// frame if that is a whole message which no other receive could match. Anything else is left for a round.
    #[inline(always)]
    pub fn receive_next(
        &mut self,
        from: PeerId,
        pattern: Envelope,
        into: &mut [u8],
        looks: u32,
    ) -> Result<Status, Miss> {
        let is_calm = self.shared.events.is_empty() && !self.has_backlog();
        if !(is_calm && into.len() < MAX_APPEND && self.receives.are_empty(pattern.context)) {
            return Err(Miss::Other);
        }
        // A wait ends a burst, as a round would.
        self.shared.polls += 1;
        let accepts = |message| self.receives.accepts(pattern, message);
        self.inbound.take_next(&mut self.shared.transport, from, looks, accepts, into)
    }

    /// The fast path of a receive: posts it if no message could be waiting. If not, use [`Self::post`].
    #[inline(always)]
    pub fn try_post(&mut self, pattern: Envelope, receive: Receive) -> bool {
        self.receives.try_post(&mut self.shared, pattern, receive)
    }

    /// Posts a receive. It has finished, and gets no event, if this returns its status.
    pub fn post(&mut self, pattern: Envelope, receive: Receive) -> Option<Status> {
        self.receives.post(&mut self.shared, &mut self.outbox, pattern, receive)
    }

    /// Takes back a receive that has not been matched. It gets no event if this succeeds.
    pub fn cancel_receive(&mut self, context: u16, request: Request) -> bool {
        self.receives.cancel(&mut self.shared, context, request)
    }

    pub fn posted_receives(&mut self) -> impl Iterator<Item = Request> {
        self.receives.contexts().iter().flat_map(|queues| queues.receives())
    }

    pub fn probe(&mut self, pattern: Envelope) -> Option<Status> {
        self.receives.probe(pattern)
    }

    /// Sets a message aside for [`Self::receive_probed`]. Its sender hears nothing until then.
    pub fn probe_and_take(&mut self, pattern: Envelope) -> Option<(usize, Status)> {
        self.receives.probe_and_take(&mut self.shared, pattern)
    }

    /// Returns as [`Self::post`] does.
    pub fn receive_probed(&mut self, handle: usize, receive: Receive) -> Option<Status> {
        self.receives.receive_probed(&mut self.shared, &mut self.outbox, handle, receive)
    }

    /// Fails a context's receives and drops its messages, now and until it is detached, but for some tags.
    pub fn revoke(&mut self, context: u16, spared_tags: impl AsRef<[i32]>) {
        self.receives.revoke(&mut self.shared, &mut self.outbox, context, spared_tags.as_ref());
    }
}
