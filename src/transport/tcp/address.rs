//! Where a process listens, and which addresses go on its card.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::interfaces::Interface;
use crate::card::{ListenAddress, Standing};
use crate::config::{InterfaceFilter, named};

/// One of the MPI library's own settings, and what messages call it.
#[derive(Clone, Debug, Default)]
pub struct Wish<T> {
    pub name: String,
    pub value: T,
}

/// The MPI library's own settings for its sockets.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub interface: Wish<Option<String>>,
    pub host_name: Option<String>,
    pub host_list: HostList,
    /// The lowest and highest port. Both 0 for any.
    pub ports: Wish<(i32, i32)>,
}

/// The launcher's list of hosts, from which it takes the host name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostList {
    /// So a host name is the user's own choice.
    #[default]
    Absent,
    OneHost,
    ManyHosts,
}

impl HostList {
    /// From the launcher's counts, which are 0 if it gave none.
    pub fn new(ranks_on_host: u32, ranks: u32) -> Self {
        match ranks_on_host {
            0 => Self::Absent,
            _ if ranks_on_host < ranks => Self::ManyHosts,
            _ => Self::OneHost,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("{0} names {1}, which is not up or has no address; these are: {2}")]
    NoInterface(String, String, String),
    #[error("{name}={0} allows no interface that is up; these are: {1}", name = named("INTERFACES"))]
    NoneAllowed(String, String),
    #[error("{0}={1}:{2} is not a range of ports")]
    BadRange(String, i32, i32),
    #[error("every port in {0}={1}:{2} is taken, and each rank on a host needs one")]
    RangeFull(String, i32, i32),
    #[error("cannot listen for connections: {0}")]
    Socket(#[from] io::Error),
}

/// Tells network stacks apart: two containers on one kernel share a boot id, but not a namespace.
pub fn host_id() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |it| it.ino());
    rustc_hash::FxBuildHasher.hash_one((boot, namespace, crate::report::host_name()))
}

/// Where to listen, and what to advertise.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// `None` for every address.
    pub bind: Option<IpAddr>,
    pub addresses: Vec<ListenAddress>,
}

pub fn resolve(name: &str) -> Vec<IpAddr> {
    (name, 0).to_socket_addrs().map(|found| found.map(|it| it.ip()).collect()).unwrap_or_default()
}

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// The addresses that other hosts may call, the best first. `named` is where the host name leads.
fn rank(interfaces: &[Interface], filter: &InterfaceFilter, named: &[IpAddr]) -> Vec<ListenAddress> {
    let mut ranked = Vec::new();
    for (index, it) in interfaces.iter().enumerate().filter(|(_, it)| !it.address.is_loopback()) {
        let Some(position) = filter.position(&it.name, it.address) else { continue };
        let is_named = named.contains(&it.address);
        let standing = match (it.serves_guests(), is_named, it.is_virtual) {
            (true, ..) | (_, false, true) => Standing::Virtual,
            (_, true, _) => Standing::Named,
            _ => Standing::Plain,
        };
        // An interface with many addresses must not crowd the others off the card.
        let is_sibling =
            |other: &&Interface| other.name == it.name && other.address.is_ipv6() == it.address.is_ipv6();
        let is_spare = !is_named && interfaces[..index].iter().filter(is_sibling).count() >= 2;
        let doubts = (it.serves_guests(), standing == Standing::Virtual, is_spare);
        let key = (position, doubts, Reverse(it.speed_mbps), !is_named, it.address.is_ipv6());
        ranked.push((key, ListenAddress { ip: it.address, standing }));
    }
    ranked.sort_by_key(|&(key, _)| key);
    ranked.into_iter().map(|(_, offer)| offer).collect()
}

fn list(words: impl Iterator<Item = String>) -> String {
    Vec::from_iter(std::collections::BTreeSet::from_iter(words)).join(", ")
}

impl Plan {
    pub fn only(ip: IpAddr) -> Self {
        Self { bind: Some(ip), addresses: vec![ListenAddress { ip, standing: Standing::Named }] }
    }

    pub fn new(
        wishes: &Wishes,
        filter: &InterfaceFilter,
        interfaces: &[Interface],
        resolve: fn(&str) -> Vec<IpAddr>,
    ) -> Result<Self, ListenError> {
        let owner = |ip: IpAddr| {
            let name = interfaces.iter().find(|it| it.address == ip).map(|it| it.name.as_str());
            name.or(ip.is_loopback().then_some("lo"))
        };
        let is_allowed = |ip: IpAddr| filter.position(owner(ip).unwrap_or_default(), ip).is_some();
        let outside = |ip| ListenAddress { ip, standing: Standing::Outside };

        if !filter.names_interfaces()
            && let Some(ip) = chosen_address(wishes, interfaces)?.filter(|&ip| is_allowed(ip))
        {
            let translated = Self { bind: None, addresses: vec![outside(ip)] };
            return Ok(if owner(ip).is_some() { Self::only(ip) } else { translated });
        }

        let named = wishes.host_name.as_deref().map(resolve).unwrap_or_default();
        let mut addresses = rank(interfaces, filter, &named);
        if filter.names_interfaces() {
            if let [offer] = addresses[..] {
                return Ok(Self::only(offer.ip));
            }
        } else if let Some(offer) = addresses.iter().find(|it| it.standing == Standing::Named) {
            if wishes.host_list == HostList::Absent {
                return Ok(Self::only(offer.ip));
            }
        } else {
            // A name that leads to no interface may lead to a router that passes the ports on.
            let translated = named.iter().filter(|&&ip| owner(ip).is_none() && is_allowed(ip));
            addresses.splice(..0, translated.take(2).copied().map(outside));
        }
        if !addresses.is_empty() {
            return Ok(Self { bind: None, addresses });
        }
        let mut loopbacks = [LOOPBACK].into_iter().chain(interfaces.iter().map(|it| it.address));
        loopbacks.find(|&ip| is_allowed(ip)).map(Self::only).ok_or_else(|| {
            let all = interfaces.iter().map(|it| format!("{} {}/{}", it.name, it.address, it.prefix_len));
            ListenError::NoneAllowed(filter.as_str().into(), list(all))
        })
    }

    pub fn listen(&self, ports: &Wish<(i32, i32)>) -> Result<(Socket, u16), ListenError> {
        let (low, high) = ports.value;
        let (first, last) = match (u16::try_from(low), u16::try_from(high)) {
            (Ok(first), Ok(last)) if first <= last => (first, last),
            _ => return Err(ListenError::BadRange(ports.name.clone(), low, high)),
        };
        let has_v6 = self.addresses.iter().any(|it| it.ip.is_ipv6());
        let ip = self.bind.unwrap_or(if has_v6 {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        });
        for port in first.max(last.min(1))..=last {
            match listen_at(SocketAddr::new(ip, port)) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && port != 0 => {}
                result => {
                    let socket = result?;
                    let port = socket.local_addr()?.as_socket().map_or(port, |it| it.port());
                    return Ok((socket, port));
                }
            }
        }
        Err(ListenError::RangeFull(ports.name.clone(), low, high))
    }
}

const LISTEN_ATTEMPTS: u32 = 9;

/// Two ranks can bind one port, and if they start to listen at the same moment the kernel refuses both. So a
/// refusal is tried again, after a pause that differs between them; if the other has won, the bind says so.
fn listen_at(address: SocketAddr) -> io::Result<Socket> {
    for _ in 0..LISTEN_ATTEMPTS {
        let socket = bind(address)?;
        match socket.listen(i32::MAX) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => drop(socket),
            result => return result.map(|()| socket),
        }
        std::thread::sleep(Duration::from_micros(20) * (std::process::id() % 64));
    }
    Err(io::ErrorKind::AddrInUse.into())
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

/// The one address that the wishes leave no doubt about.
fn chosen_address(wishes: &Wishes, interfaces: &[Interface]) -> Result<Option<IpAddr>, ListenError> {
    if let Wish { name: setting, value: Some(name) } = &wishes.interface {
        let addresses = interfaces.iter().filter(|it| it.name == *name).map(|it| it.address);
        return addresses.min_by_key(IpAddr::is_ipv6).map(Some).ok_or_else(|| {
            let names = list(interfaces.iter().map(|it| it.name.clone()));
            ListenError::NoInterface(setting.clone(), name.clone(), names)
        });
    }
    let literal = match wishes.host_name.as_deref() {
        Some("localhost") => Some(LOOPBACK),
        name => name.and_then(|name| name.parse().ok()),
    };
    // Beside other hosts, loopback only says where the launcher runs.
    Ok(literal.filter(|ip: &IpAddr| !(ip.is_loopback() && wishes.host_list == HostList::ManyHosts)))
}
