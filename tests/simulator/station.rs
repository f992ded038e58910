//! A rank's real links, with what the network does around them: their clock, and their sockets.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use ferry::transport::link::packet::Name;
use ferry::transport::link::{Greeting, Links, News, Tuning};
use ferry::transport::{PeerId, Signals};

use crate::device::Devices;
use crate::plan::Plan;
use crate::sockets::SocketEvent;
use crate::wire::{MadeUpWire, Tap};

pub struct Station {
    rank: usize,
    pub links: Links<MadeUpWire>,
    devices: Rc<RefCell<Devices>>,
    last_tick: Option<Duration>,
    /// What a user would have been told.
    pub notices: Vec<News>,
}

impl Station {
    pub fn new(rank: usize, devices: &Rc<RefCell<Devices>>, plan: &Plan) -> Self {
        let Plan { rings, busy_chunks, bundles, stripe, allows_sockets, timeout, .. } = *plan;
        let tuning = Tuning {
            credits: plan.credits as u32,
            rings,
            busy_chunks,
            bundles,
            stripe,
            allows_sockets,
            timeout,
        };
        let card = devices.borrow().cables.card(rank);
        let links = Links::new(MadeUpWire::new(rank, Rc::clone(devices), plan), card, tuning);
        Self { rank, links, devices: Rc::clone(devices), last_tick: None, notices: Vec::new() }
    }

    /// As if the greeting had come through a socket.
    pub fn admit(&mut self, peer: PeerId, theirs: &Greeting) {
        assert_eq!(self.links.admit(peer, theirs), Ok(true));
        self.tap(peer, theirs.name);
    }

    pub fn tap(&mut self, peer: PeerId, theirs: Name) {
        let tap = Tap::new(self.links.greeting(peer).name, theirs);
        self.links.wire_mut().taps.insert(peer.0, tap);
        self.note_state();
    }

    pub fn release(&mut self, peer: PeerId) {
        self.links.release(peer);
        if let Some(tap) = self.links.wire_mut().taps.remove(&peer.0) {
            self.devices
                .borrow_mut()
                .sockets
                .close(|one, other| [one, other].contains(&(self.rank, tap.ours)));
        }
        self.note_state();
    }

    pub fn is_due(&self) -> bool {
        self.last_tick != Some(self.devices.borrow().clock)
    }

    /// Time passes only while some link has work that needs it.
    pub fn note_state(&mut self) {
        self.devices.borrow_mut().is_settled[self.rank] = self.links.is_settled();
    }

    pub fn poll(&mut self, signals: &mut Signals) {
        self.links.poll(signals);
        while let Some(event) = { self.devices.borrow_mut().sockets.events[self.rank].pop_front() } {
            self.take_event(event, signals);
        }
        if self.is_due() {
            let clock = *self.last_tick.insert(self.devices.borrow().clock);
            self.links.tick(clock, signals);
        }
        while let Some(news) = self.links.next_news() {
            self.take_news(news);
        }
        self.note_state();
    }

    fn take_event(&mut self, event: SocketEvent, signals: &mut Signals) {
        let mut devices = self.devices.borrow_mut();
        devices.motion += 1;
        let (sockets, rank) = (&mut devices.sockets, self.rank);
        match event {
            SocketEvent::Call(caller, callee) if sockets.wanted.contains(&(caller, callee)) => {
                sockets.wanted.retain(|&it| it != (caller, callee));
                let peer =
                    self.links.named(callee.1).filter(|peer| self.links.wire().taps.contains_key(&peer.0));
                let is_early = peer.is_none() && self.links.named(callee.1).is_some();
                let answer = match peer {
                    Some(_) => SocketEvent::Answered,
                    None if is_early => SocketEvent::Closed,
                    None => SocketEvent::Refused,
                };
                sockets.events[caller.0].push_back(answer(caller.1));
                sockets.open.extend(peer.map(|_| (caller, callee)));
                peer.into_iter().for_each(|peer| self.links.gain_socket(peer, false));
            }
            SocketEvent::Call(..) => {}
            SocketEvent::Answered(name) => {
                let peer = self.links.named(name).filter(|_| sockets.other_end((rank, name)).is_some());
                peer.into_iter().for_each(|peer| self.links.gain_socket(peer, true));
            }
            SocketEvent::Closed(name) => {
                let has_another = sockets.other_end((rank, name)).is_some();
                self.links
                    .named(name)
                    .into_iter()
                    .for_each(|peer| self.links.lose_socket(peer, has_another, None));
            }
            SocketEvent::Refused(name) => {
                drop(devices);
                self.links
                    .named(name)
                    .into_iter()
                    .for_each(|peer| self.links.hang_up(peer, "it has gone".into(), signals));
            }
        }
    }

    fn take_news(&mut self, news: News) {
        let devices = &mut *self.devices.borrow_mut();
        let party = |peer: PeerId| self.links.wire().taps.get(&peer.0).map(|tap| (self.rank, tap.ours));
        match news {
            News::Call(..) => {}
            News::WantSocket(peer, call) => {
                let callee = (call.0.host as usize, call.1);
                let Some(caller) = party(peer) else { return self.links.lose_socket(peer, false, None) };
                if devices.cables.is_dead[callee.0] {
                    return devices.sockets.events[self.rank].push_back(SocketEvent::Refused(caller.1));
                }
                devices.sockets.wanted.push((caller, callee));
                devices.sockets.events[callee.0].push_back(SocketEvent::Call(caller, callee));
            }
            News::DropSocket(peer) => devices.sockets.close(|maker, _| Some(maker) == party(peer)),
            other => {
                devices.tally.extend(match other {
                    News::RouteLost(_, Some(_)) => Some("fail-over from a port that is down"),
                    News::RouteLost(_, None) => Some("fail-over from a route"),
                    News::RouteBack(_) => Some("fail-back"),
                    News::Narrow(..) => Some("narrow path"),
                    _ => None,
                });
                self.notices.push(other);
            }
        }
    }
}
