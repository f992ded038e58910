//! What time brings: resends, acknowledgements, pings, and verdicts on routes and peers.
//!
//! Each awake link has one time at which it is next looked at. The others are swept at a fixed rate.

use std::cmp::Reverse;
use std::time::Duration;

use super::contact::Stage;
use super::inquiry::Inquiry;
use super::links::{Chore, Links, News, contact, find};
use super::packet::{self, Header, Kind};
use super::shared::Path;
use super::site::{Finding, RouteSet, SiteId, Standing};
use super::wire::{Body, Parcel, RailId, Wire};
use crate::card::MAX_MTU;
use crate::config::named;
use crate::transport::traits::{PeerId, Signal, Signals};

/// A longer gap between two ticks was this process's absence, and is held against nobody.
const LONGEST_TICK: Duration = Duration::from_millis(600);
const NEXT_TICK: Duration = Duration::from_nanos(1);
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const EXPLORE_INTERVAL: Duration = Duration::from_secs(1);
/// A contact is pinged if it has been quiet from one sweep to the next. A larger job takes longer over each.
const SWEEP: Duration = Duration::from_millis(500);
const SWEPT_EACH_SECOND: u128 = 640;
/// The answered rounds for which a route must stay silent. A new one may be waiting for ARP.
const STRIKES: u32 = 8;
const STRIKES_OF_NEW_ROUTES: u32 = 25;

static PADDING: [u8; MAX_MTU as usize] = [0; _];

impl<W: Wire> Links<W> {
    /// To be called every few milliseconds, after a poll.
    pub fn tick(&mut self, clock: Duration, signals: &mut Signals) {
        let last = self.last_tick.replace(clock).unwrap_or(clock);
        self.shared.now += (clock - last).min(LONGEST_TICK);
        self.forget_old_proofs();
        self.sweep(signals);
        // Those that a visit adds wait for the next tick.
        for _ in 0..self.timers.len() {
            let Some(&Reverse((due, index))) = self.timers.peek().filter(|it| it.0.0 <= self.shared.now)
            else {
                break;
            };
            self.timers.pop();
            if self.links[PeerId(index)].as_ref().is_some_and(|link| link.due == due) {
                self.visit(PeerId(index), signals);
            }
        }
        self.catch_up(signals);
    }

    /// Has a link's timers looked at by the first tick from then on. If that is near, no deep sleep comes before it.
    #[inline(always)]
    pub(super) fn schedule(&mut self, peer: PeerId, due: Duration) {
        if due < find(&mut self.links, peer).due {
            self.set_timer(peer, due);
            if due <= self.shared.now + REVIEW_INTERVAL {
                self.alert_until = self.alert_until.max(due);
            }
        }
    }

    fn set_timer(&mut self, peer: PeerId, due: Duration) {
        find(&mut self.links, peer).due = due;
        self.timers.push(Reverse((due, peer.0)));
    }

    pub(super) fn is_alert(&self) -> bool {
        self.shared.now <= self.alert_until
    }

    /// Has an awaited peer pinged if it has been quiet, so that its death is noticed before the sweep comes round.
    pub fn check_on(&mut self, peer: PeerId) {
        let Some(Some(contact)) = self.contacts.get_mut(peer) else { return };
        let is_quiet =
            !std::mem::take(&mut contact.was_heard) && matches!(contact.stage, Stage::Meeting | Stage::Open);
        // A bundle's heartbeats do not show that: a forked child can keep a dead process's channels alive.
        if is_quiet && !std::mem::replace(&mut self.wake(peer).is_pinged, true) {
            self.ask(peer);
        }
    }

    fn ask(&mut self, peer: PeerId) {
        let debt = &mut find(&mut self.links, peer).debt;
        (debt.is_due, debt.asks) = (true, true);
        self.post(peer);
    }

    fn sweep(&mut self, signals: &mut Signals) {
        let (len, elapsed) = (self.contacts.len() as u128, self.shared.now - self.sweep.1);
        if len * 1000 / SWEEP.as_millis() > SWEPT_EACH_SECOND
            && self.shared.now >= self.last_roll_call + SWEEP
        {
            self.last_roll_call = self.shared.now;
            signals.push_back(Signal::RollCall);
        }
        let count = (len * 1000 / SWEEP.as_millis()).min(SWEPT_EACH_SECOND) * elapsed.as_millis() / 1000;
        if count > 0 || len == 0 {
            self.sweep.1 = self.shared.now;
        }
        for _ in 0..count.min(len) {
            self.sweep.0 = (self.sweep.0 + 1) % len as u32;
            self.check_on(PeerId(self.sweep.0));
        }
    }

    fn visit(&mut self, peer: PeerId, signals: &mut Signals) {
        let (link, now) = (find(&mut self.links, peer), self.shared.now);
        // Nothing that it does here has it looked at again before its time.
        link.due = Duration::ZERO;
        let is_calling = link.call.is_some();
        let due = if link.failure.is_some() || is_calling { None } else { self.tend(peer, signals) };
        let link = find(&mut self.links, peer);
        link.due = Duration::MAX;
        if is_calling && link.failure.is_none() {
            self.tend_call(peer);
        } else if link.is_idle(now) {
            self.suspend(peer);
        } else if link.failure.is_none() {
            match due {
                Some(due) => self.schedule(peer, due.max(now + NEXT_TICK)),
                None => self.set_timer(peer, now + REVIEW_INTERVAL),
            }
            self.meet(peer, signals);
        }
    }

    /// Returns when to do so again, or `None` if only a review comes next, which a sleep may put off.
    fn tend(&mut self, peer: PeerId, signals: &mut Signals) -> Option<Duration> {
        let (link, now) = (find(&mut self.links, peer), self.shared.now);
        let chunks = link.chunks() - link.scored;
        link.scored += chunks;
        contact(&mut self.contacts, peer).score.add(chunks + std::mem::take(&mut link.weight), now);
        self.review_bundle(peer, signals);
        if find(&mut self.links, peer).is_open {
            self.consider_promotion(peer, signals);
        }
        self.explore(peer);
        let (is_unanswered, resend_due) = self.tend_flight(peer);
        let is_stalled = (self.has_bundle(peer) && self.tend_bundle(peer, chunks == 0)) || is_unanswered;
        let needs_review = self.has_bundle(peer) || resend_due.is_none();
        let link = find(&mut self.links, peer);
        link.debt.is_due |= link.debt.has_arrivals;
        if link.has_work() {
            self.post(peer);
        }
        let due = self.inquire(peer, is_stalled, signals).min(resend_due.unwrap_or(Duration::MAX));
        self.recount(peer);
        (!needs_review || due <= now + REVIEW_INTERVAL).then_some(due)
    }

    /// Says whether it has stalled.
    fn tend_bundle(&mut self, peer: PeerId, is_quiet: bool) -> bool {
        let link = find(&mut self.links, peer);
        if is_quiet {
            link.credit.owe_any();
        }
        let mut strands = link.bundle.iter_mut().flat_map(|it| it.strands_mut());
        let watched = strands.try_fold(false, |any, strand| Ok(strand.watch(&mut self.shared)? || any));
        drop(strands);
        watched.map_err(|cause| self.break_bundle(peer, cause)).unwrap_or(true)
    }

    /// Says whether it has stalled, and when to look again if it awaits an answer.
    fn tend_flight(&mut self, peer: PeerId) -> (bool, Option<Duration>) {
        let (link, now) = (find(&mut self.links, peer), self.shared.now);
        let has_bundle = link.has_open_bundle();
        if !has_bundle {
            link.credit.owe_any();
        }
        if (has_bundle || link.sender.kept().is_empty()) && !link.is_pinged {
            link.flight.rest();
            return (false, None);
        }
        let (is_late, due) = link.flight.watch(now, contact(&mut self.contacts, peer).our_token);
        if is_late {
            link.sender.kept().for_each(|number| link.sender.shelve(number, &mut self.shared));
            self.ask(peer);
        }
        (find(&mut self.links, peer).flight.is_stalled(), Some(due))
    }

    fn recount(&mut self, peer: PeerId) {
        let (path, contact) = (self.path(peer), contact(&mut self.contacts, peer));
        let is_on_socket = path.map(|it| it == Self::socket_path(peer));
        if contact.stage == Stage::Open && is_on_socket == Some(!contact.is_on_socket) {
            self.count(peer, is_on_socket);
        }
    }

    /// Pings the routes that would be used if they worked, now and then.
    pub(super) fn explore(&mut self, peer: PeerId) {
        let site = &mut self.sites[contact(&mut self.contacts, peer).place.site];
        let (link, routes) = (find(&mut self.links, peer), site.candidates());
        if routes != 0 && self.shared.now >= link.explore_at {
            link.explore_at = self.shared.now + EXPLORE_INTERVAL;
            site.explore_at = link.explore_at;
            self.ping(peer, routes);
        }
    }

    fn ping(&mut self, peer: PeerId, routes: RouteSet) {
        let place = contact(&mut self.contacts, peer).place;
        for index in (0..self.sites[place.site].routes.len()).filter(|index| routes >> index & 1 != 0) {
            let route = self.sites[place.site].routes[index];
            if self.shared.rails_up >> route.near & 1 != 0 {
                if route.standing == Standing::Down(None) {
                    self.shared.wire.renew_route(route.prospect.id);
                }
                route.ladder().for_each(|len| self.send_ping(peer, place.path(&route), len as usize));
            }
        }
    }

    fn send_ping(&mut self, peer: PeerId, path: Path, len: usize) {
        let (number, asks) =
            find(&mut self.links, peer).inquiry.as_ref().map_or((0, false), |it| (it.round, it.is_own));
        let ping = Header {
            to: contact(&mut self.contacts, peer).theirs,
            kind: Kind::Ping,
            asks,
            number,
            ..Header::default()
        };
        self.shared.send(path, ping, Body::Bytes(&PADDING[packet::HEADER_LEN..len]));
    }

    /// The route that a datagram came by, or `None` for a socket's packet.
    fn route_of(&mut self, peer: PeerId, header: &Header, parcel: Parcel) -> Result<Option<usize>, ()> {
        let Parcel::Datagram(near, _) = parcel else { return Ok(None) };
        self.sites[contact(&mut self.contacts, peer).place.site].find(near, header.rail).map(Some).ok_or(())
    }

    pub(super) fn answer_ping(&mut self, peer: PeerId, header: &Header, parcel: Parcel, len: usize) {
        let (Ok(route), Some(padding)) =
            (self.route_of(peer, header, parcel), PADDING.get(packet::HEADER_LEN..len))
        else {
            return;
        };
        if header.asks && !std::mem::replace(&mut find(&mut self.links, peer).is_doubted, true) {
            self.schedule(peer, self.shared.now);
        }
        let contact = contact(&mut self.contacts, peer);
        let route = route.map(|index| &self.sites[contact.place.site].routes[index]);
        if route.is_none_or(|it| len <= it.prospect.mtu as usize) {
            let pong =
                Header { to: contact.theirs, kind: Kind::Pong, number: header.number, ..Header::default() };
            self.shared.send(
                route.map_or(Self::socket_path(peer), |it| contact.place.path(it)),
                pong,
                Body::Bytes(padding),
            );
        }
    }

    pub(super) fn hear_pong(&mut self, peer: PeerId, header: &Header, parcel: Parcel, len: usize) {
        let Ok(route) = self.route_of(peer, header, parcel) else { return };
        let (link, now) = (find(&mut self.links, peer), self.shared.now);
        let site = &mut self.sites[contact(&mut self.contacts, peer).place.site];
        if let Some(inquiry) = &mut link.inquiry {
            inquiry.hear(header.number, route.filter(|&index| len as u32 >= site.routes[index].mtu), now);
        }
        let Some(index) = route.filter(|&index| self.shared.rails_up >> site.routes[index].near & 1 != 0)
        else {
            return;
        };
        match site.answered(index, len as u32, now) {
            Finding::Nothing => {}
            Finding::PingAgain => self.ping(peer, 1 << index),
            Finding::Works => {
                let route = site.routes[index];
                self.news.extend(
                    (route.mtu < route.prospect.mtu)
                        .then(|| News::Narrow(site.card.clone().into(), route.mtu)),
                );
                if self.rails_reported >> route.near & 1 != 0
                    && site.chosen >> index & 1 != 0
                    && (route.has_failed_before() || self.rails_out >> route.near & 1 != 0)
                {
                    self.rails_reported &= !(1 << route.near);
                    self.rails_out &= self.rails_reported;
                    self.news.push_back(News::RouteBack(route.near));
                }
                self.crowd(peer);
            }
        }
        self.chores.push_back((peer, Chore::Meet));
        self.schedule(peer, now);
    }

    /// Starts, carries on or ends the inquiry into a link. Returns when its next step is due.
    fn inquire(&mut self, peer: PeerId, is_stalled: bool, signals: &mut Signals) -> Duration {
        let (link, contact, now) =
            (find(&mut self.links, peer), contact(&mut self.contacts, peer), self.shared.now);
        let (id, site) = (contact.place.site, &self.sites[contact.place.site]);
        let is_answered =
            link.inquiry.as_ref().is_some_and(|it| it.has_answer && it.silent & site.chosen == 0);
        if site.chosen != 0 && (!(is_stalled || link.is_doubted) || is_answered || now < link.inquire_at) {
            if let Some(inquiry) = link.inquiry.take() {
                self.news.extend(inquiry.wants_socket.then_some(News::DropSocket(peer)));
                link.flight.try_afresh();
                (link.inquire_at, link.is_doubted) = (now + 2 * REVIEW_INTERVAL, false);
                self.crowd(peer);
            }
            return Duration::MAX;
        }
        let strands =
            link.bundle.iter().flat_map(|it| it.strands()).filter_map(|it| site.find(it.near, it.far));
        let used = strands.fold(site.chosen, |set, index| set | 1 << index);
        let inquiry =
            link.inquiry.get_or_insert_with(|| Inquiry::new(used, now.as_millis() as u32 | 1, now).into());
        inquiry.is_own = is_stalled;
        if now < inquiry.due {
            return inquiry.due;
        }
        let is_on_socket = site.has_failed && link.has_socket && contact.allows_socket;
        let answered = inquiry.step(is_on_socket, now);
        if site.has_failed && !contact.allows_socket && !(link.is_open && link.sender.is_empty()) {
            inquiry.blocked += answered.unwrap_or_default();
        }
        if !link.has_socket && inquiry.asks_for_socket(site.has_failed, now) {
            self.news.push_back(News::WantSocket(peer, (contact.place.card(site), contact.theirs).into()));
        }
        let (due, has_socket) = (inquiry.due, link.has_socket);
        if let Some(cause) = self.verdict(peer) {
            self.hang_up(peer, cause, signals);
            return Duration::MAX;
        }
        self.judge_routes(peer, id);
        self.ping(peer, RouteSet::MAX);
        if has_socket {
            self.send_ping(peer, Self::socket_path(peer), packet::HEADER_LEN);
        }
        due
    }

    fn judge_routes(&mut self, peer: PeerId, id: SiteId) {
        let (site, inquiry) = (&mut self.sites[id], &mut find(&mut self.links, peer).inquiry);
        let Some(inquiry) = inquiry.as_mut().filter(|it| it.strikes >= STRIKES) else { return };
        if inquiry.silent != 0 {
            let silent = std::mem::take(&mut inquiry.silent);
            self.fail_routes(id, silent);
        } else if site.chosen == 0
            && inquiry.strikes >= STRIKES_OF_NEW_ROUTES
            && !std::mem::replace(&mut site.has_failed, true)
        {
            self.news.push_back(News::Unreachable(site.card.clone().into()));
        }
    }

    /// Why the peer is to be given up, if it is.
    fn verdict(&mut self, peer: PeerId) -> Option<Box<str>> {
        let (link, timeout) = (find(&mut self.links, peer), self.shared.tuning.timeout);
        let (inquiry, site) =
            (link.inquiry.as_mut()?, &self.sites[contact(&mut self.contacts, peer).place.site]);
        // Ports that have never met are more likely set up wrongly than out for a while.
        let limit = if site.has_ever_worked() { timeout } else { timeout / 8 };
        if inquiry.blocked >= limit {
            let (transport, timeout) = (named("TRANSPORT"), named("LINK_TIMEOUT"));
            let seconds = limit.as_secs_f32();
            return Some(
                format!("{transport} is verbs, but no port has reached it for {seconds} s (see {timeout})")
                    .into(),
            );
        }
        // A bundle that has not failed has a device at its other end.
        let failure = inquiry.socket_failure.take().filter(|_| inquiry.silence(self.shared.now) >= timeout);
        failure.filter(|_| !link.has_socket && !link.has_open_bundle())
    }

    pub(super) fn fail_routes(&mut self, site: SiteId, routes: RouteSet) {
        let lost = self.sites[site].fail(routes, self.shared.now);
        for rail in (0..u8::BITS as RailId).filter(|rail| (lost & !self.rails_reported) >> rail & 1 != 0) {
            self.news.push_back(News::RouteLost(rail, None));
        }
        self.rails_reported |= lost;
        if lost != 0 {
            let is_there =
                |peer: &&PeerId| self.contacts[**peer].as_ref().is_some_and(|it| it.place.site == site);
            self.chores.extend(self.bundled.iter().filter(is_there).map(|&peer| (peer, Chore::ReviewBundle)));
        }
    }

    /// A port of ours has gone out of use, or is back. Its routes return as they answer pings.
    pub(super) fn note_rail(&mut self, rail: RailId, fault: Option<Box<str>>) {
        self.shared.rails_up = self.shared.rails_up & !(1 << rail) | u8::from(fault.is_none()) << rail;
        if fault.is_none() {
            return;
        } else if self.rails_reported >> rail & 1 == 0 {
            self.news.push_back(News::RouteLost(rail, fault));
        }
        self.rails_reported |= 1 << rail;
        self.rails_out |= 1 << rail;
        for site in self.sites.ids() {
            self.fail_routes(site, self.sites[site].select(|route| route.near == rail));
        }
    }

    /// A socket to the peer has opened. Whoever made it closes it.
    pub fn gain_socket(&mut self, peer: PeerId, is_ours: bool) {
        let (now, has_route) = (self.shared.now, self.has_route(peer));
        let link = self.wake(peer);
        link.has_socket = true;
        if !has_route {
            link.flight.try_afresh();
        }
        if is_ours {
            let inquiry = link.inquiry.get_or_insert_with(|| Inquiry::new(0, 1, now).into());
            (inquiry.wants_socket, inquiry.socket_failure, inquiry.due) = (true, None, now);
        }
        self.schedule(peer, now);
    }

    /// One has ended, or could not be had for this reason.
    pub fn lose_socket(&mut self, peer: PeerId, has_another: bool, failure: Option<Box<str>>) {
        let now = self.shared.now;
        let link = self.wake(peer);
        link.has_socket = has_another;
        link.flight.go_back();
        link.call.iter_mut().for_each(|call| call.socket_at = Some(now + EXPLORE_INTERVAL));
        if let Some(inquiry) = link.inquiry.as_mut().filter(|_| !has_another) {
            inquiry.lose_socket(failure, now);
        }
        self.schedule(peer, now);
    }
}
