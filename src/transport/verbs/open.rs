//! Opens the chosen port. Whatever was made before a step fails is dropped in reverse order.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use super::chunk::{BUFFER_LEN, CELL_LEN};
use super::pools::Pools;
use super::port::{self, Port};
use super::queue_pair::QueuePair;
use super::ring::Rings;
use super::sender::Shared;
use super::sys::{self, CHAIN, CompletionQueue, Domain, POLL_BATCH, VerbsError};
use super::{Inbox, Verbs};
use crate::config::Settings;
use crate::memory::{Cache, Watch, locked_memory_limit};
use crate::report::Notices;
use crate::stats::Stats;
use crate::transport::Place;

const SEND_QUEUE_DEPTH: usize = 64;
const SEND_BUDGET: usize = 4096;
const MAX_WINDOW: usize = 64 << 20;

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
        "locked memory is limited to {} KiB, and the pools want {} KiB: raise ulimit -l",
        limit >> 10,
        wanted >> 10
    )
}

impl Verbs {
    pub fn open(settings: &Settings, place: &Place, notices: &mut Notices) -> Result<Self, Unavailable> {
        let ports = port::survey();
        if ports.is_empty() {
            let has_device =
                std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut list| list.next().is_some());
            return Err(if has_device { Unavailable::NoProvider } else { Unavailable::NoDevice });
        }
        let verdicts = port::choose(&ports, settings, place);
        let Some(chosen) = verdicts.iter().position(Option::is_none) else {
            let reasons = ports
                .iter()
                .zip(verdicts.iter().flatten())
                .map(|(port, why)| format!("{}: {why}", port.name()));
            return Err(Unavailable::NoPort(reasons.collect::<Vec<_>>().join("; ")));
        };
        let wanted = (settings.send_buffers + settings.receive_buffers) * BUFFER_LEN;
        let opened = Self::open_port(ports[chosen].clone(), settings);
        let verbs =
            opened.map_err(|error| Unavailable::Setup { port: ports[chosen].name(), error, wanted })?;
        if let Some(limit) = locked_memory_limit().filter(|&limit| limit < wanted) {
            notices.add_early(format!(
                "using smaller pools, and copying large messages: {}",
                shortfall(limit, wanted)
            ));
            notices.once("locked memory", None);
        }
        Ok(verbs)
    }

    fn open_port(port: Port, settings: &Settings) -> sys::Result<Self> {
        sys::prepare_for_fork();
        let device = sys::devices().into_iter().find(|device| device.name == port.device);
        let vanished =
            VerbsError { verb: "ibv_get_device_list", source: std::io::ErrorKind::NotFound.into() };
        let domain = Domain::new(device.ok_or(vanished)?.context?)?;
        let limits = domain.context.attributes()?;

        let entries = limits.max_cqe as usize;
        let depth = SEND_QUEUE_DEPTH.min(limits.max_qp_wr as usize);
        let mut receives = settings.receive_buffers.min(limits.max_srq_wr as usize).min(entries / 2);
        let (mut sends, mut budget) = (settings.send_buffers, SEND_BUDGET.min(entries - receives));
        // Real cards pin their queues as well as the pools, so all shrink until they fit the limit together.
        let (completion_queue, pools, max_inline) = loop {
            let made = CompletionQueue::new(&domain, receives + budget).and_then(|completion_queue| {
                let pools = Pools::new(&domain, sends, receives, settings.hugepage)?;
                // A trial, so that a device that cannot make queue pairs is known now and not at the first send.
                let max_inline = QueuePair::new(&completion_queue, &pools.queue, depth, CELL_LEN)?.max_inline;
                Ok((completion_queue, pools, max_inline))
            });
            match made {
                Err(error) if error.is_out_of_memory() && sends + receives > 2 => {
                    (sends, receives, budget) =
                        (sends.div_ceil(2), receives.div_ceil(2), (budget / 2).max(depth).min(budget));
                }
                made => break made?,
            }
        };
        let rings = Rings::new(settings.rings, settings.credits as u32);
        let rings = rings.map_err(|source| VerbsError { verb: "mmap", source })?;

        let unlocked =
            locked_memory_limit().map(|limit| limit.saturating_sub(pools.bytes() + rings.max_bytes()));
        let pin_limit = settings.pin_limit.min(unlocked.unwrap_or(usize::MAX));
        let chain = Vec::with_capacity(CHAIN);
        Ok(Self {
            channels: Vec::new(),
            stopped: VecDeque::new(),
            cache: Cache::new(start_watch(settings), pin_limit, settings.cache_entries),
            rings,
            shared: Shared {
                pools,
                depth,
                budget,
                full_budget: budget,
                chain,
                ring_writes: 0,
                credit_stalls: 0,
                buffer_stalls: 0,
            },
            completion_queue,
            domain,
            port,
            settings: settings.clone(),
            max_inline,
            max_window: MAX_WINDOW.min(pin_limit / 4),
            outage: None,
            by_number: Default::default(),
            ringed: Vec::new(),
            crowded: Vec::new(),
            completions: Vec::with_capacity(POLL_BATCH),
            ring_quota: 0,
            pinned_peak: 0,
            inbox: Inbox::Empty,
            probes: Vec::new(),
        })
    }

    /// Becomes readable when there is something for [`Self::handle_alarms`].
    pub fn alarms(&self) -> std::io::Result<BorrowedFd<'_>> {
        self.domain.context.alarms().map_err(|error| error.source)
    }

    pub fn is_on_huge_pages(&self) -> bool {
        self.shared.pools.buffers.huge_bytes() > 0
    }

    pub(super) fn pinned_bytes(&self) -> usize {
        self.shared.pools.bytes() + self.rings.pinned_bytes() + self.cache.pinned_bytes()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.ring_writes += self.shared.ring_writes;
        stats.credit_stalls += self.shared.credit_stalls;
        stats.buffer_stalls += self.shared.buffer_stalls;
        stats.cache_hits += self.cache.hits;
        stats.cache_misses += self.cache.misses;
        stats.pinned_bytes += self.pinned_bytes() as u64;
        stats.pinned_peak += self.pinned_peak.max(self.pinned_bytes()) as u64;
        stats.huge_page_bytes += self.shared.pools.buffers.huge_bytes() as u64;
    }

    /// Starts the watch that the registration cache needs, or says why there can be none on this node.
    pub fn cache_watch() -> Result<Watch, String> {
        if !sys::prepare_for_fork() {
            return Err("this kernel does not say that pinned pages stay in place across fork".into());
        }
        Watch::start().map_err(|error| format!("userfaultfd cannot watch for unmaps here: {error}"))
    }
}

fn start_watch(settings: &Settings) -> Option<Watch> {
    let watch =
        if settings.cache_entries == 0 { Err("CACHE_ENTRIES is 0".into()) } else { Verbs::cache_watch() };
    watch.inspect_err(|why| log::info!("the registration cache is off: {why}")).ok()
}
