//! Either side of a handshake, from the caller's hello until the connection opens or fails.

use std::io;
use std::time::Duration;

use super::format::{Reader, Reply, Sequel, encode, malformed};
use super::retries::Retries;
use crate::config::named;
use crate::transport::verbs::{Address, Setback};

/// To be carried out in order. `Open` and `Fail` end the dialogue.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(Vec<u8>),
    /// Wait, and tell [`Dialogue::offered`] of a new queue pair with an MTU of [`Dialogue::mtu`] at most.
    Offer(Duration),
    /// Connect a new queue pair to the caller's, and tell [`Dialogue::accepted`].
    Accept(Address),
    /// Connect the queue pair that was offered, through our GID at this position, and go on as for `Probe`.
    Connect {
        theirs: Address,
        our_gid: usize,
    },
    /// Try the path, and tell [`Dialogue::probed`].
    Probe,
    /// Over verbs, or else over TCP for this reason.
    Open(Result<(), Setback>),
    Fail(String),
}

enum Step {
    // The caller's.
    AwaitingWelcome,
    Probing,
    AwaitingProbeBack,
    Pausing,
    // The callee's.
    /// Whether this side has a queue pair ready, or why not.
    AwaitingSequel(Result<(), Setback>),
    ProbingBack,
}

pub struct Dialogue {
    step: Step,
    reader: Reader,
    retries: Retries,
    requires_verbs: bool,
}

impl Dialogue {
    /// For a caller that has sent its preamble and hello.
    pub fn call(requires_verbs: bool) -> Self {
        let (reader, retries) = Default::default();
        Self { step: Step::AwaitingWelcome, reader, retries, requires_verbs }
    }

    /// For a callee that has admitted a caller, and has connected a queue pair to it or knows why not.
    pub fn answer(welcome: Result<(Address, u8), Setback>, requires_verbs: bool) -> (Self, Vec<Action>) {
        let mut dialogue = Self::call(requires_verbs);
        let actions = dialogue.accepted(welcome);
        (dialogue, actions)
    }

    /// Until its first reply a caller may as well try another address.
    pub fn awaits_reply(&self) -> bool {
        matches!(self.step, Step::AwaitingWelcome)
    }

    /// The most bytes to give it next. What follows the handshake is the engine's.
    pub fn wanted(&self) -> usize {
        self.reader.wanted()
    }

    pub fn mtu(&self) -> u32 {
        self.retries.mtu()
    }

    /// The MTU that a caller has had to come down to.
    pub fn narrowed_to(&self) -> Option<u32> {
        self.retries.narrowed_to()
    }

    /// A refusal is an error of kind `Other`, in the callee's words.
    pub fn receive(&mut self, bytes: &[u8]) -> io::Result<Vec<Action>> {
        match &self.step {
            Step::AwaitingWelcome | Step::AwaitingProbeBack => {
                self.reader.receive(bytes)?.map_or(Ok(Vec::new()), |reply| self.hear_callee(reply))
            }
            Step::AwaitingSequel(ours) => {
                let ours = ours.clone();
                Ok(self.reader.receive(bytes)?.map_or(Vec::new(), |sequel| self.hear_caller(sequel, ours)))
            }
            Step::Probing | Step::Pausing | Step::ProbingBack => Err(malformed()),
        }
    }

    fn hear_callee(&mut self, reply: Reply) -> io::Result<Vec<Action>> {
        Ok(match (reply, &self.step) {
            (Reply::Refused(why), _) => return Err(io::Error::other(why.replace(char::is_control, " "))),
            (Reply::Welcome(Ok((theirs, our_gid))), Step::AwaitingWelcome) => {
                self.step = Step::Probing;
                vec![Action::Connect { theirs, our_gid: our_gid.into() }]
            }
            (Reply::Probed(Ok(())), Step::AwaitingProbeBack) => vec![Action::Open(Ok(()))],
            (Reply::Welcome(Err(setback)), Step::AwaitingWelcome)
            | (Reply::Probed(Err(setback)), Step::AwaitingProbeBack) => self.retry_or_give_up(setback),
            _ => return Err(malformed()),
        })
    }

    fn hear_caller(&mut self, sequel: Sequel, ours: Result<(), Setback>) -> Vec<Action> {
        match (sequel, ours) {
            (Sequel::Again(theirs), _) => vec![Action::Accept(theirs)],
            (Sequel::Ready(Ok(())), Ok(())) => {
                self.step = Step::ProbingBack;
                vec![Action::Probe]
            }
            (Sequel::Ready(Err(setback)), _) | (_, Err(setback)) => vec![self.give_up(setback)],
        }
    }

    /// Takes the outcome of [`Action::Offer`].
    pub fn offered(&mut self, offer: Result<Address, Setback>) -> Vec<Action> {
        self.step = Step::AwaitingWelcome;
        match offer {
            Ok(ours) => vec![Action::Send(encode(&Sequel::Again(ours)))],
            Err(setback) => self.retry_or_give_up(setback),
        }
    }

    /// Takes the outcome of [`Action::Accept`].
    pub fn accepted(&mut self, welcome: Result<(Address, u8), Setback>) -> Vec<Action> {
        self.step = Step::AwaitingSequel(welcome.as_ref().map(drop).map_err(Clone::clone));
        let lasting = welcome.as_ref().err().filter(|setback| !setback.kind.may_pass());
        match lasting.map(|setback| self.give_up(setback.clone())) {
            Some(Action::Fail(cause)) => {
                vec![Action::Send(encode(&Reply::Refused(cause.clone()))), Action::Fail(cause)]
            }
            _ => vec![Action::Send(encode(&Reply::Welcome(welcome)))],
        }
    }

    /// Takes the outcome of [`Action::Connect`] or [`Action::Probe`].
    pub fn probed(&mut self, outcome: Result<(), Setback>) -> Vec<Action> {
        match (&self.step, outcome) {
            (Step::Probing, Ok(())) => {
                self.step = Step::AwaitingProbeBack;
                vec![Action::Send(encode(&Sequel::Ready(Ok(()))))]
            }
            (Step::Probing, Err(setback)) => self.retry_or_give_up(setback),
            (Step::ProbingBack, outcome) => {
                self.step = Step::AwaitingSequel(outcome.clone());
                let open = outcome.is_ok().then_some(Action::Open(Ok(())));
                [Action::Send(encode(&Reply::Probed(outcome)))].into_iter().chain(open).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Only the caller decides.
    fn retry_or_give_up(&mut self, setback: Setback) -> Vec<Action> {
        self.step = Step::Pausing;
        if let Some(pause) = self.retries.after(setback.kind) {
            return vec![Action::Offer(pause)];
        }
        match self.give_up(setback.clone()) {
            // Told that verbs failed, a callee that allows TCP would take the connection for open.
            failure @ Action::Fail(_) => vec![failure],
            open => vec![Action::Send(encode(&Sequel::Ready(Err(setback)))), open],
        }
    }

    fn give_up(&self, setback: Setback) -> Action {
        if self.requires_verbs {
            Action::Fail(format!("{} is verbs, but {setback}", named("TRANSPORT")))
        } else {
            Action::Open(Err(setback))
        }
    }
}
