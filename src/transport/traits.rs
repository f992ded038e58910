//! What the engine asks of a transport.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::card::{Card, MAX_RAILS};
use crate::memory::{Lease, ReceiveBuffer, SendBuffer, Span};
pub use crate::per_peer::PeerId;
use crate::stats::Stats;

/// Covers the handshakes, the packets, the chunks and the frames.
pub const WIRE_VERSION: u16 = 5;
/// The most contiguous room that every transport can offer.
pub const MAX_APPEND: usize = 8192 - 16;
/// The length of a frame's header.
pub const HEADER_LEN: usize = 24;

/// Who is calling.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Caller {
    Rank {
        group: String,
        rank: u32,
    },
    /// A process of another job, which wants the port with this tag.
    Port {
        tag: u32,
    },
}

/// Names an incoming connection until it is admitted or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallId(pub u32);

impl CallId {
    /// Marks one that came by datagram.
    pub const DATAGRAM: u32 = 1 << 31;
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    /// The call is signalled again later if this peer still has a connection, or is placing the call that wins.
    Admit(PeerId),
    /// The caller is not known here yet.
    Later,
    /// Nobody can say now. The call is signalled again, for as long as it takes.
    Wait,
    Refuse,
}

/// What opens some memory on each of its process's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys(pub [u32; MAX_RAILS]);

impl Keys {
    pub const NONE: Self = Self([u32::MAX; _]);

    /// For the first port alone.
    pub fn first(key: u32) -> Self {
        Self(std::array::from_fn(|rail| if rail == 0 { key } else { u32::MAX }))
    }

    pub fn on(self, rail: u8) -> Option<u32> {
        self.0.get(usize::from(rail)).copied().filter(|&key| key != u32::MAX)
    }
}

/// Registered memory, as devices name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub keys: Keys,
}

/// Part of a user's buffer that a device may use, until it goes to [`RemoteMemory::unpin`].
#[derive(Debug)]
pub struct Region {
    pub start: Remote,
    pub len: usize,
    pub lease: Lease,
}

/// A read or a write of a peer's window, which its device serves alone.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    pub window: u16,
    pub is_read: bool,
    pub remote: Remote,
    pub len: usize,
}

/// This process's end of a [`Reach`].
pub enum Near<'a> {
    /// Copied at once.
    From(&'a [u8]),
    /// If the reach starts, it takes as much of the front of this as it reads, or as there is.
    Into(&'a mut ReceiveBuffer),
    Pinned(&'a Region),
}

/// What a transport had taken of a [`Near`].
#[derive(Debug)]
pub enum Taken {
    From(Vec<u8>),
    Into(ReceiveBuffer),
    Nothing,
}

#[derive(Debug)]
pub enum Signal {
    /// An incoming connection has presented the secret, and waits for [`Transport::answer`].
    Call(CallId, Box<Caller>),
    Opened(PeerId),
    /// [`Transport::read`] may have something.
    Readable(PeerId),
    /// The peer's [`RemoteMemory::write_remote`] for this transfer has arrived whole.
    Landed {
        peer: PeerId,
        transfer: u16,
    },
    /// Our [`RemoteMemory::write_remote`] with this id has finished with its region.
    Written {
        peer: PeerId,
        id: u32,
    },
    /// The same, but it has not arrived whole, and no more of it will. Its bytes must be streamed instead.
    Unwritten {
        peer: PeerId,
        id: u32,
    },
    /// The oldest of our [`RemoteMemory::reach`]es into this window of the peer's has ended.
    Reached {
        peer: PeerId,
        window: u16,
    },
    /// The same, but it may have been done only in part, and must be done again through the stream.
    Unreached {
        peer: PeerId,
        window: u16,
        taken: Box<Taken>,
    },
    /// There are too many peers to watch them all closely: see [`Transport::check_on`].
    RollCall,
    /// The connection is gone, for this reason, and all that arrived on it has been read.
    Lost(PeerId, Box<str>),
    /// A call has found that its callee no longer listens. The peer stays unconnected until it is released.
    Absent(PeerId, Box<str>),
}

pub type Signals = VecDeque<Signal>;

/// Takes the next signal if it says that this peer is readable. False if another is next.
#[inline(always)]
pub fn claim_readable(signals: &mut Signals, peer: PeerId) -> bool {
    match signals.front() {
        Some(Signal::Readable(next)) if *next == peer => signals.pop_front().is_some(),
        other => other.is_none(),
    }
}

impl Signal {
    pub fn peer(&self) -> Option<PeerId> {
        match *self {
            Self::Call(..) | Self::RollCall => None,
            Self::Opened(peer) | Self::Readable(peer) => Some(peer),
            Self::Lost(peer, _) | Self::Absent(peer, _) => Some(peer),
            Self::Landed { peer, .. } | Self::Written { peer, .. } | Self::Reached { peer, .. } => Some(peer),
            Self::Unwritten { peer, .. } | Self::Unreached { peer, .. } => Some(peer),
        }
    }
}

/// How far a poll looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// Where traffic is expected, and everywhere only when the clock has ticked.
    Quick,
    Thorough,
}

/// How a process may sleep, once it has prepared to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repose {
    /// There is news already.
    None,
    /// For a few milliseconds: a timer is due, or some news would not wake it.
    Light,
    Deep,
}

/// What has become of a short frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Short {
    Sent,
    /// It is in the stream, and needs a flush.
    Appended,
    /// Nothing was done.
    Refused,
}

/// What an open connection is best at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The largest message worth sending unasked.
    pub eager_limit: usize,
    /// Then it has no packets to fill, and its peer may be able to [`RemoteMemory::fetch`].
    pub is_shared_memory: bool,
    /// For one with no credits of its own: after how many bytes of messages to ask whether they have been read.
    pub checkpoint_interval: Option<u32>,
}

/// One reliable, ordered byte stream to each peer.
///
/// No call blocks. A full queue is ordinary: the call does less, and the engine asks again after a poll.
pub trait Transport: RemoteMemory {
    fn dial(&mut self, peer: PeerId, card: Card, caller: Caller);
    fn answer(&mut self, call: CallId, answer: Answer);
    /// Ends a connection at once, with its signals and remote writes.
    fn release(&mut self, peer: PeerId);

    /// Names a peer that something waits for, so that its death is noticed soon.
    fn check_on(&mut self, _peer: PeerId) {}

    /// Looks for news, and turns it into signals. It leaves the inbox alone.
    fn poll(&mut self, look: Look);
    fn next_signal(&mut self) -> Option<Signal>;
    /// Whether a peer may be read out of turn: it is connected, and no signal is ahead of its own, which this takes.
    /// It may wait up to a microsecond for that peer's input.
    fn claim_input(&mut self, peer: PeerId) -> bool;

    /// Takes the stream's next bytes: any number into `direct`, which it returns, and what follows into the
    /// inbox. `expected` more bytes are known to be on their way.
    fn read(&mut self, peer: PeerId, direct: &mut [u8], expected: usize) -> usize;
    /// These bytes stay where they are until [`Self::clear_inbox`], even if their peer is released.
    fn inbox(&self) -> &[u8];
    fn clear_inbox(&mut self);

    /// `None` until the connection is open.
    fn terms(&self, peer: PeerId) -> Option<Terms>;
    /// Does in one step what an append and a flush would, where that is quicker.
    fn send_short(&mut self, peer: PeerId, header: &[u8; HEADER_LEN], body: &[u8]) -> Short;
    /// Lengthens the stream by `least` to `most` bytes, which the caller fills in at once. `least` is from 1 to
    /// [`MAX_APPEND`].
    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]>;
    /// Adds some of `bytes` to the stream without a copy, and says how many. `None` means: copy them instead.
    fn write(&mut self, peer: PeerId, bytes: &[u8]) -> Option<usize>;
    /// Says that more will follow before the next flush, so that a write need not end in a part-filled packet.
    fn cork(&mut self, _peer: PeerId) {}
    /// Sends what has been appended. False if some is left for another call.
    fn flush(&mut self, peer: PeerId) -> bool;
    /// The part of the stream that has been appended and has not left this process, in any unit that only grows.
    fn output(&self, peer: PeerId) -> Range<u64>;
    /// Like `flush`, but true only once a release would lose nothing.
    fn drain(&mut self, peer: PeerId) -> bool;

    /// A fast, fine clock in any unit.
    fn ticks(&self) -> u64;
    fn add_stats(&self, stats: &mut Stats);
}

/// Copies straight between the buffers of two processes. Where that cannot be done, the bytes are streamed.
pub trait RemoteMemory {
    /// Fills a buffer from an address in a peer's memory, at once. If this fails, the buffer may hold anything.
    fn fetch(&mut self, peer: PeerId, from: NonZeroU64, into: &mut [u8]) -> bool;
    /// Copies bytes to an address in a neighbour's memory, at once. That ends before the neighbour's release of this
    /// process does. If it fails, any of them may have been written.
    fn push(&mut self, peer: PeerId, to: u64, bytes: &[u8]) -> bool;
    /// Opens the front of a buffer to a peer's writes.
    fn expose(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region>;
    /// Makes all of `data` ready for [`Self::write_remote`].
    fn pin(&mut self, peer: PeerId, data: &SendBuffer) -> Option<Region>;
    /// A write from the region must have ended, or its peer have been released.
    fn unpin(&mut self, region: Region);
    /// Ends in [`Signal::Written`] here and [`Signal::Landed`] there, or else in [`Signal::Unwritten`].
    fn write_remote(&mut self, peer: PeerId, from: &Region, to: Remote, id: u32, transfer: u16);

    /// Opens a window to every peer's reads and writes, until it is closed.
    fn open_window(&mut self, window: u16, span: Span) -> Option<Keys>;
    fn close_window(&mut self, window: u16);
    /// Like [`Self::pin`], for a read into the buffer.
    fn pin_writable(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region>;
    /// Starts at the next flush, and ends in [`Signal::Reached`] or [`Signal::Unreached`]. False if it cannot be done now.
    /// A write is known to be in the peer's memory only once a later read has ended, or later bytes of the stream have been read there.
    fn reach(&mut self, peer: PeerId, reach: Reach, near: Near<'_>) -> bool;
}
