//! Whether two of this node's ports are on one fabric. No query says so: separate fabrics often look alike.

use std::time::{Duration, Instant};

use super::port::Port;
use super::rail::Rail;
use super::sys;
use crate::config::Settings;
use crate::transport::link::{Body, Completion};

const TRIES: u32 = 4;
const INTERVAL: Duration = Duration::from_millis(50);
/// For ARP, on RoCE.
const PATIENCE: Duration = Duration::from_secs(3);

/// Sends datagrams from one to the other. It takes a fifth of a second to lose them all.
pub fn reaches(from: &Port, to: &Port, settings: &Settings) -> bool {
    let frugal =
        Settings { send_buffers: 1, receive_buffers: 1, queue_pairs: 0, hugepage: false, ..settings.clone() };
    let outcome = try_path(from, to, &frugal);
    outcome.inspect_err(|why| log::debug!("{} does not reach {}: {why}", from.name(), to.name())).is_ok()
}

fn try_path(from: &Port, to: &Port, settings: &Settings) -> Result<(), String> {
    let open = |port: &Port| {
        let context = sys::take_context(&mut [], &port.device);
        context
            .and_then(|it| Rail::new(it, port.clone(), &[], Some(0), settings))
            .map_err(|error| error.to_string())
    };
    let (mut caller, mut callee) = (open(from)?, open(to)?);
    caller.path(&callee.address)?;
    let to = (caller.datagrams.handles.add(callee.address.clone()), callee.address.queue_pair);
    let (start, mut tries) = (Instant::now(), 0);
    let mut next_try = start;
    while start.elapsed() < PATIENCE {
        let is_due = Instant::now() >= next_try;
        if let Some(Completion::Packet(..)) = callee.next_completion() {
            return Ok(());
        } else if is_due && tries == TRIES {
            break;
        } else if is_due && caller.send_datagram(to, b"ferry", Body::Bytes(&[]), None) {
            (next_try, tries) = (Instant::now() + INTERVAL, tries + 1);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Err("no datagram arrived".into())
}
