//! Verbs: one reliable queue pair for each peer, on one port, with queues and buffers that all of them share.

mod address;
mod open;
mod peer_queues;
mod pinning;
pub mod placement;
mod pools;
pub mod port;
mod queue_pair;
mod rail;
mod sizes;
mod stopped;
mod sys;
mod wire;

pub use address::{Address, Path};
pub use open::{Unavailable, open};
pub use pinning::cache_watch;
pub use rail::Rail;
pub use wire::ReliableWire;
