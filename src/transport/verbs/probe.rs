//! Tries a new path with ever larger packets, so that one loss tells both that it is narrow and what would fit.

use std::sync::Arc;

use super::address::{MAX_MTU, MIN_MTU};
use super::setback::{Setback, SetbackKind};
use super::sys::{self, Domain, Registration, VerbsError, WriteOrder};
use crate::memory::{Access, SharedWords};
use crate::transport::link::Probe;
use crate::transport::traits::Remote;

/// The MTU that fits an ordinary Ethernet frame. Smaller ones are tried only after it has failed.
const USUAL_MTU: u32 = 1024;

/// A packet's worth of zeros, which this rank's probes are sent from and its peers' probes land in.
pub struct ProbePage {
    registration: Registration,
    address: u64,
    _mapping: SharedWords,
}

impl ProbePage {
    pub fn new(domain: &Arc<Domain>, order: WriteOrder) -> sys::Result<Self> {
        let mapped = SharedWords::new(MAX_MTU as usize / size_of::<u64>());
        let mapping = mapped.map_err(|source| VerbsError { verb: "mmap", source })?;
        let words = mapping.words().as_ptr_range();
        let bytes = words.start.expose_provenance()..words.end.addr();
        let registration = domain.register(bytes.clone(), Access::RemoteWrite, order)?;
        Ok(Self { registration, address: bytes.start as u64, _mapping: mapping })
    }

    pub fn target(&self) -> Remote {
        Remote { address: self.address, key: self.registration.remote_key() }
    }

    /// The first of the probes of a path to the peer that has this target.
    pub fn ladder(&self, to: Remote, mtu: u32) -> Ladder {
        let from = Remote { address: self.address, key: self.registration.local_key() };
        Ladder { from, to, len: 0, mtu }
    }
}

/// The probes of one path: an empty one, and then one of each size up to its MTU.
pub struct Ladder {
    from: Remote,
    to: Remote,
    len: u32,
    mtu: u32,
}

impl Ladder {
    pub fn probe(&self) -> Probe {
        Probe { from: self.from, to: self.to, len: self.len as usize }
    }

    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// For a probe that has arrived. False if it was a full packet.
    pub fn climb(&mut self) -> bool {
        let has_more = self.len < self.mtu;
        self.len = (self.len * 2).max(USUAL_MTU).min(self.mtu);
        has_more
    }

    /// For a probe that was lost.
    pub fn fall(&self, cause: String) -> Setback {
        match self.len {
            0 => SetbackKind::Unreachable.because(cause),
            MIN_MTU => SetbackKind::Unreachable.because("the path carries only empty packets"),
            len => SetbackKind::Narrow(len / 2).because(format!("the path loses packets of {len} bytes")),
        }
    }
}
