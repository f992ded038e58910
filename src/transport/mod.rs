//! Moves bytes between processes. The engine sees only [`Transport`]; [`Network`] is the real one.

mod calling;
pub(crate) mod clock;
mod connector;
mod digests;
pub mod handshake;
pub mod link;
pub mod mailbox;
mod network;
pub mod node;
pub mod tcp;
mod traits;
pub mod verbs;
mod wires;

pub use network::{Network, OpenError, PeerPath, SocketTraffic};
pub use traits::*;
pub use verbs::placement::Placement;
