//! Stands in for bindgen 0.59, which rdma-sys pins and which panics with libclang 16 or newer.

pub use current::*;
