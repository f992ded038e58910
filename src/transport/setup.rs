//! Takes a connection through the handshake, on either side, and decides what will carry it.

use std::io;
use std::time::Duration;

use super::handshake::{self, Hello, Mailbox, Ready, Reply};
use super::network::{Link, Network, Phase, describe_loss, find};
use super::poller::{READ, Source, WRITE, Wire};
use super::tcp::{self, Dial, Stream, address};
use super::verbs::Address;
use super::{Caller, Knock, PeerId, Signal};
use crate::card::Card;
use crate::config::{PREFIX, TransportChoice};

pub struct Setup {
    step: Step,
    mailbox: Mailbox,
    /// Who is at the other end, for a notice.
    whom: String,
}

enum Step {
    Connecting(Dial),
    AwaitingReply(Dial),
    Probing,
    /// Whether this side has a queue pair ready, or why not.
    AwaitingReady(Result<(), String>),
}

const NO_PORT: &str = "the peer has no usable RDMA port, or is set to TCP";

impl Network {
    pub(super) fn start_dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        let addresses = address::candidates(&card, self.card.host, &self.interfaces);
        self.attempt(peer, Dial::new(card, caller, addresses, self.timeout()));
    }

    fn attempt(&mut self, peer: PeerId, mut dial: Dial) {
        match dial.attempt() {
            Ok(socket) => {
                let whom = format!("a peer at {}", dial.card.addresses[0]);
                self.begin_setup(peer, Wire::new(socket), Step::Connecting(dial), whom);
                // On loopback the kernel has connected already.
                self.advance_setup(peer);
            }
            Err(cause) => self.fail_setup(peer, cause),
        }
    }

    fn begin_setup(&mut self, peer: PeerId, mut wire: Wire, step: Step, whom: String) {
        let interest = if matches!(step, Step::Connecting(_)) { WRITE } else { READ };
        let watched = tcp::configure(&wire.socket, self.timeout())
            .and_then(|()| self.poller.watch(&mut wire, Source::Link(peer), interest));
        self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
        self.links[peer.index()] = Some(Link::new(wire, Setup { step, mailbox: Mailbox::default(), whom }));
        self.setups.push(peer);
        if let Err(error) = watched {
            self.fail_setup(peer, format!("cannot set up a socket: {error}"));
        }
    }

    /// Drops a link that is being set up, and returns how far it had got.
    fn abandon_setup(&mut self, peer: PeerId) -> Option<Step> {
        self.verbs.iter_mut().for_each(|verbs| verbs.release(peer));
        self.setups.retain(|&other| other != peer);
        let Link { wire, phase, .. } = self.links.get_mut(peer.index())?.take()?;
        self.poller.close(wire);
        if let Phase::Setup(setup) = phase { Some(setup.step) } else { None }
    }

    pub(super) fn fail_setup(&mut self, peer: PeerId, cause: String) {
        self.abandon_setup(peer);
        self.signals.push_back(Signal::Lost(peer, cause.into()));
    }

    /// Tries again, or elsewhere, if the callee has not answered yet.
    fn setback(&mut self, peer: PeerId, error: &io::Error) {
        match self.abandon_setup(peer) {
            Some(Step::Connecting(mut dial) | Step::AwaitingReply(mut dial)) => {
                dial.failed(error);
                self.attempt(peer, dial);
            }
            _ => self.fail_setup(peer, describe_loss(error)),
        }
    }

    fn setup(&mut self, peer: PeerId) -> Option<(&mut Wire, &mut Setup)> {
        let Link { wire, phase: Phase::Setup(setup), .. } = find(&mut self.links, peer)? else { return None };
        Some((wire, setup))
    }

    pub(super) fn check_dials(&mut self, now: Duration) {
        for peer in self.setups.clone() {
            let is_overdue = |network: &mut Self| {
                network
                    .setup(peer)
                    .is_some_and(|(_, it)| matches!(&it.step, Step::Connecting(dial) if dial.is_overdue(now)))
            };
            // The program may have been away for longer than the attempt took.
            if is_overdue(self) {
                self.advance_setup(peer);
                if is_overdue(self) {
                    self.setback(peer, &io::ErrorKind::TimedOut.into());
                }
            }
        }
    }

    pub(super) fn advance_setup(&mut self, peer: PeerId) {
        if let Err(error) = self.take_step(peer) {
            self.setback(peer, &error);
        }
    }

    fn take_step(&mut self, peer: PeerId) -> io::Result<()> {
        let Some((Wire { socket, .. }, setup)) = self.setup(peer) else { return Ok(()) };
        match &setup.step {
            Step::Connecting(_) => match socket.take_error()? {
                Some(error) => Err(error),
                None if socket.peer_addr().is_ok() => self.say_hello(peer),
                None => Ok(()),
            },
            Step::AwaitingReply(_) => {
                setup.mailbox.message(socket)?.map_or(Ok(()), |reply| self.take_reply(peer, reply))
            }
            Step::Probing => handshake::expect_silence(socket),
            Step::AwaitingReady(ours) => {
                if let Some(Ready(theirs)) = setup.mailbox.message(socket)? {
                    let verbs = ours.clone().and(theirs);
                    self.conclude(peer, verbs);
                }
                Ok(())
            }
        }
    }

    fn prepare_verbs(&mut self, peer: PeerId) -> Result<Address, String> {
        self.verbs.as_mut().map_err(|why| why.clone())?.prepare(peer)
    }

    fn say_hello(&mut self, peer: PeerId) -> io::Result<()> {
        let Some((_, setup)) = self.setup(peer) else { return Ok(()) };
        let Step::Connecting(dial) = std::mem::replace(&mut setup.step, Step::Probing) else {
            unreachable!()
        };
        let verbs = if dial.card.has_verbs { self.prepare_verbs(peer) } else { Err(NO_PORT.into()) };
        let mut bytes = handshake::preamble(&dial.card.secret);
        bytes.extend(handshake::encode(&Hello { caller: dial.caller.clone(), verbs }));
        let Some(Link { wire, phase: Phase::Setup(setup), .. }) = find(&mut self.links, peer) else {
            unreachable!()
        };
        setup.step = Step::AwaitingReply(dial);
        self.poller.watch(wire, Source::Link(peer), READ)?;
        handshake::send(&wire.socket, &bytes)
    }

    fn take_reply(&mut self, peer: PeerId, reply: Reply) -> io::Result<()> {
        let welcome = match reply {
            Reply::Welcome(welcome) => welcome,
            Reply::Refused(why) => return Err(io::Error::other(why.replace(char::is_control, " "))),
        };
        self.setup(peer).into_iter().for_each(|(_, setup)| setup.step = Step::Probing);
        let probing = welcome.and_then(|(theirs, our_gid)| {
            let verbs = self.verbs.as_mut().map_err(|why| why.clone())?;
            verbs.connect(peer, &theirs, (our_gid.into(), 0))?;
            verbs.probe(peer, &mut self.signals);
            Ok(())
        });
        if probing.is_err() {
            self.say_ready(peer, probing);
        }
        Ok(())
    }

    pub(super) fn finish_probes(&mut self) {
        while let Some((peer, outcome)) = self.verbs.as_mut().ok().and_then(|verbs| verbs.probes.pop()) {
            if self.setup(peer).is_some_and(|(_, setup)| matches!(setup.step, Step::Probing)) {
                self.say_ready(peer, outcome);
            }
        }
    }

    fn say_ready(&mut self, peer: PeerId, verbs: Result<(), String>) {
        // Told that verbs failed, a callee that allows TCP would take the connection for open.
        let is_hopeless = verbs.is_err() && self.settings.transport == TransportChoice::Verbs;
        let Some((wire, _)) = self.setup(peer) else { return };
        match if is_hopeless {
            Ok(())
        } else {
            handshake::send(&wire.socket, &handshake::encode(&Ready(verbs.clone())))
        } {
            Ok(()) => self.conclude(peer, verbs),
            Err(error) => self.setback(peer, &error),
        }
    }

    /// When both ends call at once, the one with the smaller secret wins. The other's knock waits at the
    /// winner's door until its owner hangs up.
    pub(super) fn admit(&mut self, knock: Knock, peer: PeerId) {
        let gives_way = match find(&mut self.links, peer).map(|link| &link.phase) {
            None => true,
            Some(Phase::Setup(setup)) => {
                matches!(&setup.step, Step::Connecting(dial) | Step::AwaitingReply(dial) if dial.card.secret < self.card.secret)
            }
            Some(_) => false,
        };
        if !gives_way {
            return self.door.postpone(knock, None);
        }
        self.abandon_setup(peer);
        let (wire, hello) = self.door.admit(knock);
        let welcome = hello.verbs.and_then(|theirs| {
            let mut ours = self.prepare_verbs(peer)?;
            let gids = ours.pair_gids(&theirs)?;
            self.verbs.as_mut().map_err(|why| why.clone())?.connect(peer, &theirs, gids)?;
            ours.gids = vec![ours.gids[gids.0]];
            Ok((ours, gids.1 as u8))
        });
        let verbs = welcome.as_ref().map(drop).map_err(Clone::clone);
        let refusal = self.verbs_required(&verbs);
        let sent = handshake::send(
            &wire.socket,
            &handshake::encode(&refusal.clone().map_or(Reply::Welcome(welcome), Reply::Refused)),
        );
        let whom = match hello.caller {
            Caller::Rank { rank, .. } => format!("rank {rank}"),
            Caller::Port { .. } => "another job".into(),
        };
        self.begin_setup(peer, wire, Step::AwaitingReady(verbs), whom);
        if let Some(cause) = refusal.or(sent.err().map(|error| describe_loss(&error))) {
            self.fail_setup(peer, cause);
        }
    }

    /// Why the connection must fail, if verbs has and TCP is not allowed.
    fn verbs_required(&self, verbs: &Result<(), String>) -> Option<String> {
        let why = verbs.as_ref().err().filter(|_| self.settings.transport == TransportChoice::Verbs)?;
        Some(format!("{PREFIX}TRANSPORT is verbs, but {why}"))
    }

    fn conclude(&mut self, peer: PeerId, outcome: Result<(), String>) {
        if let Some(cause) = self.verbs_required(&outcome) {
            return self.fail_setup(peer, cause);
        }
        let Some(Link { phase, .. }) = find(&mut self.links, peer) else { return };
        let open = if outcome.is_ok() { Phase::Verbs } else { Phase::Tcp(Stream::default()) };
        let Phase::Setup(setup) = std::mem::replace(phase, open) else {
            unreachable!("only a setup concludes")
        };
        self.setups.retain(|&other| other != peer);
        self.signals.push_back(Signal::Opened(peer));
        log::debug!("connected to {} over {}", setup.whom, if outcome.is_ok() { "verbs" } else { "TCP" });
        *if outcome.is_ok() { &mut self.pace.verbs_links } else { &mut self.pace.tcp_links } += 1;
        *if outcome.is_ok() { &mut self.pace.verbs_opened } else { &mut self.pace.tcp_opened } += 1;
        match (&mut self.verbs, outcome) {
            (Ok(verbs), Ok(())) => verbs.activate(peer, &mut self.signals),
            (Ok(verbs), Err(why)) => {
                verbs.release(peer);
                self.notices.once(
                    "fallback",
                    Some(format!("using TCP instead of verbs to reach {}: {why}", setup.whom)),
                );
            }
            (Err(_), _) => {}
        }
    }
}
