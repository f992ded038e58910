//! One rank at one moment: what it waits for, and what it holds.

use std::cmp::Reverse;
use std::time::Duration;

use serde::Serialize;

use super::names::{Names, Party, communicator};
use super::near_miss;
use super::queue::{Group, Queue};
use crate::engine::census::Item;
use crate::engine::window::Tie;
use crate::engine::{Engine, Envelope, Host, Traffic};
use crate::transport::{Network, PeerId, PeerPath};

/// Each of these costs a pass over the unmatched messages, during which the rank stands still.
const MAX_EXAMINED_RECEIVES: usize = 8;
const MAX_EXAMINED_MESSAGES: usize = 100_000;
const MAX_NEAR_MISSES: usize = 4;
const MAX_TIES: usize = 16;
const MAX_PEERS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// It polls, and nothing completes.
    Waiting,
    Communicating,
    /// It does not poll, or only between stretches of work.
    Computing,
}

/// What only the runtime knows of a rank.
pub struct Subject {
    pub host: String,
    pub rank: u32,
    pub ranks: u32,
    pub activity: Activity,
    pub duration: Duration,
    /// What it keeps probing for.
    pub probe: Option<Envelope>,
}

#[derive(Debug, Serialize)]
pub struct Snapshot {
    pub version: &'static str,
    pub host: String,
    pub pid: u32,
    pub rank: u32,
    pub ranks: u32,
    pub activity: Activity,
    /// For how long that has been so.
    pub seconds: f64,
    pub probe: Option<Group>,
    pub near_misses: Vec<String>,
    pub posted: Queue,
    pub unmatched: Queue,
    pub sends: Queue,
    /// Locks and other epochs. Of this and the next, the first few of so many.
    pub windows: Vec<WindowTie>,
    pub windows_count: usize,
    pub peers: Vec<Peer>,
    pub peers_count: usize,
}

#[derive(Debug, Serialize)]
pub struct WindowTie {
    pub window: u16,
    /// As in `window grid`.
    pub name: String,
    pub world_rank: Option<u32>,
    pub relation: Relation,
    pub is_exclusive: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    WaitsForLock,
    WaitsForPost,
    WaitsForComplete,
    WaitsForOperations,
    HoldsLock,
    IsLockedBy,
    LockIsWantedBy,
}

#[derive(Debug, Serialize)]
pub struct Peer {
    /// `None` for a process of another job.
    pub world_rank: Option<u32>,
    pub path: PeerPath,
    pub ports: Vec<String>,
    pub sent: Traffic,
    pub received: Traffic,
    /// How often output for it has had to wait for room, and whether it does now.
    pub stalls: u32,
    pub is_stalled: bool,
    pub is_throttled: bool,
    pub is_sending: bool,
}

impl WindowTie {
    fn new(window: u16, world_rank: Option<u32>, tie: Tie, names: &impl Names) -> Self {
        let (relation, is_exclusive) = match tie {
            Tie::Wants => (Relation::WaitsForLock, None),
            Tie::AwaitsPost => (Relation::WaitsForPost, None),
            Tie::AwaitsComplete => (Relation::WaitsForComplete, None),
            Tie::Operates => (Relation::WaitsForOperations, None),
            Tie::Holds => (Relation::HoldsLock, None),
            Tie::LockedBy { is_exclusive } => (Relation::IsLockedBy, Some(is_exclusive)),
            Tie::WantedBy { is_exclusive } => (Relation::LockIsWantedBy, Some(is_exclusive)),
        };
        Self { window, name: communicator(window, names), world_rank, relation, is_exclusive }
    }
}

impl Snapshot {
    pub fn take<H: Host + Names>(engine: &Engine<Network, H>, subject: Subject) -> Self {
        let Subject { host, rank, ranks, activity, duration, probe } = subject;
        let names = engine.names();
        let world_rank = |peer| if peer == PeerId::OWN { Some(rank) } else { engine.rank_of_peer(peer) };
        let probe = probe.map(|envelope| Item { envelope, size: 0 });

        let wanted =
            probe.into_iter().chain(engine.posted(MAX_EXAMINED_RECEIVES)).take(MAX_EXAMINED_RECEIVES);
        let messages = || engine.unmatched().take(MAX_EXAMINED_MESSAGES).map(|it| it.envelope);
        let verb = if activity == Activity::Waiting { "waits for" } else { "has posted a receive for" };
        let mut misses =
            Vec::from_iter(wanted.filter_map(|it| near_miss::explain(it.envelope, messages(), names)));
        misses.sort_by_key(|&(difference, _)| difference);
        let mut near_misses = Vec::from_iter(misses.iter().map(|(_, miss)| format!("{verb} {miss}")));
        near_misses.dedup();
        near_misses.truncate(MAX_NEAR_MISSES);

        let sends = Queue::new(engine.unfinished_sends(), |peer, item| {
            let Envelope { context, source, .. } = item.envelope;
            let group = Group::new(item, Party::in_world(world_rank(peer)), names);
            // Across an intercommunicator, a send has the other side's context.
            match names.world_rank(context, source) == Some(rank) {
                true => group,
                false => Group { communicator: "an intercommunicator".into(), ..group },
            }
        });

        let mut ties = Vec::from_iter(engine.ties());
        ties.sort_by_key(|&(window, peer, tie)| (!tie.is_awaited(), window, world_rank(peer)));
        let windows = ties
            .iter()
            .take(MAX_TIES)
            .map(|&(id, peer, tie)| WindowTie::new(id, world_rank(peer), tie, names));

        let posted = Queue::by_source(engine.posted(usize::MAX), names);
        let (peers, peers_count) = list_peers(engine, [&posted, &sends]);
        Self {
            version: crate::VERSION,
            host,
            pid: std::process::id(),
            rank,
            ranks,
            activity,
            seconds: duration.as_millis() as f64 / 1e3,
            probe: probe.map(|it| Group::new(it, Party::source_of(it.envelope, names), names)),
            near_misses,
            posted,
            unmatched: Queue::by_source(engine.unmatched(), names),
            sends,
            windows: windows.collect(),
            windows_count: ties.len(),
            peers,
            peers_count,
        }
    }
}

/// Those that hold something up come first, and then the busiest.
fn list_peers<H: Host>(engine: &Engine<Network, H>, queues: [&Queue; 2]) -> (Vec<Peer>, usize) {
    let is_named = |rank| queues.iter().flat_map(|it| &it.groups).any(|it| it.party.world_rank == rank);
    let mut all = Vec::from_iter(engine.current_peers());
    all.sort_by_cached_key(|&peer| {
        let (state, rank) = (engine.peer_state(peer), engine.rank_of_peer(peer));
        let is_awaited = state.is_stalled || state.is_sending || is_named(rank);
        (!is_awaited, Reverse(state.sent.bytes.saturating_add(state.received.bytes)), rank)
    });
    let describe = |&peer: &PeerId| {
        let (state, (path, ports)) = (engine.peer_state(peer), engine.network().path_to(peer));
        Peer {
            world_rank: engine.rank_of_peer(peer),
            path,
            ports,
            sent: state.sent,
            received: state.received,
            stalls: state.stalls,
            is_stalled: state.is_stalled,
            is_throttled: state.is_throttled,
            is_sending: state.is_sending,
        }
    };
    (all.iter().take(MAX_PEERS).map(describe).collect(), all.len())
}
