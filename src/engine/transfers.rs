//! The receiver's side of a rendezvous, and the fixed pool of transfers that it runs on.
//!
//! Only a matched message takes one, and it needs nothing else that is limited in order to finish. So an empty
//! pool delays a receive, and can never deadlock it.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use slab::Slab;

use super::copy_choice::{CopyChoice, Way};
use super::fifo::{Fifo, Store};
use super::frame::{BadFrame, Frame};
use super::host::{Event, Status};
use super::matching::{Offer, Receive};
use super::outbox::Outbox;
use super::shared::Shared;
use crate::config::Settings;
use crate::per_peer::PerPeer;
use crate::transport::{Keys, PeerId, Region, Remote, RemoteMemory, Transport};

const MAX_GRANT: usize = 1 << 30;
/// A push holds up every other call of its sender's.
const MAX_PUSH: usize = 8 << 20;
/// A neighbour's message of over this many times the eager limit takes long to copy.
const PUSH_FACTOR: usize = 4;

pub struct Transfer {
    peer: PeerId,
    id: u32,
    /// Its buffer is cut down to the bytes that are still to come.
    receive: Receive,
    status: Status,
    is_sender_contiguous: bool,
    /// Its address in a neighbour's memory.
    source: Option<NonZeroU64>,
    /// Bytes granted and not yet announced.
    granted: usize,
    /// Set while the sender may write them remotely.
    region: Option<Region>,
    /// Set if it is streamed by choice: the length of the piece that is being timed.
    timed_piece: Option<usize>,
    /// Whether its sender is told where to copy it.
    is_pushed: bool,
}

impl Transfer {
    pub fn new(peer: PeerId, id: u32, offer: Offer, mut receive: Receive, status: Status) -> Self {
        let Offer { size, address: source, is_contiguous: is_sender_contiguous, .. } = offer;
        receive.buffer.truncate(size);
        let (granted, region, timed_piece, is_pushed) = Default::default();
        Self {
            peer,
            id,
            receive,
            status,
            is_sender_contiguous,
            source,
            granted,
            region,
            timed_piece,
            is_pushed,
        }
    }

    fn fail<T: RemoteMemory, H>(self, shared: &mut Shared<T, H>) {
        if let Some(region) = self.region {
            shared.transport.unpin(region);
        }
        shared
            .events
            .push_back(Event::ReceiveFailed { request: self.receive.request, source: self.status.source });
    }
}

/// How many of the pool a peer holds, and its matched receives that wait for one.
#[derive(Default)]
struct Share {
    active: usize,
    waiting: Fifo,
    /// Only for a neighbour that has sent a large message.
    timing: Option<Box<Timing>>,
}

#[derive(Default)]
struct Timing {
    choice: CopyChoice,
    /// When the wait for the next streamed piece began, in ticks.
    waiting_since: u64,
}

pub struct Transfers {
    pool: Slab<Transfer>,
    capacity: usize,
    shares: PerPeer<Share>,
    waiting: Store<Transfer>,
    /// The peers that have a receive waiting, in turn.
    turns: VecDeque<PeerId>,
    /// Matched between rounds, and neither fetched nor started.
    undecided: Vec<Transfer>,
}

impl Transfers {
    pub fn new(settings: &Settings) -> Self {
        let capacity = settings.requests;
        let (shares, waiting, turns, undecided) = Default::default();
        Self { pool: Slab::with_capacity(capacity), capacity, shares, waiting, turns, undecided }
    }

    pub fn add_peer(&mut self, peer: PeerId) {
        self.shares.set(peer, Share::default());
    }

    pub fn has_any(&self, peer: PeerId) -> bool {
        self.shares[peer].active > 0 || !self.shares[peer].waiting.is_empty()
    }

    pub fn senders(&self) -> impl Iterator<Item = PeerId> {
        self.pool.iter().map(|(_, transfer)| transfer.peer)
    }

    pub fn receive(&mut self, index: u16) -> &mut Receive {
        &mut self.pool[index.into()].receive
    }

    /// The last quarter is for peers that hold none, so that a few sleeping senders cannot hold them all.
    fn has_room(&self, held: usize) -> bool {
        self.pool.len() + if held > 0 { self.capacity / 4 } else { 0 } < self.capacity
    }

    fn owned_by(&mut self, peer: PeerId, index: u16) -> Result<&mut Transfer, BadFrame> {
        self.pool
            .get_mut(index.into())
            .filter(|it| it.peer == peer)
            .ok_or(BadFrame("data that nobody asked it for"))
    }

    /// Takes a matched offer. True if its payload is in place already, and its sender must be told so.
    pub fn begin<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        mut transfer: Transfer,
        is_in_round: bool,
    ) -> bool {
        // A rank that computes should leave a long copy to its sender, which may be waiting.
        let is_long = transfer.source.is_some()
            && transfer.receive.buffer.address().is_some()
            && shared
                .transport
                .terms(transfer.peer)
                .is_some_and(|it| transfer.status.size > PUSH_FACTOR * it.eager_limit);
        if is_long && !is_in_round && shared.has_background {
            self.undecided.push(transfer);
            return false;
        }
        transfer.is_pushed = is_long && shared.is_in_background;
        let is_done = transfer.receive.buffer.is_empty()
            || (!transfer.is_pushed && self.try_fetch(shared, &mut transfer));
        if !is_done {
            self.start(shared, outbox, transfer);
        }
        is_done
    }

    #[inline]
    pub fn has_undecided(&self) -> bool {
        !self.undecided.is_empty()
    }

    /// For the next round, which shows whether the rank waits or computes.
    pub fn decide<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox) {
        let mut undecided = std::mem::take(&mut self.undecided);
        for transfer in undecided.drain(..) {
            let Transfer { peer, id, receive: Receive { request, .. }, status, .. } = transfer;
            if self.begin(shared, outbox, transfer, true) {
                shared.events.push_back(Event::Received { request, status });
                outbox.reply(peer, Frame::Matched { id });
            }
        }
        self.undecided = undecided;
    }

    /// Does a whole transfer at once. False if it must be started instead.
    fn try_fetch<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, transfer: &mut Transfer) -> bool {
        let Transfer { peer, receive, status, timed_piece, source, .. } = transfer;
        let Some((from, into)) = source.zip(receive.buffer.bytes_mut()) else { return false };
        let (is_first, began) = (!self.has_any(*peer), shared.transport.ticks());
        let mut timing = shared.times_copies.then(|| self.shares[*peer].timing.get_or_insert_default());
        if let Some(timing) = &mut timing
            && timing.choice.choose(status.size) == Way::Stream
        {
            if is_first {
                timing.waiting_since = began;
            }
            *timed_piece = Some(0);
            return false;
        }
        if !shared.transport.fetch(*peer, from, into) {
            return false;
        }
        if let Some(timing) = timing {
            timing.choice.learn(
                Way::Direct,
                status.size,
                into.len(),
                shared.transport.ticks().saturating_sub(began),
            );
        }
        shared.stats.single_copy_bytes += into.len() as u64;
        true
    }

    fn start<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        transfer: Transfer,
    ) {
        let (peer, share) = (transfer.peer, &self.shares[transfer.peer]);
        if outbox.is_closed(peer) {
            transfer.fail(shared);
        } else if share.waiting.is_empty() && self.has_room(share.active) {
            self.admit(shared, outbox, transfer);
        } else {
            shared.stats.request_stalls += 1;
            if share.waiting.is_empty() {
                self.turns.push_back(peer);
            }
            self.waiting.push(&mut self.shares[peer].waiting, transfer);
        }
    }

    fn admit<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        transfer: Transfer,
    ) {
        self.shares[transfer.peer].active += 1;
        let index = self.pool.insert(transfer);
        self.grant(shared, outbox, index as u16);
    }

    fn admit_waiting<T: RemoteMemory, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox) {
        while self.has_room(0) {
            let turn = self.turns.iter().position(|&peer| self.has_room(self.shares[peer].active));
            let Some(peer) = turn.and_then(|turn| self.turns.remove(turn)) else { return };
            let waiting = &mut self.shares[peer].waiting;
            let transfer = self.waiting.pop(waiting).expect("it had a turn");
            if !waiting.is_empty() {
                self.turns.push_back(peer);
            }
            self.admit(shared, outbox, transfer);
        }
    }

    fn grant<T: RemoteMemory, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox, index: u16) {
        let Transfer { peer, id, receive, is_sender_contiguous, granted, region, is_pushed, .. } =
            &mut self.pool[index.into()];
        *region = is_sender_contiguous.then(|| shared.transport.expose(*peer, &receive.buffer)).flatten();
        *granted = region.as_ref().map_or(receive.buffer.len(), |region| region.len).min(if *is_pushed {
            MAX_PUSH
        } else {
            MAX_GRANT
        });
        let place = receive.buffer.address().filter(|_| *is_pushed);
        let start = region.as_ref().map(|it| it.start);
        if let Some(Remote { keys, .. }) = start.filter(|it| it.keys != Keys::first(it.keys.0[0])) {
            outbox.reply(*peer, Frame::Keys { id: *id, keys });
        }
        let remote = place.map(|it| (it as u64, 0)).or(start.map(|it| (it.address, it.keys.0[0])));
        let is_last = *granted == receive.buffer.len();
        outbox.reply(*peer, Frame::Grant { id: *id, transfer: index, len: *granted as u32, is_last, remote });
    }

    /// The sender streams these bytes, as it must if it cannot register its own buffer.
    pub fn expect_data<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        peer: PeerId,
        index: u16,
        size: usize,
    ) -> Result<(), BadFrame> {
        let transfer = self.owned_by(peer, index)?;
        transfer.granted =
            transfer.granted.checked_sub(size).ok_or(BadFrame("more data than was granted"))?;
        transfer.timed_piece = transfer.timed_piece.map(|_| size);
        if let Some(region) = transfer.region.take() {
            shared.transport.unpin(region);
        }
        Ok(())
    }

    /// The granted bytes have been written remotely, or pushed.
    pub fn landed<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        peer: PeerId,
        index: u16,
    ) -> Result<(), BadFrame> {
        let transfer = self.owned_by(peer, index)?;
        match transfer.region.take() {
            Some(region) => shared.transport.unpin(region),
            None if transfer.is_pushed => shared.stats.single_copy_bytes += transfer.granted as u64,
            None => return Err(BadFrame("a write into no region")),
        }
        transfer.receive.buffer.split_off_front(std::mem::take(&mut transfer.granted));
        shared.was_busy = true;
        self.advance(shared, outbox, index);
        Ok(())
    }

    /// Called when all the bytes announced so far are in place.
    pub fn advance<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox, index: u16) {
        let transfer = &self.pool[index.into()];
        if let Some(Timing { choice, waiting_since }) = self.shares[transfer.peer].timing.as_deref_mut() {
            let now = shared.transport.ticks();
            let ticks = now.saturating_sub(std::mem::replace(waiting_since, now));
            if let Some(len) = transfer.timed_piece {
                choice.learn(Way::Stream, transfer.status.size, len, ticks);
            }
        }
        if transfer.receive.buffer.is_empty() {
            let Transfer { peer, receive, status, .. } = self.pool.remove(index.into());
            self.shares[peer].active -= 1;
            shared.events.push_back(Event::Received { request: receive.request, status });
            self.admit_waiting(shared, outbox);
        } else if transfer.granted == 0 {
            self.grant(shared, outbox, index);
        }
    }

    pub fn fail<T: RemoteMemory, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox, peer: PeerId) {
        while let Some(transfer) = self.waiting.pop(&mut self.shares[peer].waiting) {
            transfer.fail(shared);
        }
        self.undecided.extract_if(.., |it| it.peer == peer).for_each(|transfer| transfer.fail(shared));
        self.turns.retain(|&turn| turn != peer);
        for _ in 0..std::mem::take(&mut self.shares[peer].active) {
            let (index, _) = self.pool.iter().find(|(_, it)| it.peer == peer).expect("it was counted");
            self.pool.remove(index).fail(shared);
        }
        self.admit_waiting(shared, outbox);
    }

    /// Returns how many are under way or waiting.
    pub fn audit(&self) -> Result<usize, &'static str> {
        if self.shares.values().map(|share| share.active).sum::<usize>() != self.pool.len() {
            Err("the pool of transfers and its holders disagree")
        } else if self.pool.len() > self.capacity {
            Err("the pool of transfers has grown")
        } else if self.waiting.len() > 0 && self.pool.is_empty() {
            Err("a receive waits for an empty pool of transfers")
        } else {
            Ok(self.pool.len() + self.waiting.len() + self.undecided.len())
        }
    }
}
