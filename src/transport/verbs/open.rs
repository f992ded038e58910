//! Chooses the ports, and opens them.

use super::pinning::LOCKED_MEMORY_TOPIC;
use super::placement::Placement;
use super::port;
use super::rail::Rail;
use super::rails::Rails;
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

pub fn open(settings: &Settings, placement: &Placement, notices: &mut Notices) -> Result<Rails, Unavailable> {
    let mut devices = sys::devices(|name| settings.devices.allows_some_port(name));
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
    let chosen =
        Vec::from_iter([chosen].into_iter().chain(port::further(&ports, chosen, settings, placement)));
    let (wanted, share) =
        (locked_memory_wanted(settings) * chosen.len(), locked_memory_limit().map(|it| it / chosen.len()));
    let mut rails = Vec::new();
    for port in chosen.into_iter().map(|index| &ports[index]) {
        let context = sys::take_context(&mut devices, &port.device);
        let opened = context.and_then(|context| Rail::new(context, port.clone(), &rails, share, settings));
        match opened.map_err(|error| Unavailable::Setup { port: port.name(), error, wanted }) {
            Ok(rail) => rails.push(rail),
            Err(why) if rails.is_empty() => return Err(why),
            Err(why) => notices.add_early(format!("using fewer ports: {why}")),
        }
    }
    let mut rails = Rails::new(rails, settings);
    if let Some(limit) = locked_memory_limit().filter(|_| rails.has_shrunk()) {
        notices.add_early(format!(
            "using smaller pools, and perhaps copying large messages: {}",
            shortfall(limit, wanted)
        ));
        notices.cover(LOCKED_MEMORY_TOPIC);
    }
    rails.pinning().add_notices(notices);
    Ok(rails)
}
