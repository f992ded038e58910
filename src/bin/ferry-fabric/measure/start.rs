//! Opens ferry's network with the settings that a rank of an MPI job would have.

use std::error::Error;
use std::hash::BuildHasher;

use ferry::config::{Config, Dialect, Settings, named};
use ferry::report::{self, Notices};
use ferry::transport::tcp::address::{Wishes, host_id};
use ferry::transport::tcp::environment;
use ferry::transport::{Network, Placement};

use super::messenger::Messenger;
use crate::launcher::{self, Job};
use crate::survey::Node;

/// A rank on which ferry cannot start still has a node, which says why.
pub fn start(job: &Job) -> (Node, Option<Messenger>) {
    let opened = open(job).map_err(|error| error.to_string());
    let network = opened.as_ref().map(|(network, _)| network).map_err(String::clone);
    let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id");
    let node = Node {
        host: report::host_name(),
        host_id: host_id(),
        machine_id: boot_id.map_or(host_id(), |it| rustc_hash::FxBuildHasher.hash_one(it)),
        card: network.clone().map(|it| it.card().clone()),
        rdma_ports: network.and_then(|it| it.why_tcp().map_or(Ok(it.port_names()), |why| Err(why.into()))),
    };
    (node, opened.ok().map(|(network, settings)| Messenger::new(network, &settings, job)))
}

fn open(job: &Job) -> Result<(Network, Settings), Box<dyn Error>> {
    let mut config = Config::for_tool();
    let wishes = match Dialect::current() {
        Dialect::Mpich => environment::wishes()?,
        Dialect::OpenMpi => {
            take_mca_parameters(&mut config);
            Wishes::default()
        }
    };
    let settings = config.settings()?;
    report::start_logging(&settings.log, job.rank as u32);
    let mut notices = Notices::new(&job.name);
    config.all_warnings().for_each(|warning| notices.add_misspelling(warning.clone()));
    // As the only rank of its node it has no shared memory, which would hide the network.
    let network = Network::open(&settings, &wishes, &Placement::here(launcher::local_rank()), 1, notices)?;
    log::info!("{} version={}", network.describe(), ferry::VERSION);
    Ok((network, settings))
}

/// Under `mpirun` they count whichever installation this program is from.
fn take_mca_parameters(config: &mut Config) {
    for entry in &mut config.entries {
        if let Some(text) = std::env::var_os(format!("OMPI_MCA_{}", named(entry.spec.ending()))) {
            entry.overwrite(&text.to_string_lossy());
        }
    }
}
