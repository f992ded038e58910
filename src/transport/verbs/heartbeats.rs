//! When to probe the links that have lost their sentinels. A dead peer's queue pair is gone, so its probe fails.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::transport::traits::PeerId;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Heartbeats {
    /// Whether each has answered its last probe.
    peers: FxHashMap<PeerId, bool>,
    next: Duration,
}

impl Heartbeats {
    pub fn start(&mut self, peer: PeerId) {
        self.peers.entry(peer).or_insert(true);
        self.next = Duration::ZERO;
    }

    pub fn stop(&mut self, peer: PeerId) {
        self.peers.remove(&peer);
    }

    pub fn answered(&mut self, peer: PeerId) {
        self.peers.entry(peer).and_modify(|has_answered| *has_answered = true);
    }

    /// Shows each peer that is to be probed now.
    pub fn beat(&mut self, now: Duration, mut probe: impl FnMut(PeerId)) {
        if now < self.next {
            return;
        }
        self.next = now + INTERVAL;
        for (&peer, has_answered) in &mut self.peers {
            if std::mem::take(has_answered) {
                probe(peer);
            }
        }
    }
}
