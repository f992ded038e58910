//! What ports this node has, and which of them a rank takes.

use std::net::Ipv6Addr;

use rdma_sys::ibv_port_state;
use serde::{Deserialize, Serialize};

use super::placement::Placement;
use super::sys::{self, Context, Device};
use crate::config::{PREFIX, Settings};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LinkLayer {
    #[default]
    Ethernet,
    InfiniBand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub is_roce_v2: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// `active`, `down`, `init` or `armed`.
    pub state: &'static str,
    pub link_layer: LinkLayer,
    pub rate_gbps: f64,
    /// In bytes.
    pub mtu: u32,
    pub max_message: u32,
    pub lid: u16,
    /// The subnet manager's LID, which tells most separate fabrics apart.
    pub manager_lid: u16,
    pub needs_global_header: bool,
    pub gids: Vec<Gid>,
    pub pkeys: Vec<u16>,
    pub numa_node: Option<u32>,
    /// Why ferry cannot use it, whatever the settings.
    pub defect: Option<String>,
}

/// Lists every port of every device, in order of name.
pub fn survey() -> Vec<Port> {
    let mut ports: Vec<_> = sys::devices().iter().flat_map(ports_of).collect();
    ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
    ports
}

fn ports_of(device: &Device) -> Vec<Port> {
    let unreadable = |number, error: &dyn ToString| Port {
        device: device.name.clone(),
        number,
        state: "unknown",
        defect: Some(error.to_string()),
        ..Port::default()
    };
    let context = match &device.context {
        Ok(context) => context,
        Err(error) => return vec![unreadable(1, error)],
    };
    match context.attributes() {
        Ok(limits) => (1..=limits.phys_port_cnt)
            .map(|number| {
                read_port(device, context, number).unwrap_or_else(|error| unreadable(number, &error))
            })
            .collect(),
        Err(error) => vec![unreadable(1, &error)],
    }
}

fn read_port(device: &Device, context: &Context, number: u8) -> sys::Result<Port> {
    const LINK_LAYER_ETHERNET: u8 = 2;
    const GRH_REQUIRED: u8 = 1;
    let sysfs = |name: &str| std::fs::read_to_string(device.sysfs.join(name)).unwrap_or_default();
    let attributes = context.port(number)?;
    let gids = (0..=u8::MAX).take(attributes.gid_tbl_len as usize).filter_map(|index| {
        let address = context.gid(number, index)?.into();
        Some(Gid {
            index,
            address,
            is_roce_v2: sysfs(&format!("ports/{number}/gid_attrs/types/{index}")).contains("v2"),
        })
    });
    Ok(Port {
        device: device.name.clone(),
        number,
        state: match attributes.state {
            ibv_port_state::IBV_PORT_ACTIVE => "active",
            ibv_port_state::IBV_PORT_INIT => "init",
            ibv_port_state::IBV_PORT_ARMED => "armed",
            _ => "down",
        },
        link_layer: if attributes.link_layer == LINK_LAYER_ETHERNET {
            LinkLayer::Ethernet
        } else {
            LinkLayer::InfiniBand
        },
        rate_gbps: sysfs(&format!("ports/{number}/rate"))
            .split(' ')
            .next()
            .and_then(|it| it.parse().ok())
            .unwrap_or(0.0),
        mtu: 128 << attributes.active_mtu.clamp(1, 5),
        max_message: attributes.max_msg_sz,
        lid: attributes.lid,
        manager_lid: attributes.sm_lid,
        needs_global_header: attributes.flags & GRH_REQUIRED != 0,
        gids: gids.collect(),
        pkeys: (0..attributes.pkey_tbl_len).map_while(|index| context.pkey(number, index)).collect(),
        numa_node: sysfs("device/numa_node").trim().parse().ok(),
        defect: device.defect.map(String::from),
    })
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    pub fn pkey_index(&self, settings: &Settings) -> Option<u16> {
        const FULL_MEMBER: u16 = 0x8000;
        let Some(wanted) = settings.pkey else { return Some(0) };
        let find = |key: u16| self.pkeys.iter().position(|&it| it == key && it & !FULL_MEMBER != 0);
        find(wanted | FULL_MEMBER).or(find(wanted & !FULL_MEMBER)).map(|index| index as u16)
    }

    /// Why it cannot be used with these settings.
    fn obstacle(&self, settings: &Settings) -> Option<String> {
        if !settings.devices.allows(&self.device, self.number) {
            Some(format!("{PREFIX}DEVICES leaves it out"))
        } else if self.defect.is_some() {
            self.defect.clone()
        } else if self.state == "init" {
            Some("its state is init: start a subnet manager".into())
        } else if self.state != "active" {
            Some(format!("its state is {}", self.state))
        } else if let Some(index) =
            settings.gid_index.filter(|&index| !self.gids.iter().any(|gid| gid.index == index))
        {
            let indexes: Vec<_> = self.gids.iter().map(|gid| gid.index).collect();
            Some(format!("it has no GID at index {index} ({PREFIX}GID_INDEX); it has {indexes:?}"))
        } else if self.gids.is_empty() {
            Some("it has no GID: give its interface an address".into())
        } else if self.pkey_index(settings).is_none() {
            Some(format!("it is not in partition {:#06x} ({PREFIX}PKEY)", settings.pkey.unwrap_or(0)))
        } else {
            None
        }
    }

    /// Greater is better. A RoCE port with no routable address is most likely not set up for use.
    fn merit(&self) -> (bool, u64, LinkLayer) {
        let is_addressed = self.link_layer == LinkLayer::InfiniBand || self.gids.iter().any(Gid::is_routable);
        (is_addressed, (self.rate_gbps * 10.0) as u64, self.link_layer)
    }

    fn fabric(&self) -> Option<(u16, u128)> {
        let prefix = self.gids.first().map_or(0, |gid| gid.address.to_bits() >> 64);
        (self.link_layer == LinkLayer::InfiniBand).then_some((self.manager_lid, prefix))
    }
}

impl Gid {
    pub fn is_routable(&self) -> bool {
        !self.address.to_ipv4_mapped().map_or(self.address.is_unicast_link_local(), |v4| v4.is_link_local())
    }
}

/// For each port, why this rank passes it over. The one that it takes, if any, has `None`.
///
/// The ranks of a node spread over the best ports, and over the nearest of those if some are nearer.
pub fn choose(ports: &[Port], settings: &Settings, place: &Placement) -> Vec<Option<String>> {
    let mut verdicts: Vec<_> = ports.iter().map(|port| port.obstacle(settings)).collect();
    let remaining = |verdicts: &[Option<String>]| -> Vec<&Port> {
        ports.iter().zip(verdicts).filter(|(_, verdict)| verdict.is_none()).map(|(port, _)| port).collect()
    };
    let keep = |verdicts: &mut [Option<String>], stays: &dyn Fn(&Port) -> bool, reason: String| {
        for (_, verdict) in
            ports.iter().zip(verdicts).filter(|(port, verdict)| verdict.is_none() && !stays(port))
        {
            *verdict = Some(reason.clone());
        }
    };
    let Some(best) = remaining(&verdicts).into_iter().rev().max_by_key(|port| port.merit()) else {
        return verdicts;
    };
    keep(&mut verdicts, &|port| port.merit().0 == best.merit().0, "it has no routable address".into());
    keep(&mut verdicts, &|port| port.merit().1 == best.merit().1, format!("{} is faster", best.name()));
    keep(
        &mut verdicts,
        &|port| port.fabric() == best.fabric(),
        format!("it is on another fabric than {}", best.name()),
    );

    let is_near = |port: &Port| port.numa_node.is_some() && port.numa_node == place.numa_node;
    if remaining(&verdicts).into_iter().any(is_near) {
        keep(&mut verdicts, &is_near, "an equal port is on this rank's NUMA node".into());
    }
    let equals = remaining(&verdicts);
    let taken = equals[place.local_rank % equals.len()];
    keep(
        &mut verdicts,
        &|port| std::ptr::eq(port, taken),
        "it is as good, and other ranks of the node take it".into(),
    );
    verdicts
}
