//! What the engine holds, for those who ask why a rank waits. Nothing here changes or allocates anything.

use super::core::Engine;
use super::host::Envelope;
use super::matching::Key;
use super::traffic::Traffic;
use super::window::Tie;
use crate::transport::PeerId;

/// A message, or the pattern and the room of a receive.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub envelope: Envelope,
    pub size: usize,
}

impl Item {
    fn new(context: u16, (key, size): (Key, usize)) -> Self {
        Self { envelope: Envelope { context, source: key.source(), tag: key.tag() }, size }
    }
}

pub struct PeerState {
    pub sent: Traffic,
    pub received: Traffic,
    pub stalls: u32,
    pub is_stalled: bool,
    /// It has no room for messages that it has not asked for.
    pub is_throttled: bool,
    /// A message of its own is on its way in.
    pub is_sending: bool,
}

impl<T, H> Engine<T, H> {
    pub fn network(&self) -> &T {
        &self.shared.transport
    }

    pub fn names(&self) -> &H {
        &self.shared.host
    }

    /// Up to `most` of each context, oldest first.
    pub fn posted(&self, most: usize) -> impl Iterator<Item = Item> {
        self.receives.queues().flat_map(move |(context, queues)| {
            queues.patterns().take(most).map(move |it| Item::new(context, it))
        })
    }

    pub fn unmatched(&self) -> impl Iterator<Item = Item> {
        self.receives
            .queues()
            .flat_map(|(context, queues)| queues.messages().map(move |it| Item::new(context, it)))
    }

    pub fn unfinished_sends(&self) -> impl Iterator<Item = (PeerId, Item)> {
        self.outbox.unfinished().map(|(peer, envelope, size)| (peer, Item { envelope, size }))
    }

    /// Each with its window.
    pub fn ties(&self) -> impl Iterator<Item = (u16, PeerId, Tie)> {
        self.windows.ties()
    }

    /// Those that something other than a posted receive waits for. One may come several times.
    pub fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        let receivers = self.outbox.backlog().iter().copied().chain(self.outbox.unfinished().map(|it| it.0));
        receivers.chain(self.receives.transfers().senders()).chain(self.windows.awaited_peers_now())
    }

    /// Rises with each send and each one-sided operation.
    pub fn operations(&self) -> u64 {
        let stats = &self.shared.stats;
        stats.eager_messages + stats.rendezvous_messages + stats.own_messages + stats.window_operations
    }

    pub fn current_peers(&self) -> impl Iterator<Item = PeerId> {
        self.peers.current()
    }

    /// `None` for this process itself, and for one of another job.
    pub fn rank_of_peer(&self, peer: PeerId) -> Option<u32> {
        self.peers.rank(peer)
    }

    pub fn peer_state(&self, peer: PeerId) -> PeerState {
        let lane = self.outbox.lane(peer);
        let (stalls, is_stalled) = lane.stalls();
        PeerState {
            sent: lane.sent,
            received: self.inbound.received(peer),
            stalls,
            is_stalled,
            is_throttled: lane.is_throttled(),
            is_sending: self.inbound.is_in_mid_frame(peer) || self.receives.transfers().has_any(peer),
        }
    }
}
