//! Moves bytes between processes. The engine sees only [`Transport`]; [`Network`] is the real one.

mod clock;
mod door;
pub mod handshake;
mod network;
mod open;
mod poller;
mod setup;
pub mod tcp;
pub mod verbs;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use network::Network;
pub use open::{OpenError, Place};

use crate::card::Card;
use crate::memory::{Buffer, Lease};
use crate::stats::Stats;

/// Names a connection. The engine picks it: a small number, free again after [`Transport::release`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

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

/// An incoming connection that has presented the secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Knock(pub u32);

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    /// The knock comes again later if this peer still has a connection, or is placing the call that wins.
    Admit(PeerId),
    /// The caller is not known here yet.
    Later,
    Refuse,
}

/// Memory that a peer may write into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// The front of a buffer, opened to a peer until its lease goes to [`Transport::conceal`].
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub remote: Remote,
    pub len: usize,
    pub lease: Lease,
}

#[derive(Debug)]
pub enum Signal {
    Knock(Knock, Box<Caller>),
    Opened(PeerId),
    /// [`Transport::read`] may have something.
    Readable(PeerId),
    /// The peer's [`Transport::write_remote`] with this slot has arrived whole.
    Landed {
        peer: PeerId,
        slot: u16,
    },
    /// Our [`Transport::write_remote`] with this id has finished with its buffer.
    Written {
        peer: PeerId,
        id: u32,
    },
    /// The connection is gone, for this reason, and all that arrived on it has been read.
    Lost(PeerId, Box<str>),
    /// A call has found that its callee no longer listens. The peer stays unconnected until it is released.
    Absent(PeerId, Box<str>),
    /// The listener has had to be closed.
    Deaf(Box<str>),
}

impl Signal {
    pub fn peer(&self) -> Option<PeerId> {
        match *self {
            Self::Knock(..) | Self::Deaf(_) => None,
            Self::Opened(peer) | Self::Readable(peer) => Some(peer),
            Self::Lost(peer, _) | Self::Absent(peer, _) => Some(peer),
            Self::Landed { peer, .. } | Self::Written { peer, .. } => Some(peer),
        }
    }
}

/// One reliable, ordered byte stream to each peer, and remote writes where the hardware has them.
///
/// No call blocks. A full queue is ordinary: the call does less, and the engine asks again after a poll.
pub trait Transport {
    fn dial(&mut self, peer: PeerId, card: Card, caller: Caller);
    fn answer(&mut self, knock: Knock, answer: Answer);
    /// Ends a connection at once, with its signals and remote writes.
    fn release(&mut self, peer: PeerId);

    /// Looks for news, and turns it into signals. It leaves the inbox alone.
    fn poll(&mut self);
    fn next_signal(&mut self) -> Option<Signal>;

    /// Takes the stream's next bytes: any number into `direct`, which it returns, and what follows into the
    /// inbox. `expected` more bytes are known to be on their way.
    fn read(&mut self, peer: PeerId, direct: &mut [u8], expected: usize) -> usize;
    /// These bytes stay where they are until [`Self::clear_inbox`], even if their peer is released.
    fn inbox(&self) -> &[u8];
    fn clear_inbox(&mut self);

    /// The largest message worth sending unasked. `None` until the connection is open.
    fn eager_limit(&self, peer: PeerId) -> Option<usize>;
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

    fn expose(&mut self, peer: PeerId, buffer: &Buffer) -> Option<Window>;
    fn conceal(&mut self, lease: Lease);
    /// Starts to write all of `data` into a peer's window. False if it must be streamed instead.
    fn write_remote(&mut self, peer: PeerId, data: &Buffer, to: Remote, id: u32, slot: u16) -> bool;

    /// A fast, fine clock in any unit.
    fn ticks(&self) -> u64;
    fn add_stats(&self, stats: &mut Stats);
}

/// The most contiguous room that every transport can offer.
pub const MAX_APPEND: usize = 8192 - 16;
