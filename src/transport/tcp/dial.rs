//! Works through a card's addresses until the peer answers at one of them.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::health::RECOVERY;
use super::routes::{Candidate, Routes, Trust};
use super::socket::is_transient;
use crate::card::Card;
use crate::config::named;
use crate::process::descriptor::Private;
use crate::transport::handshake::{FINALIZED, Hello, WRONG_SECRET, encode, preamble};
use crate::transport::traits::Caller;

/// A listener that is crowded with strangers may hang up on a real peer, though hardly this often.
const MAX_HANG_UPS: u32 = 8;
/// How long an address has to answer at first: the kernel repeats a lost packet after a second. Later attempts
/// get twice that, and no more, since each new socket escapes the kernel's back-off.
const ALLOWANCE: Duration = Duration::from_millis(1250);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Why a dial ended. The text lists each address, and what came of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DialFailure {
    /// The peer's own host says that its listener is no more.
    #[error("cannot connect to {0}; it has died or finalized, unless a firewall rejects the call")]
    Gone(String),
    /// Nothing is known of the peer.
    #[error("cannot connect to {0}")]
    Unreachable(String),
    /// The same, as this process has no descriptor left.
    #[error("cannot connect to {0}")]
    Starved(String),
    /// The peer answered, with a reason.
    #[error("cannot connect to {0}")]
    Declined(String),
}

impl DialFailure {
    /// Whether the peer may simply have finalized.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Gone(_)) || matches!(self, Self::Declined(why) if why.contains(FINALIZED))
    }
}

/// What to do with the socket that a dial hands out, until it fails or [`Dial::is_overdue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Wait for it to connect, and send the greeting.
    Greet,
    AwaitReply,
    /// Nothing: it only holds the place until the next attempt.
    Rest,
}

pub struct Dial {
    card: Card,
    /// The same for every address, since the peer may take up any one that reached it.
    hello: Hello,
    has_greeted: bool,
    leads: Vec<Lead>,
    /// The lead whose socket is handed out, what for, and since when.
    current: usize,
    task: Task,
    began: Duration,
    timeout: Duration,
    interface_setting: String,
}

/// One address, and what has come of it.
struct Lead {
    candidate: Candidate,
    state: State,
    error: Option<String>,
    hang_ups: u32,
    unanswered_since: Option<Duration>,
}

enum State {
    Untried,
    RetryAt(Duration),
    InUse,
    /// Connected and greeted, without a reply: a peer that computes, or a silent stranger.
    Parked(Private<Socket>),
    /// Whichever host this is, the peer does not listen on it.
    Absent,
    Declined,
    /// This process lacks something, such as a descriptor.
    Starved,
    GivenUp,
}

impl Lead {
    fn has_news(&self) -> bool {
        let State::Parked(socket) = &self.state else { return false };
        !socket.peek(&mut [MaybeUninit::uninit()]).is_err_and(|error| is_transient(&error))
    }
}

impl Dial {
    pub fn new(card: Card, hello: Hello, routes: &Routes, timeout: Duration, now: Duration) -> Self {
        let lead = |candidate| Lead {
            candidate,
            state: State::Untried,
            error: None,
            hang_ups: 0,
            unanswered_since: None,
        };
        Self {
            leads: routes.candidates(&card, now).into_iter().map(lead).collect(),
            card,
            hello,
            has_greeted: false,
            current: 0,
            task: Task::Rest,
            began: now,
            timeout,
            interface_setting: routes.interface_setting().into(),
        }
    }

    /// The address that is being tried.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.leads[self.current].candidate.ip, self.card.port)
    }

    fn find(&self, is_wanted: impl Fn(&State) -> bool) -> Option<usize> {
        self.leads.iter().position(|it| is_wanted(&it.state))
    }

    fn is_gone(&self) -> bool {
        let is_absent = |it: &Lead| matches!(it.state, State::Absent);
        let mut likely = self.leads.iter().filter(|it| it.candidate.trust >= Trust::Likely).peekable();
        self.leads.iter().any(|it| it.candidate.trust >= Trust::Named && is_absent(it))
            || (likely.peek().is_some() && likely.all(is_absent))
    }

    /// The lead to try again next, and when, unless the peer's host has settled the matter.
    fn next_retry(&self) -> Option<(Duration, usize)> {
        let retries = self.leads.iter().enumerate().filter_map(|(index, it)| match it.state {
            State::RetryAt(at) => Some((at, index)),
            _ => None,
        });
        retries.min().filter(|_| !self.is_gone() && self.find(|it| matches!(it, State::Declined)).is_none())
    }

    fn due(&self, now: Duration) -> Option<usize> {
        let retry = || self.next_retry().filter(|&(at, _)| at <= now).map(|(_, index)| index);
        self.find(|it| matches!(it, State::Untried)).or_else(retry)
    }

    /// Hands out the next socket, or says why there is none left.
    pub fn attempt(&mut self, now: Duration) -> Result<(Private<Socket>, Task), DialFailure> {
        self.began = now;
        loop {
            let news = self.leads.iter().position(Lead::has_news);
            let parked = || self.find(|it| matches!(it, State::Parked(_)));
            let Some(index) = news.or_else(|| self.due(now)).or_else(parked) else { return self.rest() };
            self.current = index;
            if let State::Parked(socket) = std::mem::replace(&mut self.leads[index].state, State::InUse) {
                self.task = Task::AwaitReply;
                return Ok((socket, self.task));
            }
            self.task = Task::Greet;
            match connect(self.address()) {
                Ok(socket) => {
                    self.leads[index].candidate.had_route = true;
                    return Ok((socket, self.task));
                }
                Err(error) => self.failed(&error, now),
            }
        }
    }

    fn rest(&mut self) -> Result<(Private<Socket>, Task), DialFailure> {
        (_, self.current) = self.next_retry().ok_or_else(|| self.failure())?;
        self.task = Task::Rest;
        let socket = open(self.address());
        Ok((
            socket.map_err(|error| DialFailure::Unreachable(format!("{}: {error}", self.address())))?,
            self.task,
        ))
    }

    /// The socket has connected. Returns the greeting to send.
    pub fn greet(&mut self, now: Duration) -> Vec<u8> {
        (self.task, self.began, self.has_greeted) = (Task::AwaitReply, now, true);
        self.leads[self.current].unanswered_since = None;
        [preamble(&self.card.secret), encode(&self.hello)].concat()
    }

    /// Whether to give the socket back through [`Self::set_aside`].
    pub fn is_overdue(&self, now: Duration) -> bool {
        let lead = &self.leads[self.current];
        let is_late = now > self.began + ALLOWANCE * if lead.unanswered_since.is_some() { 2 } else { 1 };
        // A port would take a second call for another client.
        let may_call_twice = lead.candidate.trust < Trust::Proven
            && !matches!(self.hello, Hello::Call { caller: Caller::Port { .. }, .. });
        match self.task {
            Task::Rest => self.due(now).is_some(),
            Task::Greet => is_late,
            Task::AwaitReply => {
                (is_late && may_call_twice && self.due(now).is_some())
                    || self.leads.iter().any(Lead::has_news)
            }
        }
    }

    pub fn set_aside(&mut self, socket: Private<Socket>, now: Duration) {
        match self.task {
            Task::Rest => {}
            Task::Greet => self.failed(&ErrorKind::TimedOut.into(), now),
            Task::AwaitReply => self.leads[self.current].state = State::Parked(socket),
        }
    }

    /// An error of kind `Other` is a refusal in words.
    pub fn failed(&mut self, error: &io::Error, now: Duration) {
        use ErrorKind::*;
        log::debug!("calling {}: {error}", self.address());
        let lead = &mut self.leads[self.current];
        // An MPI library may cut a long message short, so the number goes.
        let text = error.to_string();
        let text = text.split_once(" (os error").map_or(&*text, |(words, _)| words);
        lead.state = match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe if lead.hang_ups < MAX_HANG_UPS => {
                lead.hang_ups += 1;
                State::Untried
            }
            // A connection that was made has had its whole time-out already.
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable
                if lead.candidate.had_route && self.task == Task::Greet =>
            {
                let since = *lead.unanswered_since.get_or_insert(self.began);
                let is_last = self.began >= since + self.timeout + RECOVERY;
                if is_last { State::GivenUp } else { State::RetryAt(now.max(self.began + RETRY_INTERVAL)) }
            }
            ConnectionRefused => State::Absent,
            Other if text == WRONG_SECRET => State::Absent,
            Other => State::Declined,
            QuotaExceeded => State::Starved,
            _ => State::GivenUp,
        };
        if error.kind() != TimedOut || lead.error.is_none() {
            lead.error = Some(text.into());
        }
    }

    /// Whether to drop this call for one from the peer, which may have a way here when there is none there.
    /// Otherwise the smaller secret wins.
    pub fn gives_way(&self, own: &Card) -> bool {
        let is_stuck = !self.has_greeted && self.leads.iter().all(|it| it.error.is_some());
        is_stuck || matches!(self.hello, Hello::Rejoin(_)) || self.card.secret < own.secret
    }

    /// The peer has replied on the socket in hand.
    pub fn answered(&self, routes: &mut Routes, now: Duration) {
        let passed_over = self.leads[..self.current].iter().map(|it| it.candidate.ip);
        routes.learn(self.address().ip(), passed_over, now);
    }

    fn failure(&self) -> DialFailure {
        let alike = self.leads.chunk_by(|one, other| one.error == other.error).map(|leads| {
            let addresses =
                leads.iter().map(|it| SocketAddr::new(it.candidate.ip, self.card.port).to_string());
            format!(
                "{}: {}",
                Vec::from_iter(addresses).join(", "),
                leads[0].error.as_deref().unwrap_or_default()
            )
        });
        let tried = Vec::from_iter(alike).join("; nor to ");
        if self.find(|it| matches!(it, State::Declined)).is_some() {
            DialFailure::Declined(tried)
        } else if self.find(|it| matches!(it, State::Starved)).is_some() {
            DialFailure::Starved(tried)
        } else if self.is_gone() {
            DialFailure::Gone(tried)
        } else {
            let has_waited = self.leads.iter().any(|it| it.unanswered_since.is_some());
            let backlog = if has_waited { " and net.core.somaxconn" } else { "" };
            let or = if self.interface_setting.is_empty() { "" } else { " or " };
            DialFailure::Unreachable(format!(
                "{tried}; it is unreachable: check the firewall{backlog}, or set {}{or}{}",
                named("INTERFACES"),
                self.interface_setting
            ))
        }
    }
}

fn open(address: SocketAddr) -> io::Result<Private<Socket>> {
    Private::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

fn connect(address: SocketAddr) -> io::Result<Private<Socket>> {
    let socket = open(address)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
