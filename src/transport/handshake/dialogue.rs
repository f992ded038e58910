//! Either side of a handshake, from the caller's hello until the connection opens or fails.

use std::io;

use super::format::{Reader, Ready, Reply, encode, malformed};
use crate::config::PREFIX;
use crate::transport::verbs::Address;

/// To be carried out in order. `Open` and `Fail` end the dialogue.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(Vec<u8>),
    /// Connect the queue pair that was offered, through our GID at this position, try it, and tell
    /// [`Dialogue::probed`].
    Probe {
        theirs: Address,
        our_gid: usize,
    },
    /// Over verbs, or else over TCP for this reason.
    Open(Result<(), String>),
    Fail(String),
}

enum Step {
    AwaitingReply,
    Probing,
    /// Whether this side has a queue pair ready, or why not.
    AwaitingReady(Result<(), String>),
}

pub struct Dialogue {
    step: Step,
    reader: Reader,
    requires_verbs: bool,
}

impl Dialogue {
    /// For a caller that has sent its preamble and hello.
    pub fn call(requires_verbs: bool) -> Self {
        Self { step: Step::AwaitingReply, reader: Reader::default(), requires_verbs }
    }

    /// For a callee that has admitted a caller, and has connected a queue pair to it or knows why not.
    pub fn answer(welcome: Result<(Address, u8), String>, requires_verbs: bool) -> (Self, Vec<Action>) {
        let verbs = welcome.as_ref().map(drop).map_err(Clone::clone);
        let dialogue = Self { step: Step::AwaitingReady(verbs.clone()), ..Self::call(requires_verbs) };
        let actions = match dialogue.conclude(verbs) {
            Action::Fail(cause) => {
                vec![Action::Send(encode(&Reply::Refused(cause.clone()))), Action::Fail(cause)]
            }
            _ => vec![Action::Send(encode(&Reply::Welcome(welcome)))],
        };
        (dialogue, actions)
    }

    /// Until then a caller may as well try another address.
    pub fn awaits_reply(&self) -> bool {
        matches!(self.step, Step::AwaitingReply)
    }

    /// The most bytes to give it next. What follows the handshake is the engine's.
    pub fn wanted(&self) -> usize {
        self.reader.wanted()
    }

    /// A refusal is an error of kind `Other`, in the callee's words.
    pub fn receive(&mut self, bytes: &[u8]) -> io::Result<Vec<Action>> {
        match &self.step {
            Step::AwaitingReply => match self.reader.receive(bytes)? {
                None => Ok(Vec::new()),
                Some(Reply::Refused(why)) => Err(io::Error::other(why.replace(char::is_control, " "))),
                Some(Reply::Welcome(welcome)) => {
                    self.step = Step::Probing;
                    Ok(match welcome {
                        Ok((theirs, our_gid)) => vec![Action::Probe { theirs, our_gid: our_gid.into() }],
                        Err(why) => self.probed(Err(why)),
                    })
                }
            },
            Step::Probing => Err(malformed()),
            Step::AwaitingReady(ours) => {
                let ready = self.reader.receive(bytes)?;
                Ok(Vec::from_iter(ready.map(|Ready(theirs)| self.conclude(ours.clone().and(theirs)))))
            }
        }
    }

    /// Takes the outcome of [`Action::Probe`].
    pub fn probed(&self, outcome: Result<(), String>) -> Vec<Action> {
        if !matches!(self.step, Step::Probing) {
            return Vec::new();
        }
        match self.conclude(outcome.clone()) {
            // Told that verbs failed, a callee that allows TCP would take the connection for open.
            failure @ Action::Fail(_) => vec![failure],
            open => vec![Action::Send(encode(&Ready(outcome))), open],
        }
    }

    fn conclude(&self, verbs: Result<(), String>) -> Action {
        match verbs {
            Err(why) if self.requires_verbs => Action::Fail(format!("{PREFIX}TRANSPORT is verbs, but {why}")),
            _ => Action::Open(verbs),
        }
    }
}
