//! The protocol: matching, eager and rendezvous messages, and the life of each connection.
//!
//! The engine makes no system call and knows no MPI library. It never calls anything that could call it back:
//! whatever may do so is an [`Event`], which the host takes from [`Engine::next_event`] and handles with no
//! borrow of the engine alive.

#![forbid(unsafe_code)]

mod background;
mod budget;
mod burst;
pub mod census;
mod connections;
pub mod copy_choice;
mod core;
mod fifo;
pub mod frame;
mod host;
mod inbound;
mod lane;
mod lead;
mod matching;
mod outbox;
mod outgoing;
mod own;
mod peers;
mod queue;
mod receives;
mod shared;
mod traffic;
mod transfers;
mod unanswered;
pub mod window;

pub use background::Shift;
pub use burst::Urgency;
pub use host::*;
pub use inbound::Miss;
pub use matching::Receive;
pub use outbox::Copied;
pub use traffic::Traffic;

pub use self::core::Engine;
