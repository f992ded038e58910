//! What ports this node has, and which of them a rank takes.

use rdma_sys::ibv_port_state;
use serde::Serialize;

use super::placement::Placement;
use super::sys::{self, Context, Device};
use crate::card::{Gid, LinkLayer};
use crate::config::{Settings, named};

/// The bit of a partition key without which a port can talk only to those that have it.
pub(super) const FULL_MEMBER: u16 = 0x8000;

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
    /// The traffic class that the site has set for all of the port's RoCE traffic.
    pub traffic_class: Option<u8>,
    pub numa_node: Option<u32>,
    /// Why ferry cannot use it, whatever the settings.
    pub defect: Option<String>,
}

/// Lists every port of every device, in order of name.
pub fn survey() -> Vec<Port> {
    list(&sys::devices(|_| true))
}

pub(super) fn list(devices: &[Device]) -> Vec<Port> {
    let mut ports: Vec<_> = devices.iter().flat_map(ports_of).collect();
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
        Some(Ok(context)) => context,
        Some(Err(error)) => return vec![unreadable(1, error)],
        None => return vec![unreadable(1, &"it was not opened")],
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
    let sysfs = |name: &str| std::fs::read_to_string(device.sysfs.join(name)).unwrap_or_default();
    let mut port = Port {
        device: device.name.clone(),
        number,
        rate_gbps: sysfs(&format!("ports/{number}/rate"))
            .split(' ')
            .next()
            .and_then(|it| it.parse().ok())
            .unwrap_or(0.0),
        traffic_class: sysfs(&format!("tc/{number}/traffic_class"))
            .lines()
            .find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok()),
        numa_node: sysfs("device/numa_node").trim().parse().ok(),
        defect: device.defect.map(String::from),
        ..Port::default()
    };
    port.refresh(context).map(|()| port)
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    /// Reads what can change while the port is in use.
    pub(super) fn refresh(&mut self, context: &Context) -> sys::Result<()> {
        const LINK_LAYER_ETHERNET: u8 = 2;
        const GRH_REQUIRED: u8 = 1;
        let (number, attributes) = (self.number, context.port(self.number)?);
        self.state = match attributes.state {
            ibv_port_state::IBV_PORT_ACTIVE => "active",
            ibv_port_state::IBV_PORT_INIT => "init",
            ibv_port_state::IBV_PORT_ARMED => "armed",
            _ => "down",
        };
        let is_ethernet = attributes.link_layer == LINK_LAYER_ETHERNET;
        self.link_layer = if is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        self.mtu = 128 << attributes.active_mtu.clamp(1, 5);
        self.max_message = attributes.max_msg_sz;
        (self.lid, self.manager_lid) = (attributes.lid, attributes.sm_lid);
        self.needs_global_header = attributes.flags & GRH_REQUIRED != 0;
        let gid = |index| {
            let (address, is_roce_v2) = context.gid(number, index)?;
            Some(Gid { index, address: address.into(), is_roce_v2 })
        };
        self.gids = (0..=u8::MAX).take(attributes.gid_tbl_len as usize).filter_map(gid).collect();
        self.pkeys = (0..attributes.pkey_tbl_len).map_while(|index| context.pkey(number, index)).collect();
        Ok(())
    }

    /// The index and the key of the partition to use: the first that will do, as a full member if possible.
    pub fn partition(&self, settings: &Settings) -> Option<(u16, u16)> {
        if self.link_layer == LinkLayer::Ethernet && settings.pkey.is_none() {
            return Some((0, u16::MAX));
        }
        let will_do = |key: u16| {
            key & !FULL_MEMBER != 0 && settings.pkey.is_none_or(|wanted| (wanted ^ key) & !FULL_MEMBER == 0)
        };
        let entries = (0..).zip(self.pkeys.iter().copied());
        entries.filter(|&(_, key)| will_do(key)).min_by_key(|&(_, key)| key & FULL_MEMBER == 0)
    }

    /// Why it cannot be used with these settings.
    pub(super) fn obstacle(&self, settings: &Settings) -> Option<String> {
        if !settings.devices.allows(&self.device, self.number) {
            Some(format!("{} leaves it out", named("DEVICES")))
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
            Some(format!("it has no GID at index {index} ({}); it has {indexes:?}", named("GID_INDEX")))
        } else if self.gids.is_empty() {
            Some("it has no GID: give its interface an address".into())
        } else if self.partition(settings).is_none() {
            Some(match settings.pkey {
                Some(key) => format!("it is not in partition {key:#06x} ({})", named("PKEY")),
                None => "it is in no partition: check the subnet manager".into(),
            })
        } else {
            None
        }
    }

    /// Greater is better. A RoCE port with no routable address is most likely not set up for use, and one
    /// beside InfiniBand is most likely for storage.
    fn merit(&self) -> (bool, LinkLayer, u64) {
        let is_addressed = self.link_layer == LinkLayer::InfiniBand || self.gids.iter().any(Gid::is_routable);
        (is_addressed, self.link_layer, (self.rate_gbps * 10.0) as u64)
    }

    fn is_near(&self, place: &Placement) -> bool {
        self.numa_node.is_some() && self.numa_node == place.numa_node
    }

    fn fabric(&self) -> Option<(u16, u64)> {
        let prefix = self.gids.first().map_or(0, Gid::prefix);
        (self.link_layer == LinkLayer::InfiniBand).then_some((self.manager_lid, prefix))
    }
}

/// The positions of the ports that a rank takes beside its first: the nearest, then the fastest, then the next in order.
/// They need not be on its fabric, as pings show what reaches what.
pub fn further(ports: &[Port], first: usize, settings: &Settings, place: &Placement) -> Vec<usize> {
    let kind = |port: &Port| (port.merit().0, port.link_layer);
    let in_order = (first + 1..ports.len()).chain(0..first);
    let mut usable = Vec::from_iter(
        in_order
            .filter(|&it| ports[it].obstacle(settings).is_none() && kind(&ports[it]) == kind(&ports[first])),
    );
    usable.sort_by_key(|&it| std::cmp::Reverse((ports[it].is_near(place), ports[it].merit())));
    usable.truncate(settings.rails - 1);
    usable
}

/// For each port, why this rank does not take it first. The one that it takes, if any, has `None`.
///
/// The ranks of a node spread over the best ports, and over the nearest of those if some are nearer. A rank
/// takes the first of the best instead, unless its own `reaches` that one: so every rank is on that one's fabric.
pub fn choose(
    ports: &[Port],
    settings: &Settings,
    place: &Placement,
    reaches: impl FnOnce(&Port, &Port) -> bool,
) -> Vec<Option<String>> {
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
    keep(&mut verdicts, &|port| port.link_layer == best.link_layer, format!("{} is InfiniBand", best.name()));
    keep(&mut verdicts, &|port| port.merit().2 == best.merit().2, format!("{} is faster", best.name()));
    keep(
        &mut verdicts,
        &|port| port.fabric() == best.fabric(),
        format!("it is on another fabric than {}", best.name()),
    );

    let mut unspread = verdicts.clone();
    let is_near = |port: &Port| port.is_near(place);
    if remaining(&verdicts).into_iter().any(is_near) {
        keep(&mut verdicts, &is_near, "an equal port is on this rank's NUMA node".into());
    }
    let equals = remaining(&verdicts);
    let taken = equals[place.local_rank % equals.len()];
    if !std::ptr::eq(taken, best) && !reaches(taken, best) {
        keep(&mut unspread, &|port| !std::ptr::eq(port, taken), format!("it does not reach {}", best.name()));
        keep(&mut unspread, &|port| std::ptr::eq(port, best), format!("{} comes first", best.name()));
        return unspread;
    }
    keep(
        &mut verdicts,
        &|port| std::ptr::eq(port, taken),
        "it is as good, and other ranks of the node take it".into(),
    );
    verdicts
}
