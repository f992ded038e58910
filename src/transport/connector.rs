//! Places calls over TCP and takes them, until each has its reply or has failed.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::handshake::{FINALIZED, Hello, Reader, Reply};
use super::tcp::health::{Health, Liveness};
use super::tcp::listener::{Admitted, Listener};
use super::tcp::poller::{NOTHING, Poller, READ, Source, WRITE, WatchedSocket};
use super::tcp::routes::Routes;
use super::tcp::socket::{read_up_to, send_all};
use super::tcp::{Dial, DialFailure, Task};
use super::traits::{Answer, CallId, PeerId, Signals};
use crate::card::Card;
use crate::config::Settings;

/// Of the calls that links ask for. A failed switch makes every link ask at once.
const MAX_CONNECTING: usize = 64;

/// A call of ours that has been answered, and not refused.
pub struct Answered {
    pub socket: WatchedSocket,
    pub reply: Reply,
    /// Who is at the other end, for a notice.
    pub whom: String,
}

struct Attempt {
    socket: WatchedSocket,
    /// The other addresses, and what to do with this socket.
    dial: Dial,
    task: Task,
    reader: Reader,
    liveness: Liveness,
}

pub struct Connector {
    listener: Listener,
    attempts: FxHashMap<PeerId, Box<Attempt>>,
    /// The calls that wait their turn. One counts only while it is in the map.
    queue: VecDeque<PeerId>,
    queued: FxHashMap<PeerId, Box<(Card, Hello)>>,
    outcomes: VecDeque<(PeerId, Result<Answered, DialFailure>)>,
    card: Card,
    routes: Routes,
    poller: Poller,
    health: Health,
    timeout: Duration,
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
        // A race decides which end calls, so a rank's first call may come at any time. It must not look like growth.
        let attempts = FxHashMap::with_capacity_and_hasher(1, Default::default());
        let (outcomes, (queue, queued)) = (VecDeque::with_capacity(4), Default::default());
        let (poller, timeout) = (poller.clone(), Duration::from_secs(settings.link_timeout.into()));
        Self { listener, attempts, queue, queued, outcomes, card, routes, poller, health, timeout }
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn listener(&mut self) -> &mut Listener {
        &mut self.listener
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.attempts.is_empty() || !self.queue.is_empty()
    }

    pub fn is_calling(&self, peer: PeerId) -> bool {
        self.attempts.contains_key(&peer)
    }

    pub fn next_outcome(&mut self) -> Option<(PeerId, Result<Answered, DialFailure>)> {
        self.outcomes.pop_front()
    }

    pub fn dial(&mut self, peer: PeerId, card: Card, hello: Hello, now: Duration) {
        self.release(peer);
        self.try_next_address(peer, Dial::new(card, hello, &self.routes, self.timeout, now), now);
    }

    /// Has [`Self::tick`] place the call, once few enough others are connecting.
    pub fn dial_in_turn(&mut self, peer: PeerId, card: Card, hello: Hello) {
        if self.queued.insert(peer, (card, hello).into()).is_none() {
            self.queue.push_back(peer);
        }
    }

    fn try_next_address(&mut self, peer: PeerId, mut dial: Dial, now: Duration) {
        let (socket, task) = match dial.attempt(now) {
            Ok(attempt) => attempt,
            Err(failure) => return self.outcomes.push_back((peer, Err(failure))),
        };
        let interest = match task {
            Task::Rest => NOTHING,
            Task::Greet => WRITE,
            Task::AwaitReply => READ,
        };
        let mut socket = WatchedSocket::new(socket, &self.poller);
        if let Err(error) =
            self.health.configure(&socket).and_then(|()| socket.watch(Source::Peer(peer), interest))
        {
            socket.close();
            let failure =
                DialFailure::Unreachable(format!("{}: cannot set up a socket: {error}", dial.address()));
            return self.outcomes.push_back((peer, Err(failure)));
        }
        let attempt =
            Attempt { socket, dial, task, reader: Reader::default(), liveness: Liveness::default() };
        self.attempts.insert(peer, Box::new(attempt));
        // On loopback the kernel has connected already.
        self.advance(peer, now);
    }

    /// `has_connection` is whether the peer that the engine names has one already, or will have one elsewhere.
    /// The error is that of a call which would have been admitted.
    pub fn answer(
        &mut self,
        call: CallId,
        answer: Answer,
        has_connection: bool,
        now: Duration,
        signals: &mut Signals,
    ) -> Option<io::Result<Admitted>> {
        let refusal = match answer {
            Answer::Admit(peer)
                if !has_connection
                    && self.attempts.get(&peer).is_none_or(|it| it.dial.gives_way(&self.card)) =>
            {
                self.release(peer);
                let Err(error) = self.listener.restore_spare() else {
                    return Some(Ok(self.listener.admit(call)));
                };
                self.listener.refuse(call, Some(format!("it cannot accept a connection: {error}")), signals);
                return Some(Err(error));
            }
            // The call that loses waits here until its owner hangs up.
            Answer::Admit(_) | Answer::Wait => {
                self.listener.postpone(call, None, now);
                return None;
            }
            Answer::Later if self.listener.postpone(call, Some(now + self.timeout), now) => return None,
            Answer::Later => "it does not know this process group",
            Answer::Refuse => FINALIZED,
        };
        self.listener.refuse(call, Some(refusal.into()), signals);
        None
    }

    /// For a socket that may have news.
    pub fn advance(&mut self, peer: PeerId, now: Duration) {
        match self.attempts.get_mut(&peer).map(|attempt| attempt.advance(peer, now)) {
            None | Some(Ok(None)) => {}
            Some(Ok(Some(reply))) => {
                let Attempt { socket, dial, .. } = *self.attempts.remove(&peer).expect("it has an attempt");
                dial.answered(&mut self.routes, now);
                let whom = format!("a peer at {}", dial.address().ip());
                self.outcomes.push_back((peer, Ok(Answered { socket, reply, whom })));
            }
            Some(Err(error)) => self.set_back(peer, &error, now),
        }
    }

    /// Tries again, or elsewhere.
    fn set_back(&mut self, peer: PeerId, error: &io::Error, now: Duration) {
        let Some(Attempt { socket, mut dial, .. }) = self.attempts.remove(&peer).map(|it| *it) else {
            return;
        };
        socket.close();
        dial.failed(error, now);
        self.try_next_address(peer, dial, now);
    }

    pub fn tick(&mut self, now: Duration, signals: &mut Signals) {
        self.listener.tick(now, signals);
        for peer in self.select(|attempt| attempt.dial.is_overdue(now)) {
            // The program may have been away for longer than the attempt took.
            self.advance(peer, now);
            if self.attempts.get(&peer).is_some_and(|attempt| attempt.dial.is_overdue(now))
                && let Some(Attempt { socket, mut dial, .. }) = self.attempts.remove(&peer).map(|it| *it)
            {
                dial.set_aside(socket.into_unwatched(), now);
                self.try_next_address(peer, dial, now);
            }
        }
        if !self.queue.is_empty() {
            for _ in self.select(|attempt| attempt.task != Task::AwaitReply).len()..MAX_CONNECTING {
                let Some(peer) = self.queue.pop_front() else { break };
                if let Some((card, hello)) = self.queued.remove(&peer).map(|it| *it) {
                    self.dial(peer, card, hello, now);
                }
            }
        }
    }

    pub fn check_health(&mut self, now: Duration) {
        let health = self.health;
        for peer in self.select(|it| health.is_silent(&mut it.liveness, &it.socket, true, now)) {
            self.set_back(peer, &io::ErrorKind::TimedOut.into(), now);
        }
    }

    fn select(&mut self, mut is_wanted: impl FnMut(&mut Attempt) -> bool) -> Vec<PeerId> {
        self.attempts.iter_mut().filter_map(|(&peer, attempt)| is_wanted(attempt).then_some(peer)).collect()
    }

    pub fn release(&mut self, peer: PeerId) {
        self.queued.remove(&peer);
        self.outcomes.retain(|&(other, _)| other != peer);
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
    /// A refusal is an error of kind `Other`, in the callee's words.
    fn advance(&mut self, peer: PeerId, now: Duration) -> io::Result<Option<Reply>> {
        if self.task == Task::Greet {
            self.socket.take_error()?.map_or(Ok(()), Err)?;
            if self.socket.peer_addr().is_ok() {
                self.task = Task::AwaitReply;
                self.socket.watch(Source::Peer(peer), READ)?;
                send_all(&self.socket, &self.dial.greet(now))?;
            }
        } else if self.task == Task::AwaitReply {
            while let Some(bytes) = read_up_to(&self.socket, self.reader.wanted())? {
                match self.reader.receive(&bytes)? {
                    Some(Reply::Refused(why)) => {
                        return Err(io::Error::other(why.replace(char::is_control, " ")));
                    }
                    None => {}
                    reply => return Ok(reply),
                }
            }
        }
        Ok(None)
    }
}
