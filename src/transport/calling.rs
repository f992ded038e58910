//! How the network connects a peer: through shared memory, by datagram or over TCP. And the sockets that links ask for.

use std::io;

use socket2::Domain;

use super::clock;
use super::connector::Answered;
use super::handshake::{FINALIZED, Hello, Reply, encode};
use super::link::{Greeting, News};
use super::network::{Carrier, Network, links, neighbours};
use super::node::Outcome;
use super::tcp::DialFailure;
use super::tcp::listener::Admitted;
use super::tcp::poller::{READ, Source, WatchedSocket};
use super::tcp::socket::{describe_loss, send_all};
use super::tcp::tunnels::TunnelId;
use super::traits::{Answer, CallId, Caller, PeerId, Signal};
use crate::card::Card;
use crate::config::named;

fn whom(card: &Card) -> String {
    format!("a peer at {}", card.addresses[0].ip)
}

impl Network {
    pub(super) fn call(&mut self, peer: PeerId, card: Card, caller: Caller) {
        if let Some(neighbours) = self.neighbours.as_mut().filter(|_| card.local_socket.is_some()) {
            if card.host == self.connector.card().host {
                neighbours.dial(peer, card, caller);
                return self.advance_local_call(peer);
            }
            self.strays
                .insert(peer, io::Error::other("it has another kernel, network namespace or host name"));
        }
        self.call_afar(peer, card, caller);
    }

    fn call_afar(&mut self, peer: PeerId, card: Card, caller: Caller) {
        let dialled = self
            .links
            .as_mut()
            .map_err(|why| why.clone())
            .and_then(|it| it.dial(peer, &card, caller.clone()));
        if let Err(why) = dialled {
            let hello = Hello::Call { caller, verbs: Err(why), requires_verbs: self.requires_verbs };
            self.connector.dial(peer, card, hello, clock::coarse());
        }
        self.follow_up();
    }

    pub(super) fn advance_local_call(&mut self, peer: PeerId) {
        match neighbours(&mut self.neighbours).advance(peer) {
            None => {}
            Some(Outcome::Open) => {
                log::debug!("connected to a neighbour through shared memory");
                self.carriers.set(peer, Carrier::Mailbox);
                self.signals.push_back(Signal::Opened(peer));
            }
            Some(Outcome::Failed(cause)) => self.signals.push_back(Signal::Lost(peer, cause)),
            // Most likely it has gone, which that call will find out.
            Some(Outcome::TryNetwork(dial, why)) => {
                self.strays.insert(peer, why);
                self.call_afar(peer, dial.0, dial.1);
            }
        }
    }

    /// Whether a peer has a connection that is no link, or is placing a call to a neighbour that wins.
    fn is_taken(&self, peer: PeerId) -> bool {
        matches!(self.carrier(peer), Carrier::Tcp | Carrier::Mailbox)
            || self.neighbours.as_ref().is_some_and(|it| !it.gives_way(peer, self.card()))
    }

    fn has_link(&self, peer: PeerId) -> bool {
        self.links.as_ref().is_ok_and(|it| it.knows(peer))
    }

    pub(super) fn take_call(&mut self, call: CallId, answer: Answer) {
        let peer = if let Answer::Admit(peer) = answer { Some(peer) } else { None };
        if call.0 & CallId::DATAGRAM != 0 {
            // A call of ours that offers no link, or goes to a neighbour, may have been answered already.
            let is_calling = |peer| {
                self.connector.is_calling(peer)
                    || self.neighbours.as_ref().is_some_and(|it| it.has_call(peer))
            };
            let peer = peer.filter(|&it| !self.is_taken(it) && (self.has_link(it) || !is_calling(it)));
            links(&mut self.links).answer(call, peer);
            return self.follow_up();
        }
        let has_connection = peer.is_some_and(|peer| {
            let theirs = self.connector.listener().greeting(call).cloned();
            self.is_taken(peer) || self.links.as_ref().is_ok_and(|it| !it.would_admit(peer, theirs.as_ref()))
        });
        let admitted =
            self.connector.answer(call, answer, has_connection, clock::coarse(), &mut self.signals);
        let Some((peer, admitted)) = peer.zip(admitted) else { return };
        self.neighbours.iter_mut().for_each(|it| it.release(peer));
        match admitted {
            Ok(Admitted { socket, .. }) if socket.domain().is_ok_and(|domain| domain == Domain::UNIX) => {
                self.drop_link(peer);
                neighbours(&mut self.neighbours).admit(peer, socket);
                self.advance_local_call(peer);
            }
            Ok(admitted) => self.welcome(peer, admitted),
            // The caller goes on by datagram.
            Err(_) if self.has_link(peer) => self.close_tunnel((peer, true), None),
            Err(error) => self.give_up(peer, format!("cannot accept its connection: {error}").into()),
        }
        self.follow_up();
    }

    pub(super) fn drop_link(&mut self, peer: PeerId) {
        if let Ok(links) = &mut self.links {
            links.release(peer);
            [true, false].into_iter().for_each(|is_ours| _ = links.wire_mut().tunnels.close((peer, is_ours)));
        }
    }

    fn give_up(&mut self, peer: PeerId, cause: Box<str>) {
        self.drop_link(peer);
        self.signals.push_back(Signal::Lost(peer, cause));
    }

    /// Makes the link that a greeting offers, and returns ours. Fails with why the socket must be the stream instead.
    fn link_up(
        &mut self,
        peer: PeerId,
        theirs: Result<Box<Greeting>, String>,
    ) -> Result<Box<Greeting>, String> {
        let linked = theirs.and_then(|theirs| {
            let links = self.links.as_mut().map_err(|why| why.clone())?;
            links.admit(peer, &theirs).map(|_| links.greeting(peer).into())
        });
        linked.inspect_err(|_| self.drop_link(peer))
    }

    fn welcome(&mut self, peer: PeerId, Admitted { mut socket, caller, verbs, requires_verbs }: Admitted) {
        let ours = self.link_up(peer, verbs);
        let reply = match &ours {
            Err(why) if requires_verbs || self.requires_verbs => {
                Reply::Refused(format!("{} is verbs, but {why}", named("TRANSPORT")))
            }
            _ => Reply::Welcome(ours.clone()),
        };
        let configured =
            self.connector.health().configure(&socket).and_then(|()| socket.watch(Source::Peer(peer), READ));
        match (configured.and_then(|()| send_all(&socket, &encode(&reply))), reply, ours) {
            (Ok(()), _, Ok(_)) => self.add_tunnel((peer, false), socket),
            (Ok(()), Reply::Welcome(_), Err(why)) => {
                let whom = if let Caller::Rank { rank, .. } = caller {
                    format!("rank {rank}")
                } else {
                    "another job".into()
                };
                self.add_stream(peer, socket, &whom, &why);
            }
            (sent, reply, ours) => {
                socket.close();
                match (sent, reply) {
                    (_, Reply::Refused(cause)) => self.give_up(peer, cause.into()),
                    (Err(error), _) if ours.is_err() => self.give_up(peer, describe_loss(&error)),
                    // Admitting it has ended any call of ours.
                    _ => self.close_tunnel((peer, true), None),
                }
            }
        }
    }

    fn add_stream(&mut self, peer: PeerId, socket: WatchedSocket, whom: &str, why: &str) {
        log::debug!("connected to {whom} over TCP");
        self.carriers.set(peer, Carrier::Tcp);
        self.signals.push_back(Signal::Opened(peer));
        self.stats.tcp_connections += 1;
        self.stats.tcp_connections_total += 1;
        self.streams.add(peer, socket);
        self.note_stray(peer, whom);
        if self.links.is_ok() {
            self.notices.once("fallback", || format!("using TCP instead of verbs to reach {whom}: {why}"));
        }
    }

    /// For a connection that has opened.
    pub(super) fn note_stray(&mut self, peer: PeerId, whom: &str) {
        if let Some(why) = self.strays.remove(&peer) {
            self.notices.once("stray", || {
                format!("using the network instead of shared memory to reach {whom}: {why}")
            });
        }
    }

    fn add_tunnel(&mut self, (peer, is_ours): TunnelId, socket: WatchedSocket) {
        match links(&mut self.links).wire_mut().tunnels.add((peer, is_ours), socket) {
            Ok(()) => links(&mut self.links).gain_socket(peer, is_ours),
            Err(error) => self.close_tunnel((peer, is_ours), Some(describe_loss(&error))),
        }
    }

    pub(super) fn close_tunnel(&mut self, id: TunnelId, failure: Option<Box<str>>) {
        let links = links(&mut self.links);
        links.wire_mut().tunnels.close(id);
        let has_another = links.wire().tunnels.has(id.0);
        links.lose_socket(id.0, has_another, failure);
    }

    /// Passes on what the connector, its listener and the links have for each other.
    #[inline(never)]
    pub(super) fn follow_up(&mut self) {
        while let Some((socket, name)) = self.connector.listener().next_rejoining() {
            let peer = self.links.as_ref().ok().and_then(|it| it.named(name));
            // One that came on the spare descriptor is not refused, which would mean that the link has gone.
            let reply =
                encode(&if peer.is_some() { Reply::Rejoined } else { Reply::Refused(FINALIZED.into()) });
            let is_kept = self.connector.listener().restore_spare().is_ok() || peer.is_none();
            let is_told = is_kept
                && self
                    .connector
                    .health()
                    .configure(&socket)
                    .and_then(|()| send_all(&socket, &reply))
                    .is_ok();
            match peer.filter(|_| is_told) {
                Some(peer) => self.add_tunnel((peer, false), socket),
                None => socket.close(),
            }
        }
        while let Some((peer, outcome)) = self.connector.next_outcome() {
            match outcome {
                Ok(answered) => self.take_reply(peer, answered),
                Err(failure) => self.take_failure(peer, &failure),
            }
        }
        while let Some(news) = self.links.as_mut().ok().and_then(|it| it.next_news()) {
            self.take_news(news);
        }
    }

    fn take_reply(&mut self, peer: PeerId, Answered { socket, reply, whom }: Answered) {
        let is_joined = self.has_link(peer) && !links(&mut self.links).is_calling(peer);
        let cause = match reply {
            _ if is_joined => return self.add_tunnel((peer, true), socket),
            Reply::Welcome(Err(why)) => {
                self.drop_link(peer);
                return self.add_stream(peer, socket, &whom, &why);
            }
            Reply::Welcome(theirs) if self.has_link(peer) => match self.link_up(peer, theirs) {
                Ok(_) => return self.add_tunnel((peer, true), socket),
                Err(why) => why,
            },
            _ => "the handshake is malformed".into(),
        };
        socket.close();
        self.give_up(peer, cause.into());
    }

    fn take_failure(&mut self, peer: PeerId, failure: &DialFailure) {
        let cause = failure.to_string().into();
        if matches!(failure, DialFailure::Starved(_)) && self.has_link(peer) {
            self.notices.once("no socket", || format!("cannot tell whether a silent peer has died: {cause}"));
            return self.close_tunnel((peer, true), None);
        }
        match (self.has_link(peer) && !links(&mut self.links).is_calling(peer), failure.is_absence()) {
            (true, true) => links(&mut self.links).hang_up(peer, cause, &mut self.signals),
            (true, false) => self.close_tunnel((peer, true), Some(cause)),
            (false, true) => {
                self.drop_link(peer);
                self.signals.push_back(Signal::Absent(peer, cause));
            }
            (false, false) => self.give_up(peer, cause),
        }
    }

    fn take_news(&mut self, news: News) {
        let names = |network: &mut Self| links(&mut network.links).wire().rails.names();
        match news {
            News::Call(peer, call) => {
                let (card, caller, greeting) = *call;
                let hello = Hello::Call { caller, verbs: Ok(greeting.into()), requires_verbs: self.requires_verbs };
                self.connector.dial_in_turn(peer, card, hello);
            }
            News::WantSocket(peer, call) => self.connector.dial_in_turn(peer, call.0, Hello::Rejoin(call.1)),
            News::DropSocket(peer) => {
                self.connector.release(peer);
                self.close_tunnel((peer, true), None);
            }
            News::RouteLost(rail, why) => {
                let names = names(self);
                let last_resort = match self.requires_verbs {
                    true => format!("waits for up to {}", named("LINK_TIMEOUT")),
                    false => "goes over TCP".into(),
                };
                let (name, remedy) = (&names[usize::from(rail)], if names.len() > 1 { "takes another port, or " } else { "" });
                let what = why.map_or("has lost its path to a peer".into(), |why| format!("is out of use ({why})"));
                self.notices.change(name, format!("the port {name} {what}: until that is mended, its traffic {remedy}{last_resort}"));
            }
            News::RouteBack(rail) => {
                let name = &names(self)[usize::from(rail)];
                self.notices.change(name, format!("the port {name} is in use again"));
            }
            News::Narrow(card, mtu) => self.notices.once("narrow path", || {
                let (whom, name) = (whom(&card), named("MTU"));
                format!("the path to {whom} loses large packets, so it uses an MTU of {mtu}: mend it, or set {name}")
            }),
            News::Unreachable(_) if self.requires_verbs => {}
            News::Unreachable(card) => self.notices.once("fallback", || {
                format!("using TCP instead of verbs to reach {}: no datagram gets there and back", whom(&card))
            }),
            News::NoBundle(why) => self.notices.once("no queue pair", || {
                format!("some peers get datagrams instead of queue pairs, and their large messages are slower: {why}")
            }),
        }
    }
}
