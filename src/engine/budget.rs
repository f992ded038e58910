//! Bounds the memory of unexpected messages.
//!
//! The awaited message may be next in any stream, so reading never stops. Instead, a peer that adds to a full budget
//! is *throttled*: it offers what it would have sent unasked. Such a *held* message keeps its place in the queue, and
//! its payload stays with its sender until it is matched, or *recalled* because there is room again.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::frame::{BadFrame, Frame};
use super::host::{Event, Host, Status};
use super::matching::{Body, Message, Offer, Receive};
use super::outbox::Outbox;
use super::shared::Shared;
use super::traffic::ENTRY_COST;
use crate::stats::Stats;
use crate::transport::PeerId;

/// How long a rank waits, with nothing of a throttled peer's received, before the budget is doubled.
const PATIENCE: Duration = Duration::from_secs(1);
/// A larger budget waits in proportion, so that a long but healthy wait does not eat the node's memory at once.
const PATIENT_BYTES: usize = 64 << 20;
/// A held message that others keep passing waits this many times as long.
const STARVATION: u32 = 30;
/// A rank that computes is likely to come back and receive, so it waits this many times as long.
const AWAY_PATIENCE: u32 = 4;
const MIN_RAISED_LIMIT: usize = 1 << 20;
/// A rank that computes raises its budget only up to what a socket would have buffered for it.
const SOCKET_ROOM: usize = 8 << 20;
const MIN_TURNOVER: usize = 2 << 20;
/// Enough to report that there is no more.
const SPARE_BYTES: usize = 64 << 10;

struct Held {
    peer: PeerId,
    id: u32,
    offer: Offer,
    step: Step,
}

enum Step {
    Offered,
    Recalled,
    /// Matched while its payload is on its way.
    Wanted(Receive, Status),
    /// Cancelled or revoked while its payload is on its way.
    Unwanted,
    Arrived(Box<[u8]>),
}

pub struct Budget {
    limit: usize,
    throttled: FxHashSet<PeerId>,
    /// By ticket, which counts them as they come.
    held: FxHashMap<u64, Held>,
    /// The tickets that have yet to be recalled are among these.
    waiting: std::ops::Range<u64>,
    /// How long the rank has waited since it took a throttled peer's message, and since the oldest ticket changed.
    stalled_for: Duration,
    starved_for: Duration,
    spare: Vec<u8>,
    /// From a throttle until the queues are empty, the bytes that are freed are counted.
    has_overflowed: bool,
    turnover: usize,
}

fn used(stats: &Stats) -> usize {
    stats.unexpected_bytes as usize
}

fn charge(stats: &mut Stats, size: usize) {
    stats.unexpected_bytes += (size + ENTRY_COST) as u64;
    stats.unexpected_bytes_peak = stats.unexpected_bytes_peak.max(stats.unexpected_bytes);
}

fn refund(stats: &mut Stats, size: usize) {
    stats.unexpected_bytes -= (size + ENTRY_COST) as u64;
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (throttled, held, stalled_for, starved_for) = Default::default();
        let spare = Vec::with_capacity(SPARE_BYTES);
        Self {
            limit,
            throttled,
            held,
            waiting: 0..0,
            stalled_for,
            starved_for,
            spare,
            has_overflowed: false,
            turnover: 0,
        }
    }

    /// Whether a sender waits for room.
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[inline]
    pub fn needs_minding(&self) -> bool {
        self.is_holding() || self.turnover >= MIN_TURNOVER
    }

    /// Whether much of a full budget has been freed. It says so once.
    pub fn has_turned_over(&mut self) -> bool {
        self.turnover >= MIN_TURNOVER && std::mem::take(&mut self.turnover) > 0
    }

    /// Counts a message that is about to wait for its receive.
    #[inline]
    pub fn admit(&mut self, stats: &mut Stats, outbox: &mut Outbox, message: &mut Message) {
        let Message { peer, id, .. } = *message;
        match message.body {
            Body::Inline { .. } | Body::Heap { .. } => {
                charge(stats, message.body.size());
                if used(stats) > self.limit && peer != PeerId::OWN && self.throttled.insert(peer) {
                    self.has_overflowed = true;
                    outbox.reply(peer, Frame::Throttle(true));
                }
            }
            Body::Offered(offer @ Offer { is_held: true, size, .. }) => {
                message.body = Body::Held { size, ticket: self.waiting.end };
                self.held.insert(self.waiting.end, Held { peer, id, offer, step: Step::Offered });
                self.waiting.end += 1;
                self.relieve(stats, outbox);
            }
            _ => {}
        }
    }

    /// For a message that has left the queues. A held one becomes what it is by now, and stays held only if its
    /// payload is on its way: see [`Self::want`].
    #[inline]
    pub fn release(&mut self, stats: &mut Stats, outbox: &mut Outbox, message: &mut Message) {
        if let Body::Held { ticket, .. } = message.body {
            self.unhold(ticket, &mut message.body);
        }
        if let Body::Inline { .. } | Body::Heap { .. } = message.body {
            refund(stats, message.body.size());
            if self.has_overflowed {
                self.turnover += message.body.size() + ENTRY_COST;
                self.has_overflowed = used(stats) > 0 || !self.throttled.is_empty();
            }
        }
        if self.is_holding() || !self.throttled.is_empty() {
            if self.throttled.contains(&message.peer) {
                self.stalled_for = Duration::ZERO;
            }
            self.relieve(stats, outbox);
        }
    }

    fn unhold(&mut self, ticket: u64, body: &mut Body) {
        let held = self.held.remove(&ticket).expect("a held message has an entry");
        match held.step {
            Step::Offered => *body = Body::Offered(held.offer),
            Step::Arrived(bytes) => *body = Body::Heap { bytes, is_sync: false },
            _ => drop(self.held.insert(ticket, Held { step: Step::Unwanted, ..held })),
        }
    }

    /// Has a receive wait for a payload that is on its way.
    pub fn want(&mut self, ticket: u64, receive: Receive, status: Status) {
        self.held.get_mut(&ticket).expect("it has been recalled").step = Step::Wanted(receive, status);
    }

    /// Waiting for half the budget spares a frame or two for each message.
    fn relieve(&mut self, stats: &mut Stats, outbox: &mut Outbox) {
        if used(stats) <= self.limit / 2 {
            self.open_up(stats, outbox);
        }
    }

    /// Recalls all that fits, and lifts every throttle if that was everything.
    fn open_up(&mut self, stats: &mut Stats, outbox: &mut Outbox) {
        while let Some(size) = self.oldest(outbox) {
            if used(stats) + size + ENTRY_COST > self.limit {
                return;
            }
            let ticket = self.waiting.start;
            let held = self.held.get_mut(&ticket).expect("it is the oldest");
            held.step = Step::Recalled;
            charge(stats, size);
            outbox.reply(held.peer, Frame::Recall { id: held.id, ticket });
        }
        self.stalled_for = Duration::ZERO;
        self.throttled.drain().for_each(|peer| outbox.reply(peer, Frame::Throttle(false)));
    }

    /// Steps to the oldest message that can be recalled, and gives its size.
    fn oldest(&mut self, outbox: &Outbox) -> Option<usize> {
        while self.is_holding() {
            match self.held.get(&self.waiting.start) {
                Some(Held { step: Step::Offered, peer, offer, .. }) if !outbox.is_closed(*peer) => {
                    return Some(offer.size);
                }
                _ => (self.waiting.start, self.starved_for) = (self.waiting.start + 1, Duration::ZERO),
            }
        }
        None
    }

    /// Counts time in which senders were held back. A program that relies on buffering would wait for ever, so in
    /// the end there is room for them. Returns the new limit if that took one.
    pub fn wait(
        &mut self,
        stats: &mut Stats,
        outbox: &mut Outbox,
        time: Duration,
        is_away: bool,
    ) -> Option<usize> {
        let size = self.oldest(outbox).filter(|_| !is_away || self.limit < SOCKET_ROOM)?;
        let patience = PATIENCE.mul_f64((self.limit as f64 / PATIENT_BYTES as f64).max(1.0));
        let time = if is_away { time / AWAY_PATIENCE } else { time };
        (self.stalled_for, self.starved_for) = (self.stalled_for + time, self.starved_for + time);
        if self.stalled_for < patience && self.starved_for < patience * STARVATION {
            return None;
        }
        let needed = used(stats) + size + ENTRY_COST;
        let raised =
            (needed > self.limit).then(|| (2 * self.limit).max(needed).next_multiple_of(MIN_RAISED_LIMIT));
        (self.limit, self.stalled_for) = (raised.unwrap_or(self.limit), Duration::ZERO);
        self.open_up(stats, outbox);
        raised
    }

    /// Checks the header of a recalled payload.
    pub fn expect(&self, peer: PeerId, ticket: u64, size: usize) -> Result<(), BadFrame> {
        let held = self.held.get(&ticket).filter(|it| it.is_coming_from(peer) && it.offer.size == size);
        held.map(drop).ok_or(BadFrame("a payload that nobody recalled"))
    }

    pub fn arrived<T, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        ticket: u64,
        bytes: Box<[u8]>,
    ) {
        let held = self.held.remove(&ticket).expect("it was expected");
        match held.step {
            Step::Recalled => {
                return drop(self.held.insert(ticket, Held { step: Step::Arrived(bytes), ..held }));
            }
            Step::Wanted(mut receive, status) => {
                receive.fill(&mut shared.host, &bytes);
                shared.events.push_back(Event::Received { request: receive.request, status });
            }
            _ => {}
        }
        refund(&mut shared.stats, bytes.len());
        self.relieve(&mut shared.stats, outbox);
    }

    pub fn expects_any(&self, peer: PeerId) -> bool {
        self.held.values().any(|held| held.is_coming_from(peer))
    }

    /// For a peer whose lane has closed. What it had yet to send fails when it is matched, as any offer does.
    pub fn fail<T, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox, peer: PeerId) {
        self.throttled.remove(&peer);
        self.held.retain(|_, held| {
            if !held.is_coming_from(peer) {
                return true;
            }
            refund(&mut shared.stats, held.offer.size);
            let step = std::mem::replace(&mut held.step, Step::Offered);
            if let Step::Wanted(Receive { request, .. }, Status { source, .. }) = step {
                shared.events.push_back(Event::ReceiveFailed { request, source });
            }
            matches!(step, Step::Recalled)
        });
        self.relieve(&mut shared.stats, outbox);
    }

    /// For when memory has run out.
    pub fn free_spare(&mut self) {
        self.spare = Vec::new();
    }

    /// How many payloads are on their way.
    pub fn unfinished(&self) -> usize {
        self.held.values().filter(|held| held.is_coming_from(held.peer)).count()
    }
}

impl Held {
    fn is_coming_from(&self, peer: PeerId) -> bool {
        self.peer == peer && !matches!(self.step, Step::Offered | Step::Arrived(_))
    }
}
