//! All the ports that a rank uses, and the memory that it pins on them.

use std::time::Duration;

use super::pinning::{Pinning, shortage_advice};
use super::rail::{Channel, Rail};
use crate::card::{MAX_RAILS, PortAddress};
use crate::config::Settings;
use crate::memory::page_size;
use crate::stats::Stats;
use crate::transport::link::chunk::CELL_LEN;
use crate::transport::link::{Body, ChannelAddress, Completion, Limits, Prospect, RailId, RouteId, Tuning};
use crate::transport::traits::PeerId;

const BUSY_CHUNKS: u32 = 16;
const LEAST_STRIPE: usize = 64 << 10;

pub struct Rails {
    /// The first has the send buffers, and drops last.
    rails: Vec<Rail>,
    pinning: Pinning,
    pub tuning: Tuning,
    /// The port that was last asked for a completion, and a bit for each that has had none left.
    turn: (usize, usize),
}

fn split(route: RouteId) -> (usize, usize) {
    (route.0 as usize % MAX_RAILS, route.0 as usize / MAX_RAILS)
}

impl Rails {
    pub(super) fn new(rails: Vec<Rail>, settings: &Settings) -> Self {
        let credits = rails.iter().map(Rail::max_credits).fold(settings.credits, usize::min);
        let tuning = Tuning {
            credits: credits as u32,
            rings: settings.rings,
            busy_chunks: BUSY_CHUNKS,
            bundles: rails.iter().map(Rail::max_channels).fold(usize::MAX, usize::min),
            stripe: LEAST_STRIPE,
            allows_sockets: settings.transport != crate::config::TransportChoice::Verbs,
            timeout: Duration::from_secs(settings.link_timeout.into()),
        };
        let ring_len = (credits.next_power_of_two() * CELL_LEN).next_multiple_of(page_size());
        let pinning = Pinning::new(rails.iter().map(|it| &it.domain), settings, settings.rings * ring_len);
        Self { rails, pinning, tuning, turn: (0, 0) }
    }

    /// Of each port.
    pub fn names(&self) -> Vec<String> {
        self.rails.iter().map(|it| it.port.name()).collect()
    }

    pub fn is_clogged(&self) -> bool {
        self.rails.iter().any(Rail::is_clogged)
    }

    pub fn addresses(&self) -> Vec<PortAddress> {
        self.rails.iter().map(|it| it.address.clone()).collect()
    }

    pub fn limits(&self) -> Limits {
        let least = |field: fn(&Limits) -> usize| {
            self.rails.iter().map(|it| field(&it.limits)).fold(usize::MAX, usize::min)
        };
        Limits {
            depth: least(|it| it.depth),
            budget: least(|it| it.budget),
            max_inline: least(|it| it.max_inline),
        }
    }

    #[inline(always)]
    pub(crate) fn rail(&self, id: RailId) -> &Rail {
        &self.rails[usize::from(id)]
    }

    #[inline(always)]
    pub(crate) fn rail_mut(&mut self, id: RailId) -> &mut Rail {
        &mut self.rails[usize::from(id)]
    }

    #[inline(always)]
    pub(crate) fn rail_of(&mut self, channel: &Channel) -> &mut Rail {
        self.rail_mut(channel.rail)
    }

    pub(crate) fn all(&mut self) -> &mut [Rail] {
        &mut self.rails
    }

    pub(crate) fn pinning(&mut self) -> &mut Pinning {
        &mut self.pinning
    }

    pub fn add_route(&mut self, from: RailId, to: &PortAddress) -> Result<Prospect, String> {
        let rail = self.rail_mut(from);
        let path = rail.path(to)?;
        let id = RouteId((rail.datagrams.handles.add(to.clone()) * MAX_RAILS) as u32 + u32::from(from));
        Ok(Prospect { id, mtu: path.mtu, closeness: path.closeness })
    }

    pub fn renew_route(&mut self, route: RouteId) {
        let (rail, route) = split(route);
        let rail = &mut self.rails[rail];
        if let Ok(path) = rail.path(rail.datagrams.handles.address(route)) {
            rail.datagrams.handles.renew(route, path);
        }
    }

    #[inline]
    pub fn send_datagram(&mut self, route: RouteId, queue_pair: u32, header: &[u8], body: Body<'_>) -> bool {
        let ((rail, route), (first, others)) =
            (split(route), self.rails.split_first_mut().expect("there is a port"));
        match rail.checked_sub(1) {
            None => first.send_datagram((route, queue_pair), header, body, None),
            Some(other) => {
                others[other].send_datagram((route, queue_pair), header, body, Some(first.pools.buffers()))
            }
        }
    }

    pub fn open_channel(
        &mut self,
        peer: PeerId,
        route: RouteId,
    ) -> Result<(Channel, ChannelAddress), Option<String>> {
        let (rail, route) = split(route);
        let rail = Some(&mut self.rails[rail]).filter(|it| it.may_open_channel()).ok_or(None)?;
        let made = match rail.open_channel(peer, route) {
            // A real card pins each send queue, and idle registrations may be holding the room for it.
            Err(error) if error.is_out_of_memory() && self.pinning.make_room(rail.sizes.peer_bytes()) => {
                rail.open_channel(peer, route)
            }
            made => made,
        };
        made.map_err(|error| Some(format!("{error} on {}{}", rail.port.name(), shortage_advice(&error))))
    }

    /// `None` once each port has been found empty. A busy port keeps the others waiting for one completion at most.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        if let [only] = &mut self.rails[..] {
            return only.next_completion();
        }
        let (next, emptied) = &mut self.turn;
        while *emptied != (1 << self.rails.len()) - 1 {
            *next = (*next + 1) % self.rails.len();
            if *emptied >> *next & 1 == 0 {
                match self.rails[*next].next_completion() {
                    None => *emptied |= 1 << *next,
                    completion => return completion,
                }
            }
        }
        *emptied = 0;
        None
    }

    pub fn look_again(&mut self) {
        self.turn.1 = 0;
        self.rails.iter_mut().for_each(Rail::look_again);
    }

    /// Says whether [`Self::clear_up`] has work, before and after which every completion must be taken.
    pub fn tick(&mut self, now: Duration) -> bool {
        self.pinning.tick();
        let mut has_work = false;
        for (id, rail) in self.rails.iter_mut().enumerate() {
            has_work |= rail.tick(now);
            if rail.has_failed {
                self.pinning.leave_out(id);
            }
        }
        has_work
    }

    pub fn clear_up(&mut self, now: Duration) {
        self.rails.iter_mut().for_each(|rail| rail.clear_up(now));
    }

    pub fn has_shrunk(&self) -> bool {
        self.rails.iter().any(|it| it.has_shrunk)
    }

    pub fn huge_bytes(&self) -> usize {
        self.rails.iter().map(|it| it.pools.buffers().huge_bytes()).sum()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        self.pinning.add_stats(stats);
        stats.huge_page_bytes += self.huge_bytes() as u64;
        for rail in &self.rails {
            let (pinned, peak) = rail.domain.pinned();
            stats.pinned_bytes += pinned as u64;
            stats.pinned_peak += peak as u64;
            stats.datagrams += rail.datagrams.sent;
        }
    }
}

impl Drop for Rails {
    fn drop(&mut self) {
        while self.rails.pop().is_some() {}
    }
}
