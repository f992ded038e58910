//! Rounds without the host, for a thread that works while the program computes.
//!
//! Their events wait for the host's next round. Among them, in their turn, wait the [`Chore`]s that need the host.

use super::core::Engine;
use super::host::{Chore, Event, Host, Identity};
use crate::transport::{Answer, CallId, Caller, Look, PeerId, Transport};

/// With this much of packets waiting for the host, nothing more is read, and senders feel that.
const MAX_PARKED_BYTES: usize = 4 << 20;

/// What has come of a round in the background.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    Busy {
        has_sent: bool,
    },
    Idle,
    /// It could only send: what has arrived must wait for the host.
    Blocked,
}

impl<T: Transport, H: Host> Engine<T, H> {
    /// A whole round. It may come between any two other calls.
    pub fn work_in_background(&mut self) -> Shift {
        let (events, was_busy) = (self.shared.events.len(), std::mem::take(&mut self.shared.was_busy));
        self.shared.is_in_background = true;
        self.shared.transport.poll(Look::Thorough);
        let had_backlog = self.has_backlog();
        self.pump();
        let mut has_sent = had_backlog && (self.shared.was_busy || !self.outbox.has_backlog());
        while !self.is_blocked() && self.step() {
            has_sent |= self.outbox.has_news();
        }
        self.shared.is_in_background = false;
        let is_busy = has_sent || self.shared.was_busy || self.shared.events.len() > events;
        self.shared.stats.background_rounds += u64::from(is_busy);
        self.shared.was_busy |= was_busy;
        match is_busy {
            true => Shift::Busy { has_sent },
            false if self.is_blocked() => Shift::Blocked,
            false => Shift::Idle,
        }
    }

    fn is_blocked(&self) -> bool {
        self.inbound.is_lent() || self.shared.parked_bytes > MAX_PARKED_BYTES
    }

    /// Only the host knows other jobs, and whether a process may call a second time.
    pub(super) fn answer_alone(&mut self, call: CallId, caller: &Caller) {
        let peer = self.rank_of(caller).and_then(|rank| {
            if !self.peers.has_met(rank) {
                let peer = self.add_peer(None, Some(rank));
                self.shared.events.push_back(Event::Parked(peer, Chore::Introduce(rank)));
            }
            self.peers.of_rank(rank)
        });
        self.shared.transport.answer(call, peer.map_or(Answer::Wait, Answer::Admit));
    }

    /// Does a chore now, or else parks it.
    pub(super) fn attend(&mut self, peer: PeerId, chore: Chore) {
        // Others may be waiting for its locks.
        if self.shared.is_in_background && matches!(chore, Chore::Lost(_)) {
            let (windows, mut tools) = self.windows();
            windows.evict(&mut tools, peer);
        }
        let event = if self.shared.is_in_background {
            Some(Event::Parked(peer, chore))
        } else {
            self.run(peer, chore)
        };
        self.shared.events.extend(event);
    }

    /// What comes of it takes its place among the events, as the host must hear of a loss before it acts again.
    #[inline(never)]
    pub(super) fn run_parked(&mut self, peer: PeerId, chore: Chore) -> Option<Event> {
        self.shared.parked_bytes -= chore.weight();
        let later = self.shared.events.len();
        let event = self.run(peer, chore);
        self.shared.events.rotate_right(self.shared.events.len().saturating_sub(later));
        event
    }

    fn run(&mut self, peer: PeerId, chore: Chore) -> Option<Event> {
        let endpoint = self.peers.endpoint(peer);
        match chore {
            Chore::Opened => return Some(Event::Opened { endpoint: endpoint? }),
            Chore::Absent(cause) => return Some(Event::Absent { endpoint: endpoint?, cause }),
            Chore::Packet(bytes) => return Some(Event::ParkedPacket { endpoint: endpoint?, bytes }),
            Chore::Lost(cause) => self.lose(peer, cause),
            Chore::Introduce(rank) if endpoint.is_none() => self.introduce(peer, rank),
            Chore::Introduce(_) => {}
        }
        None
    }

    fn introduce(&mut self, peer: PeerId, rank: u32) {
        match self.shared.host.identify(&Caller::Rank { group: self.group.clone(), rank }) {
            Identity::Known(endpoint, None) => {
                self.peers.introduce(peer, endpoint);
                self.shared.host.bind(endpoint, peer);
            }
            _ => self.forget(peer),
        }
    }
}
