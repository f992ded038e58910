//! The receiver's side of a rendezvous, and the fixed pool of requests that it runs on.
//!
//! Only a matched message takes a slot, and it needs nothing else that is limited in order to finish. So an
//! empty pool delays a receive, and can never deadlock it.

use std::collections::VecDeque;

use slab::Slab;

use super::fifo::Store;
use super::frame::{BadFrame, Frame};
use super::matching::Receive;
use super::{Engine, Event, Host, Status};
use crate::memory::Lease;
use crate::transport::{PeerId, Transport};

const MAX_GRANT: usize = 1 << 30;

struct Transfer {
    peer: PeerId,
    id: u32,
    /// Its buffer is cut down to the bytes that are still to come.
    receive: Receive,
    status: Status,
    is_sender_contiguous: bool,
    /// Bytes granted and not yet announced.
    granted: usize,
    /// Set while the sender may write them remotely.
    lease: Option<Lease>,
}

pub struct Transfers {
    pool: Slab<Transfer>,
    capacity: usize,
    waiting: Store<Transfer>,
    /// The peers that have a receive waiting, in turn.
    turns: VecDeque<PeerId>,
}

impl Transfers {
    pub fn new(capacity: usize) -> Self {
        Self {
            pool: Slab::with_capacity(capacity),
            capacity,
            waiting: Store::default(),
            turns: VecDeque::new(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn active(&self) -> usize {
        self.pool.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn receive(&mut self, slot: u16) -> &mut Receive {
        &mut self.pool[slot.into()].receive
    }

    /// The last quarter is for peers that hold no slot, so that a few sleeping senders cannot hold them all.
    fn has_room(&self, slots_held: usize) -> bool {
        self.pool.len() + if slots_held > 0 { self.capacity / 4 } else { 0 } < self.capacity
    }

    fn owned_by(&mut self, peer: PeerId, slot: u16) -> Result<&mut Transfer, BadFrame> {
        self.pool
            .get_mut(slot.into())
            .filter(|it| it.peer == peer)
            .ok_or(BadFrame("data that nobody asked it for"))
    }
}

impl<T: Transport, H: Host> Engine<T, H> {
    pub(super) fn start_transfer(
        &mut self,
        from: PeerId,
        id: u32,
        mut receive: Receive,
        status: Status,
        is_sender_contiguous: bool,
    ) {
        receive.buffer.truncate(status.size);
        let transfer =
            Transfer { peer: from, id, receive, status, is_sender_contiguous, granted: 0, lease: None };
        let peer = &mut self.peers[from.index()];
        if peer.is_over() {
            self.fail_transfer(transfer);
        } else if peer.waiting.is_empty() && self.transfers.has_room(peer.transfers) {
            self.admit(transfer);
        } else {
            self.stats.request_stalls += 1;
            if peer.waiting.is_empty() {
                self.transfers.turns.push_back(from);
            }
            self.transfers.waiting.push(&mut peer.waiting, transfer);
        }
    }

    fn admit(&mut self, transfer: Transfer) {
        self.peers[transfer.peer.index()].transfers += 1;
        let slot = self.transfers.pool.insert(transfer);
        self.grant(slot as u16);
    }

    fn admit_waiting(&mut self) {
        while self.transfers.has_room(0) {
            let may_go = |id: &PeerId| self.transfers.has_room(self.peers[id.index()].transfers);
            let turn = self.transfers.turns.iter().position(may_go);
            let Some(id) = turn.and_then(|turn| self.transfers.turns.remove(turn)) else { return };
            let waiting = &mut self.peers[id.index()].waiting;
            let transfer = self.transfers.waiting.pop(waiting).expect("it had a turn");
            if !waiting.is_empty() {
                self.transfers.turns.push_back(id);
            }
            self.admit(transfer);
        }
    }

    fn grant(&mut self, slot: u16) {
        let transfer = &mut self.transfers.pool[slot.into()];
        let (peer, buffer) = (transfer.peer, &transfer.receive.buffer);
        let window = transfer.is_sender_contiguous.then(|| self.transport.expose(peer, buffer)).flatten();
        let len = window.map_or(buffer.len(), |window| window.len).min(MAX_GRANT);
        (transfer.granted, transfer.lease) = (len, window.map(|window| window.lease));
        let (id, is_last, remote) = (transfer.id, len == buffer.len(), window.map(|window| window.remote));
        self.reply(peer, Frame::Grant { id, slot, len: len as u32, is_last, remote });
    }

    /// The sender streams these bytes, as it must if it cannot register its own buffer.
    pub(super) fn expect_data(&mut self, peer: PeerId, slot: u16, size: usize) -> Result<(), BadFrame> {
        let transfer = self.transfers.owned_by(peer, slot)?;
        transfer.granted =
            transfer.granted.checked_sub(size).ok_or(BadFrame("more data than was granted"))?;
        if let Some(lease) = transfer.lease.take() {
            self.transport.conceal(lease);
        }
        Ok(())
    }

    pub(super) fn landed(&mut self, peer: PeerId, slot: u16) -> Result<(), BadFrame> {
        let transfer = self.transfers.owned_by(peer, slot)?;
        self.transport.conceal(transfer.lease.take().ok_or(BadFrame("a write into no window"))?);
        transfer.receive.buffer.split_off_front(std::mem::take(&mut transfer.granted));
        self.was_busy = true;
        self.advance_transfer(slot);
        Ok(())
    }

    /// Called when all the bytes announced so far are in place.
    pub(super) fn advance_transfer(&mut self, slot: u16) {
        let transfer = &self.transfers.pool[slot.into()];
        if transfer.receive.buffer.is_empty() {
            let Transfer { peer, receive, status, .. } = self.transfers.pool.remove(slot.into());
            self.peers[peer.index()].transfers -= 1;
            self.events.push_back(Event::Received { request: receive.request, status });
            self.admit_waiting();
        } else if transfer.granted == 0 {
            self.grant(slot);
        }
    }

    pub(super) fn fail_transfers(&mut self, id: PeerId) {
        while let Some(transfer) = self.transfers.waiting.pop(&mut self.peers[id.index()].waiting) {
            self.fail_transfer(transfer);
        }
        self.transfers.turns.retain(|&turn| turn != id);
        for _ in 0..std::mem::take(&mut self.peers[id.index()].transfers) {
            let (slot, _) = self.transfers.pool.iter().find(|(_, it)| it.peer == id).expect("it was counted");
            let transfer = self.transfers.pool.remove(slot);
            self.fail_transfer(transfer);
        }
        self.admit_waiting();
    }

    fn fail_transfer(&mut self, Transfer { receive, status, lease, .. }: Transfer) {
        if let Some(lease) = lease {
            self.transport.conceal(lease);
        }
        self.events.push_back(Event::ReceiveFailed { request: receive.request, source: status.source });
    }
}
