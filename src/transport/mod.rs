//! Moves bytes between processes. The engine sees only [`Transport`]; [`Network`] is the real one.

pub(crate) mod clock;
mod connector;
pub mod handshake;
pub mod link;
pub mod mailbox;
mod network;
pub mod node;
pub mod tcp;
mod traits;
pub mod verbs;

pub use network::{Network, OpenError, SocketTraffic};
pub use traits::*;
pub use verbs::placement::Placement;
