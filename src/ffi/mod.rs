//! The functions that the C shims call. cbindgen makes `ferry.h` from this module. They only translate.
//!
//! The host serialises its calls, but may make one while it handles an event. Functions that return `bool`
//! without saying otherwise return false when ferry has stopped; [`lifecycle::ferry_error`] then says why.

mod host;
pub mod lifecycle;
pub mod messages;
pub mod progress;
/// cbindgen:ignore
mod state;
pub mod types;
pub mod variables;
mod windows;
