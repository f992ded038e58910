//! The table of links: which are awake, and the work that each has coming.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::bundle::Phase;
use super::contact::{Contact, Stage};
use super::greeting::Greeting;
use super::packet::{self, Header, Kind, Name};
use super::ring;
use super::shared::{Path, SharedWire, Tuning};
use super::site::Sites;
use super::state::Link;
use super::wire::{Body, Parcel, RailId, Way, Wire};
use crate::card::Card;
use crate::memory::USUAL_ENTRIES;
use crate::per_peer::PerPeer;
use crate::stats::Stats;
use crate::transport::traits::{Caller, PeerId, Signal, Signals};

const MAX_SPARE_LINKS: usize = 256;

/// What the links want done or said.
#[derive(Debug)]
pub enum News {
    /// Datagrams have not reached this callee, so call its listener too.
    Call(PeerId, Box<(Card, Caller, Greeting)>),
    /// Get a socket to this peer's link. That ends in [`Links::gain_socket`], or in its failure.
    WantSocket(PeerId, Box<(Card, Name)>),
    /// Give up the socket that was wanted, or the call.
    DropSocket(PeerId),
    /// A port of ours has lost a route, or is out of use for this reason.
    RouteLost(RailId, Option<Box<str>>),
    RouteBack(RailId),
    /// A route carries no more than this.
    Narrow(Box<Card>, u32),
    /// No route to these ports has ever worked.
    Unreachable(Box<Card>),
    /// A peer goes on with datagrams, for this reason.
    NoBundle(String),
}

/// What cannot be done in the middle of taking completions.
pub(super) enum Chore {
    CloseBundle(Box<str>),
    HangUp(Box<str>),
    /// Read the notes of a link that is not open, and see whether it can be.
    Meet,
    ReviewBundle,
}

pub struct Links<W: Wire> {
    /// They drop before the wire.
    pub(super) links: PerPeer<Option<Box<Link<W>>>>,
    pub(super) shared: SharedWire<W>,
    #[allow(clippy::vec_box, reason = "each goes back into the table as it is")]
    spare_links: Vec<Box<Link<W>>>,
    pub(super) contacts: PerPeer<Option<Contact>>,
    pub(super) sites: Sites,
    /// This process's own.
    pub(super) card: Card,

    /// The links that have a bundle, a ring, and output that has found no room.
    pub(super) bundled: Vec<PeerId>,
    pub(super) ringed: Vec<PeerId>,
    pub(super) crowded: VecDeque<PeerId>,
    /// Whether the last poll left some of those untried, after others had found room.
    pub(super) is_easing: bool,
    pub(super) chores: VecDeque<(PeerId, Chore)>,
    pub(super) news: VecDeque<News>,
    /// An entry counts only while it matches its link's time.
    pub(super) timers: BinaryHeap<Reverse<(Duration, u32)>>,
    /// Until then, a timer is near that cannot wait for the end of a deep sleep.
    pub(super) alert_until: Duration,
    pub(super) last_tick: Option<Duration>,
    /// The next contact to be looked at, and when the last were.
    pub(super) sweep: (u32, Duration),
    pub(super) last_roll_call: Duration,
    pub(super) last_eviction: Duration,
    /// A bit for each port whose loss of a route has been told.
    pub(super) rails_reported: u8,
    /// The same, for those that went out of use themselves.
    pub(super) rails_out: u8,

    /// The proof that each caller has been asked for, by its token: lately, and before that.
    pub(super) proofs: [FxHashMap<u64, u64>; 2],
    pub(super) proofs_since: Duration,
    /// The calls that wait for the engine's answer, with the way back to each.
    pub(super) calls: Slab<(Greeting, Path)>,

    pub(super) ring_quota: usize,
    pub(super) hurried_polls: u32,
    /// The bytes last read: their range, and their receive buffer unless they are in `cell`.
    pub(super) inbox: Range<usize>,
    pub(super) inbox_parcel: Option<Parcel>,
    pub(super) cell: ring::Body,
}

/// For a link that is awake.
#[inline(always)]
pub(super) fn find<W: Wire>(links: &mut PerPeer<Option<Box<Link<W>>>>, peer: PeerId) -> &mut Link<W> {
    links[peer].as_mut().expect("the link is awake")
}

#[inline(always)]
pub(super) fn contact(contacts: &mut PerPeer<Option<Contact>>, peer: PeerId) -> &mut Contact {
    contacts[peer].as_mut().expect("the peer has a link")
}

impl<W: Wire> Links<W> {
    pub fn new(wire: W, card: Card, tuning: Tuning) -> Self {
        let (links, spare_links, contacts, sites) = Default::default();
        let (bundled, ringed, crowded, is_easing, alert_until, last_tick, sweep) = Default::default();
        let (last_roll_call, last_eviction, rails_reported, rails_out, proofs_since) = Default::default();
        let (ring_quota, hurried_polls, inbox, inbox_parcel, cell) = Default::default();
        Self {
            shared: SharedWire::new(wire, tuning),
            links,
            spare_links,
            contacts,
            sites,
            card,
            bundled,
            ringed,
            crowded,
            is_easing,
            chores: VecDeque::with_capacity(USUAL_ENTRIES),
            news: VecDeque::with_capacity(USUAL_ENTRIES),
            timers: BinaryHeap::with_capacity(USUAL_ENTRIES),
            alert_until,
            last_tick,
            sweep,
            last_roll_call,
            last_eviction,
            rails_reported,
            rails_out,
            proofs: std::array::from_fn(|_| {
                FxHashMap::with_capacity_and_hasher(USUAL_ENTRIES, Default::default())
            }),
            proofs_since,
            calls: Slab::with_capacity(USUAL_ENTRIES),
            ring_quota,
            hurried_polls,
            inbox,
            inbox_parcel,
            cell,
        }
    }

    pub fn wire(&self) -> &W {
        &self.shared.wire
    }

    pub fn wire_mut(&mut self) -> &mut W {
        &mut self.shared.wire
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn next_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    pub fn knows(&self, peer: PeerId) -> bool {
        self.contacts.get(peer).is_some_and(Option::is_some)
    }

    /// The peer whose link has this name here.
    #[inline]
    pub fn named(&self, name: Name) -> Option<PeerId> {
        let peer = PeerId(name.index);
        self.contacts.get(peer)?.as_ref().filter(|it| it.our_token == name.token).map(|_| peer)
    }

    /// Whether it can take remote writes and reads now.
    pub fn has_bundle(&self, peer: PeerId) -> bool {
        matches!(self.links.get(peer), Some(Some(link)) if link.has_open_bundle())
    }

    /// Our ports that carry a peer's traffic.
    pub fn rails_to(&self, peer: PeerId) -> Vec<RailId> {
        match (self.links.get(peer), self.contacts.get(peer)) {
            (Some(Some(link)), _) if link.has_open_bundle() => {
                link.bundle.iter().flat_map(|it| it.strands()).map(|strand| strand.near).collect()
            }
            (_, Some(Some(contact))) => {
                Vec::from_iter(self.sites[contact.place.site].best().map(|it| it.near))
            }
            _ => Vec::new(),
        }
    }

    pub fn is_on_socket(&self, peer: PeerId) -> bool {
        matches!(self.contacts.get(peer), Some(Some(contact)) if contact.is_on_socket)
    }

    #[inline(always)]
    pub(super) fn wake(&mut self, peer: PeerId) -> &mut Link<W> {
        if self.links[peer].is_none() {
            self.resume(peer);
        }
        find(&mut self.links, peer)
    }

    #[inline(never)]
    fn resume(&mut self, peer: PeerId) {
        let (mut link, contact) =
            (self.spare_links.pop().unwrap_or_default(), contact(&mut self.contacts, peer));
        link.resume(contact);
        (link.is_open, link.explore_at) =
            (contact.stage == Stage::Open, self.sites[contact.place.site].explore_at);
        self.links[peer] = Some(link);
        self.schedule(peer, self.shared.now);
    }

    /// For a link that is idle.
    pub(super) fn suspend(&mut self, peer: PeerId) {
        let (link, contact) =
            (self.links.take(peer).expect("it is awake"), contact(&mut self.contacts, peer));
        (contact.sent, contact.received) = (link.sender.kept().end, link.receiver.next());
        contact.window = link.flight.window();
        if self.spare_links.len() < MAX_SPARE_LINKS {
            self.spare_links.push(link);
        }
    }

    /// Has the next poll send what a link has to.
    #[inline]
    pub(super) fn crowd(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut find(&mut self.links, peer).is_crowded, true) {
            self.crowded.push_back(peer);
        }
    }

    pub(super) fn socket_path(peer: PeerId) -> Path {
        Path { way: Way::Socket(peer), rail: 0, mtu: packet::MAX_LEN }
    }

    /// The way for an awake link's packets, if it has one.
    #[inline(always)]
    pub(super) fn path(&self, peer: PeerId) -> Option<Path> {
        let (link, contact) = self.links[peer].as_ref().zip(self.contacts[peer].as_ref())?;
        let site = &self.sites[contact.place.site];
        let takes_socket = link.has_socket && contact.allows_socket && site.has_failed;
        site.best()
            .map(|route| contact.place.path(route))
            .or_else(|| takes_socket.then(|| Self::socket_path(peer)))
    }

    /// Sends what there is room for. Later polls see to the rest.
    pub(super) fn post(&mut self, peer: PeerId) {
        let link = find(&mut self.links, peer);
        if link.failure.is_some() {
            return;
        } else if link.call.is_some() {
            return self.send_hello(peer);
        } else if !link.notes.is_empty() {
            link.add_notes(&mut self.shared);
        }
        if let Some(bundle) = link.bundle.as_mut().filter(|it| it.phase == Phase::Open) {
            if let Err(cause) = bundle.post(&mut link.sender, &mut link.credit, &mut self.shared) {
                return self.break_bundle(peer, cause);
            } else if !link.has_work() {
                return;
            }
        }
        self.post_packets(peer);
    }

    #[inline(never)]
    pub(super) fn post_packets(&mut self, peer: PeerId) {
        self.schedule(peer, self.shared.now);
        let (path, link) = (self.path(peer), find(&mut self.links, peer));
        if let Some(path) = path {
            link.send_packets(contact(&mut self.contacts, peer), path, &mut self.shared);
        }
        if link.has_work() && (path.is_some() || link.has_open_bundle()) {
            self.shared.stats.buffer_stalls += u64::from(!link.is_crowded);
            self.crowd(peer);
        }
    }

    /// Nothing more is posted to it, and the next poll closes it.
    #[cold]
    pub(super) fn break_bundle(&mut self, peer: PeerId, cause: Box<str>) {
        let bundle = find(&mut self.links, peer).bundle.as_mut();
        if let Some(bundle) = bundle.filter(|it| matches!(it.phase, Phase::Accepted | Phase::Open)) {
            bundle.phase = Phase::Broken;
            self.chores.push_back((peer, Chore::CloseBundle(cause)));
        }
    }

    /// The peer is known to have gone. What it sent before that may still be among the wire's completions.
    #[cold]
    pub fn hang_up(&mut self, peer: PeerId, cause: Box<str>, signals: &mut Signals) {
        self.drain_completions(signals);
        self.fail(peer, cause, signals);
    }

    #[cold]
    pub(super) fn fail(&mut self, peer: PeerId, cause: Box<str>, signals: &mut Signals) {
        let link = self.wake(peer);
        if link.failure.is_some() {
            return;
        }
        link.failure = Some(cause);
        self.news.push_back(News::DropSocket(peer));
        if contact(&mut self.contacts, peer).stage == Stage::Meeting
            && find(&mut self.links, peer).receiver.has_buffered()
        {
            self.open(peer, signals);
        }
        match find(&mut self.links, peer) {
            link if link.is_open => link.signal(peer, signals),
            _ => self.report_failure(peer, signals),
        }
    }

    /// Fails a peer that has broken the protocol, and reads no more from it.
    #[cold]
    pub(super) fn reject(&mut self, peer: PeerId, what: &str, signals: &mut Signals) {
        self.fail(peer, format!("it broke the protocol with {what}").into(), signals);
        self.report_failure(peer, signals);
    }

    pub(super) fn report_failure(&mut self, peer: PeerId, signals: &mut Signals) {
        let link = find(&mut self.links, peer);
        if let Some(cause) = &link.failure
            && self.contacts[peer].as_ref().is_some_and(|it| it.stage != Stage::Lost)
        {
            signals.push_back(Signal::Lost(peer, cause.clone()));
            link.is_open = false;
            // Its release may wait for a rank that computes, and other peers need what it holds.
            self.discard(peer);
            self.count(peer, None);
            contact(&mut self.contacts, peer).stage = Stage::Lost;
        }
    }

    fn discard(&mut self, peer: PeerId) {
        let link = find(&mut self.links, peer);
        if link.bundle.is_some() || link.closing.is_some() {
            self.bundled.retain(|&other| other != peer);
            self.ringed.retain(|&other| other != peer);
        }
        link.discard(&mut self.shared);
    }

    /// Moves an open link among the counts of connections: to those on a socket, to the others, or out.
    pub(super) fn count(&mut self, peer: PeerId, is_on_socket: Option<bool>) {
        let (contact, stats) = (contact(&mut self.contacts, peer), &mut self.shared.stats);
        if contact.stage == Stage::Open {
            *if contact.is_on_socket { &mut stats.tcp_connections } else { &mut stats.verbs_connections } -=
                1;
        }
        let (now, ever) = match is_on_socket {
            Some(true) => (&mut stats.tcp_connections, &mut stats.tcp_connections_total),
            Some(false) => (&mut stats.verbs_connections, &mut stats.verbs_connections_total),
            None => return,
        };
        (*now, *ever, contact.is_on_socket) = (*now + 1, *ever + 1, is_on_socket == Some(true));
    }

    pub fn release(&mut self, peer: PeerId) {
        if !self.knows(peer) {
            return;
        }
        self.count(peer, None);
        let has_socket = self.wake(peer).has_socket;
        self.discard(peer);
        let path = self.path(peer).or(has_socket.then(|| Self::socket_path(peer)));
        let contact = self.links.take(peer).and(self.contacts.take(peer)).expect("it was just woken");
        self.chores.retain(|&(other, _)| other != peer);
        self.news.retain(|news| !matches!(news, News::Call(it, _) | News::WantSocket(it, _) | News::DropSocket(it) if *it == peer));
        // If this is lost, the peer finds out from our listener.
        if let Some(path) = path.filter(|_| contact.stage != Stage::Calling) {
            self.shared.send(
                path,
                Header { to: contact.theirs, kind: Kind::Bye, ..Header::default() },
                Body::Bytes(&[]),
            );
        }
    }

    /// Drops every channel, trusting no bookkeeping and freeing no buffer. Nothing else may be called afterwards.
    pub fn halt(&mut self) {
        self.links = PerPeer::default();
    }

    /// Whether nothing waits for a timer, but those that only watch. It looks at every link, and is for tests.
    pub fn is_settled(&self) -> bool {
        self.links.values().flatten().all(|link| link.failure.is_some() || link.is_settled())
    }

    /// How many requests count against the wire's budget.
    pub fn outstanding(&self) -> usize {
        self.shared.limits.budget - self.shared.budget
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.add(&self.shared.stats);
    }
}
