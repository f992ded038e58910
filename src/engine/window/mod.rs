//! One-sided windows.
//!
//! An *origin* cuts each operation into frames, in order, as far as its epoch and the target's room allow. The *target*
//! serves them as they come, in any round, and answers in the same order. Contiguous puts and gets may go past the
//! stream instead, and an origin that maps the target's memory serves its operations itself.

mod copies;
mod epochs;
mod locks;
mod operation;
mod origin;
mod pieces;
mod recent;
mod state;
mod target;
mod ties;

pub use epochs::{Completion, LockKind, Progress, Ticket};
pub use operation::{Operation, Place, Route};
pub use state::{Tools, Windows};
pub use target::Arrival;
pub use ties::Tie;
