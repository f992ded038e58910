//! Verbs: on each port one datagram queue pair and a bounded set of reliable ones, with queues that all of them share.

pub mod address;
mod datagrams;
mod handles;
mod open;
mod peer_queues;
mod pinning;
pub mod placement;
mod pools;
pub mod port;
mod queue_pair;
mod rail;
mod rails;
mod reach;
mod sizes;
mod stopped;
mod sys;

pub use open::{Unavailable, open};
pub use pinning::cache_watch;
pub use rail::{Channel, RingMemory};
pub use rails::Rails;
pub use reach::reaches;
pub use sizes::pool_bytes;
