//! The real transport. It only routes: each call to the part that carries its peer, and each piece of news likewise.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::clock::{self, Clock};
use super::connector::Connector;
use super::link::{Links, Write};
use super::node::Neighbours;
use super::tcp::address::{self, ListenError, Plan, Wishes};
use super::tcp::health::{Health, kernel_retries};
use super::tcp::interfaces::interfaces;
use super::tcp::listener::Listener;
use super::tcp::poller::{Poller, Readiness, Source};
use super::tcp::routes::{Routes, routing_table};
use super::tcp::socket::describe_loss;
use super::tcp::streams::Streams;
use super::tcp::tunnels::Tunnels;
use super::traits::*;
use super::verbs::placement::Placement;
use super::verbs::{self, Rails, Unavailable};
use super::wires::Wires;
use crate::card::{Card, Secret};
use crate::config::{Settings, TransportChoice, named};
use crate::memory::{ReceiveBuffer, SendBuffer, Span, USUAL_ENTRIES};
use crate::per_peer::PerPeer;
use crate::report::Notices;
use crate::stats::Stats;

const HEALTH_INTERVAL: Duration = Duration::from_millis(500);
/// The 3 MiB that may always be on their way fill 100 Gbit/s over a round trip of 250 µs.
const TCP_CHECKPOINT_INTERVAL: u32 = 1 << 20;

/// What carries a peer's messages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Carrier {
    /// Its connection is not open.
    #[default]
    None,
    Tcp,
    Link,
    Mailbox,
}

/// How a peer's messages travel now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerPath {
    Connecting,
    SharedMemory,
    Tcp,
    QueuePairs,
    Datagrams,
    /// No port reaches it.
    Down,
}

/// What only a thorough poll would find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketTraffic {
    /// Calls, and the ends of connections.
    None,
    /// The same: every poll reads the one socket that carries messages.
    HotAlone,
    /// The messages of all but the busiest socket.
    BesideHot,
    Expected,
}

pub struct Network {
    pub(super) carriers: PerPeer<Carrier>,
    /// Or why there are none.
    pub(super) links: Result<Box<Links<Wires>>, String>,
    pub(super) requires_verbs: bool,
    /// Unless this rank shares no memory.
    pub(super) neighbours: Option<Box<Neighbours>>,
    /// What was last read from.
    inbox: Carrier,
    pub(super) streams: Streams,
    pub(super) connector: Connector,
    poller: Poller,
    readiness: Readiness,
    pub(super) signals: Signals,
    clock: Clock,
    next_health_check: Duration,
    tcp_eager_limit: usize,
    verbs_eager_limit: usize,
    shm_eager_limit: usize,
    /// Neighbours that are being called over the network, and why.
    pub(super) strays: FxHashMap<PeerId, io::Error>,
    /// Only the counters of connections are set.
    pub(super) stats: Stats,
    pub(super) notices: Notices,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{name} is verbs, but {0}", name = named("TRANSPORT"))]
    Verbs(#[from] Unavailable),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

fn failed(action: &'static str) -> impl FnOnce(io::Error) -> OpenError {
    move |error| OpenError::System(action, error)
}

/// Fails only if verbs is required. The inner error is why TCP is used instead.
fn open_rails(
    settings: &Settings,
    placement: &Placement,
    notices: &mut Notices,
) -> Result<Result<Rails, String>, Unavailable> {
    if settings.transport == TransportChoice::Tcp {
        return Ok(Err(format!("{} is tcp", named("TRANSPORT"))));
    }
    match verbs::open(settings, placement, notices) {
        Ok(rails) => Ok(Ok(rails)),
        Err(why) if settings.transport == TransportChoice::Verbs => Err(why),
        Err(why) => {
            if !matches!(why, Unavailable::NoDevice) || settings.devices.names_devices() {
                notices.add_early(format!("using TCP instead of verbs: {why}"));
            }
            Ok(Err(why.to_string()))
        }
    }
}

#[inline(always)]
pub(super) fn links(links: &mut Result<Box<Links<Wires>>, String>) -> &mut Links<Wires> {
    let Ok(links) = links else { unreachable!("a link needs a port") };
    links
}

#[inline(always)]
pub(super) fn neighbours(neighbours: &mut Option<Box<Neighbours>>) -> &mut Neighbours {
    neighbours.as_mut().expect("a mailbox needs shared memory")
}

impl Network {
    pub fn open(
        settings: &Settings,
        wishes: &Wishes,
        placement: &Placement,
        node_ranks: usize,
        mut notices: Notices,
    ) -> Result<Self, OpenError> {
        let poller = Poller::new().map_err(failed("create an epoll set"))?;
        let mut rails = open_rails(settings, placement, &mut notices)?;
        for (id, rail) in (0..).zip(rails.iter_mut().flat_map(Rails::all)) {
            let watch = |[alarms, wakeups]: [_; 2]| {
                poller
                    .add(alarms, Source::Device(id))
                    .and_then(|()| poller.add(wakeups, Source::Completions(id)))
            };
            rail.descriptors().and_then(watch).map_err(failed("watch the device"))?;
        }
        let health = Health::new(Duration::from_secs(settings.link_timeout.into()), kernel_retries());
        let streams = Streams::new(settings, health).map_err(failed("map the TCP buffers"))?;
        if settings.hugepage && rails.as_ref().map_or(streams.huge_bytes(), Rails::huge_bytes) == 0 {
            notices.add_early(
                "no free huge pages, so the pools use ordinary ones: raise vm.nr_hugepages".into(),
            );
        }

        let interfaces = interfaces().map_err(failed("list the network interfaces"))?;
        let plan = Plan::new(wishes, &settings.interfaces, &interfaces, address::resolve)?;
        let (socket, port) = plan.listen(&wishes.ports)?;
        let secret = Secret::draw().map_err(failed("draw a secret"))?;
        let shared = (node_ranks > 1 && settings.shared_memory)
            .then(|| Neighbours::new(node_ranks, settings, &poller));
        let shared = shared.transpose().unwrap_or_else(|error| {
            notices.add_early(format!("using the network within a node, for want of shared memory: {error}"));
            None
        });
        let (neighbours, local) = shared.map(|(it, socket, name)| (Box::new(it), (socket, name))).unzip();
        let (local_listener, local_socket) = local.unzip();
        let sockets = [socket].into_iter().chain(local_listener);
        let listener = Listener::new(sockets, secret, &poller).map_err(failed("watch the listener"))?;
        let mut card = Card {
            secret,
            host: address::host_id(),
            port,
            addresses: plan.addresses,
            listens_everywhere: plan.bind.is_none(),
            rails: rails.as_ref().map_or(Vec::new(), Rails::addresses),
            local_socket,
            notices: notices.seal(),
        };
        card.shorten();
        let links = rails.map(|rails| {
            let tuning = rails.tuning;
            Box::new(Links::new(Wires { rails, tunnels: Tunnels::new(health) }, card.clone(), tuning))
        });
        let routes = Routes::new(card.host, interfaces, routing_table(), &wishes.interface.name);
        Ok(Self {
            carriers: PerPeer::default(),
            links,
            requires_verbs: settings.transport == TransportChoice::Verbs,
            neighbours,
            inbox: Carrier::Tcp,
            streams,
            connector: Connector::new(listener, card, routes, &poller, health, settings),
            poller,
            readiness: Readiness::default(),
            signals: Signals::with_capacity(USUAL_ENTRIES),
            clock: Clock::default(),
            next_health_check: Duration::ZERO,
            tcp_eager_limit: settings.tcp_eager_limit,
            verbs_eager_limit: settings.verbs_eager_limit,
            shm_eager_limit: settings.shm_eager_limit,
            strays: FxHashMap::default(),
            stats: Stats::default(),
            notices,
        })
    }

    pub fn card(&self) -> &Card {
        self.connector.card()
    }

    pub fn notices(&mut self) -> &mut Notices {
        &mut self.notices
    }

    /// The transport that this rank offers, for its log line.
    pub fn describe(&self) -> String {
        let listener = SocketAddr::new(self.card().addresses[0].ip, self.card().port);
        match self.links.as_ref().map(|it| it.wire().rails.names()) {
            Ok(names) => {
                format!("transport=verbs port={} listener={listener} rails={}", names[0], names.join(","))
            }
            Err(why) => format!("transport=tcp listener={listener} ({why})"),
        }
    }

    /// Why this rank has no port, if so.
    pub fn why_tcp(&self) -> Option<&str> {
        self.links.as_ref().err().map(String::as_str)
    }

    /// The ports that this rank has opened.
    pub fn port_names(&self) -> Vec<String> {
        self.links.as_ref().map_or(Vec::new(), |it| it.wire().rails.names())
    }

    /// Whether a new peer would get no queue pair until some that are closed have been destroyed.
    pub fn is_clogged(&self) -> bool {
        self.links.as_ref().is_ok_and(|it| it.wire().rails.is_clogged())
    }

    /// Our end of a peer's socket, if it has one.
    pub fn address_towards(&self, peer: PeerId) -> Option<IpAddr> {
        let socket =
            self.streams.socket(peer).or_else(|| self.links.as_ref().ok()?.wire().tunnels.socket(peer))?;
        Some(socket.local_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    /// With the ports of ours that it uses.
    pub fn path_to(&self, peer: PeerId) -> (PeerPath, Vec<String>) {
        let links = match (self.carrier(peer), &self.links) {
            (Carrier::Tcp, _) => return (PeerPath::Tcp, Vec::new()),
            (Carrier::Mailbox, _) => return (PeerPath::SharedMemory, Vec::new()),
            (Carrier::Link, Ok(links)) => links,
            _ => return (PeerPath::Connecting, Vec::new()),
        };
        let (rails, names) = (links.rails_to(peer), links.wire().rails.names());
        let path = match () {
            () if links.has_bundle(peer) => PeerPath::QueuePairs,
            () if !rails.is_empty() => PeerPath::Datagrams,
            () if links.is_on_socket(peer) => PeerPath::Tcp,
            () => PeerPath::Down,
        };
        (path, rails.into_iter().map(|rail| names[usize::from(rail)].clone()).collect())
    }

    /// Changes every few milliseconds, for as long as somebody polls.
    #[inline]
    pub fn clock_ticks(&self) -> u32 {
        self.clock.ticks
    }

    #[inline]
    pub fn socket_traffic(&self) -> SocketTraffic {
        match (self.stats.tcp_connections, self.streams.has_hot_socket()) {
            _ if self.streams.awaits_room() || self.connector.is_busy() => SocketTraffic::Expected,
            _ if self.links.as_ref().is_ok_and(|it| !it.wire().tunnels.is_empty()) => SocketTraffic::Expected,
            _ if self.neighbours.as_ref().is_some_and(|it| it.is_calling()) => SocketTraffic::Expected,
            (0, _) => SocketTraffic::None,
            (1, true) => SocketTraffic::HotAlone,
            (_, true) => SocketTraffic::BesideHot,
            (_, false) => SocketTraffic::Expected,
        }
    }

    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// Has the next news make [`Self::poller`] readable. That holds until the next poll.
    pub fn prepare_to_sleep(&mut self) -> Repose {
        self.streams.cool(&mut self.signals);
        let of_links = self.links.as_mut().map_or(Repose::Deep, |it| it.prepare_to_sleep(&mut self.signals));
        let has_mail = self.neighbours.as_mut().is_some_and(|it| !it.mailboxes_mut().prepare_to_sleep());
        let has_timers = self.connector.is_busy()
            || self.connector.listener().has_calls()
            || self.neighbours.as_ref().is_some_and(|it| it.is_calling());
        match () {
            () if has_mail || !self.signals.is_empty() => Repose::None,
            () if has_timers => of_links.min(Repose::Light),
            () => of_links,
        }
    }

    /// Ends every connection for good, and leaves the inbox where it is. Nothing else may be called afterwards.
    pub fn halt(&mut self) {
        self.end_connections();
        self.connector.close_all();
    }

    pub(super) fn end_connections(&mut self) {
        if let Ok(links) = &mut self.links {
            links.halt();
            links.wire_mut().tunnels.close_all();
        }
        self.neighbours.iter_mut().for_each(|it| it.close_all());
        self.streams.close_all();
    }

    #[inline(always)]
    pub(super) fn carrier(&self, peer: PeerId) -> Carrier {
        self.carriers.get(peer).copied().unwrap_or_default()
    }

    #[inline(never)]
    fn check_sockets(&mut self) {
        let count = self.readiness.refresh(&self.poller);
        for index in 0..count {
            match self.readiness.get(index) {
                (Source::Listener, ..) => {
                    self.connector.listener().accept(clock::coarse(), &mut self.signals)
                }
                (Source::Call(call), ..) => self.connector.listener().read(call, &mut self.signals),
                (Source::Completions(rail), ..) => {
                    links(&mut self.links).wire_mut().rails.rail_mut(rail).take_wakeup()
                }
                (Source::Device(rail), ..) => self.handle_alarms(rail),
                (Source::Tunnel(peer, is_ours), ..) => {
                    if links(&mut self.links).wire_mut().tunnels.wake((peer, is_ours)).is_err() {
                        self.close_tunnel((peer, is_ours), None);
                    }
                }
                (Source::Peer(peer), is_readable, is_writable) => match self.carrier(peer) {
                    Carrier::Mailbox => neighbours(&mut self.neighbours).read_socket(peer, &mut self.signals),
                    Carrier::None if self.neighbours.as_ref().is_some_and(|it| it.has_call(peer)) => {
                        self.advance_local_call(peer)
                    }
                    Carrier::None | Carrier::Link => self.connector.advance(peer, clock::coarse()),
                    Carrier::Tcp => self.streams.wake(peer, is_readable, is_writable, &mut self.signals),
                },
            }
        }
        if count > 0 {
            self.follow_up();
        }
    }

    #[cold]
    fn handle_alarms(&mut self, rail: u8) {
        let links = links(&mut self.links);
        links.drain_completions(&mut self.signals);
        let rail = links.wire_mut().rails.rail_mut(rail);
        rail.handle_alarms();
        // Those of a device which has been removed stay readable, and would end every sleep.
        if rail.has_failed {
            rail.descriptors().into_iter().flatten().for_each(|descriptor| self.poller.remove(descriptor));
        }
        links.drain_completions(&mut self.signals);
    }

    #[cold]
    fn tick(&mut self, now: Duration) {
        if let Some(neighbours) = &mut self.neighbours {
            neighbours.mailboxes_mut().tick();
            neighbours.calls_to_retry().into_iter().for_each(|peer| self.advance_local_call(peer));
        }
        if let Ok(links) = &mut self.links {
            if links.wire_mut().rails.tick(now) {
                links.drain_completions(&mut self.signals);
                links.wire_mut().rails.clear_up(now);
                links.drain_completions(&mut self.signals);
            }
            links.tick(now, &mut self.signals);
            self.follow_up();
        }
        self.connector.tick(now, &mut self.signals);
        if now >= self.next_health_check {
            self.next_health_check = now + HEALTH_INTERVAL;
            self.connector.check_health(now);
            self.streams.check_health(now, &mut self.signals);
            for id in self.links.as_mut().map_or(Vec::new(), |it| it.wire_mut().tunnels.find_silent(now)) {
                self.close_tunnel(id, Some(describe_loss(&io::ErrorKind::TimedOut.into())));
            }
        }
        self.follow_up();
    }

    /// The engine is about to hear that a connection is open.
    #[cold]
    fn note_opened(&mut self, peer: PeerId) {
        if self.carrier(peer) == Carrier::None {
            log::debug!("connected to a peer over verbs");
            self.carriers.set(peer, Carrier::Link);
            self.note_stray(peer, "a neighbour");
        }
    }

    /// For a peer that can take remote writes and reads now.
    fn pinning(&mut self, peer: PeerId) -> Option<(&mut Rails, &mut Notices)> {
        let links = self.links.as_mut().ok().filter(|it| it.has_bundle(peer))?;
        Some((&mut links.wire_mut().rails, &mut self.notices))
    }
}

impl Transport for Network {
    fn dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        self.call(peer, card, caller);
    }

    fn answer(&mut self, call: CallId, answer: Answer) {
        self.take_call(call, answer);
    }

    fn check_on(&mut self, peer: PeerId) {
        self.links.iter_mut().for_each(|it| it.check_on(peer));
    }

    fn release(&mut self, peer: PeerId) {
        self.stats.tcp_connections -= u64::from(self.carriers.take(peer) == Carrier::Tcp);
        self.connector.release(peer);
        self.strays.remove(&peer);
        self.neighbours.iter_mut().for_each(|it| it.release(peer));
        self.drop_link(peer);
        self.streams.release(peer);
        self.signals.retain(|signal| signal.peer() != Some(peer));
    }

    #[inline(always)]
    fn poll(&mut self, look: Look) {
        if let Some(neighbours) = &mut self.neighbours {
            neighbours.mailboxes_mut().poll(&mut self.signals);
        }
        if let Ok(links) = &mut self.links {
            links.poll(&mut self.signals);
            if links.has_news() {
                self.follow_up();
            }
        }
        self.streams.poll(&mut self.signals);
        if let Some(now) = self.clock.tick() {
            self.check_sockets();
            self.tick(now);
        } else if look == Look::Thorough {
            self.check_sockets();
        }
    }

    #[inline]
    fn next_signal(&mut self) -> Option<Signal> {
        if let Some(&Signal::Opened(peer)) = self.signals.front() {
            self.note_opened(peer);
        }
        self.signals.pop_front()
    }

    #[inline(always)]
    fn claim_input(&mut self, peer: PeerId) -> bool {
        let carrier = self.carrier(peer);
        if carrier == Carrier::Link && self.signals.is_empty() && !links(&mut self.links).reads_ring(peer) {
            links(&mut self.links).poll(&mut self.signals);
        }
        let is_claimed = carrier != Carrier::None && claim_readable(&mut self.signals, peer);
        if is_claimed && carrier == Carrier::Mailbox {
            neighbours(&mut self.neighbours).mailboxes_mut().linger(peer);
        }
        is_claimed
    }

    #[inline(always)]
    fn read(&mut self, peer: PeerId, direct: &mut [u8], expected: usize) -> usize {
        self.inbox = self.carrier(peer);
        match self.inbox {
            Carrier::Link => links(&mut self.links).read(peer, &mut self.signals),
            Carrier::Mailbox => {
                neighbours(&mut self.neighbours).mailboxes_mut().read(peer, &mut self.signals)
            }
            _ => return self.streams.read(peer, direct, expected, &mut self.signals),
        }
        0
    }

    #[inline(always)]
    fn inbox(&self) -> &[u8] {
        match (self.inbox, &self.links, &self.neighbours) {
            (Carrier::Link, Ok(links), _) => links.inbox(),
            (Carrier::Mailbox, _, Some(neighbours)) => neighbours.mailboxes().inbox(),
            _ => self.streams.inbox(),
        }
    }

    #[inline(always)]
    fn clear_inbox(&mut self) {
        match self.inbox {
            Carrier::Link => links(&mut self.links).clear_inbox(),
            Carrier::Mailbox => neighbours(&mut self.neighbours).mailboxes_mut().clear_inbox(),
            _ => self.streams.clear_inbox(),
        }
    }

    #[inline]
    fn terms(&self, peer: PeerId) -> Option<Terms> {
        let (eager_limit, is_shared_memory, checkpoint_interval) = match self.carrier(peer) {
            Carrier::None => return None,
            Carrier::Tcp => (self.tcp_eager_limit, false, Some(TCP_CHECKPOINT_INTERVAL)),
            Carrier::Link => (self.verbs_eager_limit, false, None),
            Carrier::Mailbox => (self.shm_eager_limit, true, None),
        };
        Some(Terms { eager_limit, is_shared_memory, checkpoint_interval })
    }

    #[inline(always)]
    fn send_short(&mut self, peer: PeerId, header: &[u8; HEADER_LEN], body: &[u8]) -> Short {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.links).send_short(peer, header, body),
            Carrier::Mailbox => {
                neighbours(&mut self.neighbours).mailboxes_mut().send_short(peer, header, body)
            }
            _ => self.streams.send_short(peer, header, body, &mut self.signals),
        }
    }

    #[inline(always)]
    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.links).append(peer, least, most),
            Carrier::Mailbox => neighbours(&mut self.neighbours).mailboxes_mut().append(peer, least, most),
            _ => self.streams.append(peer, least, most, &mut self.signals),
        }
    }

    fn write(&mut self, peer: PeerId, bytes: &[u8]) -> Option<usize> {
        (self.carrier(peer) == Carrier::Tcp).then(|| self.streams.write(peer, bytes, &mut self.signals))?
    }

    fn cork(&mut self, peer: PeerId) {
        self.streams.cork(peer);
    }

    #[inline(never)]
    fn flush(&mut self, peer: PeerId) -> bool {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.links).flush(peer),
            Carrier::Mailbox => neighbours(&mut self.neighbours).mailboxes_mut().flush(peer),
            _ => self.streams.flush(peer, &mut self.signals),
        }
    }

    fn output(&self, peer: PeerId) -> Range<u64> {
        match (self.carrier(peer), &self.links, &self.neighbours) {
            (Carrier::Tcp, ..) => self.streams.output(peer),
            (Carrier::Link, Ok(links), _) => links.output(peer),
            (Carrier::Mailbox, _, Some(neighbours)) => neighbours.mailboxes().output(peer),
            _ => 0..u64::MAX,
        }
    }

    fn drain(&mut self, peer: PeerId) -> bool {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.links).drain(peer),
            _ => self.flush(peer),
        }
    }

    #[inline]
    fn ticks(&self) -> u64 {
        clock::ticks()
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.add(&self.stats);
        self.streams.add_stats(stats);
        self.neighbours.iter().for_each(|it| it.mailboxes().add_stats(stats));
        if let Ok(links) = &self.links {
            links.add_stats(stats);
            links.wire().rails.add_stats(stats);
        }
    }
}

impl RemoteMemory for Network {
    fn fetch(&mut self, peer: PeerId, from: NonZeroU64, into: &mut [u8]) -> bool {
        self.neighbours.as_mut().is_some_and(|it| it.fetch(peer, from, into))
    }

    fn push(&mut self, peer: PeerId, to: u64, bytes: &[u8]) -> bool {
        self.neighbours.as_mut().is_some_and(|it| it.push(peer, to, bytes))
    }

    fn expose(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region> {
        self.pinning(peer).and_then(|(rails, notices)| rails.pinning().expose(buffer, notices))
    }

    fn pin(&mut self, peer: PeerId, data: &SendBuffer) -> Option<Region> {
        self.pinning(peer).and_then(|(rails, notices)| rails.pinning().pin(data, notices))
    }

    fn unpin(&mut self, region: Region) {
        links(&mut self.links).wire_mut().rails.pinning().unpin(region);
    }

    fn write_remote(&mut self, peer: PeerId, from: &Region, to: Remote, id: u32, transfer: u16) {
        let write = Write { id, transfer, from: from.start, len: from.len, to };
        links(&mut self.links).write_remote(peer, write, &mut self.signals);
    }

    fn open_window(&mut self, window: u16, span: Span) -> Option<Keys> {
        self.links.as_mut().ok()?.wire_mut().rails.pinning().open_window(window, span, &mut self.notices)
    }

    fn close_window(&mut self, window: u16) {
        self.links.iter_mut().for_each(|it| it.wire_mut().rails.pinning().close_window(window));
    }

    fn pin_writable(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region> {
        self.pinning(peer).and_then(|(rails, notices)| rails.pinning().pin_writable(buffer, notices))
    }

    fn reach(&mut self, peer: PeerId, reach: Reach, near: Near<'_>) -> bool {
        self.carrier(peer) == Carrier::Link && links(&mut self.links).reach(peer, reach, near).is_some()
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.halt();
    }
}
