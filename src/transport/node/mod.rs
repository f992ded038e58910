//! The ranks of one node: their shared memory, the sockets beside it, and copies between their buffers.

mod calls;
pub mod memory;
mod neighbours;
pub mod single_copy;
pub(crate) mod socket;

pub use neighbours::{Neighbours, Outcome};
