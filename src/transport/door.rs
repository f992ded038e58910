//! The listener, and the connections that have not been admitted yet.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use slab::Slab;
use socket2::Socket;

use super::handshake::{self, Hello, Mailbox, Reply};
use super::poller::{Poller, READ, Source, Wire};
use super::{Knock, Signal, clock};
use crate::card::Secret;
use crate::process::descriptor::Private;

/// What a connection may cost before it has said who it is. A real peer that is dropped calls again.
const MAX_STRANGERS: usize = 64;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);

struct Visitor {
    wire: Wire,
    mailbox: Mailbox,
    step: Step,
    deadline: Option<Duration>,
}

enum Step {
    Preamble,
    Hello,
    Knocking { hello: Hello, is_answered: bool },
}

pub struct Door {
    /// `None` once it has had to be closed.
    listener: Option<Wire>,
    secret: Secret,
    visitors: Slab<Visitor>,
}

impl Door {
    pub fn new(listener: Socket, secret: Secret, poller: &Poller) -> io::Result<Self> {
        let mut listener = Wire::new(Private::new(listener));
        poller.watch(&mut listener, Source::Listener, READ)?;
        Ok(Self { listener: Some(listener), secret, visitors: Slab::new() })
    }

    pub fn accept(&mut self, poller: &Poller, signals: &mut VecDeque<Signal>) {
        for _ in 0..MAX_STRANGERS {
            let Some(listener) = &self.listener else { return };
            match Private::open(|| Ok(listener.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0)) {
                Ok(socket) => self.greet(Wire::new(socket), poller, signals),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // The kernel reports a full table even when nobody is waiting.
                Err(error) if is_shortage(&error) && !is_readable(&listener.socket) => return,
                Err(error) if is_shortage(&error) && !self.drop_a_stranger(poller, signals, 0) => {
                    // Callers must hear that they will get no answer, and the poll must not spin on them.
                    poller.close(self.listener.take().expect("borrowed above"));
                    return signals
                        .push_back(Signal::Deaf(format!("cannot accept a connection: {error}").into()));
                }
                Err(_) => {}
            }
        }
    }

    fn greet(&mut self, mut wire: Wire, poller: &Poller, signals: &mut VecDeque<Signal>) {
        let knock = Knock(self.visitors.vacant_key() as u32);
        if poller.watch(&mut wire, Source::Visitor(knock), READ).is_ok() {
            let deadline = Some(clock::coarse() + STRANGER_TIMEOUT);
            self.visitors.insert(Visitor {
                wire,
                mailbox: Mailbox::default(),
                step: Step::Preamble,
                deadline,
            });
            self.listen_to(knock, poller, signals);
            self.drop_a_stranger(poller, signals, MAX_STRANGERS);
        }
    }

    /// Drops the oldest stranger, if there are more than `allowed`.
    fn drop_a_stranger(&mut self, poller: &Poller, signals: &mut VecDeque<Signal>, allowed: usize) -> bool {
        let strangers = || self.visitors.iter().filter(|(_, it)| !matches!(it.step, Step::Knocking { .. }));
        let oldest = strangers().min_by_key(|(_, it)| it.deadline).filter(|_| strangers().count() > allowed);
        let Some(knock) = oldest.map(|(key, _)| Knock(key as u32)) else { return false };
        // It may have spoken since it was last heard.
        self.listen_to(knock, poller, signals);
        if self.visitors.get(knock.0 as usize).is_some_and(|it| !matches!(it.step, Step::Knocking { .. })) {
            self.dismiss(knock, None, poller, signals);
        }
        true
    }

    pub fn listen_to(&mut self, knock: Knock, poller: &Poller, signals: &mut VecDeque<Signal>) {
        let Some(visitor) = self.visitors.get_mut(knock.0 as usize) else { return };
        match visitor.listen(&self.secret) {
            Ok(None) => {}
            Ok(Some(hello)) => {
                signals.push_back(Signal::Knock(knock, Box::new(hello.caller.clone())));
                (visitor.step, visitor.deadline) = (Step::Knocking { hello, is_answered: false }, None);
            }
            Err(reason) => self.dismiss(knock, reason, poller, signals),
        }
    }

    pub fn dismiss(
        &mut self,
        knock: Knock,
        reason: Option<String>,
        poller: &Poller,
        signals: &mut VecDeque<Signal>,
    ) {
        let visitor = self.visitors.remove(knock.0 as usize);
        log::debug!("dropped an incoming connection: {}", reason.as_deref().unwrap_or("it was not a peer's"));
        if let Some(reason) = reason {
            let _ = handshake::send(&visitor.wire.socket, &handshake::encode(&Reply::Refused(reason)));
        }
        poller.close(visitor.wire);
        signals.retain(|signal| !matches!(signal, Signal::Knock(other, _) if *other == knock));
    }

    /// Has the visitor knock again shortly, and for at most `patience` in all.
    pub fn postpone(&mut self, knock: Knock, patience: Option<Duration>) {
        let visitor = &mut self.visitors[knock.0 as usize];
        visitor.deadline = patience.map(|patience| visitor.deadline.unwrap_or(clock::coarse() + patience));
        if let Step::Knocking { is_answered, .. } = &mut visitor.step {
            *is_answered = true;
        }
    }

    pub fn admit(&mut self, knock: Knock) -> (Wire, Hello) {
        let Visitor { wire, step: Step::Knocking { hello, .. }, .. } = self.visitors.remove(knock.0 as usize)
        else {
            unreachable!("only a visitor that has knocked is answered")
        };
        (wire, hello)
    }

    pub fn tick(&mut self, now: Duration, poller: &Poller, signals: &mut VecDeque<Signal>) {
        if self.visitors.is_empty() {
            return;
        }
        let mut overdue = Vec::new();
        for (key, visitor) in &mut self.visitors {
            let knock = Knock(key as u32);
            match &mut visitor.step {
                Step::Knocking { is_answered: false, .. } => {}
                Step::Knocking { hello, is_answered } => {
                    *is_answered = false;
                    signals.push_back(Signal::Knock(knock, Box::new(hello.caller.clone())));
                }
                _ => overdue.extend(visitor.deadline.filter(|&deadline| deadline < now).map(|_| knock)),
            }
        }
        overdue.into_iter().for_each(|knock| self.dismiss(knock, None, poller, signals));
    }

    pub fn close(&mut self) {
        self.visitors.clear();
        // As in [`Poller::close`], no copy must keep the port answering.
        if let Some(listener) = self.listener.take() {
            let _ = listener.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Whether a postponed visitor has used up its patience.
    pub fn is_overdue(&self, knock: Knock) -> bool {
        self.visitors[knock.0 as usize].deadline.is_some_and(|deadline| deadline < clock::coarse())
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.close();
    }
}

impl Visitor {
    /// Fails with what to tell the visitor, if anything.
    fn listen(&mut self, secret: &Secret) -> Result<Option<Hello>, Option<String>> {
        let socket = &self.wire.socket;
        if let Step::Preamble = self.step {
            let Some(preamble) = self.mailbox.preamble(socket).map_err(|_| None)? else { return Ok(None) };
            handshake::check_preamble(&preamble, secret)?;
            self.step = Step::Hello;
        }
        match self.step {
            Step::Knocking { .. } => handshake::expect_silence(socket).map(|()| None).map_err(|_| None),
            _ => self.mailbox.message(socket).map_err(|_| None),
        }
    }
}

fn is_shortage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::QuotaExceeded
        || matches!(error.raw_os_error(), Some(libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

fn is_readable(socket: &Socket) -> bool {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use std::os::fd::AsFd;
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
