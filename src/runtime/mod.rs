//! Runs the engine inside a process: its lock, its background thread, and what a rank does while it waits.

pub mod background;
mod bell;
pub mod counters;
mod crew;
mod crowding;
pub mod desk;
pub mod handover;
mod inspection;
mod lock;
mod rank;
mod sharing;
pub mod vigil;
mod waiting;

pub use lock::{Halt, Lock, State, guarded};
pub use rank::{Launch, Runtime};
pub use waiting::{Round, Wait};
