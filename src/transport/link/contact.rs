//! All that is kept of a peer while nothing is under way with it.

use std::time::Duration;

use super::packet::{Name, Position};
use super::shared::Path;
use super::site::{Route, Site, SiteId};
use super::wire::Way;
use crate::card::{Card, MAX_RAILS, Secret};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The peer has not answered our call yet.
    Calling,
    /// The two ends know each other, and are finding routes and making their first bundle.
    Meeting,
    Open,
    Lost,
}

/// Traffic, of which half is forgotten each second.
#[derive(Clone, Copy, Default)]
pub struct Score {
    chunks: u32,
    second: u32,
}

impl Score {
    pub fn at(self, now: Duration) -> u32 {
        self.chunks.checked_shr((now.as_secs() as u32).wrapping_sub(self.second)).unwrap_or(0)
    }

    pub fn add(&mut self, chunks: u64, now: Duration) {
        let chunks = self.at(now).saturating_add(chunks.try_into().unwrap_or(u32::MAX));
        *self = Self { chunks, second: now.as_secs() as u32 };
    }
}

/// Where a process is.
#[derive(Clone, Copy)]
pub struct Whereabouts {
    pub site: SiteId,
    queue_pairs: [u32; MAX_RAILS],
    pub secret: Secret,
    listener: u16,
}

impl Whereabouts {
    pub fn new(site: SiteId, card: &Card) -> Self {
        let queue_pairs = std::array::from_fn(|rail| card.rails.get(rail).map_or(0, |port| port.queue_pair));
        Self { site, queue_pairs, secret: card.secret, listener: card.port }
    }

    #[inline]
    pub fn path(&self, route: &Route) -> Path {
        let way = Way::Route { id: route.prospect.id, queue_pair: self.queue_pairs[usize::from(route.far)] };
        Path { way, rail: route.near, mtu: route.mtu as usize }
    }

    /// Enough of its card to call its listener.
    pub fn card(&self, site: &Site) -> Card {
        Card { secret: self.secret, port: self.listener, ..site.card.clone() }
    }
}

pub struct Contact {
    pub stage: Stage,
    pub place: Whereabouts,
    pub our_token: u64,
    pub theirs: Name,
    /// How many chunks it lets us have on their way.
    pub credits: u16,
    /// Whether both ends allow the stream to go over a socket.
    pub allows_socket: bool,
    /// Whether it counts as a connection over TCP.
    pub is_on_socket: bool,
    /// Since the last sweep.
    pub was_heard: bool,
    pub score: Score,

    /// Where its link takes up again: the next chunk to send, the next byte to read, and the congestion window.
    pub sent: u64,
    pub received: Position,
    pub window: u8,
}

impl Contact {
    /// One end must take the first step, and win when both do.
    pub fn leads(&self) -> bool {
        self.our_token < self.theirs.token
    }
}
