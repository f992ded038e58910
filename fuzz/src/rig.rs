//! One real engine with two peers, whose streams the caller writes by hand.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::LazyLock;

use ferry::card::{Card, Secret};
use ferry::config::Settings;
use ferry::engine::frame::Frame;
use ferry::engine::{Endpoint, Engine, Envelope, Event, Host, Identity, Receive, Request};
use ferry::memory::{Buffer, Exposed, Lease, ReceiveBuffer, SendBuffer, Span};
use ferry::stats::Stats;
use ferry::transport::*;

/// Each is also that peer's rank and endpoint.
pub const SUSPECT: PeerId = PeerId(1);
pub const BYSTANDER: PeerId = PeerId(2);
pub const UNEXPECTED_LIMIT: usize = 1000;
pub const EAGER_LIMIT: usize = 64;
pub const MAX_REGION: usize = 48;
/// What surrounds every buffer, to show a write out of bounds.
const FENCE: [u8; 8] = *b"untouchd";

/// Takes all output at once, and gives whatever it has been fed.
#[derive(Default)]
pub struct Script {
    pub output: [Vec<u8>; 3],
    pub is_released: [bool; 3],
    pub leases: usize,
    pub checkpoint_interval: Option<u32>,
    /// The ids of the remote writes that have not been reported.
    pub writes: Vec<u32>,
    signals: VecDeque<Signal>,
    input: Vec<u8>,
    inbox: Vec<u8>,
}

impl Transport for Script {
    fn dial(&mut self, peer: PeerId, _: Card, _: Caller) {
        self.signals.push_back(Signal::Opened(peer));
    }

    fn answer(&mut self, _: CallId, _: Answer) {
        unreachable!("nobody calls")
    }

    fn release(&mut self, peer: PeerId) {
        self.is_released[peer.index()] = true;
        self.signals.retain(|signal| signal.peer() != Some(peer));
    }

    fn poll(&mut self, _: Look) {}

    fn next_signal(&mut self) -> Option<Signal> {
        self.signals.pop_front()
    }

    fn claim_input(&mut self, peer: PeerId) -> bool {
        claim_readable(&mut self.signals, peer)
    }

    fn read(&mut self, _: PeerId, direct: &mut [u8], _: usize) -> usize {
        let len = direct.len().min(self.input.len());
        direct[..len].copy_from_slice(&self.input[..len]);
        self.inbox.extend(self.input.drain(..).skip(len));
        len
    }

    fn inbox(&self) -> &[u8] {
        &self.inbox
    }

    fn clear_inbox(&mut self) {
        self.inbox.clear();
    }

    fn terms(&self, peer: PeerId) -> Option<Terms> {
        let is_open = peer != PeerId::OWN && !self.is_released[peer.index()];
        is_open.then_some(Terms {
            eager_limit: EAGER_LIMIT,
            is_shared_memory: false,
            checkpoint_interval: self.checkpoint_interval,
        })
    }

    fn send_short(&mut self, _: PeerId, _: &[u8; HEADER_LEN], _: &[u8]) -> Short {
        Short::Refused
    }

    fn append(&mut self, peer: PeerId, _: usize, most: usize) -> Option<&mut [u8]> {
        let output = &mut self.output[peer.index()];
        let start = output.len();
        output.resize(start + most, 0);
        Some(&mut output[start..])
    }

    fn write(&mut self, _: PeerId, _: &[u8]) -> Option<usize> {
        None
    }

    fn flush(&mut self, _: PeerId) -> bool {
        true
    }

    fn output(&self, _: PeerId) -> std::ops::Range<u64> {
        0..0
    }

    fn drain(&mut self, _: PeerId) -> bool {
        true
    }

    fn ticks(&self) -> u64 {
        0
    }

    fn add_stats(&self, _: &mut Stats) {}
}

impl Script {
    fn lease(&mut self, len: usize) -> Region {
        self.leases += 1;
        Region { start: Remote { address: 0, keys: Keys::first(0) }, len, lease: Lease(0) }
    }
}

impl RemoteMemory for Script {
    fn fetch(&mut self, _: PeerId, from: NonZeroU64, into: &mut [u8]) -> bool {
        into.fill(0);
        from.get().is_multiple_of(2)
    }

    fn push(&mut self, _: PeerId, to: u64, _: &[u8]) -> bool {
        to.is_multiple_of(2)
    }

    fn expose(&mut self, _: PeerId, buffer: &ReceiveBuffer) -> Option<Region> {
        buffer.address().map(|_| self.lease(buffer.len().min(MAX_REGION)))
    }

    fn pin(&mut self, _: PeerId, data: &SendBuffer) -> Option<Region> {
        Some(self.lease(data.len()))
    }

    fn unpin(&mut self, _: Region) {
        self.leases = self.leases.checked_sub(1).expect("a lease was returned twice");
    }

    fn write_remote(&mut self, _: PeerId, _: &Region, _: Remote, id: u32, _: u16) {
        self.writes.push(id);
    }

    fn open_window(&mut self, _: u16, _: Span) -> Option<Keys> {
        None
    }

    fn close_window(&mut self, _: u16) {}

    fn pin_writable(&mut self, _: PeerId, _: &ReceiveBuffer) -> Option<Region> {
        None
    }

    fn reach(&mut self, _: PeerId, _: Reach, _: Near<'_>) -> bool {
        false
    }
}

/// For each request: the source that it names, if it is a receive, and the scattered bytes that it has left.
#[derive(Default)]
pub struct Ledger(Vec<(Option<i32>, usize)>);

impl Ledger {
    fn spend(&mut self, request: Request, len: usize) {
        let left = &mut self.0[request.0].1;
        *left = left.checked_sub(len).expect("a scattered buffer was overrun");
    }
}

impl Host for Ledger {
    fn pack(&mut self, request: Request, into: &mut [u8]) {
        self.spend(request, into.len());
    }

    fn unpack(&mut self, request: Request, from: &[u8]) {
        self.spend(request, from.len());
    }

    fn reduce(&mut self, _: u64, from: &[u8], into: &mut [u8]) {
        into.copy_from_slice(from);
    }

    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool {
        self.0[request.0].0 == Some(endpoint.0 as i32)
    }

    fn identify(&mut self, _: &Caller) -> Identity {
        Identity::Finished
    }

    fn bind(&mut self, _: Endpoint, _: PeerId) {}
}

pub struct Rig {
    pub engine: Engine<Script, Ledger>,
    /// Whether each request has yet to end.
    pub is_pending: Vec<bool>,
    /// Why each peer was lost.
    pub causes: [Option<Box<str>>; 3],
    pub packet_bytes: Vec<u8>,
    memory: Vec<Vec<u8>>,
}

pub fn envelope(context: u16, source: PeerId, tag: i32) -> Envelope {
    Envelope { context, source: source.0 as i32, tag }
}

pub fn eager(envelope: Envelope, payload: &[u8]) -> Vec<u8> {
    [&Frame::Eager { envelope, id: 0, size: payload.len(), is_sync: false }.encode(), payload].concat()
}

impl Rig {
    pub fn with_pool(requests: usize) -> Self {
        static DEFAULTS: LazyLock<Settings> = LazyLock::new(Settings::default);
        let settings = Settings { requests, unexpected_limit: UNEXPECTED_LIMIT, ..DEFAULTS.clone() };
        let mut engine = Engine::new(Script::default(), Ledger::default(), &settings, "", 0);
        for peer in [SUSPECT, BYSTANDER] {
            let (secret, addresses) = (Secret([0; 16]), Vec::new());
            let card = Card {
                secret,
                host: 0,
                port: 0,
                addresses,
                listens_everywhere: false,
                rails: Vec::new(),
                local_socket: None,
                notices: 0,
            };
            assert_eq!(engine.connect(Endpoint(peer.index()), None, card, Caller::Port { tag: 0 }), peer);
        }
        let mut rig = Self {
            engine,
            is_pending: vec![],
            causes: Default::default(),
            packet_bytes: vec![],
            memory: vec![],
        };
        rig.run();
        rig
    }

    /// Opens window 0. Ending the request checks that nothing beside it has been touched.
    pub fn open_window(&mut self, len: usize) -> Request {
        let (request, mut buffer) = self.lend::<true>(None, len, true);
        // SAFETY: as for a buffer.
        let span = unsafe { Span::new(buffer.bytes_mut().unwrap().as_mut_ptr(), len) };
        self.engine.windows().0.open(0, Exposed::Fixed(span));
        request
    }

    fn lend<const IS_WRITABLE: bool>(
        &mut self,
        source: Option<i32>,
        len: usize,
        is_contiguous: bool,
    ) -> (Request, Buffer<IS_WRITABLE>) {
        self.engine.host().0.push((source, if is_contiguous { 0 } else { len }));
        self.is_pending.push(true);
        self.memory.push([&FENCE, &vec![0; len][..], &FENCE].concat());
        let start = self.memory.last_mut().unwrap().as_mut_ptr().wrapping_add(FENCE.len());
        let buffer = if is_contiguous {
            // SAFETY: the bytes outlive the engine, and are looked at only once their request has ended.
            unsafe { Buffer::contiguous(start, len) }
        } else {
            Buffer::scattered(len)
        };
        (Request(self.memory.len() - 1), buffer)
    }

    pub fn post(&mut self, pattern: Envelope, len: usize, is_contiguous: bool) -> Request {
        let (request, buffer) = self.lend(Some(pattern.source), len, is_contiguous);
        if self.engine.post(pattern, Receive { request, buffer }).is_some() {
            self.end(request);
        }
        request
    }

    /// Returns the request, and the message's id on the wire.
    pub fn send(&mut self, to: PeerId, len: usize, is_contiguous: bool, is_sync: bool) -> (Request, u32) {
        let (request, buffer) = self.lend(None, len, is_contiguous);
        (request, self.engine.send(to, envelope(0, to, 0), buffer, request, is_sync))
    }

    pub fn end(&mut self, request: Request) {
        assert!(std::mem::take(&mut self.is_pending[request.0]), "{request:?} ended twice");
        let memory = &self.memory[request.0];
        assert!(memory.starts_with(&FENCE) && memory.ends_with(&FENCE), "{request:?} was overrun");
    }

    pub fn received(&self, request: Request) -> &[u8] {
        assert!(!self.is_pending[request.0], "{request:?} has not ended");
        let memory = &self.memory[request.0];
        &memory[FENCE.len()..memory.len() - FENCE.len()]
    }

    /// Delivers bytes in one read.
    pub fn feed(&mut self, from: PeerId, bytes: &[u8]) -> Vec<Event> {
        self.engine.transport().input = bytes.into();
        self.signal(Signal::Readable(from))
    }

    /// As in a real transport, nothing comes from a peer that has been released.
    pub fn signal(&mut self, signal: Signal) -> Vec<Event> {
        let script = self.engine.transport();
        if signal.peer().is_none_or(|peer| !script.is_released[peer.index()]) {
            script.signals.push_back(signal);
        }
        self.run()
    }

    /// Runs a round, and returns its events, but for those of packets.
    pub fn run(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.engine.poll(Look::Thorough);
        while let Some(event) = self.engine.next_event() {
            match &event {
                Event::Packet { bytes, .. } => {
                    self.packet_bytes.extend_from_slice(&self.engine.inbox()[bytes.clone()]);
                    continue;
                }
                Event::Sent { request, .. }
                | Event::Received { request, .. }
                | Event::ReceiveFailed { request, .. }
                | Event::Revoked { request } => self.end(*request),
                Event::Lost { endpoint, cause } => {
                    assert_eq!(self.causes[endpoint.0].replace(cause.clone()), None)
                }
                _ => {}
            }
            events.push(event);
        }
        self.engine.audit().unwrap();
        events
    }
}
