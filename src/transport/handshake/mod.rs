//! What two processes say over TCP before any message flows. It takes bytes and gives actions, and has no I/O.

#![forbid(unsafe_code)]

mod dialogue;
mod format;
mod introduction;
mod retries;

pub use dialogue::{Action, Dialogue};
pub use format::*;
pub use introduction::Introduction;
