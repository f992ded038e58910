//! The life of a connection, from its call until the host forgets it.

use super::core::Engine;
use super::frame::BadFrame;
use super::host::{Chore, Endpoint, Event, Host, Identity};
use super::peers::State;
use crate::card::Card;
use crate::transport::{Answer, CallId, Caller, PeerId, Transport};

/// Of each kind of wait.
const MAX_ROLL: usize = 64;
/// In one round. The host looks through all the events for each peer that it forgets.
const MAX_CLOSES: usize = 64;

impl<T: Transport, H: Host> Engine<T, H> {
    /// Starts to connect. Sends to the new peer wait in order until that is done. A process of this job has a rank,
    /// and may have called in the background already.
    pub fn connect(&mut self, endpoint: Endpoint, rank: Option<u32>, card: Card, caller: Caller) -> PeerId {
        if let Some(peer) = rank.and_then(|rank| self.peers.of_rank(rank)) {
            self.peers.introduce(peer, endpoint);
            return peer;
        }
        let peer = self.add_peer(Some(endpoint), rank);
        self.shared.transport.dial(peer, card, caller);
        peer
    }

    pub(super) fn add_peer(&mut self, endpoint: Option<Endpoint>, rank: Option<u32>) -> PeerId {
        let Self { peers, outbox, receives, inbound, .. } = self;
        let is_mentioned =
            |peer| outbox.is_backlogged(peer) || receives.owes(peer) || inbound.reading() == Some(peer);
        let peer = peers.add(endpoint, rank, is_mentioned);
        outbox.add_peer(peer);
        receives.add_peer(peer);
        inbound.add_peer(peer);
        peer
    }

    /// `None` for a process of another job.
    pub(super) fn rank_of(&self, caller: &Caller) -> Option<u32> {
        let Caller::Rank { group, rank } = caller else { return None };
        (*group == self.group).then_some(*rank)
    }

    pub(super) fn answer(&mut self, call: CallId, caller: &Caller) {
        let answer = match self.shared.host.identify(caller) {
            Identity::Unknown => Answer::Later,
            Identity::Finished => Answer::Refuse,
            Identity::Known(_, Some(peer)) => Answer::Admit(peer),
            Identity::Known(endpoint, None) => {
                let peer = self.add_peer(Some(endpoint), self.rank_of(caller));
                self.shared.host.bind(endpoint, peer);
                Answer::Admit(peer)
            }
        };
        self.shared.transport.answer(call, answer);
    }

    /// Names some of the peers that receives, sends and windows wait for. Nobody waits for a rank that computes.
    pub(super) fn call_roll(&mut self) {
        if self.shared.is_in_background {
            return;
        }
        let Self { shared, receives, outbox, windows, .. } = self;
        let posted = receives.contexts().iter().flat_map(|queues| queues.receives().take(MAX_ROLL / 4));
        let mut awaited =
            Vec::from_iter(posted.take(MAX_ROLL).filter_map(|request| shared.host.source_of(request)));
        awaited.extend(outbox.unanswered().peers().take(MAX_ROLL));
        awaited.extend(receives.transfers().senders().take(MAX_ROLL));
        awaited.extend(windows.awaited_peers().take(MAX_ROLL));
        awaited.sort_unstable_by_key(|peer| peer.0);
        awaited.dedup();
        awaited.into_iter().for_each(|peer| shared.transport.check_on(peer));
    }

    /// Sends what is queued, and then reports [`Event::Closed`]. Both ends must have agreed to close.
    pub fn close(&mut self, peer: PeerId, keeps_connection: bool) {
        if self.peers.state(peer) == State::Live {
            self.peers.set_state(peer, State::Closing { keeps_connection });
            self.outbox.add_to_backlog(peer);
        }
    }

    /// Ends the connections that have nothing left to close for.
    pub(super) fn advance_closes(&mut self) {
        let before = self.peers.closing().len();
        for index in (0..before).rev() {
            if before - self.peers.closing().len() == MAX_CLOSES {
                break;
            }
            let peer = self.peers.closing()[index];
            let is_idle = !self.outbox.is_backlogged(peer) && !self.receives.expects_any(peer);
            if is_idle && self.shared.transport.drain(peer) {
                self.finish_close(peer);
            }
        }
    }

    fn finish_close(&mut self, peer: PeerId) {
        self.shared.events.extend(self.peers.endpoint(peer).map(|endpoint| Event::Closed { endpoint }));
        // A region that is still exposed must not outlive its receive.
        let keeps = self.peers.state(peer) == State::Closing { keeps_connection: true }
            && !self.receives.transfers().has_any(peer)
            && self.shared.transport.drain(peer);
        self.end(peer, if keeps { State::Kept } else { State::Gone });
    }

    #[cold]
    pub(super) fn reject(&mut self, peer: PeerId, bad: BadFrame) {
        self.inbound.stop(peer);
        self.attend(peer, Chore::Lost(bad.to_string().into()));
    }

    pub(super) fn lose(&mut self, peer: PeerId, cause: Box<str>) {
        match (self.peers.state(peer), self.peers.endpoint(peer)) {
            // The other end has merely finished first.
            (State::Closing { .. }, _) => self.finish_close(peer),
            (State::Live, Some(endpoint)) => self.fail(endpoint, Some(peer), cause),
            _ => {}
        }
    }

    /// Fails everything that waits on a process, connected or not, and reports [`Event::Lost`].
    pub fn fail(&mut self, endpoint: Endpoint, peer: Option<PeerId>, cause: Box<str>) {
        if peer.is_some_and(|peer| self.peers.is_over(peer)) {
            return;
        }
        self.shared.events.push_back(Event::Lost { endpoint, cause });
        if let Some(peer) = peer {
            self.end(peer, State::Gone);
        }
        self.receives.fail_posted(&mut self.shared, endpoint);
    }

    /// Fails whatever is under way with a peer. Its unmatched eager messages can still be received.
    fn end(&mut self, peer: PeerId, state: State) {
        // First, so that the device has let go of every buffer that is about to be handed back.
        if state == State::Gone {
            self.shared.transport.release(peer);
        }
        self.peers.set_state(peer, state);
        self.outbox.close(&mut self.shared, peer);
        self.inbound.close(&mut self.shared, peer);
        self.receives.transfers_mut().fail(&mut self.shared, &mut self.outbox, peer);
        self.receives.budget_mut().fail(&mut self.shared, &mut self.outbox, peer);
        let (windows, mut tools) = self.windows();
        windows.fail(&mut tools, peer);
    }

    /// The host will not name this peer again, and wants no more events about its endpoint.
    pub fn forget(&mut self, peer: PeerId) {
        if !self.peers.is_over(peer) {
            self.end(peer, State::Gone);
        }
        let forgotten = self.peers.forget(peer);
        self.shared.events.retain(|event| match event {
            Event::Opened { endpoint }
            | Event::Closed { endpoint }
            | Event::Lost { endpoint, .. }
            | Event::Absent { endpoint, .. }
            | Event::ParkedPacket { endpoint, .. }
            | Event::Packet { endpoint, .. } => Some(*endpoint) != forgotten,
            Event::Parked(parked, chore) if *parked == peer => {
                self.shared.parked_bytes -= chore.weight();
                false
            }
            _ => true,
        });
    }
}
