//! Verbs: one reliable queue pair for each peer, on one port, with queues and buffers that all of them share.

mod channels;
pub mod chunk;
mod open;
mod pools;
pub mod port;
mod progress;
mod queue_pair;
mod ring;
mod route;
mod sender;
mod sys;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use open::Unavailable;
pub use route::{Address, Path};

use super::PeerId;
use crate::config::Settings;
use crate::memory::{Cache, Slot};
use chunk::Header;
use port::Port;
use queue_pair::QueuePair;
use ring::{Ring, Rings};
use sender::{Sender, Shared};
use sys::{Completion, CompletionQueue, Domain, Registration};

/// The fields drop in this order: queue pairs first, then the memory that they could reach.
pub struct Verbs {
    channels: Vec<Option<Box<Channel>>>,
    stopped: VecDeque<Stopped>,
    cache: Cache<Registration>,
    rings: Rings,
    shared: Shared,
    completion_queue: Arc<CompletionQueue>,
    domain: Arc<Domain>,

    pub port: Port,
    settings: Settings,
    max_inline: usize,
    /// The most of one user buffer that is registered at a time.
    max_window: usize,
    /// Why no connection can be made just now.
    outage: Option<String>,

    by_number: FxHashMap<u32, PeerId>,
    /// The channels that have a ring, and those with requests that found no room.
    ringed: Vec<PeerId>,
    crowded: Vec<PeerId>,
    completions: Vec<Completion>,
    /// How many more chunks this round may take from rings, which a fast sender could refill for ever.
    ring_quota: usize,
    pinned_peak: usize,
    inbox: Inbox,
    /// How each probe has ended, for the handshake to collect.
    pub probes: Vec<(PeerId, Result<(), String>)>,
}

struct Channel {
    queue_pair: QueuePair,
    address: Address,
    state: State,
    /// Set when the connection breaks, and reported once all that arrived before has been read.
    failure: Option<String>,
    sender: Sender,
    is_crowded: bool,

    /// The number of the next chunk to read.
    next: u64,
    /// Chunks that wait in shared receive buffers.
    arrived: VecDeque<(Slot, Header)>,
    ring: Option<Ring>,
    small_chunks: u32,
    is_signalled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Open,
    Lost,
}

/// A released queue pair. Destroyed at once, it would take with it the receive buffers that it was filling.
struct Stopped {
    _queue_pair: Option<QueuePair>,
    budget: usize,
    until: Duration,
}

#[derive(Clone, Copy)]
enum Inbox {
    Empty,
    Buffer(Slot, usize),
    Cell(usize),
}
