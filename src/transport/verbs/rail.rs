//! A port in use: connects its links, and answers its alarms.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::address::{Address, MAX_MTU};
use super::heartbeats::Heartbeats;
use super::history::{History, RemotePort};
use super::live_port::LivePort;
use super::pinning::{Pinning, shortage_advice};
use super::port::Port;
use super::probe::{Ladder, ProbePage};
use super::setback::{Setback, SetbackKind};
use super::sys::{self, Alarm, Device, Domain, VerbsError, WriteOrder};
use super::wire::ReliableWire;
use crate::config::Settings;
use crate::memory::page_size;
use crate::stats::Stats;
use crate::transport::clock;
use crate::transport::link::chunk::CELL_LEN;
use crate::transport::link::{Links, Probe, Tuning};
use crate::transport::traits::{PeerId, Remote, Signals};

const BUSY_CHUNKS: u32 = 16;
const MAX_READ_DEPTH: i32 = 16;
const MAX_ALARMS: usize = 32;

/// The fields drop in this order: queue pairs first, then the memory that they could reach.
pub struct Rail {
    links: Links<ReliableWire>,
    pinning: Pinning,
    probe_page: ProbePage,
    domain: Arc<Domain>,
    port: LivePort,
    settings: Settings,
    offers: FxHashMap<PeerId, Offer>,
    history: History,
    heartbeats: Heartbeats,
    read_depth: u8,
    /// Why no connection can be made any more.
    failure: Option<String>,
}

/// A queue pair whose connection is not open yet.
struct Offer {
    ours: Address,
    /// The port's, when the address was taken from it.
    generation: u32,
    remote: Option<RemotePort>,
    /// Once it is connected.
    ladder: Option<Ladder>,
}

impl Rail {
    /// Keeps the port's device, and closes the others. Whatever was made before a step fails is dropped in
    /// reverse order.
    pub(super) fn new(devices: Vec<Device>, port: Port, settings: &Settings) -> sys::Result<Self> {
        sys::prepare_for_fork();
        let context = devices.into_iter().find(|device| device.name == port.device).and_then(|it| it.context);
        let vanished =
            VerbsError { verb: "ibv_get_device_list", source: std::io::ErrorKind::NotFound.into() };
        let domain = Domain::new(context.ok_or(vanished)??)?;
        // First, since the pools take what locked memory is left.
        let probe_page = ProbePage::new(&domain, WriteOrder::for_buffers(settings))?;
        let wire = ReliableWire::new(&domain, port.name(), settings)?;
        let settings = &Settings { credits: settings.credits.min(wire.max_credits()), ..settings.clone() };
        let tuning =
            Tuning { credits: settings.credits as u32, rings: settings.rings, busy_chunks: BUSY_CHUNKS };
        let ring_len = (settings.credits.next_power_of_two() * CELL_LEN).next_multiple_of(page_size());
        let device = domain.context().attributes()?;
        Ok(Self {
            read_depth: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(MAX_READ_DEPTH) as u8,
            links: Links::new(wire, tuning),
            pinning: Pinning::new(&domain, settings, settings.rings * ring_len),
            probe_page,
            domain,
            port: LivePort::new(port),
            settings: settings.clone(),
            offers: FxHashMap::default(),
            history: History::default(),
            heartbeats: Heartbeats::default(),
            failure: None,
        })
    }

    pub fn name(&self) -> String {
        self.port.port().name()
    }

    #[inline(always)]
    pub fn links(&self) -> &Links<ReliableWire> {
        &self.links
    }

    #[inline(always)]
    pub fn links_mut(&mut self) -> &mut Links<ReliableWire> {
        &mut self.links
    }

    pub(crate) fn pinning(&mut self) -> &mut Pinning {
        &mut self.pinning
    }

    /// Makes a queue pair for a peer, with this MTU at most, and returns what that peer must know.
    pub fn offer(&mut self, peer: PeerId, mtu: u32) -> Result<Address, Setback> {
        self.release(peer);
        if let Some(failure) = self.failure.as_deref().or(self.links.wire().failure()) {
            return Err(failure.into());
        }
        self.port.check(self.domain.context(), &self.settings, clock::coarse())?;
        let room = self.links.wire().peer_bytes();
        let made = match self.links.wire_mut().create_channel(peer) {
            // A real card pins each send queue, and idle registrations may be holding the room for it.
            Err(error) if error.is_out_of_memory() && self.pinning.make_room(room) => {
                self.links.wire_mut().create_channel(peer)
            }
            made => made,
        };
        let queue_pair =
            made.map_err(|error| format!("{error} on {}{}", self.name(), shortage_advice(&error)))?;
        // A random start keeps stray packets of an earlier connection out of this one.
        let psn = getrandom::u32().unwrap_or(0) & 0xff_ffff;
        let Remote { address, key } = self.probe_page.target();
        let mut ours = Address::of(self.port.port(), &self.settings);
        (ours.queue_pair, ours.psn) = (queue_pair.number(), psn);
        ours.read_depth = self.read_depth;
        (ours.mtu, ours.probe_target) = (ours.mtu.min(mtu), (address, key));
        self.links.add(peer, queue_pair);
        let generation = self.port.generation();
        self.offers.insert(peer, Offer { ours: ours.clone(), generation, remote: None, ladder: None });
        Ok(ours)
    }

    /// Takes up a caller's offer. Returns our end, and which of the caller's GIDs it is connected to.
    pub fn accept(&mut self, peer: PeerId, theirs: &Address) -> Result<(Address, u8), Setback> {
        let ours = self.offer(peer, MAX_MTU)?;
        let gids = ours.pair_gids(theirs)?;
        self.connect(peer, theirs, gids)?;
        Ok((Address { gids: vec![ours.gids[gids.0]], ..ours }, gids.1 as u8))
    }

    /// Connects an offered queue pair, through our GID and the peer's at these positions.
    pub fn connect(&mut self, peer: PeerId, theirs: &Address, gids: (usize, usize)) -> Result<(), Setback> {
        let name = self.name();
        let offer = self.offers.get_mut(&peer).zip(self.links.channel(peer));
        let (offer, queue_pair) = offer.ok_or("no queue pair was offered")?;
        if offer.generation != self.port.generation() {
            return Err(SetbackKind::Outage.because(format!("the port {name} keeps changing")));
        }
        let path = offer.ours.path_to(theirs, gids, self.port.port(), &self.settings)?;
        let remote = *offer.remote.insert(RemotePort { lid: theirs.lid, gid: theirs.gids[gids.1].address });
        self.history.check(remote, path.mtu_bytes(), clock::coarse())?;
        log::debug!("connecting over {name}: {path:?}");
        queue_pair.connect(&path, &self.settings).map_err(|error| {
            // On RoCE the kernel waits for ARP here, and for only a second.
            let is_late = error.source.kind() == std::io::ErrorKind::TimedOut;
            let kind = if is_late { SetbackKind::Unresolved } else { SetbackKind::Lasting };
            kind.because(format!("{error} on {name}"))
        })?;
        let queue_pair = Arc::clone(queue_pair);
        self.links.wire_mut().start_receiving(&queue_pair).map_err(|error| format!("{error} on {name}"))?;
        let (address, key) = theirs.probe_target;
        offer.ladder = Some(self.probe_page.ladder(Remote { address, key }, path.mtu_bytes()));
        let max_message = theirs.max_message.min(offer.ours.max_message).min(1 << 30);
        self.links.connected(peer, theirs.credits.into(), max_message as usize);
        Ok(())
    }

    /// Tries the path of a queue pair that is connected: see [`Self::next_probe`].
    pub fn probe(&mut self, peer: PeerId, signals: &mut Signals) {
        if let Some(Offer { ladder: Some(ladder), .. }) = self.offers.get(&peer) {
            self.links.probe(peer, ladder.probe(), signals);
        }
    }

    /// A peer whose path has been tried, and whether full packets get there.
    pub fn next_probe(&mut self, signals: &mut Signals) -> Option<(PeerId, Result<(), Setback>)> {
        loop {
            let (peer, outcome) = self.links.next_probe()?;
            match outcome {
                Ok(()) => self.heartbeats.answered(peer),
                Err(_) => self.handle_alarms(signals),
            }
            let Some(Offer { ladder: Some(ladder), generation, .. }) = self.offers.get_mut(&peer) else {
                continue;
            };
            match outcome {
                Ok(()) if ladder.climb() => self.probe(peer, signals),
                Ok(()) => return Some((peer, Ok(()))),
                // A loss while our own port was changing says nothing about the path.
                Err(cause) if *generation != self.port.generation() => {
                    return Some((peer, Err(SetbackKind::Outage.because(cause))));
                }
                Err(cause) => return Some((peer, Err(ladder.fall(cause)))),
            }
        }
    }

    /// For a queue pair whose path has been tried from both ends.
    pub fn open(&mut self, peer: PeerId, signals: &mut Signals) {
        if let Some(Offer { remote: Some(remote), ladder: Some(ladder), .. }) = self.offers.remove(&peer)
            && ladder.mtu() < self.port.port().mtu
        {
            self.history.note_mtu(remote, ladder.mtu());
        }
        self.links.open(peer, signals);
    }

    /// For a peer that goes over TCP instead.
    pub fn give_up(&mut self, peer: PeerId, setback: SetbackKind) {
        if let Some(Offer { remote: Some(remote), .. }) = self.offers.get(&peer)
            && matches!(setback, SetbackKind::Unreachable | SetbackKind::Unresolved)
        {
            self.history.note_unreachable(*remote, clock::coarse());
        }
        self.release(peer);
    }

    /// From now on, probes an open link from time to time, so that it fails if its peer has died.
    pub fn watch(&mut self, peer: PeerId) {
        self.heartbeats.start(peer);
    }

    pub fn release(&mut self, peer: PeerId) {
        self.heartbeats.stop(peer);
        self.offers.remove(&peer);
        self.links.release(peer);
    }

    pub fn tick(&mut self, now: Duration, signals: &mut Signals) {
        self.pinning.tick();
        self.heartbeats.beat(now, |peer| self.links.probe(peer, Probe::EMPTY, signals));
        if self.links.wire_mut().tick(now) {
            self.links.drain_completions(signals);
            self.links.wire_mut().destroy_stopped(now);
            self.links.drain_completions(signals);
        }
    }

    /// Becomes readable when there is something for [`Self::handle_alarms`].
    pub fn alarms(&self) -> std::io::Result<BorrowedFd<'_>> {
        self.domain.context().alarms().map_err(|error| error.source)
    }

    pub fn handle_alarms(&mut self, signals: &mut Signals) {
        self.links.drain_completions(signals);
        let name = self.name();
        for _ in 0..MAX_ALARMS {
            match self.domain.context().next_alarm() {
                None => break,
                // Open queue pairs outlive a short outage, and their retry counters judge a long one.
                Some(Alarm::PortChanged(number)) if number == self.port.port().number => {
                    self.port.note_change();
                    self.history = History::default();
                }
                Some(Alarm::Device(what)) => self.fail(format!("the device {name} failed: {what}"), signals),
                Some(Alarm::QueuePair { number, what }) => {
                    if let Some(peer) = self.links.wire().peer_of(number) {
                        self.links.fail(peer, format!("the queue pair on {name} had {what}").into(), signals);
                    }
                }
                Some(Alarm::Flushed(number)) => self.links.wire_mut().mark_flushed(number),
                Some(_) => {}
            }
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    fn fail(&mut self, cause: String, signals: &mut Signals) {
        self.links.fail_all(&cause, signals);
        self.failure = Some(cause);
    }

    pub fn huge_bytes(&self) -> usize {
        self.links.wire().huge_bytes()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        self.links.add_stats(stats);
        self.pinning.add_stats(stats);
        stats.huge_page_bytes += self.huge_bytes() as u64;
    }
}
