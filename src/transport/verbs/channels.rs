//! Making, using and releasing the connection to one peer.

use std::collections::VecDeque;
use std::time::Duration;

use super::queue_pair::QueuePair;
use super::sender::{Sender, Write};
use super::{Address, Channel, State, Stopped, Verbs};
use crate::memory::{Access, Buffer, Lease, Refusal};
use crate::transport::{PeerId, Remote, Signal, Window, clock};

/// Ample for a stopped queue pair's last completions to appear.
const STOP_GRACE: Duration = Duration::from_millis(50);
/// Below this, a window's round trips cost more than copying.
const MIN_WINDOW: usize = 64 << 10;

impl Verbs {
    /// Makes a queue pair for a peer, and returns what that peer must know.
    pub fn prepare(&mut self, peer: PeerId) -> Result<Address, String> {
        self.release(peer);
        if let Some(outage) = &self.outage {
            return Err(outage.clone());
        }
        let queue_pair = loop {
            match QueuePair::new(
                &self.completion_queue,
                &self.shared.pools.queue,
                self.shared.depth,
                self.max_inline,
            ) {
                // A real card pins each send queue, and idle registrations may be holding the room for it.
                Err(error) if error.is_out_of_memory() && self.cache.evict().is_some() => {}
                made => break made.map_err(|error| format!("{error} on {}", self.port.name()))?,
            }
        };
        // A random start keeps stray packets of an earlier connection out of this one.
        let psn = getrandom::u32().unwrap_or(0) & 0xff_ffff;
        let address =
            Address { queue_pair: queue_pair.number(), psn, ..Address::of(&self.port, &self.settings) };
        self.by_number.insert(queue_pair.number(), peer);
        self.channels.resize_with(self.channels.len().max(peer.index() + 1), || None);
        self.channels[peer.index()] = Some(Box::new(Channel {
            queue_pair,
            address: address.clone(),
            state: State::Connecting,
            failure: None,
            sender: Sender::default(),
            is_crowded: false,
            next: 0,
            arrived: VecDeque::new(),
            ring: None,
            small_chunks: 0,
            is_signalled: false,
        }));
        Ok(address)
    }

    /// Connects a prepared queue pair, through our GID and the peer's at these positions.
    pub fn connect(&mut self, peer: PeerId, theirs: &Address, gids: (usize, usize)) -> Result<(), String> {
        let channel = self
            .channels
            .get_mut(peer.index())
            .and_then(Option::as_mut)
            .ok_or("no queue pair was offered")?;
        let pkey_index = self.port.pkey_index(&self.settings).unwrap_or(0);
        let path = channel.address.path_to(theirs, gids, self.port.number, pkey_index)?;
        log::debug!("connecting over {}: {path:?}", self.port.name());
        channel
            .queue_pair
            .connect(&path, &self.settings)
            .map_err(|error| format!("{error} on {}", self.port.name()))?;
        channel.sender.credits = theirs.credits.into();
        channel.sender.max_message = theirs.max_message.min(self.port.max_message).min(1 << 30) as usize;
        Ok(())
    }

    /// Finds out whether packets really get there and back. The answer appears in `probes`.
    pub fn probe(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) {
        self.channel(peer).sender.owes_probe = true;
        self.post(peer, signals);
    }

    pub fn activate(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) {
        let channel = self.channel(peer);
        channel.state = State::Open;
        channel.signal(peer, signals);
    }

    pub fn release(&mut self, peer: PeerId) {
        let Some(channel) = self.channels.get_mut(peer.index()).and_then(Option::take) else { return };
        let Channel { queue_pair, sender, arrived, ring, .. } = *channel;
        self.by_number.remove(&queue_pair.number());
        // One that will not stop is destroyed here instead, so that it cannot touch what is freed below.
        let queue_pair = queue_pair.stop().is_ok().then_some(queue_pair);
        let budget = sender.abandon(&mut self.shared, |lease| self.cache.release(lease));
        self.stopped.push_back(Stopped {
            _queue_pair: queue_pair,
            budget,
            until: clock::coarse() + STOP_GRACE,
        });
        arrived.into_iter().for_each(|(slot, _)| self.shared.pools.recycle(slot));
        ring.into_iter().for_each(|ring| self.rings.give_back(ring));
        self.ringed.retain(|&other| other != peer);
        self.crowded.retain(|&other| other != peer);
        self.probes.retain(|&(other, _)| other != peer);
    }

    #[inline]
    pub(super) fn channel(&mut self, peer: PeerId) -> &mut Channel {
        find(&mut self.channels, peer)
    }

    #[inline(never)]
    pub fn append(
        &mut self,
        peer: PeerId,
        least: usize,
        most: usize,
        signals: &mut VecDeque<Signal>,
    ) -> Option<&mut [u8]> {
        if self.channel(peer).sender.is_ripe() {
            self.post(peer, signals);
        }
        let channel = find(&mut self.channels, peer);
        if channel.failure.is_some() {
            return None;
        }
        channel.sender.append(&mut self.shared, least, most)
    }

    #[inline]
    pub fn flush(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) -> bool {
        self.channel(peer).sender.seal();
        self.post(peer, signals)
    }

    pub fn output(&self, peer: PeerId) -> std::ops::Range<u64> {
        self.channels[peer.index()].as_ref().map_or(0..0, |channel| channel.sender.output())
    }

    /// Destroys every queue pair, so that no device touches the program's memory again.
    pub fn halt(&mut self) {
        self.channels.clear();
    }

    fn note_pinned(&mut self) {
        self.pinned_peak = self.pinned_peak.max(self.pinned_bytes());
    }

    pub fn drain(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) -> bool {
        let is_drained = self.flush(peer, signals) && self.channel(peer).sender.drain();
        self.post(peer, signals) && is_drained
    }

    /// False if something is left, which later polls will post.
    #[inline]
    pub(super) fn post(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) -> bool {
        let channel = find(&mut self.channels, peer);
        if channel.failure.is_some() {
            return !channel.sender.has_unposted();
        } else if let Err(error) = channel.sender.post(&channel.queue_pair, &mut self.shared) {
            self.fail(peer, error.to_string(), signals);
            return false;
        }
        let is_left = channel.sender.has_unposted();
        if is_left && !std::mem::replace(&mut channel.is_crowded, true) {
            self.shared.buffer_stalls += 1;
            self.crowded.push(peer);
        }
        !is_left
    }

    fn lease(&mut self, address: usize, len: usize, access: Access) -> Result<Lease, Refusal> {
        let register = |bytes, access| self.domain.register(bytes, access).map_err(|error| error.source);
        let lease = self.cache.acquire(address..address + len, access, register);
        self.note_pinned();
        lease
    }

    pub fn expose(&mut self, address: usize, len: usize) -> Result<Window, Refusal> {
        if self.max_window < len.min(MIN_WINDOW) {
            return Err(Refusal::OverLimit);
        }
        let len = len.min(self.max_window);
        let lease = self.lease(address, len, Access::RemoteWrite)?;
        let remote = Remote { address: address as u64, key: self.cache.registration(lease).remote_key() };
        Ok(Window { remote, len, lease })
    }

    pub fn conceal(&mut self, lease: Lease) {
        self.cache.release(lease);
    }

    /// Queues a write, which the next flush posts.
    pub fn write_remote(
        &mut self,
        peer: PeerId,
        data: &Buffer,
        to: Remote,
        id: u32,
        slot: u16,
    ) -> Result<(), Refusal> {
        let address = data.address().ok_or(Refusal::Device(std::io::ErrorKind::InvalidInput.into()))?;
        let lease = match self.lease(address, data.len(), Access::Local) {
            Err(Refusal::Device(_)) => self.lease(address, data.len(), Access::ReadOnly),
            other => other,
        }?;
        let key = self.cache.registration(lease).local_key();
        self.channel(peer).sender.write(Write { id, slot, lease, key, address, len: data.len(), to });
        Ok(())
    }
}

#[inline]
pub(super) fn find(channels: &mut [Option<Box<Channel>>], peer: PeerId) -> &mut Channel {
    channels[peer.index()].as_mut().expect("a verbs link has a channel")
}
