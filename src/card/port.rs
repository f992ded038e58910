//! What a card says of an RDMA port.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// The most ports that a process uses.
pub const MAX_RAILS: usize = 4;
pub const MIN_MTU: u32 = 256;
pub const MAX_MTU: u32 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LinkLayer {
    #[default]
    Ethernet,
    InfiniBand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub is_roce_v2: bool,
}

impl Gid {
    /// On InfiniBand, it names the subnet.
    pub fn prefix(&self) -> u64 {
        (self.address.to_bits() >> 64) as u64
    }

    pub fn is_routable(&self) -> bool {
        !self.address.to_ipv4_mapped().map_or(self.address.is_unicast_link_local(), |v4| v4.is_link_local())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PortAddress {
    /// The one that takes the process's datagrams.
    pub queue_pair: u32,
    pub link_layer: LinkLayer,
    pub lid: u16,
    pub pkey: u16,
    /// The best first.
    pub gids: Vec<Gid>,
    pub needs_global_header: bool,
    pub mtu: u32,
}
