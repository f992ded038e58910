//! Which peers there are, and how far each connection has got in its life.

use rustc_hash::FxHashMap;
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
    /// `None` for this process itself, until the host has been introduced, and once it has forgotten it.
    endpoint: Option<Endpoint>,
    /// If it is of this process's own job.
    rank: Option<u32>,
    is_forgotten: bool,
    state: State,
    /// Its place among those that are closing.
    place: u32,
}

#[derive(Default)]
pub struct Peers {
    all: Slab<Peer>,
    closing: Vec<PeerId>,
    /// Gone and forgotten. Their ids are reused once nothing mentions them.
    retired: Vec<PeerId>,
    /// The ranks of this job that have had a peer, and the one that each has now.
    job: FxHashMap<u32, Option<PeerId>>,
}

impl Peers {
    pub fn add(
        &mut self,
        endpoint: Option<Endpoint>,
        rank: Option<u32>,
        is_mentioned: impl Fn(PeerId) -> bool,
    ) -> PeerId {
        for id in self.retired.extract_if(.., |&mut id| !is_mentioned(id)) {
            self.all.remove(id.index());
        }
        let id =
            PeerId(
                self.all.insert(Peer { endpoint, rank, is_forgotten: false, state: State::Live, place: 0 })
                    as u32,
            );
        self.job.extend(rank.map(|rank| (rank, Some(id))));
        id
    }

    pub fn has_met(&self, rank: u32) -> bool {
        self.job.contains_key(&rank)
    }

    /// The peer that is connecting or connected to a rank of this job.
    pub fn of_rank(&self, rank: u32) -> Option<PeerId> {
        self.job.get(&rank)?.filter(|&id| self.state(id) == State::Live)
    }

    pub fn rank(&self, id: PeerId) -> Option<u32> {
        self.all[id.index()].rank
    }

    /// Those that are connecting, connected or closing.
    pub fn current(&self) -> impl Iterator<Item = PeerId> {
        self.all
            .iter()
            .map(|(index, _)| PeerId(index as u32))
            .filter(|&id| id != PeerId::OWN && !self.is_over(id))
    }

    pub fn introduce(&mut self, id: PeerId, endpoint: Endpoint) {
        self.all[id.index()].endpoint = Some(endpoint);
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
            let place = self.all[id.index()].place;
            self.closing.swap_remove(place as usize);
            self.closing
                .get(place as usize)
                .into_iter()
                .for_each(|moved| self.all[moved.index()].place = place);
        }
        if let State::Closing { .. } = state {
            self.all[id.index()].place = self.closing.len() as u32;
            self.closing.push(id);
        }
    }

    #[inline]
    pub fn closing(&self) -> &[PeerId] {
        &self.closing
    }

    /// For a peer that is over. Returns the endpoint that it had.
    pub fn forget(&mut self, id: PeerId) -> Option<Endpoint> {
        let Peer { endpoint, rank, is_forgotten, state, .. } = &mut self.all[id.index()];
        self.job.extend(rank.take().map(|rank| (rank, None)));
        if !std::mem::replace(is_forgotten, true) && *state == State::Gone {
            self.retired.push(id);
        }
        endpoint.take()
    }
}
