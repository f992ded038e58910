//! Which peers there are, and how far each connection has got in its life.

use slab::Slab;

use super::host::Endpoint;
use crate::transport::PeerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Connecting or connected.
    Live,
    Closing {
        keeps_connection: bool,
    },
    /// Closed, with the connection left open until the engine is dropped.
    Kept,
    Gone,
}

struct Peer {
    /// `None` for this process itself, and once the host has forgotten it.
    endpoint: Option<Endpoint>,
    state: State,
}

#[derive(Default)]
pub struct Peers {
    all: Slab<Peer>,
    closing: Vec<PeerId>,
    /// Gone and forgotten. Their ids are reused once nothing mentions them.
    retired: Vec<PeerId>,
}

impl Peers {
    pub fn add(&mut self, endpoint: Option<Endpoint>, is_mentioned: impl Fn(PeerId) -> bool) -> PeerId {
        for id in self.retired.extract_if(.., |&mut id| !is_mentioned(id)) {
            self.all.remove(id.index());
        }
        PeerId(self.all.insert(Peer { endpoint, state: State::Live }) as u32)
    }

    #[inline]
    pub fn endpoint(&self, id: PeerId) -> Option<Endpoint> {
        self.all[id.index()].endpoint
    }

    pub fn state(&self, id: PeerId) -> State {
        self.all[id.index()].state
    }

    pub fn is_over(&self, id: PeerId) -> bool {
        matches!(self.state(id), State::Kept | State::Gone)
    }

    pub fn set_state(&mut self, id: PeerId, state: State) {
        if let State::Closing { .. } = std::mem::replace(&mut self.all[id.index()].state, state) {
            self.closing.retain(|&other| other != id);
        }
        if let State::Closing { .. } = state {
            self.closing.push(id);
        }
    }

    #[inline]
    pub fn closing(&self) -> &[PeerId] {
        &self.closing
    }

    /// For a peer that is over. Returns the endpoint that it had.
    pub fn forget(&mut self, id: PeerId) -> Option<Endpoint> {
        let Peer { endpoint, state } = &mut self.all[id.index()];
        endpoint.take().inspect(|_| self.retired.extend((*state == State::Gone).then_some(id)))
    }
}
