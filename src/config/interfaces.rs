//! The `INTERFACES` list.

use std::net::IpAddr;

use super::Subnet;
use super::list::{Glob, List};

/// Which of a host's addresses its peers may be told to call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InterfaceFilter {
    list: List<Pattern>,
    text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Name(Glob),
    Subnet(Subnet),
}

impl Pattern {
    fn parse(text: &str) -> Option<Self> {
        // A mistyped address must not pass for a name that matches nothing.
        let is_numeric = text.contains('.') && !text.contains(char::is_alphabetic);
        match Subnet::parse(text) {
            Some(subnet) => Some(Self::Subnet(subnet)),
            None if is_numeric || text.matches(':').count() > 1 => None,
            // `ip link` shows a VLAN or a veth as NAME@PARENT.
            None => Glob::parse(text.split('@').next()?, "_-.:").map(Self::Name),
        }
    }
}

impl InterfaceFilter {
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self { list: List::parse(text, Pattern::parse)?, text: text.into() })
    }

    /// How early the list names an interface's address, if it allows it.
    pub fn position(&self, interface: &str, address: IpAddr) -> Option<usize> {
        let device = interface.split_once(':').map_or(interface, |(device, _alias)| device);
        self.list.position(|pattern| match pattern {
            Pattern::Name(glob) => glob.matches(interface) || glob.matches(device),
            Pattern::Subnet(subnet) => subnet.contains(address),
        })
    }

    /// Whether it asks for particular interfaces, and does not only exclude some.
    pub fn names_interfaces(&self) -> bool {
        self.list.includes()
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}
