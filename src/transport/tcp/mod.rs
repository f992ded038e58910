//! TCP: where to listen and whom to call, and the streams of the peers that have no verbs.

pub mod address;
mod dial;
pub mod health;
pub mod interfaces;
pub mod routes;
mod streams;

pub use dial::{Dial, DialFailure, Task};
pub use streams::{Stream, Streams};
