//! Requests that carry nothing of a link's stream, and what waits for any request to be done.

use super::ring::Notice;
use super::wire::{Operation, Payload};
use crate::memory::{ReceiveBuffer, Slot};
use crate::transport::traits::{Reach, Remote};

/// A write that only tries the path. The peer's device answers it alone, and it takes no receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub from: Remote,
    pub len: usize,
    pub to: Remote,
}

impl Probe {
    /// It needs no key.
    pub const EMPTY: Self =
        Self { from: Remote { address: 0, key: 0 }, len: 0, to: Remote { address: 0, key: 0 } };
}

/// What waits for a posted request to be done.
pub enum Hold {
    Buffer(Slot),
    /// The last piece of the write with this id.
    Write(u32),
    Probe,
    /// The last piece of a reach into this window.
    Reach(u16, Option<Staging>),
}

impl Hold {
    pub fn slot(&self) -> Option<Slot> {
        match *self {
            Self::Buffer(slot) | Self::Reach(_, Some(Staging { slot, .. })) => Some(slot),
            _ => None,
        }
    }
}

/// A send buffer that stands in for the user's, and where the bytes that are read into it belong.
pub struct Staging {
    pub slot: Slot,
    pub into: ReceiveBuffer,
}

pub enum Errand {
    Probe(Probe),
    Notice(Notice),
    Staged(Reach, Staging),
    Pinned(Reach, Remote),
}

impl Errand {
    pub fn slot(&self) -> Option<Slot> {
        if let Self::Staged(_, staging) = self { Some(staging.slot) } else { None }
    }

    /// Its next request, and what is left of it after that.
    pub fn split(
        self,
        max_message: usize,
        max_inline: usize,
    ) -> ((Operation, Payload, Option<Hold>), Option<Self>) {
        let to = |remote| Operation { remote: Some(remote), ..Operation::default() };
        let into = |reach: Reach| Operation { is_read: reach.is_read, ..to(reach.remote) };
        let request = match self {
            Self::Probe(Probe { len: 0, to: remote, .. }) => (to(remote), Payload::Empty, Some(Hold::Probe)),
            Self::Probe(probe) => (to(probe.to), Payload::Pinned(probe.from, probe.len), Some(Hold::Probe)),
            Self::Notice(notice) => {
                (Operation { immediate: Some(notice as u32), ..to(Probe::EMPTY.to) }, Payload::Empty, None)
            }
            Self::Staged(reach, staging) => {
                let payload =
                    if reach.is_read || reach.len > max_inline { Payload::Buffer } else { Payload::Inline };
                (
                    into(reach),
                    payload(staging.slot, reach.len),
                    Some(Hold::Reach(reach.window, Some(staging))),
                )
            }
            Self::Pinned(reach, near) if reach.len <= max_message => {
                (into(reach), Payload::Pinned(near, reach.len), Some(Hold::Reach(reach.window, None)))
            }
            Self::Pinned(reach, near) => {
                let rest =
                    Reach { remote: reach.remote.plus(max_message), len: reach.len - max_message, ..reach };
                let first = (into(reach), Payload::Pinned(near, max_message), None);
                return (first, Some(Self::Pinned(rest, near.plus(max_message))));
            }
        };
        (request, None)
    }
}
