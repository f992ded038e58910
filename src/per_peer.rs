//! Names peers by small numbers, so that each part of ferry keeps its own state for them in a plain table.

use std::ops::{Index, IndexMut};

/// Names a connection. The engine picks it, and picks it again once the transport has released it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    /// This process itself.
    pub const OWN: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct PerPeer<T>(Vec<T>);

impl<T> Default for PerPeer<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default> PerPeer<T> {
    pub fn set(&mut self, peer: PeerId, value: T) {
        // Doubling would leave up to half of a large job's table unused.
        if peer.index() >= self.0.capacity() {
            self.0.reserve_exact(peer.index() + 8 + peer.index() / 16 - self.0.len());
        }
        self.0.resize_with(self.0.len().max(peer.index() + 1), T::default);
        self.0[peer.index()] = value;
    }

    /// Leaves the default in its place.
    pub fn take(&mut self, peer: PeerId) -> T {
        self.get_mut(peer).map(std::mem::take).unwrap_or_default()
    }
}

impl<T> PerPeer<T> {
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.0.get(peer.index())
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.index())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerId> + use<T> {
        (0..self.0.len() as u32).map(PeerId)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<PeerId> for PerPeer<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &T {
        &self.0[peer.index()]
    }
}

impl<T> IndexMut<PeerId> for PerPeer<T> {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut T {
        &mut self.0[peer.index()]
    }
}
