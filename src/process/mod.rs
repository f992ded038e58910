//! Ferry's threads and descriptors, and the program's last output. The process is the program's, which must behave as it would without them.

pub mod descriptor;
pub mod heap;
pub mod output;
pub mod thread;
