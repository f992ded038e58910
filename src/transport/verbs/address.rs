//! How two ports reach each other: what each tells the other, and the path that follows from it.

use serde::{Deserialize, Serialize};

use super::port::{FULL_MEMBER, Gid, LinkLayer, Port};
use crate::config::{Settings, named};

pub const MIN_MTU: u32 = 256;
pub const MAX_MTU: u32 = 4096;
const MAX_GIDS: usize = 16;
/// DSCP 26, with congestion marking allowed: the class that RoCE fabrics make lossless by convention.
const USUAL_LOSSLESS_CLASS: u8 = 26 << 2 | 0b10;

/// One end of a connection, as the handshake carries it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub queue_pair: u32,
    pub psn: u32,
    pub link_layer: LinkLayer,
    pub lid: u16,
    pub pkey: u16,
    /// The best first.
    pub gids: Vec<Gid>,
    pub needs_global_header: bool,
    pub mtu: u32,
    pub max_message: u32,
    /// How many reads it can have under way, in each direction.
    pub read_depth: u8,
    /// How many chunks may be on their way to this end.
    pub credits: u16,
    /// The address and key of a packet's worth of memory, for probes to land in.
    pub probe_target: (u64, u32),
}

/// What a queue pair needs in order to connect.
#[derive(Debug, PartialEq, Eq)]
pub struct Path {
    pub port: u8,
    pub pkey_index: u16,
    pub queue_pair: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub lid: u16,
    /// Our GID's index and the peer's GID, where packets need a global header.
    pub global: Option<(u8, [u8; 16])>,
    pub traffic_class: u8,
    /// As verbs encodes it.
    pub mtu: u8,
    pub read_depth: u8,
}

impl Path {
    pub fn mtu_bytes(&self) -> u32 {
        128 << self.mtu
    }
}

impl Address {
    /// The address of a port, with no queue pair yet.
    pub fn of(port: &Port, settings: &Settings) -> Self {
        let mut gids = port.gids.clone();
        gids.retain(|gid| settings.gid_index.is_none_or(|index| gid.index == index));
        if port.link_layer == LinkLayer::Ethernet {
            gids.sort_by_key(|gid| (!gid.is_roce_v2, !gid.is_routable()));
        }
        gids.truncate(if port.link_layer == LinkLayer::Ethernet { MAX_GIDS } else { 1 });
        Self {
            queue_pair: 0,
            psn: 0,
            link_layer: port.link_layer,
            lid: port.lid,
            pkey: port.partition(settings).map_or(0, |(_, key)| key),
            gids,
            needs_global_header: port.needs_global_header
                || settings.gid_index.is_some_and(|index| index > 0),
            mtu: port.mtu.min(settings.mtu.unwrap_or(MAX_MTU)),
            max_message: port.max_message,
            read_depth: 1,
            credits: settings.credits as u16,
            probe_target: (0, 0),
        }
    }

    /// Refuses at once what a probe would take seconds to find, and could not explain.
    fn check_fabric(&self, peer: &Self) -> Result<(), String> {
        let (ours, theirs) = (self.pkey, peer.pkey);
        let prefix = |address: &Self| address.gids.first().map(Gid::prefix);
        if self.link_layer != peer.link_layer {
            Err(format!("one port is {:?} and the other {:?}", self.link_layer, peer.link_layer))
        } else if let (LinkLayer::InfiniBand, Some(ours), Some(theirs)) =
            (self.link_layer, prefix(self), prefix(peer))
            && ours != theirs
        {
            Err(format!("the two ports are in different InfiniBand subnets, {ours:#018x} and {theirs:#018x}"))
        } else if (ours ^ theirs) & !FULL_MEMBER != 0 {
            Err(format!(
                "one port uses partition {ours:#06x} and the other {theirs:#06x}: set {}",
                named("PKEY")
            ))
        } else if (ours | theirs) & FULL_MEMBER == 0 {
            Err(format!(
                "both ports are only limited members of partition {ours:#06x} (see {})",
                named("PKEY")
            ))
        } else {
            Ok(())
        }
    }

    /// Picks a GID of ours and one of the peer's: of one kind, RoCE v2 and routable if possible, and as close
    /// as can be.
    pub fn pair_gids(&self, peer: &Self) -> Result<(usize, usize), String> {
        self.check_fabric(peer)?;
        let kind = |gid: &Gid| (gid.is_roce_v2, gid.address.to_ipv4_mapped().is_some());
        let pairs = (0..self.gids.len())
            .flat_map(|ours| (0..peer.gids.len().min(MAX_GIDS)).map(move |theirs| (ours, theirs)));
        let best = pairs
            .filter(|&(ours, theirs)| kind(&self.gids[ours]) == kind(&peer.gids[theirs]))
            .rev()
            .max_by_key(|&pair| {
                let (ours, theirs) = (self.gids[pair.0], peer.gids[pair.1]);
                let closeness = (ours.address.to_bits() ^ theirs.address.to_bits()).leading_zeros();
                (ours.is_roce_v2, ours.is_routable() && theirs.is_routable(), closeness)
            });
        best.ok_or_else(|| "the two ports have no GIDs of the same kind".into())
    }

    /// Checks what the peer has said, and makes the path between the GIDs at these two positions.
    pub fn path_to(
        &self,
        peer: &Self,
        (ours, theirs): (usize, usize),
        port: &Port,
        settings: &Settings,
    ) -> Result<Path, String> {
        let is_sane = (1..=256).contains(&peer.credits)
            && (MIN_MTU..=MAX_MTU).contains(&peer.mtu)
            && peer.max_message >= 8192
            && peer.link_layer == self.link_layer;
        let gids = self.gids.get(ours).zip(peer.gids.get(theirs)).filter(|_| is_sane);
        let (ours, theirs) = gids.ok_or("the peer's verbs address is malformed")?;
        let is_global =
            self.link_layer == LinkLayer::Ethernet || self.needs_global_header || peer.needs_global_header;
        let lossless_class = ours.is_roce_v2.then(|| port.traffic_class.unwrap_or(USUAL_LOSSLESS_CLASS));
        Ok(Path {
            port: port.number,
            pkey_index: port.partition(settings).map_or(0, |(index, _)| index),
            queue_pair: peer.queue_pair & 0xff_ffff,
            send_psn: self.psn,
            receive_psn: peer.psn & 0xff_ffff,
            lid: peer.lid,
            global: is_global.then_some((ours.index, theirs.address.octets())),
            traffic_class: settings.traffic_class.or(lossless_class).unwrap_or(0),
            mtu: (self.mtu.min(peer.mtu) / 128).ilog2() as u8,
            read_depth: self.read_depth.min(peer.read_depth).max(1),
        })
    }
}
