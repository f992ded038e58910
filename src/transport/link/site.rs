//! What is known of the routes to another node's ports. All the peers that use those ports share it.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::wire::{Prospect, RailId, Wire};
use crate::card::{Card, MAX_RAILS, MIN_MTU, PortAddress};

/// A path is narrow if this many small pings are answered, and none of the full ones that went before each.
const NARROW_ANSWERS: u8 = 6;
/// How long a route that has failed must answer before it is trusted beside one that works. Each relapse doubles it.
const PROBATION: Duration = Duration::from_secs(5);
const MAX_DOUBLINGS: u8 = 4;
/// A longer silence starts it again.
const MAX_GAP: Duration = Duration::from_millis(2500);
/// How long the first route waits for the others, so that a bundle is not made twice.
const MUSTER: Duration = Duration::from_millis(50);

/// A bit for each of a site's routes.
pub type RouteSet = u16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Untried,
    Up,
    /// With when it began to answer again, and when it last did.
    Down(Option<(Duration, Duration)>),
}

#[derive(Clone, Copy)]
pub struct Route {
    pub prospect: Prospect,
    pub near: RailId,
    pub far: RailId,
    pub standing: Standing,
    /// The largest packet that has got there and back.
    pub mtu: u32,
    small_answers: u8,
    failures: u8,
}

impl Route {
    pub fn has_failed_before(&self) -> bool {
        self.failures > 0
    }

    fn is_measured(&self) -> bool {
        self.mtu == self.prospect.mtu || self.small_answers >= NARROW_ANSWERS
    }

    /// The sizes to ping it with. The largest goes first, so that a full queue does not make it look narrow.
    pub fn ladder(&self) -> impl Iterator<Item = u32> + use<> {
        let (most, least) =
            if self.is_measured() { (self.mtu, self.mtu) } else { (self.prospect.mtu, MIN_MTU) };
        std::iter::successors(Some(most), move |&len| (len > least).then_some(len / 2))
    }
}

/// What an answered ping has shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Nothing,
    /// Only small packets have been answered so far.
    PingAgain,
    Works,
}

pub struct Site {
    /// With nothing in it that is one process's own.
    pub card: Card,
    /// The likeliest first.
    pub routes: Vec<Route>,
    /// Those in use: no two share a port.
    pub chosen: RouteSet,
    /// How often that has changed, and when it last stopped being empty.
    pub generation: u32,
    since: Duration,
    /// No route works, although a peer there has answered by socket or a port is known to be down.
    pub has_failed: bool,
    /// Why there is no route at all.
    pub mismatch: Option<String>,
    most_routes: u32,
    /// When a link that wakes should ping the candidates.
    pub explore_at: Duration,
}

impl Site {
    fn survey(card: Card, wire: &mut impl Wire) -> Self {
        let (mut routes, mut mismatch, rails) = (Vec::new(), None, wire.rails().len());
        for near in 0..rails as RailId {
            for (far, port) in (0..).zip(&card.rails) {
                match wire.add_route(near, port) {
                    Ok(prospect) => {
                        let standing = Standing::Untried;
                        routes.push(Route {
                            prospect,
                            near,
                            far,
                            standing,
                            mtu: 0,
                            small_answers: 0,
                            failures: 0,
                        });
                    }
                    Err(why) => _ = mismatch.get_or_insert(why),
                }
            }
        }
        routes.sort_by_key(|it| (std::cmp::Reverse(it.prospect.closeness), it.near.abs_diff(it.far)));
        let no_port = || "the peer has no usable RDMA port, or is set to TCP".into();
        Self {
            mismatch: routes.is_empty().then(|| mismatch.unwrap_or_else(no_port)),
            most_routes: rails.min(card.rails.len()) as u32,
            card,
            routes,
            chosen: 0,
            generation: 0,
            since: Duration::ZERO,
            has_failed: false,
            explore_at: Duration::ZERO,
        }
    }

    #[inline]
    pub fn best(&self) -> Option<&Route> {
        self.routes.get(self.chosen.trailing_zeros() as usize)
    }

    pub fn find(&self, near: RailId, far: RailId) -> Option<usize> {
        self.routes.iter().position(|it| (it.near, it.far) == (near, far))
    }

    pub fn select(&self, is_wanted: impl Fn(&Route) -> bool) -> RouteSet {
        self.routes.iter().rfold(0, |set, route| set << 1 | RouteSet::from(is_wanted(route)))
    }

    pub fn among(&self, set: RouteSet) -> impl Iterator<Item = &Route> {
        self.routes.iter().enumerate().filter(move |(index, _)| set >> index & 1 != 0).map(|(_, route)| route)
    }

    /// The routes that would be chosen as well if they worked.
    pub fn candidates(&self) -> RouteSet {
        self.select(|route| self.among(self.chosen).all(|it| it.near != route.near && it.far != route.far))
    }

    pub fn has_ever_worked(&self) -> bool {
        self.generation > 0
    }

    pub fn is_mustered(&self, now: Duration) -> bool {
        self.chosen != 0 && (self.chosen.count_ones() == self.most_routes || now >= self.since + MUSTER)
    }

    pub fn answered(&mut self, index: usize, len: u32, now: Duration) -> Finding {
        let (is_needed, route) = (self.chosen == 0, &mut self.routes[index]);
        if len.is_power_of_two() && (MIN_MTU..=route.prospect.mtu).contains(&len) {
            route.mtu = route.mtu.max(len);
            route.small_answers = route.small_answers.saturating_add((len == MIN_MTU).into());
        }
        match route.standing {
            _ if !route.is_measured() => {
                return if len == MIN_MTU { Finding::PingAgain } else { Finding::Nothing };
            }
            Standing::Up => return Finding::Nothing,
            Standing::Untried => {}
            Standing::Down(answers) => {
                let since = answers.filter(|&(_, last)| now < last + MAX_GAP).map_or(now, |(since, _)| since);
                if !is_needed && now < since + PROBATION * (1 << (route.failures - 1).min(MAX_DOUBLINGS)) {
                    route.standing = Standing::Down(Some((since, now)));
                    return Finding::Nothing;
                }
            }
        }
        route.standing = Standing::Up;
        self.choose(now);
        Finding::Works
    }

    /// Returns a bit for each of our ports that has lost a route which was in use.
    pub fn fail(&mut self, set: RouteSet, now: Duration) -> u8 {
        let lost = self.among(set & self.chosen).fold(0, |rails, route| rails | 1 << route.near);
        for (_, route) in self.routes.iter_mut().enumerate().filter(|(index, _)| set >> index & 1 != 0) {
            if route.standing != Standing::Untried {
                route.failures = route.failures.saturating_add((route.standing == Standing::Up).into());
                (route.standing, route.mtu, route.small_answers) = (Standing::Down(None), 0, 0);
            }
        }
        self.choose(now);
        self.has_failed |= lost != 0 && self.chosen == 0;
        lost
    }

    fn choose(&mut self, now: Duration) {
        let (mut is_used, before) = ([[false; MAX_RAILS]; 2], std::mem::take(&mut self.chosen));
        for (index, route) in self.routes.iter().enumerate().filter(|(_, it)| it.standing == Standing::Up) {
            let (near, far) = (usize::from(route.near), usize::from(route.far));
            if !is_used[0][near] && !is_used[1][far] {
                (is_used[0][near], is_used[1][far]) = (true, true);
                self.chosen |= 1 << index;
            }
        }
        self.generation += u32::from(self.chosen != before);
        if before == 0 && self.chosen != 0 {
            (self.since, self.has_failed) = (now, false);
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SiteId(u32);

#[derive(Default)]
pub struct Sites {
    all: Vec<Site>,
    by_card: FxHashMap<Card, SiteId>,
}

impl Sites {
    pub fn of(&mut self, card: &Card, wire: &mut impl Wire) -> SiteId {
        let common = Card {
            host: card.host,
            addresses: card.addresses.clone(),
            listens_everywhere: card.listens_everywhere,
            rails: card.rails.iter().map(|port| PortAddress { queue_pair: 0, ..port.clone() }).collect(),
            ..Card::default()
        };
        *self.by_card.entry(common).or_insert_with_key(|common| {
            self.all.push(Site::survey(common.clone(), wire));
            SiteId(self.all.len() as u32 - 1)
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = SiteId> + use<> {
        (0..self.all.len() as u32).map(SiteId)
    }
}

impl Index<SiteId> for Sites {
    type Output = Site;

    #[inline]
    fn index(&self, id: SiteId) -> &Site {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<SiteId> for Sites {
    fn index_mut(&mut self, id: SiteId) -> &mut Site {
        &mut self.all[id.0 as usize]
    }
}
