//! What binds this process to the other members of its windows, for those who ask why it waits.

use super::epochs::{Completion, Ticket};
use super::state::{Gate, Target, Window, Windows};
use crate::transport::PeerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tie {
    /// The peer holds this process's lock, or waits for it.
    LockedBy {
        is_exclusive: bool,
    },
    WantedBy {
        is_exclusive: bool,
    },
    /// This process holds the peer's lock, or waits for it.
    Holds,
    Wants,
    AwaitsPost,
    AwaitsComplete,
    /// Operations on the peer have yet to finish.
    Operates,
}

impl Tie {
    pub fn is_awaited(self) -> bool {
        matches!(self, Self::Wants | Self::AwaitsPost | Self::AwaitsComplete | Self::Operates)
    }
}

impl Target {
    fn ties(&self) -> impl Iterator<Item = Tie> + use<> {
        let is_busy = !self.has_reached(Completion::Remote(Ticket::MAX));
        let ties = match self.gate {
            Gate::Lock(_) => [Some(Tie::Wants), None],
            Gate::Post => [Some(Tie::AwaitsPost), None],
            Gate::Open => [self.lock.map(|_| Tie::Holds), is_busy.then_some(Tie::Operates)],
        };
        ties.into_iter().flatten()
    }
}

impl Window {
    fn ties(&self) -> impl Iterator<Item = (PeerId, Tie)> {
        let holders = self.locks.holders().map(|(peer, is_exclusive)| (peer, Tie::LockedBy { is_exclusive }));
        let waiters = self.locks.waiters().map(|(peer, is_exclusive)| (peer, Tie::WantedBy { is_exclusive }));
        let targets = self.targets.iter().flat_map(|(&peer, it)| it.ties().map(move |tie| (peer, tie)));
        let exposed = self.origins.iter().filter(|(_, it)| it.is_in_exposure);
        holders.chain(waiters).chain(targets).chain(exposed.map(|(&peer, _)| (peer, Tie::AwaitsComplete)))
    }
}

impl Windows {
    pub fn ties(&self) -> impl Iterator<Item = (u16, PeerId, Tie)> {
        self.all.iter().flat_map(|(&id, window)| window.ties().map(move |(peer, tie)| (id, peer, tie)))
    }

    /// Only of the windows that the host waits on.
    pub fn awaited_peers_now(&self) -> impl Iterator<Item = PeerId> {
        let ties = self.all.values().filter(|it| it.post.is_awaited).flat_map(Window::ties);
        ties.filter(|(_, tie)| tie.is_awaited()).map(|(peer, _)| peer)
    }
}
