//! Makes one byte stream to each peer that outlives any path: datagrams, a bundle of reliable channels, or a socket.
//!
//! Every chunk is kept until the peer has consumed it, and a receiver takes each byte from whichever path brings it
//! first. So promotion, demotion, fail-over and fail-back are all one step: send again from the oldest chunk.
//!
//! It has no I/O and reads no clock. All that it knows of the ports is [`Wire`], so the simulator runs this same code.

#![forbid(unsafe_code)]

mod bundle;
mod calls;
pub mod chunk;
mod completions;
mod contact;
mod credit;
mod flight;
mod greeting;
pub mod immediate;
mod inquiry;
mod jobs;
mod links;
mod note;
pub mod packet;
mod promotion;
mod receiver;
mod ring;
mod sender;
mod shared;
mod site;
mod state;
mod strand;
mod streams;
mod timers;
mod wire;

pub use greeting::Greeting;
pub use jobs::Write;
pub use links::{Links, News};
pub use shared::Tuning;
pub use wire::*;
