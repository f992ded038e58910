//! One link, while anything is under way on it.

use std::collections::VecDeque;
use std::time::Duration;

use super::bundle::{Bundle, Phase};
use super::chunk::{CELL_LEN, HEADER_LEN};
use super::contact::Contact;
use super::credit::Credit;
use super::flight::Flight;
use super::inquiry::Inquiry;
use super::jobs::Jobs;
use super::note::Note;
use super::packet::{Header, split};
use super::receiver::Receiver;
use super::sender::Sender;
use super::shared::{Path, SharedWire};
use super::wire::{Body, Wire};
use crate::transport::traits::{Caller, PeerId, Signal, Signals};

/// A call of ours that has not been answered.
pub struct Call {
    pub caller: Caller,
    /// What the callee has asked to hear back, which shows that this is no stale packet.
    pub proof: Option<u64>,
    pub has_rung: bool,
    pub tries: u8,
    pub due: Duration,
    /// When to call its listener as well.
    pub socket_at: Option<Duration>,
}

/// What the next packet must tell the peer.
#[derive(Default)]
pub struct Debt {
    pub has_arrivals: bool,
    pub gap: Option<u8>,
    /// Send one even if it has no bytes to carry.
    pub is_due: bool,
    pub asks: bool,
}

pub struct Link<W: Wire> {
    /// Its channels drop first, and then the ring that they could write.
    pub bundle: Option<Box<Bundle<W::Channel>>>,
    pub sender: Sender,
    pub receiver: Receiver<W::RingMemory>,
    pub credit: Credit,
    pub flight: Flight,
    pub debt: Debt,
    /// Those that wait for credit.
    pub notes: VecDeque<Note>,
    /// The jobs of a bundle that has closed here, until the peer says what has come of them.
    pub closing: Option<Box<Jobs>>,
    pub call: Option<Box<Call>>,
    pub inquiry: Option<Box<Inquiry>>,
    /// Set when the peer has gone, and reported once all that arrived before has been read.
    pub failure: Option<Box<str>>,

    pub is_open: bool,
    pub is_crowded: bool,
    pub is_signalled: bool,
    pub has_socket: bool,
    /// Both ends had room for a bundle when they met, and the leader has yet to invite or pass.
    pub awaits_leader: bool,
    /// One has closed that the peer should have again.
    pub is_due_a_bundle: bool,
    pub is_leaving_ring: bool,
    /// A sweep has found it quiet, and wants any packet from it.
    pub is_pinged: bool,
    /// Its peer has stalled, perhaps because our packets do not get there.
    pub is_doubted: bool,

    /// When its timers are next looked at, and when it may next invite, inquire, and ping the routes that are not in use.
    pub due: Duration,
    pub invite_at: Duration,
    pub inquire_at: Duration,
    pub explore_at: Duration,
    /// The chunks of both streams that have been scored or were only notes, and what its writes and reads are worth since.
    pub scored: u64,
    pub weight: u64,
}

impl<W: Wire> Default for Link<W> {
    fn default() -> Self {
        let (bundle, sender, receiver, credit, flight, debt, notes, closing, call, inquiry, failure) =
            Default::default();
        let (
            is_open,
            is_crowded,
            is_signalled,
            has_socket,
            awaits_leader,
            is_due_a_bundle,
            is_leaving_ring,
            is_pinged,
        ) = Default::default();
        let (invite_at, inquire_at, explore_at, scored, weight) = Default::default();
        Self {
            bundle,
            sender,
            receiver,
            credit,
            flight,
            debt,
            notes,
            closing,
            call,
            inquiry,
            failure,
            is_open,
            is_crowded,
            is_signalled,
            has_socket,
            awaits_leader,
            is_due_a_bundle,
            is_leaving_ring,
            is_pinged,
            is_doubted: false,
            due: Duration::MAX,
            invite_at,
            inquire_at,
            explore_at,
            scored,
            weight,
        }
    }
}

impl<W: Wire> Link<W> {
    /// For a new link, or one that was idle.
    pub fn resume(&mut self, contact: &Contact) {
        self.sender.restart(contact.sent, contact.credits);
        self.flight.restart(contact.sent, contact.window);
        self.receiver.restart(contact.received);
        self.credit = Credit::new(self.receiver.consumed());
        (self.scored, self.due) = (self.chunks(), Duration::MAX);
    }

    pub fn chunks(&self) -> u64 {
        self.sender.kept().end + self.receiver.consumed()
    }

    /// Whether its contact could stand for it.
    pub fn is_idle(&self, now: Duration) -> bool {
        let has_parts = self.bundle.is_some() || self.closing.is_some() || self.inquiry.is_some();
        let has_bytes = !self.sender.is_empty() || self.receiver.has_buffered() || !self.notes.is_empty();
        let is_awaited =
            self.is_crowded || self.is_signalled || self.is_pinged || self.is_doubted || self.is_due_a_bundle;
        let is_sound = self.is_open && self.failure.is_none() && !self.has_socket && now >= self.invite_at;
        is_sound && !(has_parts || has_bytes || is_awaited || self.debt.is_due || self.credit.is_owed())
    }

    pub fn is_settled(&self) -> bool {
        if let Some(call) = &self.call {
            return call.due == Duration::MAX;
        }
        let is_sent = match &self.bundle {
            Some(bundle) => bundle.phase == Phase::Open && !bundle.strands().any(|it| it.has_holds()),
            None => self.sender.kept().is_empty(),
        };
        self.is_open && is_sent && self.closing.is_none() && self.notes.is_empty() && !self.has_work()
    }

    #[inline]
    pub fn signal(&mut self, peer: PeerId, signals: &mut Signals) {
        if self.is_open && !std::mem::replace(&mut self.is_signalled, true) {
            signals.push_back(Signal::Readable(peer));
        }
    }

    #[inline(always)]
    pub fn open_bundle(&mut self) -> Option<&mut Bundle<W::Channel>> {
        self.bundle.as_deref_mut().filter(|bundle| bundle.phase == Phase::Open)
    }

    #[inline(always)]
    pub fn has_open_bundle(&self) -> bool {
        self.bundle.as_ref().is_some_and(|bundle| bundle.phase == Phase::Open)
    }

    /// Whether a post would find work, given room on the wire.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        let has_stream = match &self.bundle {
            Some(bundle) if bundle.phase == Phase::Open => bundle.has_unposted(&self.sender, &self.credit),
            _ => self.credit.is_owed() || self.flight.can_send(&self.sender),
        };
        has_stream || self.debt.is_due || (!self.notes.is_empty() && self.sender.may_add())
    }

    /// Puts in the stream the notes that there is credit for.
    pub fn add_notes(&mut self, shared: &mut SharedWire<W>) {
        while self.sender.may_add()
            && let Some(note) = self.notes.pop_front()
        {
            let mut cell = shared.take_spare(CELL_LEN);
            let len = postcard::to_slice(&note, &mut cell[HEADER_LEN..]).expect("a note fits a cell").len();
            self.sender.add(cell, HEADER_LEN + len, true);
            self.scored += 1;
        }
    }

    /// Sends what must go as packets: the stream, unless a bundle has it, and what is owed.
    #[inline]
    pub fn send_packets(&mut self, contact: &Contact, path: Path, shared: &mut SharedWire<W>) {
        let (consumed, (number, offset)) = (self.receiver.consumed(), split(self.receiver.frontier()));
        let header = Header {
            to: contact.theirs,
            consumed: consumed as u32,
            arrived: ((number - consumed) as u16, offset as u16),
            gap: self.debt.gap,
            asks: self.debt.asks,
            ..Header::default()
        };
        let is_ours = !self.has_open_bundle();
        let is_due = self.debt.is_due || (is_ours && self.credit.is_owed());
        if (is_ours && self.flight.send(&mut self.sender, shared, path, header))
            || (is_due && shared.send(path, header, Body::Bytes(&[])))
        {
            // A peer whose stream is on a bundle does not ask again for credit that is lost.
            if is_ours {
                self.credit.announce();
            }
            self.debt = Debt::default();
        }
    }

    /// Closes its channels, and gives back every buffer.
    pub fn discard(&mut self, shared: &mut SharedWire<W>) {
        let open = self.bundle.take().map(|bundle| bundle.close(&mut self.sender, shared));
        for jobs in open.into_iter().chain(self.closing.take().map(|jobs| *jobs)) {
            jobs.discard(&mut self.sender, shared);
        }
        self.sender.discard(shared);
        self.receiver.drop_ring(false);
        self.receiver.discard().for_each(|parcel| shared.wire.recycle(parcel));
    }
}
