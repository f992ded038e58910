//! Engines on the real TCP transport, in one process and on loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use ferry::card::{Card, Secret};
use ferry::config::{Settings, TransportChoice};
use ferry::engine::{Endpoint, Engine, Envelope, Event, Host, Identity, Request};
use ferry::memory::Buffer;
use ferry::report::Notices;
use ferry::transport::handshake::{Hello, Reply, decode, encode, preamble};
use ferry::transport::tcp::address::Wishes;
use ferry::transport::{Caller, Look, Network, PeerId, Placement};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// The peer of each rank. Messages here are empty, and are only probed for.
#[derive(Default)]
struct Directory([Option<PeerId>; 3]);

impl Host for Directory {
    fn pack(&mut self, _: Request, _: &mut [u8]) {}
    fn unpack(&mut self, _: Request, _: &[u8]) {}

    fn depends_on(&mut self, _: Request, _: Endpoint) -> bool {
        false
    }

    fn identify(&mut self, caller: &Caller) -> Identity {
        let &Caller::Rank { rank, .. } = caller else { return Identity::Finished };
        Identity::Known(Endpoint(rank as usize), self.0[rank as usize])
    }

    fn bind(&mut self, endpoint: Endpoint, peer: PeerId) {
        self.0[endpoint.0] = Some(peer);
    }
}

struct Job {
    ranks: [Engine<Network, Directory>; 2],
    /// The rank that lost a peer, that peer's rank, and why.
    losses: Vec<(usize, usize, String)>,
}

fn caller(rank: usize) -> Caller {
    Caller::Rank { group: "job".into(), rank: rank as u32 }
}

impl Job {
    fn start() -> Self {
        let settings = Settings { transport: TransportChoice::Tcp, ..Settings::default() };
        let wishes = Wishes { host_name: Some("127.0.0.1".into()), ..Wishes::default() };
        let open =
            || Network::open(&settings, &wishes, &Placement::default(), 1, Notices::default()).unwrap();
        Self {
            ranks: [(); 2].map(|()| Engine::new(open(), Directory::default(), &settings, "", 0)),
            losses: vec![],
        }
    }

    fn card(&mut self, rank: usize) -> Card {
        self.ranks[rank].transport().card().clone()
    }

    fn dial(&mut self, from: usize, card: Card, caller: Caller) {
        let peer = self.ranks[from].connect(Endpoint(1 - from), None, card, caller);
        self.ranks[from].host().0[1 - from] = Some(peer);
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(self) {
            assert!(Instant::now() < deadline, "nothing came of it: {:?}", self.losses);
            for (rank, engine) in self.ranks.iter_mut().enumerate() {
                engine.poll(Look::Thorough);
                while let Some(event) = engine.next_event() {
                    if let Event::Lost { endpoint, cause } | Event::Absent { endpoint, cause } = event {
                        self.losses.push((rank, endpoint.0, cause.into()));
                    }
                }
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Each rank sends to the other, calling it first if it has to, and both end up with one connection.
    fn exchange(&mut self) {
        let envelope = |source: usize| Envelope { context: 0, source: source as i32, tag: 0 };
        for rank in 0..2 {
            if self.ranks[rank].host().0[1 - rank].is_none() {
                let card = self.card(1 - rank);
                self.dial(rank, card, caller(rank));
            }
            let peer = self.ranks[rank].host().0[1 - rank].unwrap();
            self.ranks[rank].send(peer, envelope(rank), Buffer::scattered(0), Request(0), false);
        }
        for rank in 0..2 {
            self.run_until(|job| job.ranks[rank].probe_and_take(envelope(1 - rank)).is_some());
        }
        assert_eq!(self.ranks.each_ref().map(|engine| engine.stats().tcp_connections), [1, 1]);
    }

    /// Says this to rank 0 from a plain socket, and returns all that it answers before it hangs up.
    fn visit(&mut self, words: &[u8]) -> Vec<u8> {
        let card = self.card(0);
        let mut socket = TcpStream::connect((card.addresses[0].ip, card.port)).unwrap();
        socket.write_all(words).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut answer = Vec::new();
        let would_block = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
        self.run_until(|_| !socket.read_to_end(&mut answer).is_err_and(would_block));
        answer
    }

    fn hello(&mut self) -> Vec<u8> {
        [
            preamble(&self.card(0).secret),
            encode(&Hello::Call { caller: caller(2), verbs: Err("none".into()), requires_verbs: false }),
        ]
        .concat()
    }

    fn only_loss(&mut self) -> (usize, usize, String) {
        self.run_until(|job| !job.losses.is_empty());
        assert_eq!(self.losses.len(), 1);
        self.losses.remove(0)
    }
}

#[test]
fn calls_that_cross_leave_one_connection() {
    // The secrets are random, and decide who wins.
    for _ in 0..20 {
        let mut job = Job::start();
        job.exchange();
        job.exchange();
        assert_eq!(job.losses, []);
    }
}

#[test]
fn a_caller_that_is_turned_away_hears_why() {
    for (secret, caller, reason) in [
        (Some(Secret([0; 16])), caller(1), "another process listens there"),
        (None, Caller::Port { tag: 0 }, "it has finalized"),
    ] {
        let mut job = Job::start();
        let card = job.card(0);
        job.dial(1, Card { secret: secret.unwrap_or(card.secret), ..card }, caller);
        let (rank, _, cause) = job.only_loss();
        assert!(rank == 1 && cause.contains(reason) && cause.contains("127.0.0.1:"), "{cause}");
        assert_eq!(job.ranks[0].host().0, [None; 3]);
    }
}

#[test]
fn another_version_is_told_so() {
    let mut job = Job::start();
    let mut words = preamble(&job.card(0).secret);
    words[6] += 1;
    let reply = decode(&job.visit(&words)[2..]).unwrap();
    assert!(matches!(&reply, Reply::Refused(why) if why.contains("use one build everywhere")), "{reply:?}");
    job.exchange();
}

#[test]
fn a_visitor_that_makes_no_sense_is_dropped_unheard() {
    let mut job = Job::start();
    let preamble = preamble(&job.card(0).secret);
    let [too_long, malformed] = [&b"\xff\xff"[..], b"\x03\0\x09\x09\x09"].map(|it| [&preamble, it].concat());
    for words in [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".into(), too_long, malformed] {
        assert_eq!(job.visit(&words), b"");
    }
    job.exchange();
    assert_eq!((&job.losses[..], job.ranks[0].host().0[2]), (&[][..], None));
}

#[test]
fn a_peer_that_sends_garbage_after_its_handshake_is_lost_alone() {
    let mut job = Job::start();
    job.exchange();
    let card = job.card(0);
    let mut socket = TcpStream::connect((card.addresses[0].ip, card.port)).unwrap();
    for byte in job.hello() {
        socket.write_all(&[byte]).unwrap();
        job.ranks[0].poll(Look::Thorough);
    }
    job.run_until(|job| job.ranks[0].host().0[2].is_some());
    socket.write_all(&[0xff; 100]).unwrap();
    assert_eq!(job.only_loss(), (0, 2, "it broke the protocol with an unknown kind of frame".into()));
    job.exchange();
    assert_eq!(job.losses, []);
}
