//! What the link layer asks of a process's ports.

use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use super::chunk::BUFFER_LEN;
use super::packet;
use crate::card::PortAddress;
use crate::memory::{BufferPool, Slot};
use crate::transport::traits::{PeerId, Remote};

/// The most requests that one call posts.
pub const MAX_CHAIN: usize = 16;

/// A port's place among those that its process uses.
pub type RailId = u8;

/// From a port of ours to one of another process, or of many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteId(pub u32);

/// What the two addresses say of a route. Only packets can show that it works.
#[derive(Clone, Copy, Debug)]
pub struct Prospect {
    pub id: RouteId,
    pub mtu: u32,
    /// The greater, the likelier.
    pub closeness: u32,
}

/// Where a packet is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Route { id: RouteId, queue_pair: u32 },
    Socket(PeerId),
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many requests one channel may have outstanding.
    pub depth: usize,
    /// How many all may have together. Any of them can complete, signalled or not, when its channel fails; so this
    /// is what keeps a completion queue from overrunning.
    pub budget: usize,
    pub max_inline: usize,
}

/// One end of a channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChannelAddress {
    pub queue_pair: u32,
    pub psn: u32,
    /// How many reads it can have under way, in each direction.
    pub read_depth: u8,
    pub max_message: u32,
}

/// Registered memory, as one device names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spot {
    pub address: u64,
    pub key: u32,
}

impl Spot {
    pub fn of(memory: Remote, rail: RailId, offset: usize) -> Option<Self> {
        Some(Self { address: memory.address.wrapping_add(offset as u64), key: memory.keys.on(rail)? })
    }
}

/// What a request does with its bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub id: u32,
    /// A write or a read if set, and otherwise a send. An empty write needs no key.
    pub remote: Option<Spot>,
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
    Pinned(Spot, usize),
    /// One byte that nobody looks at.
    Scratch,
}

/// A receive buffer, which must go to [`Wire::recycle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parcel {
    Chunk(RailId, Slot),
    Datagram(RailId, Slot),
    Socket(u32),
}

#[derive(Debug)]
pub enum Completion {
    /// The request with this id is done, and so are all before it on its channel.
    Done(PeerId, RailId, u32),
    /// A channel's send has filled this much of a buffer.
    Received(PeerId, Parcel, usize),
    /// The same for a packet, which anyone may have sent.
    Packet(Parcel, usize),
    /// The word of an empty send, or of a write that has landed.
    Immediate(PeerId, RailId, u32),
    /// One of the peer's channels has.
    Failed(PeerId, Box<str>),
    /// A port has gone out of use for this reason, or else is back.
    Rail(RailId, Option<Box<str>>),
    /// No more can come of this many requests of a closed channel.
    Closed(usize),
}

/// A process's ports, real or simulated. No call waits for a peer.
pub trait Wire {
    /// A reliable, ordered connection to one peer, such as a queue pair.
    type Channel;
    /// Zeroed memory that a peer may write at any time, in any order, until it is dropped.
    type RingMemory: AsRef<[AtomicU64]>;

    fn limits(&self) -> Limits;
    /// As they are now.
    fn rails(&self) -> Vec<PortAddress>;
    /// Hard to guess.
    fn random(&mut self) -> u64;
    /// Fails with why the two ports cannot meet.
    fn add_route(&mut self, from: RailId, to: &PortAddress) -> Result<Prospect, String>;
    /// For a route that does not work: what was found out about its way may be out of date.
    fn renew_route(&mut self, _route: RouteId) {}
    /// Copies a packet, which may then be lost, repeated or overtaken. False if there is no room for it yet.
    fn send_packet(&mut self, way: Way, header: &[u8; packet::HEADER_LEN], body: Body<'_>) -> bool;

    /// These two fail with why, unless that will soon pass.
    fn open_channel(
        &mut self,
        peer: PeerId,
        route: RouteId,
    ) -> Result<(Self::Channel, ChannelAddress), Option<String>>;
    fn connect(
        &mut self,
        channel: &Self::Channel,
        theirs: ChannelAddress,
        mtu: u32,
    ) -> Result<(), Option<String>>;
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
    fn open_ring(&mut self, rail: RailId, words: usize) -> Option<(Self::RingMemory, Spot)>;
    /// Nothing more arrives on the channel. What has arrived is among the completions.
    fn stop(&mut self, channel: &Self::Channel);
    /// The device lets go of the channel's memory at once, and reports nothing more about it. The requests that were
    /// outstanding come back as [`Completion::Closed`].
    fn close(&mut self, channel: Self::Channel, outstanding: usize);

    /// `None` when there is no more for now.
    fn next_completion(&mut self) -> Option<Completion>;
    /// Has [`Self::next_completion`] ask every device before it next says that there is no more.
    fn look_again(&mut self);
    /// Has the next completion wake this process. Those that are there already may not.
    fn arm(&mut self);
    fn received(&self, parcel: Parcel) -> &[u8];
    fn recycle(&mut self, parcel: Parcel);
}

/// What follows a packet's header.
#[derive(Clone)]
pub enum Body<'a> {
    Bytes(&'a [u8]),
    /// Part of a send buffer.
    Buffer(Slot, std::ops::Range<usize>),
}

impl<'a> Body<'a> {
    #[inline]
    pub fn bytes(self, buffers: &'a BufferPool<BUFFER_LEN>) -> &'a [u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Buffer(slot, range) => &buffers.bytes(slot)[range],
        }
    }
}
