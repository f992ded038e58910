//! Opens links: by a hello, a ringing, the hello again and a welcome, or by greetings that came through a socket.
//!
//! Each step may be repeated, and two calls that cross become one. A caller must repeat the proof that it was given, so a
//! stale hello opens nothing.

use std::time::Duration;

use serde::Serialize;

use super::contact::{Contact, Score, Stage, Whereabouts};
use super::flight::{FIRST_WINDOW, patience};
use super::greeting::{Greeting, Knock};
use super::links::{Chore, Links, News, contact, find};
use super::note::Note;
use super::packet::{self, Header, Kind, Name, position};
use super::shared::Path;
use super::site::Route;
use super::state::Call;
use super::wire::{Body, Parcel, Wire};
use crate::card::Card;
use crate::memory::USUAL_ENTRIES;
use crate::transport::traits::{CallId, Caller, PeerId, Signal, Signals, WIRE_VERSION};

/// How long datagrams alone are tried. Only the listener can say that its process has gone, or why it refuses.
const DATAGRAMS_ALONE: Duration = Duration::from_secs(1);
/// These go by the likeliest route alone.
const HOPEFUL_TRIES: u8 = 2;
const PROOF_LIFE: Duration = Duration::from_secs(2);
const MAX_PROOFS: usize = 4096;
const MAX_CALLS: usize = 1024;
const MEETING_INTERVAL: Duration = Duration::from_millis(12);

impl<W: Wire> Links<W> {
    /// Fails with why the two processes' ports cannot meet.
    pub fn dial(&mut self, peer: PeerId, card: &Card, caller: Caller) -> Result<(), String> {
        let place = self.locate(card)?;
        let site = &self.sites[place.site];
        if site.has_failed && !site.has_ever_worked() && self.shared.tuning.allows_sockets {
            return Err("the two ports have already failed to reach each other".into());
        }
        // A port would take a repeated hello for another client.
        let (is_port, now) = (matches!(caller, Caller::Port { .. }), self.shared.now);
        let due = if is_port { Duration::MAX } else { now };
        let socket_at = Some(if is_port || site.has_failed { now } else { now + DATAGRAMS_ALONE });
        self.add(peer, place);
        self.wake(peer).call =
            Some(Box::new(Call { caller, proof: None, has_rung: false, tries: 0, due, socket_at }));
        self.tend_call(peer);
        Ok(())
    }

    fn locate(&mut self, card: &Card) -> Result<Whereabouts, String> {
        let site = self.sites.of(card, &mut self.shared.wire);
        self.sites[site].mismatch.clone().map_or(Ok(Whereabouts::new(site, card)), Err)
    }

    fn add(&mut self, peer: PeerId, place: Whereabouts) {
        let our_token = self.shared.wire.random();
        let new = Contact {
            stage: Stage::Calling,
            place,
            our_token,
            theirs: Name::default(),
            credits: 0,
            allows_socket: false,
            is_on_socket: false,
            was_heard: true,
            score: Score::default(),
            sent: Name { token: our_token, index: 0 }.first_number(),
            received: 0,
            window: FIRST_WINDOW,
        };
        self.contacts.set(peer, Some(new));
        self.links.set(peer, None);
        self.wake(peer).awaits_leader = self.has_room();
    }

    /// Ours, for a peer that is known.
    pub fn greeting(&mut self, peer: PeerId) -> Greeting {
        Greeting {
            name: Name { token: contact(&mut self.contacts, peer).our_token, index: peer.0 },
            card: Card { rails: self.shared.wire.rails(), ..self.card.clone() },
            credits: self.shared.tuning.credits as u16,
            allows_socket: self.shared.tuning.allows_sockets,
            has_room: self.wake(peer).awaits_leader,
        }
    }

    /// Does what is due for a call of ours.
    pub(super) fn tend_call(&mut self, peer: PeerId) {
        self.send_hello(peer);
        let now = self.shared.now;
        let Some(call) = &mut find(&mut self.links, peer).call else { return };
        let caller = call.socket_at.take_if(|at| *at <= now).map(|_| call.caller.clone());
        let due = call.due.min(call.socket_at.unwrap_or(Duration::MAX));
        if let Some(caller) = caller {
            let place = contact(&mut self.contacts, peer).place;
            let call = (place.card(&self.sites[place.site]), caller, self.greeting(peer));
            self.news.push_back(News::Call(peer, call.into()));
        }
        self.schedule(peer, due.max(now + Duration::from_nanos(1)));
    }

    pub(super) fn send_hello(&mut self, peer: PeerId) {
        let (now, greeting) = (self.shared.now, self.greeting(peer));
        let (link, place) = (find(&mut self.links, peer), contact(&mut self.contacts, peer).place);
        let Some(call) = link.call.as_mut().filter(|call| call.due <= now) else { return };
        let knock = Knock { version: WIRE_VERSION, secret: place.secret, proof: call.proof };
        let (body, site) = (encode(&(knock, &call.caller, &greeting)), &self.sites[place.site]);
        let routes = match call.tries < HOPEFUL_TRIES {
            true => site.best().map_or(&site.routes[..1], std::slice::from_ref),
            false => &site.routes,
        };
        let hello = Header { kind: Kind::Hello, ..Header::default() };
        let fits = |route: &&Route| packet::HEADER_LEN + body.len() <= route.prospect.mtu as usize;
        if !site.routes.iter().any(|route| fits(&route)) {
            call.socket_at = call.socket_at.map(|_| now);
        }
        let refusals = routes
            .iter()
            .filter(fits)
            .filter(|it| !self.shared.send(place.path(it), hello, Body::Bytes(&body)));
        if refusals.count() == routes.len() {
            return self.crowd(peer);
        }
        (call.due, call.tries) =
            (now + patience(call.tries, greeting.name.token), call.tries.saturating_add(1));
    }

    pub(super) fn hear_hello(
        &mut self,
        header: &Header,
        parcel: Parcel,
        len: usize,
        signals: &mut Signals,
    ) -> Option<()> {
        let Parcel::Datagram(near, _) = parcel else { return None };
        let (knock, rest) =
            postcard::take_from_bytes::<Knock>(&self.shared.wire.received(parcel)[packet::HEADER_LEN..len])
                .ok()?;
        let rest = Some(rest)
            .filter(|_| knock.version == WIRE_VERSION && self.card.secret.matches(&knock.secret.0))?;
        let (caller, theirs) = postcard::from_bytes::<(Caller, Greeting)>(rest).ok()?;
        let place = (theirs.is_sound() && matches!(caller, Caller::Rank { .. }))
            .then(|| self.locate(&theirs.card).ok())??;
        let site = &self.sites[place.site];
        let (path, token) = (place.path(&site.routes[site.find(near, header.rail)?]), theirs.name.token);

        let proof = self.proofs.iter().find_map(|proofs| proofs.get(&token).copied());
        if proof.is_some() && proof == knock.proof && self.calls.len() < MAX_CALLS {
            self.proofs.iter_mut().for_each(|proofs| _ = proofs.remove(&token));
            let call = CallId(CallId::DATAGRAM | self.calls.insert((theirs, path)) as u32);
            signals.push_back(Signal::Call(call, caller.into()));
        } else if proof.is_some() || self.proofs[0].len() < MAX_PROOFS {
            let proof = *self.proofs[0]
                .entry(token)
                .or_insert_with(|| proof.unwrap_or_else(|| self.shared.wire.random()));
            self.send(path, theirs.name, Kind::Ringing, &proof);
        }
        Some(())
    }

    pub(super) fn forget_old_proofs(&mut self) {
        if self.shared.now >= self.proofs_since + PROOF_LIFE {
            self.proofs_since = self.shared.now;
            self.proofs.swap(0, 1);
            self.proofs[0].clear();
            self.proofs[0].shrink_to(USUAL_ENTRIES);
        }
    }

    fn send(&mut self, path: Path, to: Name, kind: Kind, message: &impl Serialize) {
        self.shared.send(path, Header { to, kind, ..Header::default() }, Body::Bytes(&encode(message)));
    }

    pub(super) fn hear_callee(&mut self, peer: PeerId, kind: Kind, parcel: Parcel, len: usize) {
        let body = &self.shared.wire.received(parcel)[packet::HEADER_LEN..len];
        if kind == Kind::Welcome {
            if postcard::from_bytes(body).is_ok_and(|theirs| self.admit(peer, &theirs) == Ok(true)) {
                self.news.push_back(News::DropSocket(peer));
            }
        } else if let (Ok(proof), Some(call)) = (postcard::from_bytes(body), &mut find(&mut self.links, peer).call)
            && call.proof.replace(proof) != Some(proof)
            // An answer that has come to nothing is not hurried again: the callee may be unable to admit us yet.
            && !std::mem::replace(&mut call.has_rung, true)
        {
            call.due = self.shared.now;
            self.crowd(peer);
        }
    }

    /// Answers a call that came by datagram. One that is not admitted is repeated, and soon through the listener.
    pub fn answer(&mut self, call: CallId, admitted: Option<PeerId>) {
        let (theirs, path) = self.calls.remove((call.0 & !CallId::DATAGRAM) as usize);
        let Some(peer) = admitted else { return };
        let was_calling = self.is_calling(peer);
        if self.admit(peer, &theirs) == Ok(true) {
            self.news.extend(was_calling.then_some(News::DropSocket(peer)));
            let ours = self.greeting(peer);
            self.send(path, theirs.name, Kind::Welcome, &ours);
        }
    }

    pub fn is_calling(&self, peer: PeerId) -> bool {
        matches!(self.contacts.get(peer), Some(Some(Contact { stage: Stage::Calling, .. })))
    }

    /// Whether this greeting would make or renew the peer's link, and does not have to wait for another to end.
    pub fn would_admit(&self, peer: PeerId, theirs: Option<&Greeting>) -> bool {
        let known = self.contacts.get(peer).and_then(Option::as_ref).filter(|it| it.stage != Stage::Calling);
        known
            .is_none_or(|it| it.stage != Stage::Lost && theirs.is_some_and(|theirs| theirs.name == it.theirs))
    }

    /// Takes a peer's greeting, from its call or its answer. Fails with why the two processes' ports cannot meet.
    pub fn admit(&mut self, peer: PeerId, theirs: &Greeting) -> Result<bool, String> {
        if !self.would_admit(peer, Some(theirs)) {
            return Ok(false);
        } else if !theirs.is_sound() {
            return Err("the peer's verbs address is malformed".into());
        }
        let place = self.locate(&theirs.card)?;
        if !self.knows(peer) {
            self.add(peer, place);
        }
        let contact = contact(&mut self.contacts, peer);
        if contact.stage == Stage::Calling {
            (contact.stage, contact.place, contact.theirs) = (Stage::Meeting, place, theirs.name);
            (contact.credits, contact.received) = (theirs.credits, position(theirs.name.first_number(), 0));
            contact.allows_socket = theirs.allows_socket && self.shared.tuning.allows_sockets;
            let link = find(&mut self.links, peer);
            link.resume(contact);
            (link.call, link.explore_at) = (None, self.shared.now);
            link.awaits_leader &= theirs.has_room;
            self.chores.push_back((peer, Chore::Meet));
        }
        Ok(true)
    }

    /// Takes the next step towards opening a link. It waits for a bundle only if both ends had room for one.
    pub(super) fn meet(&mut self, peer: PeerId, signals: &mut Signals) {
        let is_meeting = |it: &mut Self| contact(&mut it.contacts, peer).stage == Stage::Meeting;
        while is_meeting(self) && find(&mut self.links, peer).receiver.is_note_next() == Some(true) {
            self.take_piece(peer, signals);
        }
        if !is_meeting(self) {
            return;
        }
        self.explore(peer);
        let (has_path, now) = (self.path(peer).is_some(), self.shared.now);
        let (link, contact) = (find(&mut self.links, peer), contact(&mut self.contacts, peer));
        let site = &self.sites[contact.place.site];
        if link.awaits_leader && contact.leads() && site.is_mustered(now) {
            self.invite_or_pass(peer);
        }
        let (has_route, link) = (self.has_route(peer), find(&mut self.links, peer));
        let is_forming = link.awaits_leader || (link.bundle.is_some() && !link.has_open_bundle());
        if link.receiver.has_buffered() || (has_path && !(is_forming && has_route)) {
            self.open(peer, signals);
        } else if link.inquiry.is_none() {
            self.schedule(peer, now + MEETING_INTERVAL);
        }
    }

    pub(super) fn has_route(&self, peer: PeerId) -> bool {
        self.contacts[peer].as_ref().is_some_and(|it| self.sites[it.place.site].chosen != 0)
    }

    pub(super) fn open(&mut self, peer: PeerId, signals: &mut Signals) {
        // The peer's bytes can open a link before this end has found a way of its own.
        let is_on_socket = match self.path(peer) {
            Some(path) => path == Self::socket_path(peer),
            None => find(&mut self.links, peer).receiver.is_next_from_socket(),
        };
        self.count(peer, Some(is_on_socket));
        contact(&mut self.contacts, peer).stage = Stage::Open;
        signals.push_back(Signal::Opened(peer));
        let link = find(&mut self.links, peer);
        link.is_open = true;
        if std::mem::take(&mut link.awaits_leader) {
            link.is_due_a_bundle = true;
            // The other end may still be waiting to hear.
            link.notes.extend(contact(&mut self.contacts, peer).leads().then_some(Note::Pass));
        }
        link.signal(peer, signals);
        self.schedule(peer, self.shared.now);
    }
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("these types always encode")
}
