//! What the link layer asks of one port.

use std::sync::atomic::AtomicU64;

use super::chunk::BUFFER_LEN;
use crate::memory::{BufferPool, Slot};
use crate::transport::traits::{PeerId, Remote};

/// The most requests that one call posts.
pub const MAX_CHAIN: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many requests one channel may have outstanding.
    pub depth: usize,
    /// How many all may have together. Any of them can complete, signalled or not, when its channel fails; so this
    /// is what keeps the completion queue from overrunning.
    pub budget: usize,
    pub max_inline: usize,
}

/// What a request does with its bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub id: u32,
    /// A write or a read if set, and otherwise a send.
    pub remote: Option<Remote>,
    pub is_read: bool,
    pub immediate: Option<u32>,
    /// Whether it ends in [`Completion::Done`].
    pub is_signalled: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Payload {
    Empty,
    /// The front of a send buffer, which is free again once the call has returned.
    Inline(Slot, usize),
    /// The front of a send buffer, which the device uses until the request is done.
    Buffer(Slot, usize),
    /// This many bytes of the user's.
    Pinned(Remote, usize),
}

#[derive(Debug)]
pub enum Completion {
    /// The request with this id is done, and so are all before it on its channel.
    Done(PeerId, u32),
    /// A send has filled this much of a receive buffer, which must go to [`Wire::recycle`].
    Received(PeerId, Slot, usize),
    /// The immediate of an empty send.
    SendImmediate(PeerId, u32),
    /// The immediate of a write that has landed.
    WriteImmediate(PeerId, u32),
    Failed(PeerId, Box<str>),
    /// Every channel has failed.
    PortFailed(Box<str>),
    /// No more can come of this many requests of a closed channel.
    Closed(usize),
}

/// One port, real or simulated. No call blocks.
pub trait Wire {
    /// A reliable, ordered connection to one peer, such as a queue pair.
    type Channel;
    /// Zeroed memory that a peer may write at any time, in any order, until it is dropped.
    type RingMemory: AsRef<[AtomicU64]>;

    fn limits(&self) -> Limits;
    fn send_buffers(&mut self) -> &mut BufferPool<BUFFER_LEN>;
    /// Posts one to [`MAX_CHAIN`] requests. An error ends the channel.
    fn post(&mut self, channel: &Self::Channel, chain: &[(Operation, Payload)]) -> Result<(), Box<str>>;
    /// Posts one request of up to [`Limits::max_inline`] bytes.
    fn post_inline(
        &mut self,
        channel: &Self::Channel,
        operation: Operation,
        bytes: &[u8],
    ) -> Result<(), Box<str>>;

    /// `None` when there is no more for now.
    fn next_completion(&mut self) -> Option<Completion>;
    /// Has the next completion wake this process. Those that are there already may not.
    fn arm(&mut self);
    fn received(&self, slot: Slot) -> &[u8];
    fn recycle(&mut self, slot: Slot);

    fn open_ring(&mut self, words: usize) -> Option<(Self::RingMemory, Remote)>;
    /// The device lets go of the channel's memory at once, and reports nothing more about its peer. The requests
    /// that were outstanding come back as [`Completion::Closed`].
    fn close(&mut self, channel: Self::Channel, outstanding: usize);
}
