//! The real transport. It only routes: each call to the part that carries its peer, and each piece of news likewise.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::clock::{self, Clock};
use super::connector::{Admitted, Connector, Means, Opened};
use super::link::{Links, Write};
use super::node::{Neighbours, Outcome};
use super::tcp::address::{self, ListenError, Plan, Wishes};
use super::tcp::health::{Health, kernel_retries};
use super::tcp::interfaces::interfaces;
use super::tcp::listener::Listener;
use super::tcp::poller::{Poller, Readiness, Source};
use super::tcp::routes::{Routes, routing_table};
use super::tcp::sentinels::{Fall, Sentinels};
use super::tcp::streams::Streams;
use super::traits::*;
use super::verbs::placement::Placement;
use super::verbs::{self, Rail, ReliableWire, Unavailable};
use crate::card::{Card, Secret};
use crate::config::{Settings, TransportChoice, named};
use crate::memory::{ReceiveBuffer, SendBuffer, Span};
use crate::per_peer::PerPeer;
use crate::report::Notices;
use crate::stats::Stats;

const HEALTH_INTERVAL: Duration = Duration::from_millis(500);

/// What carries a peer's messages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Carrier {
    /// Its connection is not open.
    #[default]
    None,
    Tcp,
    Link,
    Mailbox,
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
    carriers: PerPeer<Carrier>,
    /// Or why there is none.
    rail: Result<Box<Rail>, String>,
    /// Unless this rank shares no memory.
    neighbours: Option<Box<Neighbours>>,
    /// What was last read from.
    inbox: Carrier,
    streams: Streams,
    sentinels: Sentinels,
    connector: Connector,
    poller: Poller,
    readiness: Readiness,
    signals: Signals,
    clock: Clock,
    next_health_check: Duration,
    tcp_eager_limit: usize,
    verbs_eager_limit: usize,
    shm_eager_limit: usize,
    /// Neighbours that are being called over the network, and why.
    strays: FxHashMap<PeerId, io::Error>,
    /// Only the counters of connections are set.
    stats: Stats,
    notices: Notices,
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
fn open_rail(
    settings: &Settings,
    placement: &Placement,
    notices: &mut Notices,
) -> Result<Result<Box<Rail>, String>, Unavailable> {
    if settings.transport == TransportChoice::Tcp {
        return Ok(Err(format!("{} is tcp", named("TRANSPORT"))));
    }
    match verbs::open(settings, placement, notices) {
        Ok(rail) => Ok(Ok(Box::new(rail))),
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
fn links(rail: &mut Result<Box<Rail>, String>) -> &mut Links<ReliableWire> {
    let Ok(rail) = rail else { unreachable!("a link needs a rail") };
    rail.links_mut()
}

#[inline(always)]
fn neighbours(neighbours: &mut Option<Box<Neighbours>>) -> &mut Neighbours {
    neighbours.as_mut().expect("a mailbox needs shared memory")
}

fn heed_sentinel(rail: &mut Result<Box<Rail>, String>, peer: PeerId, fall: Fall, signals: &mut Signals) {
    let Ok(rail) = rail else { unreachable!("a sentinel needs a rail") };
    match fall {
        Fall::Peer(cause) => rail.links_mut().hang_up(peer, cause, signals),
        Fall::Socket(error) => {
            log::info!(
                "the socket beside a verbs connection failed ({error}): watching that peer over verbs"
            );
            rail.watch(peer);
        }
    }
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
        let rail = open_rail(settings, placement, &mut notices)?;
        if let Ok(rail) = &rail {
            rail.alarms()
                .and_then(|it| poller.add(it, Source::Device))
                .and_then(|()| poller.add(rail.links().wire().wakeups(), Source::Completions))
                .map_err(failed("watch the device"))?;
        }
        let health = Health::new(Duration::from_secs(settings.link_timeout.into()), kernel_retries());
        let streams = Streams::new(settings, health).map_err(failed("map the TCP buffers"))?;
        if settings.hugepage && rail.as_ref().map_or(streams.huge_bytes(), |rail| rail.huge_bytes()) == 0 {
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
            has_verbs: rail.is_ok(),
            local_socket,
            notices: notices.seal(),
        };
        card.shorten();
        let routes = Routes::new(card.host, interfaces, routing_table(), &wishes.interface.name);
        Ok(Self {
            carriers: PerPeer::default(),
            rail,
            neighbours,
            inbox: Carrier::Tcp,
            streams,
            sentinels: Sentinels::new(health),
            connector: Connector::new(listener, card, routes, &poller, health, settings),
            poller,
            readiness: Readiness::default(),
            signals: Signals::new(),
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
        match &self.rail {
            Ok(rail) => format!("transport=verbs port={} listener={listener}", rail.name()),
            Err(why) => format!("transport=tcp listener={listener} ({why})"),
        }
    }

    #[inline]
    pub fn socket_traffic(&self) -> SocketTraffic {
        match (self.stats.tcp_connections, self.streams.has_hot_socket()) {
            _ if self.streams.awaits_room() || self.connector.is_busy() => SocketTraffic::Expected,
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
        let of_links =
            self.rail.as_mut().map_or(Repose::Deep, |it| it.links_mut().prepare_to_sleep(&mut self.signals));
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
        if let Ok(rail) = &mut self.rail {
            rail.links_mut().halt();
        }
        self.neighbours.iter_mut().for_each(|it| it.close_all());
        self.streams.close_all();
        self.sentinels.close_all();
        self.connector.close_all();
    }

    #[inline(always)]
    fn carrier(&self, peer: PeerId) -> Carrier {
        self.carriers.get(peer).copied().unwrap_or_default()
    }

    /// Takes a step of the connector's, and gives a carrier to each connection that it opens.
    fn connecting<R>(&mut self, step: impl FnOnce(&mut Connector, &mut Means<'_>) -> R) -> R {
        let rail = self.rail.as_deref_mut().map_err(|why| why.as_str());
        let result =
            step(&mut self.connector, &mut Means { rail, signals: &mut self.signals, now: clock::coarse() });
        while let Some(opened) = self.connector.next_opened() {
            self.carry(opened);
        }
        result
    }

    fn advance_local_call(&mut self, peer: PeerId) {
        match neighbours(&mut self.neighbours).advance(peer) {
            None => {}
            Some(Outcome::Open) => {
                log::debug!("connected to a neighbour through shared memory");
                self.carriers.set(peer, Carrier::Mailbox);
                self.signals.push_back(Signal::Opened(peer));
            }
            Some(Outcome::Failed(cause)) => self.signals.push_back(Signal::Lost(peer, cause)),
            // Most likely it has gone, which that call will find out.
            Some(Outcome::TryNetwork(dial, why)) => {
                self.strays.insert(peer, why);
                self.connecting(|connector, means| connector.dial(peer, dial.0, dial.1, means));
            }
        }
    }

    fn carry(&mut self, Opened { peer, socket, verbs, narrowed_to, whom }: Opened) {
        log::debug!("connected to {whom} over {}", if verbs.is_ok() { "verbs" } else { "TCP" });
        self.signals.push_back(Signal::Opened(peer));
        if let Some(why) = self.strays.remove(&peer) {
            self.notices.once("stray", || {
                format!("using the network instead of shared memory to reach {whom}: {why}")
            });
        }
        let Err(why) = verbs else {
            self.carriers.set(peer, Carrier::Link);
            self.stats.verbs_connections += 1;
            self.stats.verbs_connections_total += 1;
            self.sentinels.add(peer, socket);
            if let Some(mtu) = narrowed_to {
                self.notices.once("narrow path", || {
                    let name = named("MTU");
                    format!("the path to {whom} loses large packets, so it uses an MTU of {mtu}: mend it, or set {name}")
                });
            }
            return self.rail.iter_mut().for_each(|rail| rail.open(peer, &mut self.signals));
        };
        self.carriers.set(peer, Carrier::Tcp);
        self.stats.tcp_connections += 1;
        self.stats.tcp_connections_total += 1;
        self.streams.add(peer, socket);
        if let Ok(rail) = &mut self.rail {
            rail.give_up(peer, why.kind);
            self.notices.once("fallback", || format!("using TCP instead of verbs to reach {whom}: {why}"));
        }
    }

    #[inline(never)]
    fn check_sockets(&mut self) {
        for index in 0..self.readiness.refresh(&self.poller) {
            match self.readiness.get(index) {
                (Source::Listener, ..) => {
                    self.connector.listener().accept(clock::coarse(), &mut self.signals)
                }
                (Source::Call(call), ..) => self.connector.listener().read(call, &mut self.signals),
                (Source::Completions, ..) => links(&mut self.rail).wire_mut().take_wakeup(),
                (Source::Device, ..) => {
                    if let Ok(rail) = &mut self.rail {
                        rail.handle_alarms(&mut self.signals);
                        // That of a device which has been removed stays readable, and would end every sleep.
                        if rail.has_failed()
                            && let Ok(alarms) = rail.alarms()
                        {
                            self.poller.remove(alarms);
                            self.poller.remove(rail.links().wire().wakeups());
                        }
                    }
                }
                (Source::Peer(peer), is_readable, is_writable) => match self.carrier(peer) {
                    Carrier::Mailbox => neighbours(&mut self.neighbours).read_socket(peer, &mut self.signals),
                    Carrier::None if self.neighbours.as_ref().is_some_and(|it| it.has_call(peer)) => {
                        self.advance_local_call(peer)
                    }
                    Carrier::None => self.connecting(|connector, means| connector.advance(peer, means)),
                    Carrier::Tcp => self.streams.wake(peer, is_readable, is_writable, &mut self.signals),
                    Carrier::Link => {
                        if let Some(fall) = self.sentinels.read(peer) {
                            heed_sentinel(&mut self.rail, peer, fall, &mut self.signals);
                        }
                    }
                },
            }
        }
    }

    #[cold]
    fn finish_probes(&mut self) {
        while let Ok(rail) = &mut self.rail
            && let Some((peer, outcome)) = rail.next_probe(&mut self.signals)
        {
            self.connecting(|connector, means| connector.probed(peer, outcome, means));
        }
    }

    #[cold]
    fn tick(&mut self, now: Duration) {
        self.connecting(Connector::tick);
        if let Some(neighbours) = &mut self.neighbours {
            neighbours.mailboxes_mut().tick();
            neighbours.calls_to_retry().into_iter().for_each(|peer| self.advance_local_call(peer));
        }
        if let Ok(rail) = &mut self.rail {
            rail.tick(now, &mut self.signals);
        }
        if now >= self.next_health_check {
            self.next_health_check = now + HEALTH_INTERVAL;
            self.connecting(Connector::check_health);
            self.streams.check_health(now, &mut self.signals);
            self.sentinels
                .check_health(now, |peer, fall| heed_sentinel(&mut self.rail, peer, fall, &mut self.signals));
            // Those of open links, which no handshake waits for.
            self.finish_probes();
        }
    }
}

impl Transport for Network {
    fn dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        if let Some(neighbours) = self.neighbours.as_mut().filter(|_| card.local_socket.is_some()) {
            if card.host == self.connector.card().host {
                neighbours.dial(peer, card, caller);
                return self.advance_local_call(peer);
            }
            self.strays
                .insert(peer, io::Error::other("it has another kernel, network namespace or host name"));
        }
        self.connecting(|connector, means| connector.dial(peer, card, caller, means));
    }

    fn answer(&mut self, call: CallId, answer: Answer) {
        let is_taken = |peer| {
            self.carrier(peer) != Carrier::None
                || self.neighbours.as_ref().is_some_and(|it| !it.gives_way(peer, self.card()))
        };
        let has_connection = matches!(answer, Answer::Admit(peer) if is_taken(peer));
        let admitted =
            self.connecting(|connector, means| connector.answer(call, answer, has_connection, means));
        if let (Some(admitted), Answer::Admit(peer), Some(neighbours)) =
            (admitted, answer, &mut self.neighbours)
        {
            neighbours.release(peer);
            if let Admitted::Neighbour(socket) = admitted {
                neighbours.admit(peer, socket);
                self.advance_local_call(peer);
            }
        }
    }

    fn release(&mut self, peer: PeerId) {
        match self.carriers.take(peer) {
            Carrier::None => self.connector.release(peer),
            Carrier::Tcp => self.stats.tcp_connections -= 1,
            Carrier::Link => self.stats.verbs_connections -= 1,
            Carrier::Mailbox => {}
        }
        self.strays.remove(&peer);
        self.neighbours.iter_mut().for_each(|it| it.release(peer));
        if let Ok(rail) = &mut self.rail {
            rail.release(peer);
        }
        self.streams.release(peer);
        self.sentinels.release(peer);
        self.signals.retain(|signal| signal.peer() != Some(peer));
    }

    #[inline(always)]
    fn poll(&mut self, look: Look) {
        if let Some(neighbours) = &mut self.neighbours {
            neighbours.mailboxes_mut().poll(&mut self.signals);
        }
        if let Ok(rail) = &mut self.rail {
            rail.links_mut().poll(&mut self.signals);
            if self.connector.is_busy() {
                self.finish_probes();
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
        self.signals.pop_front()
    }

    #[inline(always)]
    fn claim_input(&mut self, peer: PeerId) -> bool {
        let carrier = self.carrier(peer);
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
            Carrier::Link => links(&mut self.rail).read(peer, &mut self.signals),
            Carrier::Mailbox => {
                neighbours(&mut self.neighbours).mailboxes_mut().read(peer, &mut self.signals)
            }
            _ => return self.streams.read(peer, direct, expected, &mut self.signals),
        }
        0
    }

    #[inline(always)]
    fn inbox(&self) -> &[u8] {
        match (self.inbox, &self.rail, &self.neighbours) {
            (Carrier::Link, Ok(rail), _) => rail.links().inbox(),
            (Carrier::Mailbox, _, Some(neighbours)) => neighbours.mailboxes().inbox(),
            _ => self.streams.inbox(),
        }
    }

    #[inline(always)]
    fn clear_inbox(&mut self) {
        match self.inbox {
            Carrier::Link => links(&mut self.rail).clear_inbox(),
            Carrier::Mailbox => neighbours(&mut self.neighbours).mailboxes_mut().clear_inbox(),
            _ => self.streams.clear_inbox(),
        }
    }

    #[inline]
    fn terms(&self, peer: PeerId) -> Option<Terms> {
        let (eager_limit, is_shared_memory) = match self.carrier(peer) {
            Carrier::None => return None,
            Carrier::Tcp => (self.tcp_eager_limit, false),
            Carrier::Link => (self.verbs_eager_limit, false),
            Carrier::Mailbox => (self.shm_eager_limit, true),
        };
        Some(Terms { eager_limit, is_shared_memory })
    }

    #[inline(always)]
    fn send_short(&mut self, peer: PeerId, header: &[u8; HEADER_LEN], body: &[u8]) -> Short {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.rail).send_short(peer, header, body, &mut self.signals),
            Carrier::Mailbox => {
                neighbours(&mut self.neighbours).mailboxes_mut().send_short(peer, header, body)
            }
            _ => self.streams.send_short(peer, header, body, &mut self.signals),
        }
    }

    #[inline(always)]
    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.rail).append(peer, least, most, &mut self.signals),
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
            Carrier::Link => links(&mut self.rail).flush(peer, &mut self.signals),
            Carrier::Mailbox => neighbours(&mut self.neighbours).mailboxes_mut().flush(peer),
            _ => self.streams.flush(peer, &mut self.signals),
        }
    }

    fn output(&self, peer: PeerId) -> Range<u64> {
        match (self.carrier(peer), &self.rail, &self.neighbours) {
            (Carrier::Tcp, ..) => self.streams.output(peer),
            (Carrier::Link, Ok(rail), _) => rail.links().output(peer),
            (Carrier::Mailbox, _, Some(neighbours)) => neighbours.mailboxes().output(peer),
            _ => 0..u64::MAX,
        }
    }

    fn drain(&mut self, peer: PeerId) -> bool {
        match self.carrier(peer) {
            Carrier::Link => links(&mut self.rail).drain(peer, &mut self.signals),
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
        if let Ok(rail) = &self.rail {
            rail.add_stats(stats);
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
        let is_linked = self.carrier(peer) == Carrier::Link;
        self.rail.as_mut().ok().filter(|_| is_linked)?.pinning().expose(buffer, &mut self.notices)
    }

    fn pin(&mut self, peer: PeerId, data: &SendBuffer) -> Option<Region> {
        let is_linked = self.carrier(peer) == Carrier::Link;
        self.rail.as_mut().ok().filter(|_| is_linked)?.pinning().pin(data, &mut self.notices)
    }

    fn unpin(&mut self, region: Region) {
        if let Ok(rail) = &mut self.rail {
            rail.pinning().unpin(region);
        }
    }

    fn write_remote(&mut self, peer: PeerId, from: &Region, to: Remote, id: u32, transfer: u16) {
        let write = Write { id, transfer, from: from.start, len: from.len, to };
        links(&mut self.rail).write_remote(peer, write, &mut self.signals);
    }

    fn open_window(&mut self, window: u16, span: Span) -> Option<u32> {
        self.rail.as_mut().ok()?.pinning().open_window(window, span, &mut self.notices)
    }

    fn close_window(&mut self, window: u16) {
        self.rail.iter_mut().for_each(|rail| rail.pinning().close_window(window));
    }

    fn pin_writable(&mut self, peer: PeerId, buffer: &ReceiveBuffer) -> Option<Region> {
        let is_linked = self.carrier(peer) == Carrier::Link;
        self.rail.as_mut().ok().filter(|_| is_linked)?.pinning().pin_writable(buffer, &mut self.notices)
    }

    fn reach(&mut self, peer: PeerId, reach: Reach, near: Near<'_>) -> bool {
        self.carrier(peer) == Carrier::Link && links(&mut self.rail).reach(peer, reach, near)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.halt();
    }
}
