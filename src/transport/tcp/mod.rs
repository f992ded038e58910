//! TCP: where to listen and whom to call, and the streams of the peers that have no verbs.

pub mod address;
mod dial;
mod health;
mod streams;

pub use dial::Dial;
pub use health::{configure, is_silent};
pub use streams::{Stream, Streams};
