//! Explains a job to people: why a rank waits, and why the whole was slow. It has no I/O.

#![forbid(unsafe_code)]

mod advice;
mod digest;
mod names;
mod near_miss;
mod queue;
mod snapshot;
mod summary;
mod text;
mod words;

pub use digest::{Digest, WaitingTimes};
pub use names::Names;
pub use snapshot::{Activity, Snapshot, Subject};
pub use summary::summarise;
