//! A real transfer between two engines in this process, through all that a job's messages go through but MPICH.

use std::time::{Duration, Instant};

use ferry::config::Settings;
use ferry::engine::{Endpoint, Engine, Envelope, Event, Host, Identity, Receive, Request};
use ferry::memory::Buffer;
use ferry::report::Notices;
use ferry::stats::Stats;
use ferry::transport::tcp::address::Wishes;
use ferry::transport::{Caller, Look, Network, PeerId, Placement};

/// Longer than a device takes to give up, with the default settings, so that its own error is the one shown.
const PATIENCE: Duration = Duration::from_secs(20);
const OTHER_END: Endpoint = Endpoint(0);
const ENVELOPE: Envelope = Envelope { context: 0, source: 0, tag: 0 };
const REQUEST: Request = Request(0);

/// Sends messages of each protocol, checks their bytes, and returns the sender's counters.
pub fn run(settings: &Settings, place: &Placement) -> Result<Stats, String> {
    let rendezvous = settings.tcp_eager_limit.max(settings.verbs_eager_limit).max(1 << 20) + 1;
    let mut pair = Pair::connect(settings, place)?;
    for size in [1, 200, 5000, rendezvous] {
        pair.transfer(size).map_err(|why| format!("a message of {size} bytes failed: {why}"))?;
    }
    Ok(pair.sender.stats())
}

/// The engines drop first, and with them every loan of the buffers.
struct Pair {
    sender: Engine<Network, OnePeer>,
    receiver: Engine<Network, OnePeer>,
    peer: PeerId,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    deadline: Instant,
}

impl Pair {
    fn connect(settings: &Settings, place: &Placement) -> Result<Self, String> {
        // Both ends draw on one process's locked memory, which a job's ranks do not.
        let frugal = Settings { send_buffers: 2, receive_buffers: 2, hugepage: false, ..settings.clone() };
        let wishes = Wishes { host_name: Some("127.0.0.1".into()), ..Wishes::default() };
        let open = || {
            let network = Network::open(&frugal, &wishes, place, 1, Notices::default());
            network
                .map(|it| Engine::new(it, OnePeer(None), &frugal, "", 0))
                .map_err(|error| error.to_string())
        };
        let (mut sender, mut receiver) = (open()?, open()?);
        receiver.attach(ENVELOPE.context);
        let peer =
            sender.connect(OTHER_END, None, receiver.transport().card().clone(), Caller::Port { tag: 0 });
        let deadline = Instant::now() + PATIENCE;
        Ok(Self { sender, receiver, peer, outgoing: Vec::new(), incoming: Vec::new(), deadline })
    }

    /// After an error the pair must be dropped: it may still hold the buffers.
    fn transfer(&mut self, size: usize) -> Result<(), String> {
        // The period is prime, so that a misplaced piece of any usual length shows.
        self.outgoing = (0..size).map(|index| ((index + size) % 251) as u8).collect();
        self.incoming = vec![u8::MAX; size];
        let (from, into) = (self.outgoing.as_mut_ptr(), self.incoming.as_mut_ptr());
        // SAFETY: neither vector is touched until both operations have ended, or the engines have.
        let (data, buffer) = unsafe { (Buffer::contiguous(from, size), Buffer::contiguous(into, size)) };
        let mut received = self.receiver.post(ENVELOPE, Receive { request: REQUEST, buffer });
        self.sender.send(self.peer, ENVELOPE, data, REQUEST, false);

        let mut is_sent = false;
        while !is_sent || received.is_none() {
            for event in self.poll()? {
                match event {
                    Event::Opened { .. } => {}
                    Event::Sent { is_ok: true, .. } => is_sent = true,
                    Event::Received { status, .. } => received = Some(status),
                    Event::Lost { cause, .. } | Event::Absent { cause, .. } => {
                        return Err(cause.into());
                    }
                    other => return Err(format!("unexpected {other:?}")),
                }
            }
        }
        let is_intact = received.is_some_and(|status| status.size == size) && self.incoming == self.outgoing;
        if is_intact { Ok(()) } else { Err("the bytes that arrived are not those that were sent".into()) }
    }

    fn poll(&mut self) -> Result<Vec<Event>, String> {
        if Instant::now() > self.deadline {
            return Err(format!("no answer within {} s", PATIENCE.as_secs()));
        }
        let mut events = Vec::new();
        for engine in [&mut self.sender, &mut self.receiver] {
            engine.poll(Look::Thorough);
            events.extend(std::iter::from_fn(|| engine.next_event()));
        }
        Ok(events)
    }
}

/// Stands in for MPICH: it knows one other process, and has only contiguous buffers and named receives.
struct OnePeer(Option<PeerId>);

impl Host for OnePeer {
    fn pack(&mut self, _: Request, _: &mut [u8]) {
        unreachable!("no send is scattered")
    }

    fn unpack(&mut self, _: Request, _: &[u8]) {
        unreachable!("no receive is scattered")
    }

    fn depends_on(&mut self, _: Request, _: Endpoint) -> bool {
        true
    }

    fn identify(&mut self, _: &Caller) -> Identity {
        Identity::Known(OTHER_END, self.0)
    }

    fn bind(&mut self, _: Endpoint, peer: PeerId) {
        self.0 = Some(peer);
    }
}
