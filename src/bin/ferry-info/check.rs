//! The check of a node: what would stop a job or slow it down, and what to do about it.

use ferry::config::{Config, PREFIX, Settings, TransportChoice};
use ferry::memory::{Mapping, huge_page_size, locked_memory_limit};
use ferry::report::Notices;
use ferry::transport::mailbox::Layout;
use ferry::transport::node::memory;
use ferry::transport::tcp::environment;
use ferry::transport::verbs::{self, Unavailable, pool_bytes};
use nix::sys::resource::{Resource, getrlimit};
use serde::Serialize;

use crate::node::Node;
use crate::sockets::Tcp;
use crate::{loopback, neighbour};

/// The kernel's own default for the hard limit. Anything lower is somebody's choice.
const USUAL_DESCRIPTORS: u64 = 4096;
const WHERE_LIMITS_ARE_SET: &str = "in /etc/security/limits.conf, and in the batch daemon's unit";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Failure,
}

#[derive(Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub level: Level,
    pub text: String,
    /// Present unless the level is `Ok`.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy)]
struct Topic(&'static str);

impl Topic {
    fn ok(self, text: impl ToString) -> Finding {
        Finding { topic: self.0, level: Level::Ok, text: text.to_string(), remedy: None }
    }

    fn warning(self, text: impl ToString, remedy: impl ToString) -> Finding {
        Finding { level: Level::Warning, remedy: Some(remedy.to_string()), ..self.ok(text) }
    }

    fn failure(self, text: impl ToString, remedy: impl ToString) -> Finding {
        Finding { level: Level::Failure, ..self.warning(text, remedy) }
    }
}

pub fn settings(config: &Config) -> Vec<Finding> {
    let topic = Topic("settings");
    let errors =
        config.errors().map(|error| topic.failure(error, "correct it or unset it: MPI_Init stops at it"));
    let warnings = config.all_warnings().map(|text| topic.warning(text, "correct it or unset it"));
    let other_netmod = environment::variable(&["MPIR_CVAR_NEMESIS_NETMOD"])
        .filter(|(_, netmod)| !["", "ferry", "mxm"].contains(&netmod.to_ascii_lowercase().as_str()))
        .map(|(name, netmod)| topic.warning(format!("{name}={netmod:?} does not select ferry"), "unset it"));
    errors.chain(warnings).chain(other_netmod).collect()
}

/// The findings in one sentence.
pub fn verdict(findings: &[Finding]) -> String {
    let topics = |level| {
        let mut topics = Vec::from_iter(findings.iter().filter(|it| it.level == level).map(|it| it.topic));
        topics.dedup();
        Some(topics.join(", ")).filter(|it| !it.is_empty())
    };
    let transport = findings.iter().find(|it| it.topic == "transport").map_or("", |it| &it.text);
    match (topics(Level::Failure), topics(Level::Warning)) {
        (Some(topics), _) => format!("A job would FAIL on this node. See below: {topics}."),
        (None, Some(topics)) => {
            format!("A job would run on this node, but not as well as it could. See below: {topics}.")
        }
        (None, None) => {
            format!("A job would run on this node: {transport}. ferry-fabric checks the paths to others.")
        }
    }
}

pub fn node(node: &Node) -> Vec<Finding> {
    let (transport, port) = transport(node);
    let uses_verbs = port.is_some();
    vec![
        transport,
        listener(&node.tcp),
        // A low limit may be the very reason that the chosen port did not open.
        locked_memory(
            &node.settings,
            node.rdma.ports.iter().filter(|it| it.passed_over.is_none() || it.is_further_rail).count(),
        ),
        descriptors(),
        huge_pages(&node.settings),
        registration_cache(&node.settings, uses_verbs),
        shared_memory(&node.settings),
        single_copy(&node.settings),
        transfer(node, port),
    ]
}

/// Opens the port as a rank would, and returns its name if that works.
fn transport(Node { settings, place, .. }: &Node) -> (Finding, Option<String>) {
    let topic = Topic("transport");
    if settings.transport == TransportChoice::Tcp {
        return (topic.ok(format!("TCP, as {PREFIX}TRANSPORT asks")), None);
    }
    let why = match verbs::open(settings, place, &mut Notices::default()) {
        Ok(rails) => {
            return (
                topic.ok(format!("verbs on {}", rails.names().join(" and "))),
                rails.names().into_iter().next(),
            );
        }
        Err(why) => why,
    };
    let repair = match why {
        Unavailable::NoDevice => "load the card's driver, or pass /dev/infiniband to the container",
        Unavailable::NoProvider => "install ibverbs-providers, and run modprobe ib_uverbs",
        Unavailable::NoPort(_) => "bring a port up, or change the setting that rules it out",
        Unavailable::Setup { .. } => "check ulimit -l and the kernel's log",
    };
    let remedy = format!("{repair}; or set {PREFIX}TRANSPORT=tcp");
    let finding = if settings.transport == TransportChoice::Verbs {
        topic.failure(format!("verbs is required, but {why}"), remedy)
    } else if matches!(why, Unavailable::NoDevice) && !settings.devices.names_devices() {
        topic.ok(format!("TCP, as {why}"))
    } else {
        topic.warning(format!("TCP instead of verbs, as {why}"), remedy)
    };
    (finding, None)
}

fn listener(tcp: &Tcp) -> Finding {
    let topic = Topic("listener");
    if let Some(error) = &tcp.error {
        return topic
            .failure(error, "correct the variable or unset it: verbs connections need the listener too");
    }
    let addresses: Vec<_> = tcp.offered.iter().map(ToString::to_string).collect();
    let room = |(low, high)| format!(", with ports for {} ranks on this node", high - low + 1);
    topic.ok(format!("peers call {}{}", addresses.join(" or "), tcp.ports.map(room).unwrap_or_default()))
}

fn locked_memory(settings: &Settings, ports: usize) -> Finding {
    let topic = Topic("locked memory");
    let Some(limit) = locked_memory_limit() else { return topic.ok("unlimited") };
    let (kib, pools) = (limit >> 10, pool_bytes(settings) * ports);
    let remedy = format!("raise ulimit -l to unlimited: memlock {WHERE_LIMITS_ARE_SET} (LimitMEMLOCK)");
    if ports == 0 {
        topic.ok(format!("{kib} KiB, and TCP needs none"))
    } else if limit < pools {
        topic.warning(format!("{kib} KiB, less than the {} KiB that the pools want", pools >> 10), remedy)
    } else if limit < settings.pin_limit {
        topic.warning(format!("{kib} KiB, so large messages are registered in small pieces"), remedy)
    } else {
        topic.ok(format!("{kib} KiB"))
    }
}

/// Only the hard limit counts: ferry raises the soft one when it runs out.
fn descriptors() -> Finding {
    let topic = Topic("descriptors");
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).expect("every process has this limit");
    let text = format!("at most {limit}, and a rank needs one for each peer on its node or over TCP");
    if limit >= USUAL_DESCRIPTORS {
        return topic.ok(text);
    }
    topic.warning(text, format!("raise the hard ulimit -n: nofile {WHERE_LIMITS_ARE_SET} (LimitNOFILE)"))
}

fn huge_pages(settings: &Settings) -> Finding {
    let topic = Topic("huge pages");
    let pools = pool_bytes(settings);
    let are_free = Mapping::new(pools, true).is_ok_and(|trial| trial.huge_bytes() > 0);
    match (settings.hugepage, are_free) {
        (true, true) => topic.ok("asked for, and enough are free for one rank"),
        (false, true) => topic.ok(format!("not asked for; {PREFIX}HUGEPAGE=on would get them")),
        (false, false) => topic.ok("not asked for, and too few are free"),
        (true, false) => topic.warning(
            "asked for, but too few are free, so the pools use ordinary pages",
            match huge_page_size() {
                Some(size) => format!("raise vm.nr_hugepages by {} for each rank", pools.div_ceil(size) + 1),
                None => format!("this kernel has no huge pages for vm.nr_hugepages: unset {PREFIX}HUGEPAGE"),
            },
        ),
    }
}

fn registration_cache(settings: &Settings, uses_verbs: bool) -> Finding {
    let topic = Topic("registration cache");
    if !uses_verbs {
        return topic.ok("TCP needs none");
    } else if settings.cache_entries == 0 {
        return topic.ok(format!("off, as {PREFIX}CACHE_ENTRIES asks"));
    }
    match verbs::cache_watch() {
        Ok(_) => topic.ok("on: a trial unmap was noticed"),
        Err(why) => topic.warning(
            format!("off, so each large message is copied or registered anew: {why}"),
            "use Linux 5.13 or newer (on arm64 6.10; POWER has no cure), and allow userfaultfd in the container's seccomp profile",
        ),
    }
}

fn shared_memory(settings: &Settings) -> Finding {
    let (topic, layout) = (Topic("shared memory"), Layout::for_node(256));
    if !settings.shared_memory {
        return topic.ok(format!("off, as {PREFIX}SHARED_MEMORY asks"));
    }
    match memory::create(layout) {
        Ok(_) => topic.ok(format!("{} KiB for each rank, with 256 on the node", layout.bytes() >> 10)),
        Err(why) => topic.warning(
            format!("none, so a node's ranks use the network: {why}"),
            "allow memfd_create in the container's seccomp profile, and check the job's limits",
        ),
    }
}

fn single_copy(settings: &Settings) -> Finding {
    let topic = Topic("single copy");
    if !settings.shared_memory || settings.single_copy == Some(false) {
        return topic.ok("off, as the settings ask");
    }
    match neighbour::try_single_copy() {
        Ok(()) => topic.ok("on: one process could read another's memory"),
        Err(why) => topic.warning(
            format!("off, so large messages within a node are copied twice: process_vm_readv: {why}"),
            format!("set kernel.yama.ptrace_scope to 0, and allow that call in the container; or set {PREFIX}SINGLE_COPY=off"),
        ),
    }
}

fn transfer(node: &Node, port: Option<String>) -> Finding {
    let topic = Topic("loopback");
    let (transport, path, remedy) = match port {
        Some(port) => (
            TransportChoice::Verbs,
            port,
            format!("check the port's address and the kernel's log, or leave it out of {PREFIX}DEVICES"),
        ),
        None => (TransportChoice::Tcp, "TCP".into(), "check that lo is up, and the firewall".into()),
    };
    match loopback::run(&Settings { transport, ..node.settings.clone() }, &node.place) {
        Ok(sent) => topic.ok(format!(
            "{} eager and {} rendezvous messages arrived intact over {path}: {} bytes, {} by RDMA",
            sent.eager_messages,
            sent.rendezvous_messages,
            sent.eager_bytes + sent.streamed_bytes + sent.rdma_bytes,
            sent.rdma_bytes
        )),
        Err(why) => topic.failure(format!("messages do not arrive over {path}: {why}"), remedy),
    }
}
