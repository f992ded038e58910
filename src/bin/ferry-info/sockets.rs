//! Where a rank would listen. In a job MPICH reads the variables for that; here they are read as it does.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};

use ferry::config::{Settings, spellings};
use ferry::transport::tcp::address::{self, HostList, Plan, Wish, Wishes};
use ferry::transport::tcp::interfaces::{Interface, interfaces};
use serde::Serialize;

// Each setting's names, the one that wins first.
const INTERFACE: &[&str] = &["MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", "MPIR_CVAR_NETWORK_IFACE"];
const HOST_NAME: &[&str] = &["MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "MPIR_CVAR_INTERFACE_HOSTNAME"];
const PORT_RANGE: &[&str] = &["MPIR_CVAR_CH3_PORT_RANGE", "MPIR_CVAR_PORT_RANGE", "MPIR_CVAR_PORTRANGE"];

#[derive(Default, Serialize)]
pub struct Tcp {
    pub interfaces: Vec<Interface>,
    /// The addresses that peers are told to call, the best first.
    pub offered: Vec<IpAddr>,
    /// The lowest and the highest, unless any port will do.
    pub ports: Option<(i32, i32)>,
    /// Why a rank could not listen.
    pub error: Option<String>,
}

impl Tcp {
    pub fn survey(settings: &Settings) -> Self {
        let mut tcp = Self::default();
        tcp.error = tcp.plan(settings).err().map(|error| error.to_string());
        tcp
    }

    fn plan(&mut self, settings: &Settings) -> Result<(), Box<dyn Error>> {
        self.interfaces = interfaces()?;
        let word =
            |names| variable(names).map(|(_, text)| text.trim().to_owned()).filter(|it| !it.is_empty());
        let count = |name| word(name).and_then(|text| text.parse().ok()).unwrap_or(0);
        let wishes = Wishes {
            interface: Wish { name: INTERFACE[0].into(), value: word(INTERFACE) },
            host_name: word(HOST_NAME),
            host_list: HostList::new(count(&["MPI_LOCALNRANKS"]), count(&["PMI_SIZE"])),
            ports: Wish { name: PORT_RANGE[0].into(), value: port_range()? },
        };
        self.ports = Some(wishes.ports.value).filter(|&ports| ports != (0, 0));
        let plan = Plan::new(&wishes, &settings.interfaces, &self.interfaces, address::resolve)?;
        self.offered = plan.addresses.iter().map(|it| it.ip).collect();
        // Trying the range on loopback shows nothing to other hosts.
        Plan::only(Ipv4Addr::LOCALHOST.into()).listen(&wishes.ports)?;
        Ok(())
    }
}

/// The name and value of the first spelling that is set.
pub fn variable(names: &[&str]) -> Option<(String, String)> {
    let read = |name| std::env::var_os(&name).map(|value| (name, value.to_string_lossy().into_owned()));
    names.iter().flat_map(|name| spellings(name)).find_map(read)
}

/// As strict as MPICH, which would stop `MPI_Init`: digits and a colon, and a missing number is 0.
fn port_range() -> Result<(i32, i32), String> {
    let Some((name, text)) = variable(PORT_RANGE) else { return Ok((0, 0)) };
    let range = text.trim_start();
    let (low, high) = range.split_once(':').unwrap_or((range, ""));
    let number = |digits| format!("0{digits}").parse().ok();
    number(low).zip(number(high)).ok_or_else(|| format!("{name}={text:?} is not valid: expected LOW:HIGH"))
}
