//! What probes have shown of the paths to other ports. Many peers share a port, and a lost probe takes seconds.

use std::net::Ipv6Addr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::setback::{Setback, SetbackKind};

/// After this long an unreachable port gets another chance, since it may have been mended.
const GRUDGE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemotePort {
    pub lid: u16,
    pub gid: Ipv6Addr,
}

#[derive(Default)]
pub struct History {
    mtus: FxHashMap<RemotePort, u32>,
    /// When each was given up.
    unreachable: FxHashMap<RemotePort, Duration>,
}

impl History {
    pub fn note_mtu(&mut self, port: RemotePort, mtu: u32) {
        self.mtus.insert(port, mtu);
    }

    pub fn note_unreachable(&mut self, port: RemotePort, now: Duration) {
        self.unreachable.insert(port, now);
    }

    /// Fails with what probes at this MTU would find, if that is known.
    pub fn check(&self, port: RemotePort, mtu: u32, now: Duration) -> Result<(), Setback> {
        if self.unreachable.get(&port).is_some_and(|&since| now < since + GRUDGE) {
            return Err("the two ports have already failed to reach each other".into());
        }
        match self.mtus.get(&port) {
            Some(&fits) if fits < mtu => {
                Err(SetbackKind::Narrow(fits).because(format!("the path loses packets of {mtu} bytes")))
            }
            _ => Ok(()),
        }
    }
}
