//! A range of IP addresses.

use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Subnet {
    is_ipv4: bool,
    /// From the top bit down. The bits after the prefix are 0.
    prefix: u128,
    prefix_len: u32,
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl Subnet {
    pub fn new(member: IpAddr, prefix_len: u32) -> Self {
        let prefix = bits(member) & !u128::MAX.checked_shr(prefix_len).unwrap_or(0);
        Self { is_ipv4: member.is_ipv4(), prefix, prefix_len }
    }

    /// The length of the prefix that a netmask stands for.
    pub fn mask_len(mask: IpAddr) -> Option<u32> {
        Some(bits(mask).leading_ones()).filter(|&len| len == bits(mask).count_ones())
    }

    /// Reads `10.1.0.0/16`, `10.1.0.0/255.255.0.0`, `10.1/16`, `10.1.*`, `fd00::/8`, or one address.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let padded = |start: &str| {
            let missing = 3usize.checked_sub(start.matches('.').count())?;
            format!("{start}{}", ".0".repeat(missing)).parse::<IpAddr>().ok()
        };
        let plain = |address: &str| {
            address.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(address).parse().ok()
        };
        let width = |address: IpAddr| if address.is_ipv4() { 32 } else { 128 };
        if let Some((address, len)) = text.split_once('/') {
            let address = plain(address).or_else(|| padded(address))?;
            let len = len.parse().ok().or_else(|| Self::mask_len(len.parse().ok()?))?;
            (len <= width(address)).then(|| Self::new(address, len))
        } else if text.ends_with(".*") {
            let start = text.trim_end_matches(".*");
            Some(Self::new(padded(start)?, 8 * start.split('.').count() as u32))
        } else {
            plain(text).map(|address| Self::new(address, width(address)))
        }
    }

    pub fn prefix_len(&self) -> u32 {
        self.prefix_len
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        Self::new(address, self.prefix_len) == *self
    }
}
