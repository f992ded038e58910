//! The `DEVICES` list.

use super::list::{Glob, List};

/// Which RDMA ports may be used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceFilter(List<Pattern>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern {
    device: Glob,
    port: Option<u8>,
}

impl Pattern {
    fn parse(text: &str) -> Option<Self> {
        let (device, port) = match text.split_once(':') {
            None => (text, None),
            Some((device, "*")) => (device, None),
            Some((device, port)) => (device, Some(port.parse().ok().filter(|&port| port > 0)?)),
        };
        Some(Self { device: Glob::parse(device, "_-.")?, port })
    }
}

impl DeviceFilter {
    pub fn parse(text: &str) -> Option<Self> {
        List::parse(text, Pattern::parse).map(Self)
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        self.0.position(|it| it.device.matches(device) && it.port.is_none_or(|it| it == port)).is_some()
    }

    /// Whether a device is worth opening, which is the only way to learn what ports it has.
    pub fn allows_some_port(&self, device: &str) -> bool {
        (1..=u8::MAX).any(|port| self.allows(device, port))
    }

    /// Whether the user asked for particular devices, and so expects there to be one.
    pub fn names_devices(&self) -> bool {
        self.0.includes()
    }
}
