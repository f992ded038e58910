//! Gives the busiest peers bundles and rings, and takes them back.

use std::time::Duration;

use super::bundle::{Bundle, Phase};
use super::immediate::Notice;
use super::links::{Links, News, contact, find};
use super::note::{Marks, Note, Proposal};
use super::ring::{self, RemoteRing, Ring};
use super::site::Standing;
use super::strand::Strand;
use super::wire::{ChannelAddress, Wire};
use crate::card::{MAX_RAILS, MIN_MTU};
use crate::transport::traits::{PeerId, Signals};

/// A peer loses its place only to one that is twice as busy, after this long; and places change hands no faster than this.
const TENURE: Duration = Duration::from_secs(1);
const EVICTION_INTERVAL: Duration = Duration::from_millis(100);
/// Before the next invitation.
const AFTER_REFUSAL: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

impl<W: Wire> Links<W> {
    pub(super) fn has_room(&self) -> bool {
        self.bundled.len() < self.shared.tuning.bundles
    }

    fn score(&self, peer: PeerId) -> u32 {
        self.contacts[peer].as_ref().map_or(0, |it| it.score.at(self.shared.now))
    }

    fn say(&mut self, peer: PeerId, note: Note) {
        let link = find(&mut self.links, peer);
        link.sender.seal();
        link.notes.push_back(note);
        self.post(peer);
    }

    /// The one among `holders` that should give its place up to this peer.
    fn weakest(&self, peer: PeerId, holders: &[PeerId]) -> Option<PeerId> {
        let now = self.shared.now;
        let may_lose = |&&holder: &&PeerId| {
            let link = self.links[holder].as_ref().filter(|it| it.failure.is_none());
            link.and_then(|it| it.bundle.as_ref())
                .is_some_and(|it| it.phase == Phase::Open && now >= it.since + TENURE)
        };
        let holders = if now >= self.last_eviction + EVICTION_INTERVAL { holders } else { &[] };
        let weakest = holders.iter().filter(may_lose).copied().min_by_key(|&holder| self.score(holder));
        weakest.filter(|&holder| self.score(holder) < self.score(peer) / 2)
    }

    fn make_room(&mut self, peer: PeerId, signals: &mut Signals) {
        if !self.has_room()
            && let Some(victim) = self.weakest(peer, &self.bundled)
        {
            self.last_eviction = self.shared.now;
            self.close_bundle(victim, signals);
            find(&mut self.links, victim).invite_at = self.shared.now + AFTER_REFUSAL;
        }
    }

    /// For an open link. Nothing waits for the outcome.
    pub(super) fn consider_promotion(&mut self, peer: PeerId, signals: &mut Signals) {
        let (now, site) = (self.shared.now, contact(&mut self.contacts, peer).place.site);
        let is_busy = self.score(peer) >= self.shared.tuning.busy_chunks;
        let link = find(&mut self.links, peer);
        let is_free = link.bundle.is_none() && link.closing.is_none() && now >= link.invite_at;
        if is_free && (is_busy || link.is_due_a_bundle) && self.sites[site].is_mustered(now) {
            self.make_room(peer, signals);
            self.invite(peer);
        }
    }

    /// For the leader of a link that is not open yet. The other end waits to hear.
    pub(super) fn invite_or_pass(&mut self, peer: PeerId) {
        find(&mut self.links, peer).awaits_leader = false;
        if !self.invite(peer) {
            self.say(peer, Note::Pass);
        }
    }

    fn invite(&mut self, peer: PeerId) -> bool {
        find(&mut self.links, peer).is_due_a_bundle = false;
        if !self.has_room() {
            return false;
        }
        let site = &self.sites[contact(&mut self.contacts, peer).place.site];
        let (mut strands, mut proposals) = (Vec::new(), Vec::new());
        for route in Vec::from_iter(site.among(site.chosen).copied()) {
            match self.shared.wire.open_channel(peer, route.prospect.id) {
                Ok((end, channel)) => {
                    strands.push(Strand::new(end, (route.near, route.far), route.mtu, self.shared.now));
                    proposals.push(Proposal { from: route.near, to: route.far, mtu: route.mtu, channel });
                }
                Err(why) => self.put_off(peer, why),
            }
        }
        let max_message = proposals.iter().map(|it| it.channel.max_message).min();
        let has_bundle = self.install(peer, Phase::Inviting, strands, max_message);
        if has_bundle {
            self.say(peer, Note::Invite(proposals));
        }
        has_bundle
    }

    /// For a channel that could not be made: for this reason, or one that will pass.
    fn put_off(&mut self, peer: PeerId, why: Option<String>) {
        let link = find(&mut self.links, peer);
        link.invite_at = self.shared.now + if why.is_some() { AFTER_FAILURE } else { AFTER_REFUSAL };
        link.is_due_a_bundle = why.is_none();
        self.news.extend(why.map(News::NoBundle));
    }

    fn install(
        &mut self,
        peer: PeerId,
        phase: Phase,
        strands: Vec<Strand<W::Channel>>,
        max_message: Option<u32>,
    ) -> bool {
        let generation = self.sites[contact(&mut self.contacts, peer).place.site].generation;
        let Some(mut bundle) = Bundle::new(phase, strands, generation, self.shared.now) else { return false };
        bundle.max_message = max_message.unwrap_or(0) as usize;
        find(&mut self.links, peer).bundle = Some(bundle);
        self.bundled.push(peer);
        true
    }

    /// Takes back an invitation that will not be accepted, and returns its ends.
    fn withdraw(&mut self, peer: PeerId) -> Option<Box<Bundle<W::Channel>>> {
        let bundle = find(&mut self.links, peer).bundle.take_if(|it| it.phase == Phase::Inviting)?;
        self.bundled.retain(|&other| other != peer);
        Some(bundle)
    }

    fn drop_invitation(&mut self, peer: PeerId) {
        for strand in self.withdraw(peer).into_iter().flat_map(|it| it.into_strands()) {
            _ = strand.close(&mut self.shared.wire);
        }
    }

    #[cold]
    pub(super) fn heed(
        &mut self,
        peer: PeerId,
        note: Note,
        signals: &mut Signals,
    ) -> Result<(), &'static str> {
        let (link, leads) = (find(&mut self.links, peer), contact(&mut self.contacts, peer).leads());
        let (phase, is_closing) = (link.bundle.as_ref().map(|it| it.phase), link.closing.is_some());
        match (note, phase) {
            _ if link.failure.is_some() => {}
            (Note::Invite(_), Some(Phase::Inviting)) if leads => {}
            (Note::Invite(proposals), None | Some(Phase::Inviting)) if !is_closing => {
                self.accept(peer, &proposals, signals)?
            }
            (Note::Accept(ends), Some(Phase::Inviting)) => self.connect(peer, &ends, signals)?,
            (Note::Decline, Some(Phase::Inviting)) => {
                link.invite_at = self.shared.now + AFTER_REFUSAL;
                self.drop_invitation(peer);
            }
            (Note::Pass, _) => link.awaits_leader = false,
            (Note::Ready, Some(Phase::Accepted)) => self.start(peer),
            (Note::Closed(landed), _) if is_closing || phase.is_some_and(|it| it != Phase::Inviting) => {
                self.settle(peer, landed, signals)
            }
            (Note::Ring(start), Some(Phase::Open)) => {
                let ring = RemoteRing::new(start, contact(&mut self.contacts, peer).credits.into());
                link.bundle.iter_mut().for_each(|it| it.set_ring(Some(ring)));
            }
            (Note::LeaveRing, Some(Phase::Open)) => {
                link.bundle.iter_mut().for_each(|it| it.set_ring(None));
                self.say(peer, Note::RingLeft);
            }
            (Note::RingLeft, _) if link.is_leaving_ring => self.drop_ring(peer),
            (Note::Ready | Note::Ring(_) | Note::LeaveRing, _)
                if is_closing || phase == Some(Phase::Broken) => {}
            _ => return Err("a note out of turn"),
        }
        self.post(peer);
        Ok(())
    }

    fn accept(
        &mut self,
        peer: PeerId,
        proposals: &[Proposal],
        signals: &mut Signals,
    ) -> Result<(), &'static str> {
        let is_repeated = |(index, one): (usize, &Proposal)| {
            proposals[..index].iter().any(|it| it.from == one.from || it.to == one.to)
        };
        if proposals.len() > MAX_RAILS || proposals.iter().enumerate().any(is_repeated) {
            return Err("a malformed invitation");
        }
        self.drop_invitation(peer);
        let link = find(&mut self.links, peer);
        (link.awaits_leader, link.is_due_a_bundle) = (false, false);
        self.make_room(peer, signals);
        let (mut strands, mut ends) = (Vec::new(), Vec::new());
        for proposal in if self.has_room() { proposals } else { &[] } {
            let (strand, end) = self.take_up(peer, proposal).unzip();
            strands.extend(strand);
            ends.push(end);
        }
        let sizes = proposals.iter().map(|it| it.channel).chain(ends.iter().flatten().copied());
        let has_bundle = self.install(peer, Phase::Accepted, strands, sizes.map(|it| it.max_message).min());
        self.say(peer, if has_bundle { Note::Accept(ends) } else { Note::Decline });
        Ok(())
    }

    fn take_up(&mut self, peer: PeerId, proposal: &Proposal) -> Option<(Strand<W::Channel>, ChannelAddress)> {
        let site = &self.sites[contact(&mut self.contacts, peer).place.site];
        let route = site.routes[site.find(proposal.to, proposal.from)?];
        let is_up =
            !matches!(route.standing, Standing::Down(_)) && self.shared.rails_up >> route.near & 1 != 0;
        if !(is_up
            && (MIN_MTU..=route.prospect.mtu).contains(&proposal.mtu)
            && proposal.channel.max_message > 0)
        {
            return None;
        }
        let opened = self.shared.wire.open_channel(peer, route.prospect.id);
        let (channel, ours) = opened.map_err(|why| self.put_off(peer, why)).ok()?;
        if let Err(why) = self.shared.wire.connect(&channel, proposal.channel, proposal.mtu) {
            self.put_off(peer, why);
            self.shared.wire.close(channel, 0);
            return None;
        }
        Some((Strand::new(channel, (route.near, route.far), proposal.mtu, self.shared.now), ours))
    }

    /// Connects the ends that the peer has taken up.
    fn connect(
        &mut self,
        peer: PeerId,
        ends: &[Option<ChannelAddress>],
        signals: &mut Signals,
    ) -> Result<(), &'static str> {
        let count = find(&mut self.links, peer).bundle.as_ref().map(|it| it.strands().count());
        let least = ends.iter().flatten().map(|it| it.max_message).min().filter(|&it| it > 0);
        let least = least.filter(|_| count == Some(ends.len())).ok_or("a malformed acceptance")?;
        let invited = self.withdraw(peer).expect("it was inviting");
        let (max_message, generation) = (least.min(invited.max_message as u32), invited.generation);
        let (mut strands, mut outcome) = (Vec::new(), Ok(()));
        for (strand, end) in invited.into_strands().zip(ends) {
            match *end {
                Some(theirs) => {
                    outcome =
                        outcome.and_then(|()| self.shared.wire.connect(&strand.channel, theirs, strand.mtu));
                    strands.push(strand);
                }
                None => _ = strand.close(&mut self.shared.wire),
            }
        }
        self.install(peer, Phase::Accepted, strands, Some(max_message));
        find(&mut self.links, peer).bundle.iter_mut().for_each(|it| it.generation = generation);
        match outcome {
            Ok(()) => {
                self.start(peer);
                self.say(peer, Note::Ready);
            }
            Err(why) => {
                self.put_off(peer, why);
                self.close_bundle(peer, signals);
            }
        }
        Ok(())
    }

    fn start(&mut self, peer: PeerId) {
        let link = find(&mut self.links, peer);
        link.bundle.iter_mut().for_each(|it| it.open(&link.sender));
        link.flight.try_afresh();
        link.is_due_a_bundle = false;
        // The last packet with credit may have been lost.
        link.credit.owe();
        self.shared.stats.promotions += 1;
        self.schedule(peer, self.shared.now);
    }

    /// Makes the bundle again if its routes are no longer the right ones.
    pub(super) fn review_bundle(&mut self, peer: PeerId, signals: &mut Signals) {
        let site = &self.sites[contact(&mut self.contacts, peer).place.site];
        let link = find(&mut self.links, peer);
        let bundle = link.bundle.as_ref().filter(|it| it.phase != Phase::Inviting && link.failure.is_none());
        let Some(bundle) = bundle
            .filter(|it| it.generation != site.generation || self.shared.rails_up >> it.first.near & 1 == 0)
        else {
            return;
        };
        let is_down = |strand: &Strand<_>| {
            let standing = site.find(strand.near, strand.far).map(|index| site.routes[index].standing);
            matches!(standing, Some(Standing::Down(_))) || self.shared.rails_up >> strand.near & 1 == 0
        };
        if bundle.strands().any(is_down) || site.chosen.count_ones() as usize > bundle.strands().count() {
            link.is_due_a_bundle = true;
            self.close_bundle(peer, signals);
        }
    }

    pub(super) fn close_broken_bundle(&mut self, peer: PeerId, cause: &str, signals: &mut Signals) {
        let link = find(&mut self.links, peer);
        if let Some(bundle) =
            link.bundle.as_ref().filter(|it| it.phase == Phase::Broken && link.failure.is_none())
        {
            log::debug!("going on without a peer's queue pairs: {cause}");
            // One that fails at once would most likely fail again.
            if self.shared.now < bundle.since + TENURE {
                link.invite_at = self.shared.now + AFTER_REFUSAL;
            }
            link.is_due_a_bundle = true;
            self.close_bundle(peer, signals);
        }
    }

    /// Stops the channels, and tells the peer what had landed by then.
    fn close_bundle(&mut self, peer: PeerId, signals: &mut Signals) {
        let Some(bundle) = &mut find(&mut self.links, peer).bundle else { return };
        bundle.phase = Phase::Broken;
        bundle.strands().for_each(|strand| self.shared.wire.stop(&strand.channel));
        self.drain_completions(signals);
        let link = find(&mut self.links, peer);
        let bundle = link.bundle.take().expect("completions close nothing");
        let landed = bundle.landings.marks;
        link.closing = Some(bundle.close(&mut link.sender, &mut self.shared).into());
        link.flight.try_afresh();
        // What its last requests told the peer may not have got there.
        link.debt.is_due = true;
        self.bundled.retain(|&other| other != peer);
        self.shared.stats.demotions += 1;
        self.say(peer, Note::Closed(landed));
    }

    fn settle(&mut self, peer: PeerId, landed: Marks, signals: &mut Signals) {
        self.close_bundle(peer, signals);
        self.drop_ring(peer);
        let link = find(&mut self.links, peer);
        let jobs = link.closing.take().expect("the bundle has closed");
        if !jobs.settle(landed, peer, &mut link.sender, &mut self.shared, signals) {
            self.fail(peer, "its device has lost a write that it had acknowledged".into(), signals);
        }
        self.schedule(peer, self.shared.now);
    }

    fn drop_ring(&mut self, peer: PeerId) {
        let link = find(&mut self.links, peer);
        link.receiver.drop_ring(link.bundle.is_some());
        link.is_leaving_ring = false;
        self.ringed.retain(|&other| other != peer);
    }

    /// For a peer that has sent many small chunks with no ring in use.
    pub(super) fn favour(&mut self, peer: PeerId) {
        let link = find(&mut self.links, peer);
        let Some(bundle) = link.bundle.as_mut().filter(|it| it.phase == Phase::Open && !link.is_leaving_ring)
        else {
            return;
        };
        if link.receiver.resume_ring() {
            bundle.notify(Notice::Resume);
        } else if self.ringed.len() < self.shared.tuning.rings {
            let credits = self.shared.tuning.credits;
            let Some((memory, start)) = self.shared.wire.open_ring(bundle.first.near, ring::words(credits))
            else {
                // There is locked memory for no more.
                return self.shared.tuning.rings = self.ringed.len();
            };
            // Its last ring may have been paused.
            bundle.notify(Notice::Resume);
            link.receiver.adopt(Ring::new(memory, credits));
            self.ringed.push(peer);
            self.say(peer, Note::Ring(start));
        } else if let Some(victim) = self.weakest(peer, &self.ringed)
            && !std::mem::replace(&mut find(&mut self.links, victim).is_leaving_ring, true)
        {
            self.last_eviction = self.shared.now;
            self.say(victim, Note::LeaveRing);
        }
    }
}
