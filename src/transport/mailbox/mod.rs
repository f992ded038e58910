//! Streams between the processes of one node, through memory that they share. No I/O, no clock and no `unsafe`.
//!
//! Each process owns one segment: a doorbell, a ring of cells for each neighbour to write, and a pool of buffers that
//! only the owner writes. So every word but the doorbell has one writer, and a process that stops or dies at any
//! instruction holds up no stream but its own.

#![forbid(unsafe_code)]

mod inlet;
mod mailboxes;
mod outlet;
mod pool;
mod segment;

pub use mailboxes::Mailboxes;
pub use segment::{Layout, Segment, Word};
