//! Whether two of this node's ports are on one fabric. No query says so: separate fabrics often look alike.

use std::time::{Duration, Instant};

use super::address::MAX_MTU;
use super::port::Port;
use super::rail::Rail;
use super::setback::Setback;
use super::sys;
use crate::config::Settings;
use crate::transport::link::Probe;
use crate::transport::traits::{PeerId, Signals};

const OTHER_END: PeerId = PeerId(0);
/// For a device that does not keep to its own time-outs.
const PATIENCE: Duration = Duration::from_secs(3);

/// Sends a probe from one to the other. It takes a fifth of a second to lose one.
pub fn reaches(from: &Port, to: &Port, settings: &Settings) -> bool {
    let frugal = Settings {
        send_buffers: 1,
        receive_buffers: 1,
        credits: 1,
        hugepage: false,
        cache_entries: 0,
        ack_timeout: 14,
        retry_count: 2,
        ..settings.clone()
    };
    let outcome = try_path(from, to, &frugal);
    outcome.inspect_err(|why| log::debug!("{} does not reach {}: {why}", from.name(), to.name())).is_ok()
}

fn try_path(from: &Port, to: &Port, settings: &Settings) -> Result<(), Setback> {
    let open = |port: &Port| {
        let devices = sys::devices(|name| name == port.device);
        Rail::new(devices, port.clone(), settings).map_err(|error| error.to_string())
    };
    let (mut caller, mut callee) = (open(from)?, open(to)?);
    let offer = caller.offer(OTHER_END, MAX_MTU)?;
    let (welcome, gid) = callee.accept(OTHER_END, &offer)?;
    caller.connect(OTHER_END, &welcome, (gid.into(), 0))?;

    let (links, signals) = (caller.links_mut(), &mut Signals::new());
    links.probe(OTHER_END, Probe::EMPTY, signals);
    let deadline = Instant::now() + PATIENCE;
    loop {
        let is_late = Instant::now() > deadline;
        links.poll(signals);
        match links.next_probe() {
            Some((_, outcome)) => return Ok(outcome?),
            None if is_late => return Err("the probe got no answer".into()),
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}
