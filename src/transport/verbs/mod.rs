//! Verbs: one reliable queue pair for each peer, on one port, with queues and buffers that all of them share.

mod address;
mod heartbeats;
mod history;
mod live_port;
mod open;
mod peer_queues;
mod pinning;
pub mod placement;
mod pools;
pub mod port;
mod probe;
mod queue_pair;
mod rail;
mod reach;
mod setback;
mod sizes;
mod stopped;
mod sys;
mod wire;

pub use address::{Address, MAX_MTU, MIN_MTU, Path};
pub use open::{Unavailable, open};
pub use pinning::cache_watch;
pub use rail::Rail;
pub use reach::reaches;
pub use setback::{Setback, SetbackKind};
pub use wire::ReliableWire;
