//! Chooses a port, and opens it.

use super::pinning::LOCKED_MEMORY_TOPIC;
use super::placement::Placement;
use super::port;
use super::rail::Rail;
use super::reach::reaches;
use super::sizes::locked_memory_wanted;
use super::sys::{self, VerbsError};
use crate::config::Settings;
use crate::memory::locked_memory_limit;
use crate::report::Notices;

#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("this node has no RDMA device")]
    NoDevice,
    #[error(
        "the kernel has an RDMA device that libibverbs cannot see: install its provider, and load ib_uverbs"
    )]
    NoProvider,
    #[error("no RDMA port can be used ({0})")]
    NoPort(String),
    #[error("cannot set up {port}: {error}{}", locked_memory_advice(.error, *.wanted))]
    Setup { port: String, error: VerbsError, wanted: usize },
}

fn locked_memory_advice(error: &VerbsError, wanted: usize) -> String {
    let limit = locked_memory_limit()
        .filter(|_| matches!(error.source.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)));
    limit.map_or_else(String::new, |limit| format!("; {}", shortfall(limit, wanted)))
}

fn shortfall(limit: usize, wanted: usize) -> String {
    format!(
        "locked memory is limited to {} KiB, and the pools and queues want {} KiB: raise ulimit -l",
        limit >> 10,
        wanted >> 10
    )
}

pub fn open(settings: &Settings, placement: &Placement, notices: &mut Notices) -> Result<Rail, Unavailable> {
    let devices = sys::devices(|name| settings.devices.allows_some_port(name));
    let ports = port::list(&devices);
    if ports.is_empty() {
        let has_device =
            std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut list| list.next().is_some());
        return Err(if has_device { Unavailable::NoProvider } else { Unavailable::NoDevice });
    }
    let verdicts = port::choose(&ports, settings, placement, |from, to| reaches(from, to, settings));
    let Some(chosen) = verdicts.iter().position(Option::is_none) else {
        let reasons =
            ports.iter().zip(verdicts.iter().flatten()).map(|(port, why)| format!("{}: {why}", port.name()));
        return Err(Unavailable::NoPort(reasons.collect::<Vec<_>>().join("; ")));
    };
    let wanted = locked_memory_wanted(settings);
    let opened = Rail::new(devices, ports[chosen].clone(), settings);
    let mut rail =
        opened.map_err(|error| Unavailable::Setup { port: ports[chosen].name(), error, wanted })?;
    if let Some(limit) = locked_memory_limit().filter(|_| rail.links().wire().has_shrunk()) {
        notices.add_early(format!(
            "using smaller pools, and perhaps copying large messages: {}",
            shortfall(limit, wanted)
        ));
        notices.cover(LOCKED_MEMORY_TOPIC);
    }
    rail.pinning().add_notices(notices);
    Ok(rail)
}
