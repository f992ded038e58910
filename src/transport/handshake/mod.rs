//! What two processes say over TCP before any message flows. It has no I/O.

#![forbid(unsafe_code)]

mod format;
mod introduction;

pub use format::*;
pub use introduction::Introduction;
