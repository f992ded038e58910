//! The protocol: matching, eager and rendezvous messages, and the life of each connection.
//!
//! The engine makes no system call and knows no MPI library. It never calls anything that could call it back:
//! whatever may do so is an [`Event`], which the host takes from [`Engine::next_event`] and handles with no
//! borrow of the engine alive.

mod burst;
mod connect;
mod fifo;
pub mod frame;
mod inbound;
mod matching;
mod outbound;
mod peer;
mod queue;
mod receive;
mod send;
mod transfer;

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;

pub use burst::Urgency;
pub use matching::Receive;
pub use send::Copied;

use crate::config::Settings;
use crate::stats::Stats;
use crate::transport::{Caller, PeerId, Signal, Transport};
use burst::Burst;
use fifo::Store;
use matching::{Contexts, Key, Message};
use outbound::{Awaiting, Outgoing};
use peer::Peer;
use transfer::Transfers;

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

pub enum Identity {
    /// Its process group has not been introduced yet.
    Unknown,
    /// This process has finished with it.
    Finished,
    Known(Endpoint, Option<PeerId>),
}

/// What the engine asks of the MPI library. None of these may call the engine.
pub trait Host {
    /// Fills `into` with the next bytes of a scattered send.
    fn pack(&mut self, request: Request, into: &mut [u8]);
    /// Stores the next bytes of a scattered receive.
    fn unpack(&mut self, request: Request, from: &[u8]);
    /// A receive from any source has left the engine's queue, and nothing else may match it now.
    fn claim(&mut self, request: Request);
    /// Whether a posted receive should fail now that this process has.
    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool;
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
    /// Comes besides the send's own event.
    CancelAnswered {
        request: Request,
        is_cancelled: bool,
    },
    /// More of a peer's packet stream, in [`Engine::inbox`] until the next call of [`Engine::next_event`].
    Packet {
        endpoint: Endpoint,
        bytes: Range<usize>,
    },
    Opened {
        endpoint: Endpoint,
    },
    /// After this event or the next, the host must [`Engine::forget`] the peer.
    Closed {
        endpoint: Endpoint,
    },
    /// Comes before the events of the operations that it fails.
    Lost {
        endpoint: Endpoint,
        cause: Box<str>,
    },
    /// The first call to a process has found it gone. It may merely have finalized, so nothing has failed yet: sends
    /// to it wait, and can be cancelled, until the host calls [`Engine::fail`] or [`Engine::forget`].
    Absent {
        endpoint: Endpoint,
        cause: Box<str>,
    },
    /// No process can connect to this one any more.
    Deaf(Box<str>),
}

pub struct Engine<T, H> {
    transport: T,
    host: H,
    ignored_tag_bits: i32,
    merges: bool,

    peers: Slab<Peer>,
    contexts: Contexts,
    /// Messages that a matched probe has taken out of the queues.
    probed: Slab<(Key, Message)>,

    outgoing: Store<Outgoing>,
    departures: Store<(u64, Request)>,
    /// Peers with something to send, or a close to finish.
    backlog: Vec<PeerId>,
    /// Sends that wait to hear from their receiver. They hold nothing that is limited.
    awaiting: FxHashMap<(PeerId, u32), Awaiting>,
    cancels: FxHashMap<(PeerId, u32), Request>,
    transfers: Transfers,

    /// Whose bytes are in the transport's inbox, and how many have been parsed.
    reading: Option<(PeerId, usize)>,
    events: VecDeque<Event>,
    polls: u64,
    /// Something has happened since the backlog was last tried.
    is_stirred: bool,
    was_busy: bool,
    stats: Stats,
}

impl<T: Transport, H: Host> Engine<T, H> {
    /// Matching overlooks `ignored_tag_bits`; a status keeps them.
    pub fn new(transport: T, host: H, settings: &Settings, ignored_tag_bits: i32) -> Self {
        Self {
            transport,
            host,
            ignored_tag_bits,
            merges: settings.merge,
            peers: Slab::new(),
            contexts: Contexts::default(),
            probed: Slab::new(),
            outgoing: Store::default(),
            departures: Store::default(),
            backlog: Vec::new(),
            awaiting: FxHashMap::default(),
            cancels: FxHashMap::default(),
            transfers: Transfers::new(settings.requests),
            reading: None,
            events: VecDeque::new(),
            polls: 1,
            is_stirred: false,
            was_busy: false,
            stats: Stats::default(),
        }
    }

    /// Starts a round of progress, and sends whatever was held back. [`Self::next_event`] carries it out.
    #[inline]
    pub fn poll(&mut self) {
        self.polls += 1;
        self.was_busy = false;
        self.transport.poll();
        self.pump_backlog(true);
    }

    /// `None` ends the round.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                self.was_busy = true;
                return Some(event);
            } else if let Some((peer, offset)) = self.reading {
                self.parse_inbox(peer, offset);
            } else if let Some(signal) = self.transport.next_signal() {
                self.handle(signal);
            } else if std::mem::take(&mut self.is_stirred) {
                self.pump_backlog(true);
            } else {
                return None;
            }
        }
    }

    #[inline]
    fn handle(&mut self, signal: Signal) {
        let (peer, outcome) = match signal {
            Signal::Readable(peer) => return self.read(peer),
            Signal::Knock(knock, caller) => return self.answer(knock, &caller),
            Signal::Opened(peer) => return self.opened(peer),
            Signal::Lost(peer, cause) => return self.lose(peer, cause),
            Signal::Absent(peer, cause) => return self.absent(peer, cause),
            Signal::Deaf(cause) => return self.events.push_back(Event::Deaf(cause)),
            Signal::Written { peer, id } => return self.window_sent(peer, id, false),
            Signal::Landed { peer, slot } => (peer, self.landed(peer, slot)),
        };
        if let Err(bad) = outcome {
            self.lose(peer, bad.to_string().into());
        }
    }

    /// Sends what can be sent without the host, for a thread that works while the program computes.
    pub fn send_in_background(&mut self) {
        self.transport.poll();
        self.pump_backlog(false);
    }

    /// Sends what is being held, and holds nothing from now on.
    pub fn stop_merging(&mut self) {
        self.merges = false;
        self.peers.iter_mut().for_each(|(_, peer)| peer.burst = Burst::default());
        self.pump_backlog(false);
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// How many rounds have begun.
    pub fn polls(&self) -> u64 {
        self.polls
    }

    /// Whether anything came of this round.
    pub fn was_busy(&self) -> bool {
        self.was_busy
    }

    pub fn inbox(&self) -> &[u8] {
        self.transport.inbox()
    }

    pub fn transport(&mut self) -> &mut T {
        &mut self.transport
    }

    pub fn host(&mut self) -> &mut H {
        &mut self.host
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.stats;
        self.transport.add_stats(&mut stats);
        stats
    }

    /// Checks that every slot and queue entry is accounted for, and returns how many operations are under way,
    /// apart from unmatched receives and messages.
    pub fn audit(&self) -> Result<usize, &'static str> {
        let peers = || self.peers.iter().map(|(_, peer)| peer);
        if peers().map(|peer| peer.transfers).sum::<usize>() != self.transfers.active() {
            return Err("the request pool and its holders disagree");
        } else if self.transfers.active() > self.transfers.capacity() {
            return Err("the request pool has grown");
        } else if peers().any(|peer| (peer.has_output() || !peer.departing.is_empty()) && !peer.is_backlogged)
        {
            return Err("a peer has output that nothing will send");
        } else if peers().any(|peer| !peer.waiting.is_empty()) && self.transfers.active() == 0 {
            return Err("a receive waits for an empty request pool");
        }
        let in_motion =
            peers().map(|peer| usize::from(peer.sending.is_some()) + usize::from(peer.payload.is_some()));
        let waiting = self.outgoing.len()
            + self.departures.len()
            + self.awaiting.len()
            + self.cancels.len()
            + self.transfers.waiting();
        Ok(in_motion.sum::<usize>() + waiting + self.transfers.active())
    }

    #[inline]
    fn key(&self, envelope: Envelope) -> Key {
        Key::new(envelope, self.ignored_tag_bits)
    }
}
