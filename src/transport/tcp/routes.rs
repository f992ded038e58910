//! What this host knows of the ways to others, and so in which order it tries a card's addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::interfaces::Interface;
use crate::card::{Card, ListenAddress, Standing};
use crate::config::Subnet;

/// A network that failed is tried last for this long. It may have failed for one peer only.
const DISFAVOUR: Duration = Duration::from_secs(60);

/// How sure it is that whoever answers at an address is the peer's host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Doubtful,
    /// It is in a subnet of this host's, or the peer has no other.
    Likely,
    /// The peer's host goes by it.
    Named,
    /// It is on this host, or its network has led to a peer before.
    Proven,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub ip: IpAddr,
    pub trust: Trust,
    /// Whether there has been a route to it, so that the lack of one is an outage.
    pub had_route: bool,
}

/// A row of the kernel's routing table.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub to: Subnet,
    pub rejects: bool,
}

/// The main table as it is now. Without `/proc` it is empty.
pub fn routing_table() -> Vec<Route> {
    let hex = |word: &str| u32::from_str_radix(word, 16).ok();
    let route = |to, flags| Some(Route { to, rejects: hex(flags)? & u32::from(libc::RTF_REJECT) != 0 });
    let ipv4 = |word| Some(IpAddr::from(hex(word)?.to_ne_bytes()));
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let text = read("/proc/net/route") + &read("/proc/net/ipv6_route");
    let rows = text.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, to, _, flags, _, _, _, mask, _, _, _] => {
            route(Subnet::new(ipv4(to)?, Subnet::mask_len(ipv4(mask)?)?), flags)
        }
        [to, len, _, _, _, _, _, _, flags, _] => route(
            Subnet::new(Ipv6Addr::from_bits(u128::from_str_radix(to, 16).ok()?).into(), hex(len)?),
            flags,
        ),
        _ => None,
    });
    rows.collect()
}

pub struct Routes {
    host: u64,
    /// These two are as they were at start-up.
    interfaces: Vec<Interface>,
    table: Vec<Route>,
    working: FxHashSet<Subnet>,
    /// When each failed for a peer that another network reached.
    failed: FxHashMap<Subnet, Duration>,
    interface_setting: String,
}

impl Routes {
    /// `interface_setting` is the name of the MPI library's setting that picks an interface.
    pub fn new(host: u64, interfaces: Vec<Interface>, table: Vec<Route>, interface_setting: &str) -> Self {
        let (working, failed) = Default::default();
        Self { host, interfaces, table, working, failed, interface_setting: interface_setting.into() }
    }

    pub(super) fn interface_setting(&self) -> &str {
        &self.interface_setting
    }

    fn interface_beside(&self, ip: IpAddr) -> Option<&Interface> {
        self.interfaces.iter().filter(|it| it.subnet().contains(ip)).max_by_key(|it| it.prefix_len)
    }

    /// Behind a router the size of a network is unknown, so the usual one is assumed.
    fn network(&self, ip: IpAddr) -> Subnet {
        self.interface_beside(ip)
            .map_or(Subnet::new(ip, if ip.is_ipv4() { 24 } else { 64 }), Interface::subnet)
    }

    fn had_route(&self, ip: IpAddr) -> bool {
        let routes = self.table.iter().filter(|it| it.to.contains(ip));
        ip.is_loopback()
            || self.interface_beside(ip).is_some()
            || self.working.contains(&self.network(ip))
            || routes.max_by_key(|it| (it.to.prefix_len(), !it.rejects)).is_some_and(|it| !it.rejects)
    }

    /// An address that this host has too leads back here.
    fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.interfaces.iter().any(|it| it.address == ip)
    }

    fn is_neighbour(&self, ip: IpAddr) -> bool {
        self.interface_beside(ip).is_some_and(|it| !it.serves_guests())
    }

    fn trust(&self, card: &Card, offer: &ListenAddress) -> Trust {
        let is_real = |it: &ListenAddress| {
            matches!(it.standing, Standing::Named | Standing::Plain) && !self.is_own(it.ip)
        };
        if card.host == self.host && offer.standing != Standing::Outside {
            Trust::Proven
        } else if !is_real(offer) || self.interface_beside(offer.ip).is_some_and(Interface::serves_guests) {
            Trust::Doubtful
        } else if self.working.contains(&self.network(offer.ip)) {
            Trust::Proven
        } else if offer.standing == Standing::Named {
            Trust::Named
        } else if self.is_neighbour(offer.ip) || card.addresses.iter().filter(|it| is_real(it)).count() == 1 {
            Trust::Likely
        } else {
            Trust::Doubtful
        }
    }

    /// The addresses at which to call a card's owner, the best first.
    pub fn candidates(&self, card: &Card, now: Duration) -> Vec<Candidate> {
        if card.host == self.host && card.listens_everywhere {
            return vec![Candidate { ip: Ipv4Addr::LOCALHOST.into(), trust: Trust::Proven, had_route: true }];
        }
        let mut offers = card.addresses.clone();
        offers.sort_by_key(|&ListenAddress { ip, standing }| {
            let has_failed = self.failed.get(&self.network(ip)).is_some_and(|&at| now < at + DISFAVOUR);
            (self.is_own(ip), has_failed, standing == Standing::Virtual, !self.is_neighbour(ip))
        });
        let candidate = |it: &ListenAddress| Candidate {
            ip: it.ip,
            trust: self.trust(card, it),
            had_route: self.had_route(it.ip),
        };
        offers.iter().map(candidate).collect()
    }

    /// Notes that a peer answered at one address, and not at some better ones.
    pub fn learn(&mut self, answered: IpAddr, passed_over: impl Iterator<Item = IpAddr>, now: Duration) {
        let network = self.network(answered);
        self.working.insert(network);
        self.failed.remove(&network);
        for ip in passed_over {
            let network = self.network(ip);
            if !self.working.contains(&network) {
                self.failed.insert(network, now);
            }
        }
    }
}
