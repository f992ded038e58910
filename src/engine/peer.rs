//! What the engine keeps for a process that it has talked to.

use super::Endpoint;
use super::burst::Burst;
use super::fifo::Fifo;
use super::frame::HEADER_LEN;
use super::inbound::Payload;
use super::outbound::Sending;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Connecting or connected.
    Live,
    Closing {
        keeps_connection: bool,
    },
    /// Closed, with the connection left open until the engine is dropped.
    Kept,
    Gone,
}

pub struct Peer {
    /// `None` once the host has forgotten it.
    pub endpoint: Option<Endpoint>,
    pub state: State,

    pub next_id: u32,
    /// One more than the largest message that may skip the queue: 0 unless the connection is open and the
    /// queue is empty.
    pub copy_bound: usize,
    pub burst: Burst,
    /// Answers to the peer. They go first, between whole frames, so that its transfers never wait for ours.
    pub replies: Fifo,
    /// Messages and packets, in the order that they were started.
    pub outbox: Fifo,
    pub sending: Option<Sending>,
    /// Sends that are wholly in the stream, and end when it has left this process up to their position.
    pub departing: Fifo,
    pub is_backlogged: bool,

    /// The start of a header that arrived in pieces.
    pub header: [u8; HEADER_LEN],
    pub header_len: usize,
    pub payload: Option<Payload>,

    /// Slots of the request pool in use, and the matched receives that wait for one.
    pub transfers: usize,
    pub waiting: Fifo,
    /// Unmatched messages that owe this peer an answer. Its id is not reused while there are any.
    pub debts: usize,
}

impl Peer {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint: Some(endpoint),
            state: State::Live,
            next_id: 0,
            copy_bound: 0,
            burst: Burst::default(),
            replies: Fifo::default(),
            outbox: Fifo::default(),
            sending: None,
            departing: Fifo::default(),
            is_backlogged: false,
            header: [0; HEADER_LEN],
            header_len: 0,
            payload: None,
            transfers: 0,
            waiting: Fifo::default(),
            debts: 0,
        }
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.sending.is_some() || !self.outbox.is_empty() || !self.replies.is_empty()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Kept | State::Gone)
    }

    #[inline]
    pub fn take_id(&mut self) -> u32 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }
}
