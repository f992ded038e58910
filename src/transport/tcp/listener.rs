//! The listening sockets, and the calls that have not been admitted yet.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use slab::Slab;
use socket2::Socket;

use super::poller::{Poller, READ, Source, WatchedSocket};
use super::socket::{expect_silence, read_up_to, send_all};
use crate::card::Secret;
use crate::process::descriptor::Private;
use crate::transport::handshake::{FINALIZED, Hello, Introduction, Reply, encode};
use crate::transport::link::Greeting;
use crate::transport::link::packet::Name;
use crate::transport::traits::{CallId, Caller, Signal, Signals};

/// What a connection may cost before it has said who it is. A real peer that is dropped calls again.
const MAX_STRANGERS: usize = 64;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);

struct Call {
    socket: WatchedSocket,
    step: Step,
    deadline: Option<Duration>,
}

enum Step {
    Stranger(Introduction),
    Introduced {
        caller: Caller,
        verbs: Result<Box<Greeting>, String>,
        requires_verbs: bool,
        is_postponed: bool,
    },
}

/// A call that has been admitted, and waits for its reply.
pub struct Admitted {
    pub socket: WatchedSocket,
    pub caller: Caller,
    pub verbs: Result<Box<Greeting>, String>,
    pub requires_verbs: bool,
}

pub struct Listener {
    /// For TCP, and perhaps one for the ranks of this node.
    sockets: Vec<WatchedSocket>,
    /// Given up when descriptors run out, so that the caller can still be told why it is refused.
    spare: Option<Private<File>>,
    has_warned: bool,
    poller: Poller,
    secret: Secret,
    calls: Slab<Call>,
    /// Those for a link that exists.
    rejoining: Vec<(WatchedSocket, Name)>,
    digests: Vec<Vec<u8>>,
    digests_wanted: usize,
}

impl Listener {
    pub fn new(sockets: impl Iterator<Item = Socket>, secret: Secret, poller: &Poller) -> io::Result<Self> {
        let mut sockets = Vec::from_iter(sockets.map(|it| WatchedSocket::new(Private::new(it), poller)));
        sockets.iter_mut().try_for_each(|socket| socket.watch(Source::Listener, READ))?;
        let (poller, calls) = (poller.clone(), Slab::new());
        let (spare, has_warned, rejoining, digests, digests_wanted) = Default::default();
        let mut listener =
            Self { sockets, spare, has_warned, poller, secret, calls, rejoining, digests, digests_wanted };
        listener.restore_spare()?;
        Ok(listener)
    }

    /// Fails if the last call was accepted on the spare descriptor, and none has become free since.
    pub fn restore_spare(&mut self) -> io::Result<()> {
        if self.spare.is_none() {
            self.spare = Some(Private::open(|| File::open("/dev/null"))?);
        }
        Ok(())
    }

    pub fn accept(&mut self, now: Duration, signals: &mut Signals) {
        (0..self.sockets.len()).for_each(|index| self.accept_from(index, now, signals));
    }

    fn accept_from(&mut self, index: usize, now: Duration, signals: &mut Signals) {
        for _ in 0..MAX_STRANGERS {
            match Private::open(|| {
                Ok(self.sockets[index].accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0)
            }) {
                Ok(socket) => self.add(WatchedSocket::new(socket, &self.poller), now, signals),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The kernel reports a full table even when nobody is waiting.
                Err(error) if is_shortage(&error) && !is_readable(&self.sockets[index]) => return,
                Err(error) if is_shortage(&error) && !self.make_room(signals) => {
                    if self.calls.is_empty() && !std::mem::replace(&mut self.has_warned, true) {
                        log::warn!("callers must wait, as no connection can be accepted: {error}");
                    }
                    return;
                }
                Err(_) => {}
            }
        }
    }

    fn make_room(&mut self, signals: &mut Signals) -> bool {
        self.spare.take().is_some() || self.drop_a_stranger(0, signals)
    }

    fn add(&mut self, mut socket: WatchedSocket, now: Duration, signals: &mut Signals) {
        let id = CallId(self.calls.vacant_key() as u32);
        if socket.watch(Source::Call(id), READ).is_ok() {
            let step = Step::Stranger(Introduction::default());
            self.calls.insert(Call { socket, step, deadline: Some(now + STRANGER_TIMEOUT) });
            self.read(id, signals);
            self.drop_a_stranger(MAX_STRANGERS, signals);
        }
    }

    /// Drops the oldest stranger, if there are more than `allowed`.
    fn drop_a_stranger(&mut self, allowed: usize, signals: &mut Signals) -> bool {
        let is_stranger = |call: &Call| matches!(call.step, Step::Stranger(_));
        let strangers = || self.calls.iter().filter(|(_, call)| is_stranger(call));
        let oldest =
            strangers().min_by_key(|(_, call)| call.deadline).filter(|_| strangers().count() > allowed);
        let Some(id) = oldest.map(|(key, _)| CallId(key as u32)) else { return false };
        // It may have spoken since it was last heard.
        self.read(id, signals);
        if self.calls.get(id.0 as usize).is_some_and(is_stranger) {
            self.refuse(id, None, signals);
        }
        true
    }

    pub fn read(&mut self, id: CallId, signals: &mut Signals) {
        let Some(call) = self.calls.get_mut(id.0 as usize) else { return };
        match call.read(&self.secret) {
            Ok(None) => {}
            Ok(Some(Hello::Rejoin(name))) => {
                self.rejoining.push((self.calls.remove(id.0 as usize).socket, name))
            }
            Ok(Some(Hello::Digest(digest))) => {
                self.digests.extend((self.digests.len() < self.digests_wanted).then_some(digest));
                self.calls.remove(id.0 as usize).socket.close();
                let _ = self.restore_spare();
            }
            Ok(Some(Hello::Call { caller, verbs, requires_verbs })) => {
                signals.push_back(Signal::Call(id, Box::new(caller.clone())));
                (call.step, call.deadline) =
                    (Step::Introduced { caller, verbs, requires_verbs, is_postponed: false }, None);
            }
            Err(reason) => self.refuse(id, reason, signals),
        }
    }

    pub fn refuse(&mut self, id: CallId, reason: Option<String>, signals: &mut Signals) {
        let Call { socket, .. } = self.calls.remove(id.0 as usize);
        log::debug!("dropped an incoming connection: {}", reason.as_deref().unwrap_or("it was not a peer's"));
        if let Some(reason) = reason {
            let _ = send_all(&socket, &encode(&Reply::Refused(reason)));
        }
        socket.close();
        let _ = self.restore_spare();
        signals.retain(|signal| !matches!(signal, Signal::Call(other, _) if *other == id));
    }

    /// Has the call signalled again at the next tick. False if its first deadline has passed.
    pub fn postpone(&mut self, id: CallId, deadline: Option<Duration>, now: Duration) -> bool {
        let call = &mut self.calls[id.0 as usize];
        call.deadline = deadline.map(|deadline| call.deadline.unwrap_or(deadline));
        if let Step::Introduced { is_postponed, .. } = &mut call.step {
            *is_postponed = true;
        }
        call.deadline.is_none_or(|deadline| deadline >= now)
    }

    pub fn admit(&mut self, id: CallId) -> Admitted {
        let Call { socket, step: Step::Introduced { caller, verbs, requires_verbs, .. }, .. } =
            self.calls.remove(id.0 as usize)
        else {
            unreachable!("only a call that has been signalled is answered")
        };
        Admitted { socket, caller, verbs, requires_verbs }
    }

    pub fn greeting(&self, id: CallId) -> Option<&Greeting> {
        let Step::Introduced { verbs, .. } = &self.calls[id.0 as usize].step else { return None };
        verbs.as_deref().ok()
    }

    pub fn next_rejoining(&mut self) -> Option<(WatchedSocket, Name)> {
        self.rejoining.pop()
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn tick(&mut self, now: Duration, signals: &mut Signals) {
        if self.calls.is_empty() {
            return;
        }
        let mut overdue = Vec::new();
        for (key, call) in &mut self.calls {
            let id = CallId(key as u32);
            match &mut call.step {
                Step::Introduced { caller, is_postponed, .. } => {
                    if std::mem::take(is_postponed) {
                        signals.push_back(Signal::Call(id, Box::new(caller.clone())));
                    }
                }
                Step::Stranger(_) if call.deadline < Some(now) => overdue.push(id),
                Step::Stranger(_) => {}
            }
        }
        for id in overdue {
            self.refuse(id, None, signals);
        }
    }

    pub fn expect_digests(&mut self, count: usize) {
        self.digests_wanted = count;
    }

    /// For a process that has finished: takes digests, and turns every other caller away. Returns how many it lacks.
    pub fn linger(&mut self, now: Duration) -> usize {
        let signals = &mut Signals::new();
        self.accept(now, signals);
        for id in Vec::from_iter(self.calls.iter().map(|(key, _)| CallId(key as u32))) {
            self.read(id, signals);
            if self.calls.get(id.0 as usize).is_some_and(|it| matches!(it.step, Step::Introduced { .. })) {
                self.refuse(id, Some(FINALIZED.into()), signals);
            }
        }
        for (socket, _) in self.rejoining.drain(..) {
            let _ = send_all(&socket, &encode(&Reply::Refused(FINALIZED.into())));
            socket.close();
        }
        self.digests_wanted - self.digests.len()
    }

    pub fn take_digests(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.digests)
    }

    /// As in [`WatchedSocket::close`], no child's copy must keep the port answering.
    pub fn close(&mut self) {
        self.calls.clear();
        self.rejoining.clear();
        self.sockets.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

impl Call {
    /// Fails with what to tell the caller, if anything.
    fn read(&mut self, secret: &Secret) -> Result<Option<Hello>, Option<String>> {
        let Step::Stranger(introduction) = &mut self.step else {
            return expect_silence(&self.socket).map(|()| None).map_err(|_| None);
        };
        while let Some(bytes) = read_up_to(&self.socket, introduction.wanted()).map_err(|_| None)? {
            match introduction.receive(&bytes, secret)? {
                None => {}
                digest @ Some(Hello::Digest(_)) => return Ok(digest),
                // Its owner may have got through by datagram long ago.
                hello => return expect_silence(&self.socket).map(|()| hello).map_err(|_| None),
            }
        }
        Ok(None)
    }
}

fn is_shortage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::QuotaExceeded
        || matches!(error.raw_os_error(), Some(libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

fn is_readable(socket: &Socket) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
