//! One real engine and its real links, before scripted peers. Each poll takes two microseconds of made-up time.

use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

use ferry::card::Card;
use ferry::config::Settings;
use ferry::engine::{Endpoint, Engine, Envelope, Event, Host, Identity, Receive, Request, Urgency};
use ferry::memory::{Buffer, ReceiveBuffer, SendBuffer, Span};
use ferry::stats::Stats;
use ferry::transport::link::{Links, News, Tuning};
use ferry::transport::*;

use super::peers::{ScriptedPeers, card};

const POLL: Duration = Duration::from_micros(2);
const TICK: Duration = Duration::from_millis(4);

pub struct Rank {
    pub engine: Engine<Linked, Job>,
    bytes: Box<[[u8; 8]; 2]>,
}

impl Rank {
    pub fn new(peers: u32) -> Self {
        let timeout = Duration::from_secs(60);
        let tuning = Tuning {
            credits: 32,
            rings: 0,
            busy_chunks: 16,
            bundles: 0,
            stripe: 1 << 16,
            allows_sockets: true,
            timeout,
        };
        let links = Links::new(ScriptedPeers::new(peers), card(0), tuning);
        let linked = Linked {
            links,
            signals: Signals::new(),
            is_open: vec![false; peers as usize + 1],
            now: Duration::ZERO,
            last_tick: Duration::ZERO,
        };
        let mut engine = Engine::new(linked, Job, &Settings::default(), "job", 0);
        engine.attach(0);
        Self { engine, bytes: Box::default() }
    }

    /// Ranks must be called in order, so that each is its own peer's id.
    pub fn call(&mut self, rank: u32) {
        let caller = Caller::Rank { group: "job".into(), rank: 0 };
        assert_eq!(
            self.engine.connect(Endpoint(rank as usize), Some(rank), card(rank), caller),
            PeerId(rank)
        );
        self.echo(rank);
    }

    pub fn expect(&mut self, rank: u32) -> Envelope {
        let envelope = Envelope { context: 0, source: rank as i32, tag: 0 };
        // SAFETY: the bytes outlive the engine, and are read only once the receive has ended.
        let buffer = unsafe { Buffer::contiguous(self.bytes[1].as_mut_ptr(), 8) };
        assert_eq!(self.engine.post(envelope, Receive { request: Request(rank as usize), buffer }), None);
        envelope
    }

    /// Sends 8 bytes, and waits for them to come back.
    pub fn echo(&mut self, rank: u32) {
        let envelope = self.expect(rank);
        self.bytes[0] = u64::from(rank).to_le_bytes();
        if self.engine.try_send(PeerId(rank), envelope, &self.bytes[0], Urgency::Now).is_none() {
            // SAFETY: as in `expect`. The send ends before its echo is received.
            let data = unsafe { Buffer::contiguous(self.bytes[0].as_mut_ptr(), 8) };
            self.engine.send(PeerId(rank), envelope, data, Request(0), false);
        }
        self.run_until(Duration::from_secs(1), |event| matches!(event, Event::Received { .. }))
            .expect("no echo");
        assert_eq!(self.bytes[0], self.bytes[1]);
    }

    /// Returns how long that took, unless it would be longer than the limit.
    pub fn run_until(&mut self, limit: Duration, is_wanted: impl Fn(&Event) -> bool) -> Option<Duration> {
        let start = self.engine.transport().now;
        while self.engine.transport().now - start < limit {
            self.engine.poll(Look::Quick);
            if std::iter::from_fn(|| self.engine.next_event()).filter(&is_wanted).count() > 0 {
                return Some(self.engine.transport().now - start);
            }
        }
        None
    }
}

/// Each receive is named after its source.
pub struct Job;

impl Host for Job {
    fn pack(&mut self, _: Request, _: &mut [u8]) {
        unreachable!("no send is scattered")
    }

    fn unpack(&mut self, _: Request, _: &[u8]) {
        unreachable!("no receive is scattered")
    }

    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool {
        request.0 == endpoint.0
    }

    fn source_of(&mut self, request: Request) -> Option<PeerId> {
        Some(PeerId(request.0 as u32))
    }

    fn identify(&mut self, _: &Caller) -> Identity {
        unreachable!("nobody calls")
    }

    fn bind(&mut self, _: Endpoint, _: PeerId) {}
}

pub struct Linked {
    pub links: Links<ScriptedPeers>,
    signals: Signals,
    is_open: Vec<bool>,
    now: Duration,
    last_tick: Duration,
}

impl Transport for Linked {
    fn dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        self.links.dial(peer, &card, caller).unwrap();
    }

    fn answer(&mut self, _: CallId, _: Answer) {}

    fn release(&mut self, peer: PeerId) {
        self.links.release(peer);
        self.signals.retain(|signal| signal.peer() != Some(peer));
    }

    fn check_on(&mut self, peer: PeerId) {
        self.links.check_on(peer);
    }

    fn poll(&mut self, _: Look) {
        self.links.poll(&mut self.signals);
        self.now += POLL;
        if self.now >= self.last_tick + TICK {
            self.last_tick = self.now;
            self.links.tick(self.now, &mut self.signals);
        }
        while let Some(news) = self.links.next_news() {
            if let News::WantSocket(peer, _) = news {
                assert_eq!(self.links.wire().dead, Some(peer.0), "a socket for a peer that answers");
                self.links.hang_up(peer, "its listener has gone".into(), &mut self.signals);
            }
        }
    }

    fn next_signal(&mut self) -> Option<Signal> {
        if let Some(Signal::Opened(peer)) = self.signals.front() {
            self.is_open[peer.index()] = true;
        }
        self.signals.pop_front()
    }

    fn claim_input(&mut self, peer: PeerId) -> bool {
        claim_readable(&mut self.signals, peer)
    }

    fn read(&mut self, peer: PeerId, _: &mut [u8], _: usize) -> usize {
        self.links.read(peer, &mut self.signals);
        0
    }

    fn inbox(&self) -> &[u8] {
        self.links.inbox()
    }

    fn clear_inbox(&mut self) {
        self.links.clear_inbox();
    }

    fn terms(&self, peer: PeerId) -> Option<Terms> {
        self.is_open[peer.index()].then_some(Terms {
            eager_limit: 16 << 10,
            is_shared_memory: false,
            checkpoint_interval: None,
        })
    }

    fn send_short(&mut self, peer: PeerId, header: &[u8; HEADER_LEN], body: &[u8]) -> Short {
        self.links.send_short(peer, header, body)
    }

    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        self.links.append(peer, least, most)
    }

    fn write(&mut self, _: PeerId, _: &[u8]) -> Option<usize> {
        None
    }

    fn flush(&mut self, peer: PeerId) -> bool {
        self.links.flush(peer)
    }

    fn output(&self, peer: PeerId) -> Range<u64> {
        self.links.output(peer)
    }

    fn drain(&mut self, peer: PeerId) -> bool {
        self.links.drain(peer)
    }

    fn ticks(&self) -> u64 {
        0
    }

    fn add_stats(&self, stats: &mut Stats) {
        self.links.add_stats(stats);
    }
}

/// With no bundle, there is none.
impl RemoteMemory for Linked {
    fn fetch(&mut self, _: PeerId, _: NonZeroU64, _: &mut [u8]) -> bool {
        false
    }

    fn push(&mut self, _: PeerId, _: u64, _: &[u8]) -> bool {
        false
    }

    fn expose(&mut self, _: PeerId, _: &ReceiveBuffer) -> Option<Region> {
        None
    }

    fn pin(&mut self, _: PeerId, _: &SendBuffer) -> Option<Region> {
        None
    }

    fn unpin(&mut self, _: Region) {}

    fn write_remote(&mut self, _: PeerId, _: &Region, _: Remote, _: u32, _: u16) {}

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
