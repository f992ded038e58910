//! Memory: the user's buffers, ferry's own pools, and the cache of registrations.

mod buffer;
mod cache;
mod coverage;
mod exposed;
mod layout;
mod mapping;
mod pool;
mod registry;
mod watch;

pub use buffer::{Buffer, ReceiveBuffer, SendBuffer, copy_small};
pub use cache::{Cache, Lease};
pub use exposed::{Exposed, Span};
pub use mapping::{Mapping, SharedWords, huge_page_size, locked_memory_limit, page_size};
pub use pool::{BufferPool, Slot};
pub use registry::{Access, Refusal};
pub use watch::Watch;

/// The room that a queue or table has from the start, where timing decides when it is first needed. Connections that
/// come and go then leave no growth.
pub const USUAL_ENTRIES: usize = 64;
