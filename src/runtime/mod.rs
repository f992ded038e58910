//! Runs the engine inside a process: its lock, its background thread, and what a rank does while it waits.

mod background;
pub mod counters;
mod crowding;
mod lock;
mod rank;
mod waiting;

pub use lock::{Lock, guarded};
pub use rank::{Launch, Runtime};
pub use waiting::{Round, Wait};
