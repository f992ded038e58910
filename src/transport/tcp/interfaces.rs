//! This host's network interfaces, as the kernel describes them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use nix::net::if_::if_nametoindex;
use nix::sys::socket::SockaddrStorage;
use socket2::{Domain, Socket, Type};

use crate::config::Subnet;

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub prefix_len: u32,
    /// 0 if it is unknown.
    pub speed_mbps: u32,
    /// A bridge, a tunnel or a dummy, whose speed means little and which may lead nowhere.
    pub is_virtual: bool,
}

impl Interface {
    pub fn subnet(&self) -> Subnet {
        Subnet::new(self.address, self.prefix_len)
    }

    /// Bridges for containers and guests have the same address on every host.
    pub fn serves_guests(&self) -> bool {
        ["docker", "virbr", "br-", "cni", "podman", "lxc", "lxd"]
            .iter()
            .any(|stem| self.name.starts_with(stem))
    }
}

/// An interface's name, an address, and the length of its prefix.
type Assignment = (String, IpAddr, u32);

/// Leaves out IPv6 link-local addresses, which mean nothing without their interface.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let kernel = Socket::new(Domain::IPV4, Type::DGRAM, None)
        .or_else(|_| Socket::new(Domain::IPV6, Type::DGRAM, None))
        .map(Kernel)?;
    let assignments = from_netlink().unwrap_or_else(|error| {
        log::debug!("listing the interfaces without netlink: {error}");
        [kernel.ipv4_addresses(), ipv6_addresses()].concat()
    });
    let describe = |(name, address, prefix_len): Assignment| {
        let flags = kernel.flags(&name)?;
        let is_link_local = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
        (flags & libc::IFF_UP != 0 && !is_link_local).then(|| Interface {
            speed_mbps: kernel.speed_mbps(&name),
            is_virtual: kernel.is_virtual(&name),
            name,
            address,
            prefix_len,
        })
    };
    Ok(assignments.into_iter().filter_map(describe).collect())
}

fn from_netlink() -> io::Result<Vec<Assignment>> {
    let ip = |address: Option<SockaddrStorage>| {
        let address = address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(address.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip())))
    };
    let all = nix::ifaddrs::getifaddrs()?;
    Ok(all
        .filter_map(|it| Some((it.interface_name, ip(it.address)?, Subnet::mask_len(ip(it.netmask)?)?)))
        .collect())
}

fn ipv6_addresses() -> Vec<Assignment> {
    let parse = |line: &str| {
        let [address, _, len, _, _, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let address = Ipv6Addr::from_bits(u128::from_str_radix(address, 16).ok()?);
        Some((name.into(), address.into(), u32::from_str_radix(len, 16).ok()?))
    };
    std::fs::read_to_string("/proc/net/if_inet6").unwrap_or_default().lines().filter_map(parse).collect()
}

/// `struct ifreq`, with its union as bytes.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    data: [u8; 24],
}

const _: () = assert!(size_of::<Request>() == size_of::<libc::ifreq>());

impl Request {
    fn ipv4(&self) -> IpAddr {
        Ipv4Addr::new(self.data[4], self.data[5], self.data[6], self.data[7]).into()
    }
}

fn until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// Asks through a socket's ioctls, which need neither netlink nor sysfs.
struct Kernel(Socket);

impl Kernel {
    /// # Safety
    /// If the command takes a pointer, `buffer` must hold all that it reads or writes there.
    unsafe fn ask(&self, command: libc::c_ulong, name: &str, buffer: &mut [u8]) -> Option<Request> {
        let mut request = Request::default();
        request.name.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        request.data[..8].copy_from_slice(&buffer.as_mut_ptr().expose_provenance().to_ne_bytes());
        // SAFETY: the request is an ifreq, and the caller vouches for the buffer.
        (unsafe { libc::ioctl(self.0.as_raw_fd(), command as _, &raw mut request) } == 0).then_some(request)
    }

    fn flags(&self, name: &str) -> Option<i32> {
        // SAFETY: the command takes no pointer.
        let data = unsafe { self.ask(libc::SIOCGIFFLAGS, name, &mut []) }?.data;
        Some(u16::from_ne_bytes([data[0], data[1]]).into())
    }

    fn ipv4_addresses(&self) -> Vec<Assignment> {
        let mut requests = vec![Request::default(); 1024];
        let mut list = libc::ifconf {
            ifc_len: size_of_val(&requests[..]) as i32,
            ifc_ifcu: libc::__c_anonymous_ifc_ifcu { ifcu_req: requests.as_mut_ptr().cast() },
        };
        // SAFETY: the kernel writes at most `ifc_len` bytes.
        let is_listed =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCGIFCONF as _, &raw mut list) } == 0;
        requests.truncate(if is_listed { list.ifc_len as usize / size_of::<Request>() } else { 0 });
        let with_mask = |mut request: Request| {
            let address = request.ipv4();
            // SAFETY: the request is an ifreq. The address in it picks one of the interface's.
            let status =
                unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCGIFNETMASK as _, &raw mut request) };
            Some((
                until_nul(&request.name),
                address,
                Subnet::mask_len(request.ipv4()).filter(|_| status == 0)?,
            ))
        };
        requests.into_iter().filter_map(with_mask).collect()
    }

    fn ethtool(&self, query: Ethtool, name: &str) -> Option<[u8; 256]> {
        let mut answer = [0; 256];
        answer[..4].copy_from_slice(&(query as u32).to_ne_bytes());
        // SAFETY: the longer of the two answers has 196 bytes.
        unsafe { self.ask(libc::SIOCETHTOOL, name, &mut answer) }.map(|_| answer)
    }

    fn is_virtual(&self, name: &str) -> bool {
        let driver = self.ethtool(Ethtool::Driver, name).map(|answer| until_nul(&answer[4..36]));
        matches!(driver.as_deref(), Some("bridge" | "dummy" | "tun" | "vxlan"))
    }

    fn speed_mbps(&self, name: &str) -> u32 {
        let from_driver = || {
            let answer = self.ethtool(Ethtool::Settings, name)?;
            let half = |at: usize| i32::from(u16::from_ne_bytes([answer[at], answer[at + 1]]));
            u32::try_from(half(28) << 16 | half(12)).ok()
        };
        // Older kernels give no speed for IP over InfiniBand, which is hardly slower than this.
        let guess = if name.starts_with("ib") { 40_000 } else { 0 };
        speed_in_sysfs(name).or_else(from_driver).unwrap_or(guess)
    }
}

enum Ethtool {
    Settings = 1,
    Driver = 3,
}

/// sysfs shows the namespace that mounted it, which may be another.
fn speed_in_sysfs(name: &str) -> Option<u32> {
    let read =
        |file| std::fs::read_to_string(format!("/sys/class/net/{name}/{file}")).ok()?.trim().parse().ok();
    read("speed").filter(|_| read("ifindex").is_none_or(|index| if_nametoindex(name) == Ok(index)))
}
