//! Makes a byte stream to each peer out of a port's sends and writes: numbering, credit and rings.
//!
//! It has no I/O and no clock. All that it knows of a port is [`Wire`], so the simulator runs this same code.

#![forbid(unsafe_code)]

pub mod chunk;
mod credit;
mod errand;
mod links;
mod receiver;
mod ring;
mod sender;
mod shared;
mod wire;

pub use errand::Probe;
pub use links::{Links, Tuning};
pub use sender::Write;
pub use wire::*;
