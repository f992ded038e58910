//! Which addresses go on the card, and in which order a caller tries them.

use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use socket2::{Domain, Socket, Type};

use crate::card::Card;

/// MPICH's own settings for its sockets.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub interface: Option<String>,
    /// Hydra sets this to the name in the host list, so it is often not the user's choice.
    pub host_name: Option<String>,
    /// The lowest and highest port. Both 0 for any.
    pub ports: (i32, i32),
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(
        "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE names {0}, which is not up or has no address; these are: {1}"
    )]
    NoInterface(String, String),
    #[error("MPIR_CVAR_CH3_PORT_RANGE={0}:{1} is not a range of ports")]
    BadRange(i32, i32),
    #[error("every port in MPIR_CVAR_CH3_PORT_RANGE={0}:{1} is taken, and each rank on a host needs one")]
    RangeFull(i32, i32),
    #[error("cannot listen for connections: {0}")]
    Socket(#[from] io::Error),
}

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub prefix_len: u32,
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl Interface {
    fn is_neighbour(&self, other: IpAddr) -> bool {
        other.is_ipv4() == self.address.is_ipv4()
            && (bits(other) ^ bits(self.address)).leading_zeros() >= self.prefix_len
    }

    /// Bridges for containers and guests have the same address on every host, and lead nowhere.
    fn is_bridge(&self) -> bool {
        ["docker", "virbr", "br-", "cni", "podman", "lxc", "lxd"]
            .iter()
            .any(|stem| self.name.starts_with(stem))
    }
}

/// Leaves out IPv6 link-local addresses, which mean nothing without their interface.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let ip = |address: Option<SockaddrStorage>| {
        let address = address?;
        address
            .as_sockaddr_in()
            .map(|v4| v4.ip().into())
            .or(address.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip())))
    };
    let usable =
        nix::ifaddrs::getifaddrs()?.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|it| {
            let address =
                ip(it.address).filter(|ip| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local()))?;
            Some(Interface {
                name: it.interface_name,
                address,
                prefix_len: bits(ip(it.netmask)?).count_ones(),
            })
        });
    Ok(usable.collect())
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
    pub addresses: Vec<IpAddr>,
}

pub fn resolve(name: &str) -> Vec<IpAddr> {
    (name, 0).to_socket_addrs().map(|found| found.map(|it| it.ip()).collect()).unwrap_or_default()
}

impl Plan {
    pub fn new(
        wishes: &Wishes,
        interfaces: &[Interface],
        resolve: fn(&str) -> Vec<IpAddr>,
    ) -> Result<Self, ListenError> {
        let is_local =
            |address: &IpAddr| address.is_loopback() || interfaces.iter().any(|it| it.address == *address);
        let only = |address| Self { bind: Some(address).filter(is_local), addresses: vec![address] };
        if let Some(name) = &wishes.interface {
            let named = interfaces.iter().filter(|it| it.name == *name).map(|it| it.address);
            let mut names: Vec<_> = interfaces.iter().map(|it| it.name.as_str()).collect();
            names.sort_unstable();
            names.dedup();
            let missing = || ListenError::NoInterface(name.clone(), names.join(", "));
            return named.min_by_key(IpAddr::is_ipv6).map(only).ok_or_else(missing);
        }
        if let Some(name) = wishes.host_name.as_deref() {
            if let Ok(literal) = name.parse() {
                return Ok(only(literal));
            } else if name == "localhost" {
                return Ok(only(Ipv4Addr::LOCALHOST.into()));
            }
            // A name that leads to loopback, or nowhere, says nothing about how other hosts reach this one.
            let found =
                resolve(name).into_iter().filter(|address| !address.is_loopback() && is_local(address));
            match found.min_by_key(IpAddr::is_ipv6) {
                Some(address) => return Ok(only(address)),
                None => {
                    log::info!("the host name {name} is not one of this host's addresses: offering them all")
                }
            }
        }
        let mut real: Vec<_> = interfaces.iter().filter(|it| !it.address.is_loopback()).collect();
        real.sort_by_key(|it| (it.is_bridge(), it.address.is_ipv6()));
        let addresses: Vec<_> = real.iter().map(|it| it.address).collect();
        Ok(if addresses.is_empty() {
            only(Ipv4Addr::LOCALHOST.into())
        } else {
            Self { bind: None, addresses }
        })
    }

    pub fn listen(&self, (low, high): (i32, i32)) -> Result<(Socket, u16), ListenError> {
        let (first, last) = match (u16::try_from(low), u16::try_from(high)) {
            (Ok(first), Ok(last)) if first <= last => (first, last),
            _ => return Err(ListenError::BadRange(low, high)),
        };
        let has_v6 = self.addresses.iter().any(IpAddr::is_ipv6);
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
        Err(ListenError::RangeFull(low, high))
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

/// The addresses at which to call a card's owner, the likeliest first.
pub fn candidates(card: &Card, own_host: u64, interfaces: &[Interface]) -> Vec<IpAddr> {
    if card.host == own_host && card.listens_everywhere {
        return vec![Ipv4Addr::LOCALHOST.into()];
    }
    let mut addresses = card.addresses.clone();
    // An address that this host has too would lead back here.
    addresses.sort_by_key(|&address| {
        let is_own = interfaces.iter().any(|it| it.address == address);
        (is_own, !interfaces.iter().any(|it| !it.is_bridge() && it.is_neighbour(address)))
    });
    addresses
}
