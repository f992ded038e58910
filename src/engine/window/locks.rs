//! Who holds a window's lock, and who waits for it.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::transport::PeerId;

/// A shared request passes exclusive ones that wait. In strict order, a reader that holds the lock and waits for
/// another reader would wait for ever behind a writer.
#[derive(Default)]
pub struct Locks {
    holders: FxHashSet<PeerId>,
    is_exclusive: bool,
    /// With whether each wants it alone.
    waiting: VecDeque<(PeerId, bool)>,
}

impl Locks {
    pub fn is_held_by(&self, peer: PeerId) -> bool {
        self.holders.contains(&peer)
    }

    /// Each with whether it has the lock alone, and likewise the next.
    pub fn holders(&self) -> impl Iterator<Item = (PeerId, bool)> {
        self.holders.iter().map(|&peer| (peer, self.is_exclusive))
    }

    pub fn waiters(&self) -> impl Iterator<Item = (PeerId, bool)> {
        self.waiting.iter().copied()
    }

    pub fn request(&mut self, peer: PeerId, is_exclusive: bool) {
        self.waiting.push_back((peer, is_exclusive));
    }

    /// Gives the lock to the next that may have it.
    pub fn grant(&mut self) -> Option<PeerId> {
        let index = match (self.holders.is_empty(), self.is_exclusive) {
            (true, _) => 0,
            (false, true) => return None,
            (false, false) => self.waiting.iter().position(|&(_, is_exclusive)| !is_exclusive)?,
        };
        let peer;
        (peer, self.is_exclusive) = self.waiting.remove(index)?;
        self.holders.insert(peer);
        Some(peer)
    }

    pub fn release(&mut self, peer: PeerId) {
        if !self.holders.remove(&peer) {
            self.waiting.retain(|&(other, _)| other != peer);
        }
    }
}
