//! Where a rank would listen.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};

use ferry::config::Settings;
use ferry::transport::tcp::address::{self, Plan};
use ferry::transport::tcp::environment;
use ferry::transport::tcp::interfaces::{Interface, interfaces};
use serde::Serialize;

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
        let wishes = environment::wishes()?;
        self.ports = Some(wishes.ports.value).filter(|&ports| ports != (0, 0));
        let plan = Plan::new(&wishes, &settings.interfaces, &self.interfaces, address::resolve)?;
        self.offered = plan.addresses.iter().map(|it| it.ip).collect();
        // Trying the range on loopback shows nothing to other hosts.
        Plan::only(Ipv4Addr::LOCALHOST.into()).listen(&wishes.ports)?;
        Ok(())
    }
}
