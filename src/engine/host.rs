//! What the engine and the MPI library say to each other.

use std::ops::Range;

use crate::transport::{Caller, PeerId};

/// The host's name for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub usize);

/// The host's name for another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(pub usize);

/// A receive's wildcard for a source or a tag.
pub const ANY: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub context: u16,
    pub source: i32,
    pub tag: i32,
}

/// What a receive or a probe found. `size` is the message's, which may exceed the buffer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    pub size: usize,
}

/// Bytes of a window.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub offset: u64,
    pub len: usize,
}

/// Why something on a window has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Some bytes were not in the target's window.
    Range,
    Lost,
}

pub enum Identity {
    /// Its process group has not been introduced yet.
    Unknown,
    /// This process has finished with it.
    Finished,
    Known(Endpoint, Option<PeerId>),
}

/// What the engine asks of the MPI library. None of these may call the engine. The first five are also called in the
/// background.
pub trait Host {
    /// Fills `into` with the next bytes of a scattered send.
    fn pack(&mut self, request: Request, into: &mut [u8]);
    /// Stores the next bytes of a scattered receive.
    fn unpack(&mut self, request: Request, from: &[u8]);
    /// Lists the next blocks of a scattered target, up to `most` bytes, and returns how many it has listed.
    fn locate(&mut self, _request: Request, _most: usize, _blocks: &mut [Block]) -> usize {
        unreachable!("this host has no windows")
    }
    /// Combines packed elements with those in `into`, as an operation's recipe says.
    fn reduce(&mut self, _recipe: u64, _from: &[u8], _into: &mut [u8]) {
        unreachable!("this host has no windows")
    }
    /// Takes, or lets go, what keeps accumulates apart in all the processes that map a window.
    fn guard(&mut self, _window: u16, _is_held: bool) {}
    /// Whether a posted receive should fail now that this process has.
    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool;
    /// The peer that a posted receive names, if it has one.
    fn source_of(&mut self, _request: Request) -> Option<PeerId> {
        None
    }
    fn identify(&mut self, caller: &Caller) -> Identity;
    /// An endpoint that had no peer has called, and has this one now.
    fn bind(&mut self, endpoint: Endpoint, peer: PeerId);
}

/// Each request ends in exactly one event, unless the call that started it said that it had finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Sent {
        request: Request,
        is_ok: bool,
    },
    PacketSent {
        request: Request,
        is_ok: bool,
    },
    Received {
        request: Request,
        status: Status,
    },
    /// The sender has gone. `source` is [`ANY`] for a wildcard that had not matched.
    ReceiveFailed {
        request: Request,
        source: i32,
    },
    Revoked {
        request: Request,
    },
    /// An operation on a window has finished with its buffers.
    Operated {
        request: Request,
        fault: Option<Fault>,
    },
    /// A wait on a window may be over.
    WindowNews,
    /// Comes besides the send's own event.
    CancelAnswered {
        request: Request,
        is_cancelled: bool,
    },
    /// More of a peer's packet stream, in [`super::Engine::inbox`] until the next call of [`super::Engine::next_event`].
    Packet {
        endpoint: Endpoint,
        bytes: Range<usize>,
    },
    /// The same, for bytes that came in the background.
    ParkedPacket {
        endpoint: Endpoint,
        bytes: Box<[u8]>,
    },
    /// Keeps the place of something that a background round could not do. The host never gets it.
    Parked(PeerId, Chore),
    Opened {
        endpoint: Endpoint,
    },
    /// After this event or the next, the host must [`super::Engine::forget`] the peer.
    Closed {
        endpoint: Endpoint,
    },
    /// Comes before the events of the operations that it fails.
    Lost {
        endpoint: Endpoint,
        cause: Box<str>,
    },
    /// The first call to a process has found it gone. It may merely have finalized, so nothing has failed yet: sends
    /// to it wait, and can be cancelled, until the host calls [`super::Engine::fail`] or [`super::Engine::forget`].
    Absent {
        endpoint: Endpoint,
        cause: Box<str>,
    },
}

/// What waits for the host to come back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chore {
    /// The host has yet to hear that this rank of its own job has called.
    Introduce(u32),
    Opened,
    Packet(Box<[u8]>),
    /// A packet before it may have made this the end of an orderly close.
    Lost(Box<str>),
    Absent(Box<str>),
}

impl Chore {
    /// The memory that it takes, if a peer can cause any number of its kind.
    pub(super) fn weight(&self) -> usize {
        if let Self::Packet(bytes) = self { size_of::<Event>() + bytes.len() } else { 0 }
    }
}
