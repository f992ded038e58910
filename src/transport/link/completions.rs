//! Polls the wire, and hands each completion to its link.

use super::chunk::{self, BUFFER_LEN};
use super::contact::Stage;
use super::immediate::{Immediate, Notice};
use super::links::{Chore, Links, contact, find};
use super::packet::{self, Header, Kind, position, widen};
use super::receiver::{Arrival, Piece};
use super::wire::{Completion, Parcel, RailId, Wire};
use crate::transport::traits::{MAX_APPEND, PeerId, Repose, Signal, Signals};

/// How many completions a poll takes, how many links it sends for, and how many chunks it takes from rings, which a
/// fast sender could refill for ever.
const QUOTA: usize = 32;
/// How many polls in a row may leave the wire's completions for later, because a ring has something to deliver.
const MAX_HURRIED_POLLS: u32 = 3;

impl<W: Wire> Links<W> {
    #[inline]
    pub fn poll(&mut self, signals: &mut Signals) {
        self.ring_quota = QUOTA;
        let mut has_ring_news = false;
        for &peer in &self.ringed {
            let link = find(&mut self.links, peer);
            if link.receiver.has_next_in_ring() {
                link.signal(peer, signals);
                has_ring_news = true;
            }
        }
        if has_ring_news && self.hurried_polls < MAX_HURRIED_POLLS {
            self.hurried_polls += 1;
            return;
        }
        self.hurried_polls = 0;
        self.take_completions(QUOTA, signals);
        if !(self.chores.is_empty() && self.crowded.is_empty()) {
            self.catch_up(signals);
        }
    }

    #[inline(never)]
    pub(super) fn catch_up(&mut self, signals: &mut Signals) {
        while let Some((peer, chore)) = self.chores.pop_front() {
            self.wake(peer);
            match chore {
                Chore::CloseBundle(cause) => self.close_broken_bundle(peer, &cause, signals),
                Chore::HangUp(cause) => self.hang_up(peer, cause, signals),
                Chore::Meet => self.meet(peer, signals),
                Chore::ReviewBundle => self.review_bundle(peer, signals),
            }
        }
        let (before, stalls) = (self.crowded.len(), self.shared.stats.buffer_stalls);
        for _ in 0..before.min(QUOTA) {
            let Some(peer) = self.crowded.pop_front() else { break };
            if let Some(link) = self.links[peer].as_mut().filter(|it| it.is_crowded) {
                link.is_crowded = false;
                self.post(peer);
            }
        }
        // They were counted when they first had to wait.
        self.shared.stats.buffer_stalls = stalls;
        self.is_easing = before > QUOTA && self.crowded.len() < before;
    }

    #[inline(always)]
    fn take_completions(&mut self, most: usize, signals: &mut Signals) {
        for _ in 0..most {
            let Some(completion) = self.shared.wire.next_completion() else { return };
            self.complete(completion, signals);
        }
    }

    /// Takes every completion that is there now: one for each request, and each receive buffer, at most.
    pub fn drain_completions(&mut self, signals: &mut Signals) {
        self.shared.wire.look_again();
        self.take_completions(self.shared.limits.budget + 4 * usize::from(u16::MAX), signals);
    }

    #[inline(never)]
    fn complete(&mut self, completion: Completion, signals: &mut Signals) {
        let (peer, outcome) = match completion {
            Completion::Done(peer, rail, id) => {
                let link = find(&mut self.links, peer);
                if let Some(bundle) = &mut link.bundle {
                    bundle.retire((peer, rail, id), &mut link.sender, &mut self.shared, signals);
                }
                return;
            }
            Completion::Received(peer, parcel, len) => {
                let kept = self.keep_chunk(peer, parcel, len, signals);
                if kept != Ok(true) {
                    self.shared.wire.recycle(parcel);
                }
                (peer, kept.map(drop))
            }
            Completion::Packet(parcel, len) => return self.take_packet(parcel, len, signals),
            Completion::Immediate(peer, rail, word) => (peer, self.take_immediate(peer, rail, word, signals)),
            Completion::Failed(peer, cause) => return self.break_bundle(peer, cause),
            Completion::Rail(rail, fault) => return self.note_rail(rail, fault),
            Completion::Closed(requests) => return self.shared.budget += requests,
        };
        if let Err(what) = outcome {
            self.reject(peer, what, signals);
        }
    }

    #[inline]
    fn take_credit(&mut self, peer: PeerId, credit: u32) -> Result<(), &'static str> {
        let link = find(&mut self.links, peer);
        link.sender.replenish(credit, &mut self.shared)?;
        if !link.notes.is_empty() {
            self.crowd(peer);
        }
        Ok(())
    }

    fn take_immediate(
        &mut self,
        peer: PeerId,
        rail: RailId,
        word: u32,
        signals: &mut Signals,
    ) -> Result<(), &'static str> {
        let link = find(&mut self.links, peer);
        let immediate =
            Immediate::decode(word, link.sender.kept().start as u32).ok_or("an unknown notice")?;
        match (immediate, &mut link.bundle) {
            (Immediate::Credit(credit), _) => self.take_credit(peer, credit)?,
            (_, None) => {}
            (Immediate::Notice(Notice::Resume), Some(bundle)) => bundle.pause_ring(false),
            (Immediate::Notice(Notice::Pause), Some(bundle)) => {
                bundle.pause_ring(true);
                bundle.notify(Notice::Paused);
                self.crowd(peer);
            }
            (Immediate::Notice(Notice::Paused), Some(_)) => link.receiver.ring_paused()?,
            (Immediate::Mark { transfer, stripes }, Some(bundle)) => {
                let far = bundle.strands().find(|it| it.near == rail).ok_or("a write over no channel")?.far;
                let has_landed = bundle.landings.count(far, transfer, stripes) && link.is_open;
                link.weight += (self.shared.tuning.stripe / BUFFER_LEN) as u64;
                signals.extend(has_landed.then_some(Signal::Landed { peer, transfer }));
            }
        }
        Ok(())
    }

    /// Says whether the buffer has been kept.
    #[inline]
    fn keep_chunk(
        &mut self,
        peer: PeerId,
        parcel: Parcel,
        len: usize,
        signals: &mut Signals,
    ) -> Result<bool, &'static str> {
        let header = self
            .shared
            .wire
            .received(parcel)
            .get(..len)
            .and_then(chunk::Header::of)
            .ok_or("a malformed chunk")?;
        self.take_credit(peer, header.credit)?;
        let near = find(&mut self.links, peer).receiver.consumed();
        let number = near.wrapping_add_signed((header.number.wrapping_sub(near as u16) as i16).into());
        let piece = Piece {
            start: position(number, 0),
            ends_chunk: true,
            is_note: header.is_note,
            parcel: Some(parcel),
            from: chunk::HEADER_LEN as u16,
            len: header.len as u16,
        };
        Ok(self.keep(peer, piece, true, signals)? == Arrival::Kept)
    }

    #[inline(always)]
    fn keep(
        &mut self,
        peer: PeerId,
        piece: Piece,
        is_from_channel: bool,
        signals: &mut Signals,
    ) -> Result<Arrival, &'static str> {
        let link = find(&mut self.links, peer);
        if !link.is_open {
            if contact(&mut self.contacts, peer).stage == Stage::Lost {
                return Ok(Arrival::Repeated);
            }
            self.chores.push_back((peer, Chore::Meet));
        }
        let arrival = link.receiver.arrive(piece, is_from_channel, self.shared.tuning.credits)?;
        if arrival == Arrival::Kept {
            link.signal(peer, signals);
        }
        Ok(arrival)
    }

    fn take_packet(&mut self, parcel: Parcel, len: usize, signals: &mut Signals) {
        let header = self.shared.wire.received(parcel).get(..len).and_then(Header::decode);
        let is_kept = match header.map(|header| (header, self.named(header.to))) {
            Some((header @ Header { kind: Kind::Hello, .. }, _)) => {
                self.hear_hello(&header, parcel, len, signals);
                false
            }
            Some((header, Some(peer))) => {
                self.hear(peer, &header, parcel, len, signals).unwrap_or_else(|what| {
                    self.reject(peer, what, signals);
                    false
                })
            }
            _ => false,
        };
        if !is_kept {
            self.shared.wire.recycle(parcel);
        }
    }

    /// Takes a packet that bears a link's name. Says whether its buffer has been kept.
    fn hear(
        &mut self,
        peer: PeerId,
        header: &Header,
        parcel: Parcel,
        len: usize,
        signals: &mut Signals,
    ) -> Result<bool, &'static str> {
        self.wake(peer).is_pinged = false;
        let contact = contact(&mut self.contacts, peer);
        contact.was_heard = true;
        let (stage, site) = (contact.stage, contact.place.site);
        if self.sites[site].card.rails.len() > header.rails_up.count_ones() as usize
            && stage != Stage::Calling
        {
            let routes = self.sites[site].select(|route| header.rails_up >> route.far & 1 == 0);
            self.fail_routes(site, routes);
        }
        match (header.kind, stage) {
            (Kind::Ringing | Kind::Welcome, Stage::Calling) => {
                self.hear_callee(peer, header.kind, parcel, len)
            }
            (_, Stage::Calling | Stage::Lost) | (Kind::Hello | Kind::Ringing | Kind::Welcome, _) => {}
            (Kind::Stream, _) => {
                return self.hear_stream(peer, header, parcel, len - packet::HEADER_LEN, signals);
            }
            (Kind::Ping, _) => self.answer_ping(peer, header, parcel, len),
            (Kind::Pong, _) => self.hear_pong(peer, header, parcel, len),
            (Kind::Bye, _) => self.chores.push_back((peer, Chore::HangUp("it closed the connection".into()))),
        }
        Ok(false)
    }

    #[inline]
    fn hear_stream(
        &mut self,
        peer: PeerId,
        header: &Header,
        parcel: Parcel,
        len: usize,
        signals: &mut Signals,
    ) -> Result<bool, &'static str> {
        let link = find(&mut self.links, peer);
        link.sender.replenish(header.consumed, &mut self.shared)?;
        link.flight.hear(header, &link.sender)?;
        if usize::from(header.offset) + len > MAX_APPEND {
            return Err("a packet that does not fit its chunk");
        }
        let piece = Piece {
            start: position(widen(header.number, link.receiver.consumed()), header.offset.into()),
            ends_chunk: header.ends_chunk,
            is_note: header.is_note,
            parcel: Some(parcel),
            from: packet::HEADER_LEN as u16,
            len: len as u16,
        };
        let arrival = (len > 0).then(|| self.keep(peer, piece, false, signals)).transpose()?;
        let link = find(&mut self.links, peer);
        link.debt.has_arrivals |= arrival.is_some();
        link.debt.is_due |= header.asks || arrival.is_some_and(|it| it != Arrival::Kept);
        if arrival == Some(Arrival::Early) {
            link.debt.gap = Some(header.round);
        }
        if link.has_work() {
            self.crowd(peer);
        }
        self.schedule(peer, self.shared.now);
        Ok(arrival == Some(Arrival::Kept))
    }

    /// Has whatever comes next end in a completion, and that wake this process.
    pub fn prepare_to_sleep(&mut self, signals: &mut Signals) -> Repose {
        let mut repose = if self.is_alert() { Repose::Light } else { Repose::Deep };
        for index in 0..self.ringed.len() {
            let peer = self.ringed[index];
            let link = find(&mut self.links, peer);
            if link.is_open && link.receiver.has_next_in_ring() {
                return Repose::None;
            }
            // A closed bundle's ring is written no more.
            let Some(bundle) = link.bundle.as_mut().filter(|_| link.failure.is_none()) else { continue };
            let must_tell = link.receiver.pause_ring();
            if link.receiver.is_ring_used() {
                repose = Repose::Light;
            }
            if must_tell {
                bundle.notify(Notice::Pause);
                self.post(peer);
            }
        }
        self.shared.wire.arm();
        let completion = self.shared.wire.next_completion();
        let has_news = completion.map(|it| self.complete(it, signals)).is_some() || !self.chores.is_empty();
        if !has_news && !self.crowded.is_empty() {
            self.catch_up(signals);
        }
        match () {
            () if has_news || self.has_news() => Repose::None,
            () if self.crowded.is_empty() => repose,
            () if self.is_easing => Repose::None,
            () => Repose::Light,
        }
    }
}
