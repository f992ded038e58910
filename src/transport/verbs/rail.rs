//! A port in use: connects its links, and answers its alarms.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rdma_sys::ibv_port_state::IBV_PORT_ACTIVE;
use rustc_hash::FxHashMap;

use super::address::Address;
use super::pinning::{Pinning, shortage_advice};
use super::port::Port;
use super::sys::{self, Alarm, Domain, VerbsError};
use super::wire::ReliableWire;
use crate::config::Settings;
use crate::memory::page_size;
use crate::stats::Stats;
use crate::transport::link::chunk::CELL_LEN;
use crate::transport::link::{Links, Tuning};
use crate::transport::traits::{PeerId, Signals};

const BUSY_CHUNKS: u32 = 16;
const MAX_ALARMS: usize = 32;

/// The fields drop in this order: queue pairs first, then the memory that they could reach.
pub struct Rail {
    links: Links<ReliableWire>,
    pinning: Pinning,
    domain: Arc<Domain>,
    port: Port,
    settings: Settings,
    /// Our end of each queue pair that is not connected yet.
    offered: FxHashMap<PeerId, Address>,
    /// Why no connection can be made just now.
    outage: Option<String>,
}

impl Rail {
    /// Whatever was made before a step fails is dropped in reverse order.
    pub(super) fn new(port: Port, settings: &Settings) -> sys::Result<Self> {
        sys::prepare_for_fork();
        let device = sys::devices().into_iter().find(|device| device.name == port.device);
        let vanished =
            VerbsError { verb: "ibv_get_device_list", source: std::io::ErrorKind::NotFound.into() };
        let domain = Domain::new(device.ok_or(vanished)?.context?)?;
        let wire = ReliableWire::new(&domain, port.name(), settings)?;
        let settings = &Settings { credits: settings.credits.min(wire.max_credits()), ..settings.clone() };
        let tuning =
            Tuning { credits: settings.credits as u32, rings: settings.rings, busy_chunks: BUSY_CHUNKS };
        let ring_len = (settings.credits.next_power_of_two() * CELL_LEN).next_multiple_of(page_size());
        Ok(Self {
            links: Links::new(wire, tuning),
            pinning: Pinning::new(&domain, settings, settings.rings * ring_len),
            domain,
            port,
            settings: settings.clone(),
            offered: FxHashMap::default(),
            outage: None,
        })
    }

    pub fn name(&self) -> String {
        self.port.name()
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

    /// Makes a queue pair for a peer, and returns what that peer must know.
    pub fn offer(&mut self, peer: PeerId) -> Result<Address, String> {
        self.release(peer);
        if let Some(outage) = self.outage.as_deref().or(self.links.wire().failure()) {
            return Err(outage.into());
        }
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
        let address =
            Address { queue_pair: queue_pair.number(), psn, ..Address::of(&self.port, &self.settings) };
        self.links.add(peer, queue_pair);
        self.offered.insert(peer, address.clone());
        Ok(address)
    }

    /// Takes up a caller's offer. Returns our end, and which of the caller's GIDs it is connected to.
    pub fn accept(&mut self, peer: PeerId, theirs: &Address) -> Result<(Address, u8), String> {
        let ours = self.offer(peer)?;
        let gids = ours.pair_gids(theirs)?;
        self.connect(peer, theirs, gids)?;
        Ok((Address { gids: vec![ours.gids[gids.0]], ..ours }, gids.1 as u8))
    }

    /// Connects an offered queue pair, through our GID and the peer's at these positions.
    pub fn connect(&mut self, peer: PeerId, theirs: &Address, gids: (usize, usize)) -> Result<(), String> {
        let offer = self.offered.remove(&peer).zip(self.links.channel(peer));
        let (ours, queue_pair) = offer.ok_or("no queue pair was offered")?;
        let pkey_index = self.port.pkey_index(&self.settings).unwrap_or(0);
        let path = ours.path_to(theirs, gids, self.port.number, pkey_index)?;
        log::debug!("connecting over {}: {path:?}", self.name());
        queue_pair.connect(&path, &self.settings).map_err(|error| format!("{error} on {}", self.name()))?;
        let queue_pair = Arc::clone(queue_pair);
        let started = self.links.wire_mut().start_receiving(&queue_pair);
        started.map_err(|error| format!("{error} on {}", self.name()))?;
        let max_message = theirs.max_message.min(self.port.max_message).min(1 << 30);
        self.links.connected(peer, theirs.credits.into(), max_message as usize);
        Ok(())
    }

    pub fn release(&mut self, peer: PeerId) {
        self.offered.remove(&peer);
        self.links.release(peer);
    }

    pub fn tick(&mut self, now: Duration, signals: &mut Signals) {
        self.pinning.tick();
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
        let port_down = format!("the port {name} went down");
        for _ in 0..MAX_ALARMS {
            match self.domain.context().next_alarm() {
                None => break,
                // The news may be hours old, and the queue pairs can outlive a short outage.
                Some(Alarm::PortDown(port)) if port == self.port.number && !self.is_port_active() => {
                    self.fail(port_down.clone(), signals);
                }
                Some(Alarm::PortUp(port)) if port == self.port.number => {
                    self.outage.take_if(|it| *it == port_down);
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

    fn is_port_active(&self) -> bool {
        self.domain.context().port(self.port.number).is_ok_and(|port| port.state == IBV_PORT_ACTIVE)
    }

    fn fail(&mut self, cause: String, signals: &mut Signals) {
        self.links.fail_all(&cause, signals);
        self.outage = Some(cause);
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
