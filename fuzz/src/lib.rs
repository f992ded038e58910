//! What must hold for any input. `ci/fuzz` drives these checks with libFuzzer, and `cargo test` from seeds.

pub mod frames;
pub mod handshake;
pub mod rig;
pub mod settings;
