//! An RDMA and TCP network module for MPICH's `ch3:nemesis` channel, and a matching transport for Open MPI.
//!
//! Dependencies point one way: the C shim calls [`ffi`], which enters the [`runtime`] to drive the [`engine`],
//! which moves bytes through
//! a [`transport`], which keeps them in [`memory`]. `docs/architecture.md` has the whole picture.

#![deny(unsafe_code)]

/// Joins literals into a `&'static CStr`.
macro_rules! c_string {
    ($($part:expr),*) => {
        match std::ffi::CStr::from_bytes_with_nul(concat!($($part,)* "\0").as_bytes()) {
            Ok(text) => text,
            Err(_) => panic!("a NUL inside a literal"),
        }
    };
}

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub mod card;
pub mod config;
pub mod diagnosis;
pub mod engine;
#[allow(unsafe_code)]
pub mod ffi;
pub mod launcher;
#[allow(unsafe_code)]
pub mod memory;
pub mod per_peer;
#[allow(unsafe_code)]
pub mod process;
pub mod report;
#[allow(unsafe_code)]
pub mod runtime;
pub mod stats;
#[allow(unsafe_code)]
pub mod transport;
