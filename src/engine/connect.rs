//! The life of a connection: opening, closing, and failing.

use super::peer::{Peer, State};
use super::{ANY, Endpoint, Engine, Event, Host, Identity};
use crate::card::Card;
use crate::transport::{Answer, Caller, Knock, PeerId, Transport};

impl<T: Transport, H: Host> Engine<T, H> {
    /// Starts to connect. Sends to the new peer wait in order until that is done.
    pub fn connect(&mut self, endpoint: Endpoint, card: Card, caller: Caller) -> PeerId {
        let peer = self.add_peer(endpoint);
        self.transport.dial(peer, card, caller);
        peer
    }

    fn add_peer(&mut self, endpoint: Endpoint) -> PeerId {
        PeerId(self.peers.insert(Peer::new(endpoint)) as u32)
    }

    pub(super) fn answer(&mut self, knock: Knock, caller: &Caller) {
        let answer = match self.host.identify(caller) {
            Identity::Unknown => Answer::Later,
            Identity::Finished => Answer::Refuse,
            Identity::Known(_, Some(peer)) => Answer::Admit(peer),
            Identity::Known(endpoint, None) => {
                let peer = self.add_peer(endpoint);
                self.host.bind(endpoint, peer);
                Answer::Admit(peer)
            }
        };
        self.transport.answer(knock, answer);
    }

    pub(super) fn opened(&mut self, id: PeerId) {
        self.events.extend(self.peers[id.index()].endpoint.map(|endpoint| Event::Opened { endpoint }));
        self.add_to_backlog(id);
    }

    pub(super) fn absent(&mut self, id: PeerId, cause: Box<str>) {
        self.events.extend(self.peers[id.index()].endpoint.map(|endpoint| Event::Absent { endpoint, cause }));
    }

    /// Sends what is queued, and then reports [`Event::Closed`]. Both ends must have agreed to close.
    pub fn close(&mut self, id: PeerId, keeps_connection: bool) {
        let peer = &mut self.peers[id.index()];
        if peer.state == State::Live {
            peer.state = State::Closing { keeps_connection };
            self.add_to_backlog(id);
        }
    }

    /// Called when a closing peer's output has all been appended. False if the close must wait.
    pub(super) fn finish_close(&mut self, id: PeerId) -> bool {
        let peer = &self.peers[id.index()];
        let is_done = peer.transfers == 0 && peer.waiting.is_empty() && self.transport.drain(id);
        if is_done {
            self.closed(id);
        }
        is_done
    }

    fn closed(&mut self, id: PeerId) {
        let peer = &self.peers[id.index()];
        self.events.extend(peer.endpoint.map(|endpoint| Event::Closed { endpoint }));
        // A window that is still exposed must not outlive its receive.
        let keeps = peer.state == State::Closing { keeps_connection: true } && peer.transfers == 0;
        let state = if keeps && self.transport.drain(id) { State::Kept } else { State::Gone };
        self.end(id, state);
    }

    pub(super) fn lose(&mut self, id: PeerId, cause: Box<str>) {
        let peer = &self.peers[id.index()];
        match (peer.state, peer.endpoint) {
            // The other end has merely finished first.
            (State::Closing { .. }, _) => self.closed(id),
            (State::Live, Some(endpoint)) => self.fail(endpoint, Some(id), cause),
            _ => {}
        }
    }

    /// Fails everything that waits on a process, connected or not, and reports [`Event::Lost`].
    pub fn fail(&mut self, endpoint: Endpoint, peer: Option<PeerId>, cause: Box<str>) {
        if peer.is_some_and(|id| self.peers[id.index()].is_over()) {
            return;
        }
        self.events.push_back(Event::Lost { endpoint, cause });
        if let Some(id) = peer {
            self.end(id, State::Gone);
        }
        for queues in self.contexts.iter_mut() {
            for (pattern, request) in
                queues.extract_receives(|_, request| self.host.depends_on(request, endpoint))
            {
                self.stats.posted_depth -= 1;
                if pattern.source() == ANY {
                    self.host.claim(request);
                }
                self.events.push_back(Event::ReceiveFailed { request, source: pattern.source() });
            }
        }
    }

    /// Fails whatever is under way with a peer. Its unmatched eager messages can still be received.
    fn end(&mut self, id: PeerId, state: State) {
        // First, so that the device has let go of every buffer that is about to be handed back.
        if state == State::Gone {
            self.transport.release(id);
        }
        let peer = &mut self.peers[id.index()];
        (peer.state, peer.copy_bound) = (state, 0);
        self.fail_sends(id);
        self.fail_payload(id);
        self.fail_transfers(id);
    }

    /// The host will not name this peer again, and wants no more events about its endpoint.
    pub fn forget(&mut self, id: PeerId) {
        if !self.peers[id.index()].is_over() {
            self.end(id, State::Gone);
        }
        let forgotten = self.peers[id.index()].endpoint.take();
        self.events.retain(|event| match event {
            Event::Opened { endpoint }
            | Event::Closed { endpoint }
            | Event::Lost { endpoint, .. }
            | Event::Absent { endpoint, .. }
            | Event::Packet { endpoint, .. } => Some(*endpoint) != forgotten,
            _ => true,
        });
        self.remove_if_unused(id);
    }

    /// Frees a peer's id once nothing can mention it.
    pub(super) fn remove_if_unused(&mut self, id: PeerId) {
        let peer = &self.peers[id.index()];
        let is_mentioned = peer.endpoint.is_some() || peer.debts > 0 || peer.is_backlogged;
        if peer.state == State::Gone && !is_mentioned && self.reading.is_none_or(|(reading, _)| reading != id)
        {
            self.peers.remove(id.index());
        }
    }
}
