//! TCP: where to listen and whom to call, and the streams of the peers that have no verbs.

pub mod address;
mod dial;
pub mod environment;
pub mod health;
pub mod interfaces;
pub(super) mod listener;
pub(crate) mod poller;
pub mod routes;
pub(super) mod socket;
mod stream;
pub(super) mod streams;
pub(super) mod tunnels;

pub use dial::{Dial, DialFailure, Task};
