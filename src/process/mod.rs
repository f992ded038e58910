//! Ferry's threads and descriptors. The process is the program's, which must behave as it would without them.

pub mod descriptor;
pub mod thread;
