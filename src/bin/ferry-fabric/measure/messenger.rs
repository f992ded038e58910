//! Stands in for the MPI library: it drives ferry's engine, and gives up on a partner when time runs out.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ferry::card::Card;
use ferry::config::Settings;
use ferry::engine::{Endpoint, Engine, Envelope, Event, Host, Identity, Receive, Request};
use ferry::memory::Buffer;
use ferry::transport::tcp::interfaces::{Interface, interfaces};
use ferry::transport::{Caller, Look, Network, PeerId, PeerPath, Repose, SocketTraffic};
use nix::poll::{PollFd, PollFlags, ppoll};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::launcher::{Job, Rank};
use crate::survey::{Fault, Route, Transport};

const CONTEXT: u16 = 0;
/// In one exchange. A request is its partner's rank times this, plus its place.
const MAX_TRANSFERS: usize = 1 << 10;
/// Longer than a round trip within a cluster.
const LONGEST_SPIN: Duration = Duration::from_micros(200);
/// ferry destroys a closed queue pair within 2 s.
const LONGEST_CLEARING: Duration = Duration::from_secs(3);
/// ferry's timers wake nobody.
pub const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Spinning is faster on a free core, and sleeping on one that is shared.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    Spin,
    Sleep,
}

enum Bytes<'a> {
    Outgoing(&'a [u8]),
    Incoming(&'a mut [u8]),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unstarted,
    Started,
    Done,
}

/// One message.
pub struct Transfer<'a> {
    partner: Rank,
    bytes: Bytes<'a>,
    stage: Stage,
}

impl<'a> Transfer<'a> {
    pub fn to(partner: Rank, bytes: &'a [u8]) -> Self {
        Self { partner, bytes: Bytes::Outgoing(bytes), stage: Stage::Unstarted }
    }

    pub fn from(partner: Rank, bytes: &'a mut [u8]) -> Self {
        Self { partner, bytes: Bytes::Incoming(bytes), stage: Stage::Unstarted }
    }

    fn len(&self) -> usize {
        match &self.bytes {
            Bytes::Outgoing(bytes) => bytes.len(),
            Bytes::Incoming(bytes) => bytes.len(),
        }
    }
}

#[derive(Default)]
struct Contact {
    peer: Option<PeerId>,
    is_called: bool,
    is_open: bool,
    /// Once this is set, the engine holds nothing of the partner's transfers.
    fault: Option<Fault>,
}

#[derive(Default)]
struct Contacts(FxHashMap<Rank, Contact>);

impl Host for Contacts {
    fn pack(&mut self, _: Request, _: &mut [u8]) {
        unreachable!("no send is scattered")
    }

    fn unpack(&mut self, _: Request, _: &[u8]) {
        unreachable!("no receive is scattered")
    }

    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool {
        request.0 / MAX_TRANSFERS == endpoint.0
    }

    /// Any rank may call at any time: it may have left a barrier before this one has.
    fn identify(&mut self, caller: &Caller) -> Identity {
        let &Caller::Rank { rank, .. } = caller else { return Identity::Finished };
        match self.0.entry(rank as Rank).or_default() {
            Contact { fault: Some(_), .. } => Identity::Finished,
            Contact { peer, .. } => Identity::Known(Endpoint(rank as Rank), *peer),
        }
    }

    fn bind(&mut self, endpoint: Endpoint, peer: PeerId) {
        self.0.entry(endpoint.0).or_default().peer = Some(peer);
    }
}

pub struct Messenger {
    engine: Engine<Network, Contacts>,
    pub rank: Rank,
    group: String,
    interfaces: Vec<Interface>,
    /// The tag of its messages, so that none is taken for one of a later meeting.
    pub meeting: i32,
    deadline: Instant,
    pub wait: Wait,
}

impl Messenger {
    pub fn new(network: Network, settings: &Settings, job: &Job) -> Self {
        let mut engine = Engine::new(network, Contacts::default(), settings, &job.name, 0);
        engine.attach(CONTEXT);
        let (rank, group, interfaces) = (job.rank, job.name.clone(), interfaces().unwrap_or_default());
        Self { engine, rank, group, interfaces, meeting: 0, deadline: Instant::now(), wait: Wait::Sleep }
    }

    /// Prints ferry's notices of start-up, unless another rank does.
    pub fn announce(&mut self, first_card: Option<&Card>) {
        self.engine.transport().notices().announce(self.rank == 0, first_card.map(|it| it.notices));
    }

    /// Every rank must begin every meeting, with partners or without.
    pub fn begin_meeting(&mut self, limit: Duration) {
        (self.meeting, self.deadline, self.wait) = (self.meeting + 1, Instant::now() + limit, Wait::Sleep);
    }

    pub fn call(&mut self, partner: Rank, card: Card) {
        let caller = Caller::Rank { group: self.group.clone(), rank: self.rank as u32 };
        let peer = self.engine.connect(Endpoint(partner), Some(partner as u32), card, caller);
        let contact = self.contact(partner);
        (contact.peer, contact.is_called) = (Some(peer), true);
    }

    /// Returns when the next partner can have a queue pair.
    pub fn hang_up(&mut self, partners: impl Iterator<Item = Rank>) {
        for partner in partners {
            if let Some(Contact { peer: Some(peer), .. }) = self.engine.host().0.remove(&partner) {
                self.engine.forget(peer);
            }
        }
        let deadline = Instant::now() + LONGEST_CLEARING;
        while self.engine.transport().is_clogged() && Instant::now() < deadline {
            std::thread::sleep(LONGEST_SLEEP);
            self.serve();
        }
    }

    /// What carries a partner's messages now, if anything does.
    pub fn route(&mut self, partner: Rank) -> Option<Route> {
        let (peer, network) = (self.contact(partner).peer?, self.engine.transport());
        let (transport, mut ports) = match network.path_to(peer) {
            (PeerPath::QueuePairs, ports) => (Transport::Verbs, ports),
            (PeerPath::Datagrams, ports) => (Transport::Datagrams, ports),
            _ => {
                let address = network.address_towards(peer)?;
                let interface = self.interfaces.iter().find(|it| it.address == address);
                (Transport::Tcp, vec![interface.map_or(address.to_string(), |it| it.name.clone())])
            }
        };
        ports.sort();
        Some(Route { transport, ports })
    }

    pub fn check(&mut self, partner: Rank) -> Result<(), Fault> {
        self.contact(partner).fault.clone().map_or(Ok(()), Err)
    }

    /// Returns when each transfer is done, or its partner fails [`Self::check`]. A send to a partner that
    /// this rank has not called waits for that one's call.
    pub fn exchange(&mut self, transfers: &mut [Transfer<'_>]) {
        assert!(transfers.len() <= MAX_TRANSFERS);
        let (mut busy_at, mut has_slept) = (Instant::now(), false);
        loop {
            transfers.iter_mut().enumerate().for_each(|(place, transfer)| self.start(place, transfer));
            let has_sockets = matches!(
                self.engine.transport().socket_traffic(),
                SocketTraffic::Expected | SocketTraffic::BesideHot
            );
            self.engine.poll(if has_slept || has_sockets { Look::Thorough } else { Look::Quick });
            self.take_events(transfers);
            if !transfers.iter().any(|it| self.is_pending(it)) {
                return;
            }
            let now = Instant::now();
            if now > self.deadline {
                return self.time_out(transfers);
            } else if self.engine.was_busy() {
                busy_at = now;
            }
            has_slept = !self.engine.was_busy() && (self.wait == Wait::Sleep || now > busy_at + LONGEST_SPIN);
            if has_slept {
                self.sleep();
            }
        }
    }

    /// Answers calls, and repeats what a partner may still lack.
    pub fn serve(&mut self) {
        self.engine.poll(Look::Thorough);
        self.take_events(&mut []);
    }

    /// Ends the connection, so that the partner need not wait for its own time to run out.
    pub fn give_up(&mut self, partner: Rank, fault: Fault) {
        self.fail(partner, fault);
        self.take_events(&mut []);
    }

    fn contact(&mut self, partner: Rank) -> &mut Contact {
        self.engine.host().0.entry(partner).or_default()
    }

    fn is_pending(&mut self, transfer: &Transfer<'_>) -> bool {
        transfer.stage != Stage::Done && self.contact(transfer.partner).fault.is_none()
    }

    fn start(&mut self, place: usize, transfer: &mut Transfer<'_>) {
        if transfer.stage != Stage::Unstarted || !self.is_pending(transfer) {
            return;
        }
        let request = Request(transfer.partner * MAX_TRANSFERS + place);
        let tag = self.meeting;
        let envelope = |source: Rank| Envelope { context: CONTEXT, source: source as i32, tag };
        match &mut transfer.bytes {
            Bytes::Outgoing(bytes) => {
                let Some(peer) = self.contact(transfer.partner).peer else { return };
                // SAFETY: `exchange` keeps the borrow until the send has ended, or its partner has failed.
                let data = unsafe { Buffer::contiguous(bytes.as_ptr().cast_mut(), bytes.len()) };
                self.engine.send(peer, envelope(self.rank), data, request, false);
                transfer.stage = Stage::Started;
            }
            Bytes::Incoming(bytes) => {
                // SAFETY: likewise, and the borrow is exclusive.
                let buffer = unsafe { Buffer::contiguous(bytes.as_mut_ptr(), bytes.len()) };
                transfer.stage = Stage::Started;
                if let Some(status) =
                    self.engine.post(envelope(transfer.partner), Receive { request, buffer })
                {
                    self.received(transfer, status.size);
                }
            }
        }
    }

    fn received(&mut self, transfer: &mut Transfer<'_>, size: usize) {
        transfer.stage = Stage::Done;
        if size != transfer.len() {
            let what = format!("a message has {size} bytes instead of {}", transfer.len());
            self.fail(transfer.partner, Fault::Damaged(what));
        }
    }

    fn take_events(&mut self, transfers: &mut [Transfer<'_>]) {
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Sent { request, is_ok: true } => {
                    transfers[request.0 % MAX_TRANSFERS].stage = Stage::Done
                }
                Event::Received { request, status } => {
                    self.received(&mut transfers[request.0 % MAX_TRANSFERS], status.size)
                }
                Event::Opened { endpoint } => self.contact(endpoint.0).is_open = true,
                Event::Lost { endpoint, cause } | Event::Absent { endpoint, cause } => {
                    let Contact { is_called, is_open, .. } = *self.contact(endpoint.0);
                    let fault = if is_called && !is_open { Fault::Refused } else { Fault::Lost };
                    self.fail(endpoint.0, fault(cause.into()));
                }
                // A failed operation follows the loss of its partner.
                _ => {}
            }
        }
    }

    /// Only the first fault counts.
    fn fail(&mut self, partner: Rank, fault: Fault) {
        let contact = self.contact(partner);
        if contact.fault.is_none() {
            contact.fault = Some(fault);
            let peer = contact.peer;
            self.engine.fail(Endpoint(partner), peer, "".into());
        }
    }

    fn time_out(&mut self, transfers: &mut [Transfer<'_>]) {
        let unfinished = transfers.iter().filter(|it| it.stage != Stage::Done);
        let largest = unfinished.clone().map(Transfer::len).max().unwrap_or(0);
        for partner in unfinished.map(|it| it.partner) {
            let fault = match self.contact(partner) {
                Contact { is_open: true, .. } => Fault::Stalled(largest),
                Contact { is_called: true, .. } => Fault::Unanswered,
                _ => Fault::Uncalled,
            };
            self.fail(partner, fault);
        }
        self.take_events(transfers);
    }

    fn sleep(&mut self) {
        if self.engine.transport().prepare_to_sleep() != Repose::None && !self.engine.has_unsent_news() {
            let mut network = [PollFd::new(self.engine.transport().poller().as_fd(), PollFlags::POLLIN)];
            let _ = ppoll(&mut network, Some(LONGEST_SLEEP.into()), None);
        }
    }
}
