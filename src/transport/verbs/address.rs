//! How two ports reach each other: what each tells the other, and the path that follows from it.

use std::cmp::Reverse;

use super::port::{FULL_MEMBER, Port};
use crate::card::{Gid, LinkLayer, MAX_MTU, MIN_MTU, PortAddress};
use crate::config::{Settings, named};

const MAX_GIDS: usize = 16;
/// DSCP 26, with congestion marking allowed: the class that RoCE fabrics make lossless by convention.
const USUAL_LOSSLESS_CLASS: u8 = 26 << 2 | 0b10;

/// What a queue pair or an address handle needs in order to reach a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub port: u8,
    pub pkey_index: u16,
    pub lid: u16,
    /// Our GID's index and the peer's GID, where packets need a global header.
    pub global: Option<(u8, [u8; 16])>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub mtu: u32,
    /// How many of their first bits the two GIDs share.
    pub closeness: u32,
}

/// With no queue pair yet.
pub fn of(port: &Port, settings: &Settings) -> PortAddress {
    let mut gids = port.gids.clone();
    gids.retain(|gid| settings.gid_index.is_none_or(|index| gid.index == index));
    if port.link_layer == LinkLayer::Ethernet {
        gids.sort_by_key(|gid| (!gid.is_roce_v2, !gid.is_routable()));
    }
    gids.truncate(if port.link_layer == LinkLayer::Ethernet { MAX_GIDS } else { 1 });
    PortAddress {
        queue_pair: 0,
        link_layer: port.link_layer,
        lid: port.lid,
        pkey: port.partition(settings).map_or(0, |(_, key)| key),
        gids,
        needs_global_header: port.needs_global_header || settings.gid_index.is_some_and(|index| index > 0),
        mtu: 1 << port.mtu.min(settings.mtu.unwrap_or(MAX_MTU)).max(MIN_MTU).ilog2(),
    }
}

/// Refuses at once what pings would take seconds to find, and could not explain. Both ends give the same words.
fn check_fabric(own: &PortAddress, peer: &PortAddress) -> Result<(), String> {
    let (low, high) = (own.pkey.min(peer.pkey), own.pkey.max(peer.pkey));
    let prefix = |address: &PortAddress| address.gids.first().map(Gid::prefix);
    if !(peer.mtu.is_power_of_two() && (MIN_MTU..=MAX_MTU).contains(&peer.mtu)) {
        Err("the peer's verbs address is malformed".into())
    } else if own.link_layer != peer.link_layer {
        Err("one port is Ethernet and the other InfiniBand".into())
    } else if let (LinkLayer::InfiniBand, Some(ours), Some(theirs)) =
        (own.link_layer, prefix(own), prefix(peer))
        && ours != theirs
    {
        let (low, high) = (ours.min(theirs), ours.max(theirs));
        Err(format!("the two ports are in different InfiniBand subnets, {low:#018x} and {high:#018x}"))
    } else if (low ^ high) & !FULL_MEMBER != 0 {
        Err(format!("one port uses partition {low:#06x} and the other {high:#06x}: set {}", named("PKEY")))
    } else if (low | high) & FULL_MEMBER == 0 {
        Err(format!("both ports are only limited members of partition {low:#06x} (see {})", named("PKEY")))
    } else {
        Ok(())
    }
}

fn closeness(one: &Gid, other: &Gid) -> u32 {
    (one.address.to_bits() ^ other.address.to_bits()).leading_zeros()
}

/// Picks a GID of ours and one of the peer's: of one kind, RoCE v2 and routable if possible, and as close as can be.
/// The peer picks the same two.
fn pair_gids(own: &PortAddress, peer: &PortAddress) -> Option<(Gid, Gid)> {
    let kind = |gid: &Gid| (gid.is_roce_v2, gid.address.to_ipv4_mapped().is_some());
    let theirs = || peer.gids.iter().take(MAX_GIDS).enumerate();
    let pairs = own.gids.iter().enumerate().flat_map(|ours| theirs().map(move |theirs| (ours, theirs)));
    let best = pairs.filter(|((_, ours), (_, theirs))| kind(ours) == kind(theirs)).max_by_key(
        |&((near, ours), (far, theirs))| {
            let addresses = (ours.address.min(theirs.address), ours.address.max(theirs.address));
            let is_routable = ours.is_routable() && theirs.is_routable();
            (ours.is_roce_v2, is_routable, closeness(ours, theirs), Reverse((near + far, addresses)))
        },
    );
    best.map(|((_, ours), (_, theirs))| (*ours, *theirs))
}

/// Checks what the peer has said, and makes the path from a port that has the address `own`.
pub fn path(own: &PortAddress, peer: &PortAddress, port: &Port, settings: &Settings) -> Result<Path, String> {
    check_fabric(own, peer)?;
    let (ours, theirs) = pair_gids(own, peer).ok_or("the two ports have no GIDs of the same kind")?;
    let is_ethernet = own.link_layer == LinkLayer::Ethernet;
    let is_global = is_ethernet || own.needs_global_header || peer.needs_global_header;
    let lossless_class = ours.is_roce_v2.then(|| port.traffic_class.unwrap_or(USUAL_LOSSLESS_CLASS));
    Ok(Path {
        port: port.number,
        pkey_index: port.partition(settings).map_or(0, |(index, _)| index),
        lid: peer.lid,
        global: is_global.then_some((ours.index, theirs.address.octets())),
        traffic_class: settings.traffic_class.or(lossless_class).unwrap_or(0),
        service_level: settings.service_level,
        mtu: own.mtu.min(peer.mtu),
        closeness: if is_ethernet { closeness(&ours, &theirs) } else { 0 },
    })
}
