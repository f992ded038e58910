//! Takes a connection through the handshake, on either side, and decides what will carry it.

use std::io;
use std::time::Duration;

use super::handshake::{self, Hello, Mailbox, Ready, Reply};
use super::network::{Link, Network, Phase, describe_loss, find};
use super::poller::{NOTHING, READ, Source, WRITE, Wire};
use super::tcp::{Dial, Stream, Task};
use super::verbs::Address;
use super::{Caller, Knock, PeerId, Signal, clock};
use crate::card::Card;
use crate::config::{PREFIX, TransportChoice};

pub struct Setup {
    step: Step,
    mailbox: Mailbox,
    /// Who is at the other end, for a notice.
    whom: String,
}

enum Step {
    Resting(Dial),
    Connecting(Dial),
    AwaitingReply(Dial),
    Probing,
    /// Whether this side has a queue pair ready, or why not.
    AwaitingReady(Result<(), String>),
}

const NO_PORT: &str = "the peer has no usable RDMA port, or is set to TCP";

impl Network {
    pub(super) fn start_dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        self.attempt(peer, Dial::new(card, caller, &self.routes, self.timeout(), clock::coarse()));
    }

    fn attempt(&mut self, peer: PeerId, mut dial: Dial) {
        match dial.attempt(clock::coarse()) {
            Ok((socket, task)) => {
                let whom = format!("a peer at {}", dial.address().ip());
                let step = match task {
                    Task::Rest => Step::Resting(dial),
                    Task::Greet => Step::Connecting(dial),
                    Task::AwaitReply => Step::AwaitingReply(dial),
                };
                self.begin_setup(peer, Wire::new(socket), step, whom);
                // On loopback the kernel has connected already.
                self.advance_setup(peer);
            }
            Err(failure) if failure.is_absence() => {
                self.abandon_setup(peer);
                self.signals.push_back(Signal::Absent(peer, failure.to_string().into()));
            }
            Err(failure) => self.fail_setup(peer, failure.to_string()),
        }
    }

    fn begin_setup(&mut self, peer: PeerId, mut wire: Wire, step: Step, whom: String) {
        let interest = match step {
            Step::Resting(_) => NOTHING,
            Step::Connecting(_) => WRITE,
            _ => READ,
        };
        let watched = self
            .health
            .configure(&wire.socket)
            .and_then(|()| self.poller.watch(&mut wire, Source::Link(peer), interest));
        self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
        self.links[peer.index()] = Some(Link::new(wire, Setup { step, mailbox: Mailbox::default(), whom }));
        self.setups.push(peer);
        if let Err(error) = watched {
            self.fail_setup(peer, format!("cannot set up a socket: {error}"));
        }
    }

    /// Takes out a link that is being set up. Its queue pair stays, for the next attempt.
    fn take_setup(&mut self, peer: PeerId) -> Option<(Wire, Option<Dial>)> {
        self.setups.retain(|&other| other != peer);
        let Link { wire, phase, .. } = self.links.get_mut(peer.index())?.take()?;
        let Phase::Setup(setup) = phase else { return Some((wire, None)) };
        match setup.step {
            Step::Resting(dial) | Step::Connecting(dial) | Step::AwaitingReply(dial) => {
                Some((wire, Some(dial)))
            }
            _ => Some((wire, None)),
        }
    }

    fn abandon_setup(&mut self, peer: PeerId) {
        self.verbs.iter_mut().for_each(|verbs| verbs.release(peer));
        self.take_setup(peer).into_iter().for_each(|(wire, _)| self.poller.close(wire));
    }

    pub(super) fn fail_setup(&mut self, peer: PeerId, cause: String) {
        self.abandon_setup(peer);
        self.signals.push_back(Signal::Lost(peer, cause.into()));
    }

    /// Tries again, or elsewhere, if the callee has not answered yet.
    pub(super) fn setback(&mut self, peer: PeerId, error: &io::Error) {
        let dial = self.take_setup(peer).and_then(|(wire, dial)| {
            self.poller.close(wire);
            dial
        });
        match dial {
            Some(mut dial) => {
                dial.failed(error, clock::coarse());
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
                    .is_some_and(|(_, it)| matches!(&it.step, Step::Resting(dial) | Step::Connecting(dial) | Step::AwaitingReply(dial) if dial.is_overdue(now)))
            };
            // The program may have been away for longer than the attempt took.
            if is_overdue(self) {
                self.advance_setup(peer);
                if is_overdue(self)
                    && let Some((mut wire, Some(mut dial))) = self.take_setup(peer)
                {
                    self.poller.ignore(&mut wire);
                    dial.set_aside(wire.socket, now);
                    self.attempt(peer, dial);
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
            Step::Resting(_) => Ok(()),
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
        let Step::Connecting(mut dial) = std::mem::replace(&mut setup.step, Step::Probing) else {
            unreachable!()
        };
        let bytes = dial.greeting.take().unwrap_or_else(|| {
            let verbs = if dial.card.has_verbs { self.prepare_verbs(peer) } else { Err(NO_PORT.into()) };
            let hello = handshake::encode(&Hello { caller: dial.caller.clone(), verbs });
            [handshake::preamble(&dial.card.secret), hello].concat()
        });
        dial.greeting = Some(bytes.clone());
        dial.greeted(clock::coarse());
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
        if let Some((_, setup)) = self.setup(peer)
            && let Step::AwaitingReply(dial) = std::mem::replace(&mut setup.step, Step::Probing)
        {
            dial.answered(&mut self.routes, clock::coarse());
        }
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
                matches!(&setup.step, Step::Resting(dial) | Step::Connecting(dial) | Step::AwaitingReply(dial) if dial.gives_way(&self.card))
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
