//! Places and admits calls, and carries out their handshakes, until each connection is open or has failed.

use std::io;
use std::time::Duration;

use rustc_hash::FxHashMap;
use socket2::Domain;

use super::handshake::{self, Action, Dialogue, FINALIZED, Hello};
use super::tcp::health::{Health, Liveness};
use super::tcp::listener::Listener;
use super::tcp::poller::{NOTHING, Poller, READ, Source, WRITE, WatchedSocket};
use super::tcp::routes::Routes;
use super::tcp::socket::{describe_loss, read_up_to, send_all};
use super::tcp::{Dial, Task};
use super::traits::{Answer, CallId, Caller, PeerId, Signal, Signals};
use super::verbs::{MAX_MTU, Rail, Setback};
use crate::card::Card;
use crate::config::{Settings, TransportChoice};

const NO_PORT: &str = "the peer has no usable RDMA port, or is set to TCP";

/// What a step of the connector's may use besides.
pub struct Means<'a> {
    /// Or why there is none.
    pub rail: Result<&'a mut Rail, &'a str>,
    pub signals: &'a mut Signals,
    pub now: Duration,
}

impl Means<'_> {
    /// Its alarms come first: the port may have changed since the program last let ferry poll.
    fn rail(&mut self) -> Result<&mut Rail, Setback> {
        let rail = self.rail.as_deref_mut().map_err(|why| Setback::from(*why))?;
        rail.handle_alarms(self.signals);
        Ok(rail)
    }

    fn probe(&mut self, peer: PeerId) {
        if let Ok(rail) = &mut self.rail {
            rail.probe(peer, self.signals);
        }
    }

    fn release_queue_pair(&mut self, peer: PeerId) {
        if let Ok(rail) = &mut self.rail {
            rail.release(peer);
        }
    }

    fn fail(&mut self, peer: PeerId, cause: impl Into<Box<str>>) {
        self.release_queue_pair(peer);
        self.signals.push_back(Signal::Lost(peer, cause.into()));
    }
}

/// A connection that has just opened.
pub struct Opened {
    pub peer: PeerId,
    pub socket: WatchedSocket,
    /// Whether its queue pair works, or why its socket must carry its messages.
    pub verbs: Result<(), Setback>,
    /// The MTU that a call of ours had to come down to.
    pub narrowed_to: Option<u32>,
    /// Who is at the other end, for a notice.
    pub whom: String,
}

/// Where a call that has been admitted came from.
pub enum Admitted {
    Network,
    /// Its handshake is left to the caller of [`Connector::answer`].
    Neighbour(WatchedSocket),
}

struct Attempt {
    socket: WatchedSocket,
    dialogue: Dialogue,
    /// For a call of ours, until it is answered: the other addresses, and what to do with this socket.
    dial: Option<(Dial, Task)>,
    /// When to offer another queue pair.
    next_offer: Option<Duration>,
    liveness: Liveness,
    whom: String,
}

pub struct Connector {
    listener: Listener,
    attempts: FxHashMap<PeerId, Box<Attempt>>,
    opened: Vec<Opened>,
    card: Card,
    routes: Routes,
    poller: Poller,
    health: Health,
    timeout: Duration,
    requires_verbs: bool,
}

impl Connector {
    pub fn new(
        listener: Listener,
        card: Card,
        routes: Routes,
        poller: &Poller,
        health: Health,
        settings: &Settings,
    ) -> Self {
        Self {
            listener,
            attempts: FxHashMap::default(),
            opened: Vec::new(),
            card,
            routes,
            poller: poller.clone(),
            health,
            timeout: Duration::from_secs(settings.link_timeout.into()),
            requires_verbs: settings.transport == TransportChoice::Verbs,
        }
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    pub fn listener(&mut self) -> &mut Listener {
        &mut self.listener
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.attempts.is_empty()
    }

    pub fn next_opened(&mut self) -> Option<Opened> {
        self.opened.pop()
    }

    pub fn dial(&mut self, peer: PeerId, card: Card, caller: Caller, means: &mut Means<'_>) {
        self.try_next_address(peer, Dial::new(card, caller, &self.routes, self.timeout, means.now), means);
    }

    /// The queue pair stays from one address to the next.
    fn try_next_address(&mut self, peer: PeerId, mut dial: Dial, means: &mut Means<'_>) {
        match dial.attempt(means.now) {
            Ok((socket, task)) => {
                let attempt = Attempt {
                    socket: WatchedSocket::new(socket, &self.poller),
                    dialogue: Dialogue::call(self.requires_verbs),
                    whom: format!("a peer at {}", dial.address().ip()),
                    dial: Some((dial, task)),
                    next_offer: None,
                    liveness: Liveness::default(),
                };
                self.begin(peer, attempt, Vec::new(), means);
            }
            Err(failure) if failure.is_absence() => {
                means.release_queue_pair(peer);
                means.signals.push_back(Signal::Absent(peer, failure.to_string().into()));
            }
            Err(failure) => means.fail(peer, failure.to_string()),
        }
    }

    /// `has_connection` is whether the peer that the engine names has one already, or will have one elsewhere.
    pub fn answer(
        &mut self,
        call: CallId,
        answer: Answer,
        has_connection: bool,
        means: &mut Means<'_>,
    ) -> Option<Admitted> {
        let refusal = match answer {
            Answer::Admit(peer) if !has_connection && self.gives_way(peer) => {
                return self.admit(call, peer, means);
            }
            // The call that loses waits here until its owner hangs up.
            Answer::Admit(_) | Answer::Wait => {
                self.listener.postpone(call, None, means.now);
                return None;
            }
            Answer::Later if self.listener.postpone(call, Some(means.now + self.timeout), means.now) => {
                return None;
            }
            Answer::Later => "it does not know this process group",
            Answer::Refuse => FINALIZED,
        };
        self.listener.refuse(call, Some(refusal.into()), means.signals);
        None
    }

    fn gives_way(&self, peer: PeerId) -> bool {
        let is_weaker =
            |attempt: &Attempt| attempt.dial.as_ref().is_some_and(|(dial, _)| dial.gives_way(&self.card));
        self.attempts.get(&peer).is_none_or(|attempt| is_weaker(attempt))
    }

    fn admit(&mut self, call: CallId, peer: PeerId, means: &mut Means<'_>) -> Option<Admitted> {
        self.release(peer);
        if let Err(error) = self.listener.restore_spare() {
            self.listener.refuse(
                call,
                Some(format!("it cannot accept a connection: {error}")),
                means.signals,
            );
            means.fail(peer, format!("cannot accept its connection: {error}"));
            return None;
        }
        means.release_queue_pair(peer);
        let (socket, Hello { caller, verbs }) = self.listener.admit(call);
        if socket.domain().is_ok_and(|domain| domain == Domain::UNIX) {
            return Some(Admitted::Neighbour(socket));
        }
        let welcome = verbs.and_then(|theirs| means.rail()?.accept(peer, &theirs));
        let (dialogue, actions) = Dialogue::answer(welcome, self.requires_verbs);
        let whom = match caller {
            Caller::Rank { rank, .. } => format!("rank {rank}"),
            Caller::Port { .. } => "another job".into(),
        };
        self.begin(
            peer,
            Attempt { socket, dialogue, dial: None, next_offer: None, liveness: Liveness::default(), whom },
            actions,
            means,
        );
        Some(Admitted::Network)
    }

    fn begin(&mut self, peer: PeerId, mut attempt: Attempt, actions: Vec<Action>, means: &mut Means<'_>) {
        let interest = match attempt.dial {
            Some((_, Task::Rest)) => NOTHING,
            Some((_, Task::Greet)) => WRITE,
            _ => READ,
        };
        let configured = self.health.configure(&attempt.socket);
        if let Err(error) = configured.and_then(|()| attempt.socket.watch(Source::Peer(peer), interest)) {
            attempt.socket.close();
            return means.fail(peer, format!("cannot set up a socket: {error}"));
        }
        self.attempts.insert(peer, Box::new(attempt));
        self.act(peer, Ok(actions), means);
        // On loopback the kernel has connected already.
        self.advance(peer, means);
    }

    /// For a socket that may have news.
    pub fn advance(&mut self, peer: PeerId, means: &mut Means<'_>) {
        let Some(attempt) = self.attempts.get_mut(&peer) else { return };
        let actions = attempt.advance(peer, means);
        if let Some((dial, _)) = attempt.dial.take_if(|_| !attempt.dialogue.awaits_reply()) {
            dial.answered(&mut self.routes, means.now);
        }
        self.act(peer, actions, means);
    }

    pub fn probed(&mut self, peer: PeerId, outcome: Result<(), Setback>, means: &mut Means<'_>) {
        // A probe that is lost because its peer has died says nothing about the path.
        if outcome.is_err() {
            self.advance(peer, means);
        }
        self.tell(peer, means, |dialogue, _| dialogue.probed(outcome));
    }

    /// Gives a dialogue some news, and does what it asks.
    fn tell(
        &mut self,
        peer: PeerId,
        means: &mut Means<'_>,
        news: impl FnOnce(&mut Dialogue, &mut Means<'_>) -> Vec<Action>,
    ) {
        let Some(attempt) = self.attempts.get_mut(&peer) else { return };
        let actions = news(&mut attempt.dialogue, means);
        self.act(peer, Ok(actions), means);
    }

    fn act(&mut self, peer: PeerId, actions: io::Result<Vec<Action>>, means: &mut Means<'_>) {
        if let Err(error) =
            actions.and_then(|actions| actions.into_iter().try_for_each(|it| self.carry_out(peer, it, means)))
        {
            self.set_back(peer, &error, means);
        }
    }

    fn carry_out(&mut self, peer: PeerId, action: Action, means: &mut Means<'_>) -> io::Result<()> {
        match action {
            Action::Send(bytes) => send_all(&self.attempts[&peer].socket, &bytes)?,
            Action::Offer(pause) => {
                self.attempts.get_mut(&peer).expect("it has an attempt").next_offer = Some(means.now + pause);
            }
            Action::Accept(theirs) => self.tell(peer, means, |dialogue, means| {
                dialogue.accepted(means.rail().and_then(|rail| rail.accept(peer, &theirs)))
            }),
            Action::Connect { theirs, our_gid } => {
                match means.rail().and_then(|rail| rail.connect(peer, &theirs, (our_gid, 0))) {
                    Ok(()) => means.probe(peer),
                    Err(setback) => self.probed(peer, Err(setback), means),
                }
            }
            Action::Probe => means.probe(peer),
            Action::Open(verbs) => {
                let Attempt { socket, dialogue, whom, .. } =
                    *self.attempts.remove(&peer).expect("it has an attempt");
                self.opened.push(Opened { peer, socket, verbs, narrowed_to: dialogue.narrowed_to(), whom });
            }
            Action::Fail(cause) => {
                self.release(peer);
                means.fail(peer, cause);
            }
        }
        Ok(())
    }

    /// Tries again, or elsewhere, if the callee has not answered yet.
    fn set_back(&mut self, peer: PeerId, error: &io::Error, means: &mut Means<'_>) {
        let Some(attempt) = self.attempts.remove(&peer) else { return };
        attempt.socket.close();
        let Some((mut dial, _)) = attempt.dial else { return means.fail(peer, describe_loss(error)) };
        dial.failed(error, means.now);
        self.try_next_address(peer, dial, means);
    }

    pub fn tick(&mut self, means: &mut Means<'_>) {
        self.listener.tick(means.now, means.signals);
        let now = means.now;
        for peer in self.select(|attempt| attempt.next_offer.take_if(|due| *due <= now).is_some()) {
            self.tell(peer, means, |dialogue, means| {
                dialogue.offered(means.rail().and_then(|rail| rail.offer(peer, dialogue.mtu())))
            });
        }
        let is_overdue =
            |attempt: &Attempt| attempt.dial.as_ref().is_some_and(|(dial, _)| dial.is_overdue(now));
        for peer in self.select(|attempt| is_overdue(attempt)) {
            // The program may have been away for longer than the attempt took.
            self.advance(peer, means);
            if self.attempts.get(&peer).is_some_and(|attempt| is_overdue(attempt))
                && let Some(Attempt { socket, dial: Some((mut dial, _)), .. }) =
                    self.attempts.remove(&peer).map(|it| *it)
            {
                dial.set_aside(socket.into_unwatched(), now);
                self.try_next_address(peer, dial, means);
            }
        }
    }

    pub fn check_health(&mut self, means: &mut Means<'_>) {
        let (health, now) = (self.health, means.now);
        for peer in self.select(|it| health.is_silent(&mut it.liveness, &it.socket, true, now)) {
            self.set_back(peer, &io::ErrorKind::TimedOut.into(), means);
        }
    }

    fn select(&mut self, mut is_wanted: impl FnMut(&mut Attempt) -> bool) -> Vec<PeerId> {
        self.attempts.iter_mut().filter_map(|(&peer, attempt)| is_wanted(attempt).then_some(peer)).collect()
    }

    pub fn release(&mut self, peer: PeerId) {
        if let Some(attempt) = self.attempts.remove(&peer) {
            attempt.socket.close();
        }
    }

    pub fn close_all(&mut self) {
        self.attempts.drain().for_each(|(_, attempt)| attempt.socket.close());
        self.listener.close();
    }
}

impl Attempt {
    fn advance(&mut self, peer: PeerId, means: &mut Means<'_>) -> io::Result<Vec<Action>> {
        match &mut self.dial {
            Some((_, Task::Rest)) => Ok(Vec::new()),
            Some((dial, task @ Task::Greet)) => {
                self.socket.take_error()?.map_or(Ok(()), Err)?;
                if self.socket.peer_addr().is_err() {
                    return Ok(Vec::new());
                }
                *task = Task::AwaitReply;
                let greeting = dial.greet(means.now, |card, caller| {
                    let verbs = if card.has_verbs {
                        means.rail().and_then(|rail| rail.offer(peer, MAX_MTU))
                    } else {
                        Err(NO_PORT.into())
                    };
                    [
                        handshake::preamble(&card.secret),
                        handshake::encode(&Hello { caller: caller.clone(), verbs }),
                    ]
                    .concat()
                });
                self.socket.watch(Source::Peer(peer), READ)?;
                Ok(vec![Action::Send(greeting)])
            }
            _ => {
                while let Some(bytes) = read_up_to(&self.socket, self.dialogue.wanted())? {
                    let actions = self.dialogue.receive(&bytes)?;
                    if !actions.is_empty() {
                        return Ok(actions);
                    }
                }
                Ok(Vec::new())
            }
        }
    }
}
