//! Starting and stopping ferry, and its connections.

use std::ffi::{CString, c_char, c_void};
use std::sync::Mutex;

use super::courier::Courier;
use super::host::FerryHost;
use super::idle::Idle;
use super::runtime::{self, Runtime};
use super::{FERRY_NO_PEER, c_text, text, variables};
use crate::card::Card;
use crate::engine::{Endpoint, Engine};
use crate::launcher::{self, World};
use crate::process::descriptor::sparing_standard_streams;
use crate::report::{self, Notices};
use crate::transport::tcp::address::{HostList, Wish, Wishes};
use crate::transport::{Caller, Network, PeerId, Place};

#[repr(C)]
pub struct FerryOptions {
    pub host: FerryHost,
    pub group: *const c_char,
    pub rank: u32,
    pub world_size: u32,
    pub is_spawned: bool,
    /// Among the ranks of this node.
    pub local_rank: u32,
    /// The bits of a tag that matching overlooks.
    pub ignored_tag_bits: i32,
    /// MPICH's own settings for sockets. The strings may be null.
    pub interface: *const c_char,
    pub host_name: *const c_char,
    pub lowest_port: i32,
    pub highest_port: i32,
    /// What messages call those settings.
    pub interface_setting: *const c_char,
    pub ports_setting: *const c_char,
    /// The ranks on this host and in all, if a launcher that sets `host_name` from its host list says so; else 0.
    pub launched_here: u32,
    pub launched: u32,
}

/// The settings that the host acts on.
#[repr(C)]
pub struct FerryFlags {
    pub bulk_connect: bool,
    pub bulk_disconnect: bool,
    /// In seconds.
    pub link_timeout: u32,
}

static CARD: Mutex<Option<CString>> = Mutex::new(None);

/// Why the last call failed. The text is good until the next call.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_error() -> *const c_char {
    runtime::message()
}

/// Returns this process's card, which is good until `ferry_finalize`; or null, having left nothing behind.
///
/// # Safety
/// Each string in `options` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_init(options: &FerryOptions, flags: &mut FerryFlags) -> *const c_char {
    // SAFETY: the caller's promise.
    let [group, interface, host_name, interface_setting, ports_setting] = [
        options.group,
        options.interface,
        options.host_name,
        options.interface_setting,
        options.ports_setting,
    ]
    .map(|it| unsafe { text(it) });
    let given =
        |value: Option<String>| value.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    let ports = (options.lowest_port, options.highest_port);
    let wishes = Wishes {
        interface: Wish { name: interface_setting.unwrap_or_default(), value: given(interface) },
        host_name: given(host_name),
        host_list: HostList::new(options.launched_here, options.launched),
        ports: Wish { name: ports_setting.unwrap_or_default(), value: ports },
    };
    let start = || start(options, group.unwrap_or_default(), &wishes, flags);
    match runtime::guarded(|| sparing_standard_streams(start)) {
        Some(Ok(card)) => return runtime::lock(&CARD).insert(card).as_ptr(),
        Some(Err(error)) => _ = runtime::set_message(&error.to_string()),
        None => {}
    }
    std::ptr::null()
}

fn start(
    options: &FerryOptions,
    group: String,
    wishes: &Wishes,
    flags: &mut FerryFlags,
) -> Result<CString, Box<dyn std::error::Error>> {
    let config = variables::take_config();
    let settings = config.settings()?;
    report::start_logging(&settings.log, options.rank);
    let world = World { rank: options.rank, size: options.world_size, is_spawned: options.is_spawned };
    launcher::warning(world, |name| std::env::var(name).ok()).inspect(|text| log::warn!("{text}"));
    let mut notices = Notices::new(&group);
    config.warnings.into_iter().for_each(|warning| notices.add_early(warning));
    // MPICH cuts a long error short, so the log gets it whole.
    let opened = Network::open(&settings, wishes, &Place::here(options.local_rank as usize), notices);
    let network = opened.inspect_err(|error| log::error!("{error}"))?;
    log::info!("{}", network.describe());
    let card = c_text(&network.card().to_string());
    *flags = FerryFlags {
        bulk_connect: settings.bulk_connect,
        bulk_disconnect: settings.bulk_disconnect,
        link_timeout: settings.link_timeout,
    };
    let is_installed = runtime::install(Runtime {
        engine: Engine::new(network, options.host, &settings, options.ignored_tag_bits),
        courier: Courier::default(),
        idle: Idle::new(settings.yield_core),
        name: (group, options.rank),
        prints_stats: settings.stats,
    });
    if is_installed { Ok(card) } else { Err("ferry was not stopped after an earlier MPI_Init".into()) }
}

/// Whether `ferry_announce` needs rank 0's card, which a large job should not look up for nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_has_notices() -> bool {
    runtime::with(|it| it.engine.transport().notices.speaks_for_node()) == Some(true)
}

/// Prints the notices of start-up, unless another rank does.
///
/// # Safety
/// `first_card` must be null, or rank 0's card as a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_announce(first_card: *const c_char) {
    // SAFETY: the caller's promise.
    let card = unsafe { text(first_card) };
    runtime::with(|it| {
        let first_digest = card.and_then(|card| card.parse::<Card>().ok()).map(|card| card.notices);
        it.engine.transport().notices.announce(it.name.1 == 0, first_digest);
    });
}

/// Stops the courier, and frees everything in reverse order of creation.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_finalize() -> bool {
    let stats = runtime::with(|it| (it.publish_counters(), it.prints_stats));
    let stopped = runtime::guarded(|| {
        runtime::remove().into_iter().for_each(|mut it| it.courier.stop());
        *runtime::lock(&CARD) = None;
        let (stats, prints_stats) = stats?;
        if prints_stats {
            report::print("stats", stats);
        }
        Some(())
    });
    stopped.flatten().is_some()
}

/// Starts to connect, as this rank or, with a tag of 0 or more, to the port with that tag. Returns the new
/// peer, or `FERRY_NO_PEER` if the card is bad.
///
/// # Safety
/// `card` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_connect(endpoint: *mut c_void, card: *const c_char, port_tag: i32) -> u32 {
    // SAFETY: the caller's promise.
    let card = unsafe { text(card) }.unwrap_or_default();
    let peer = runtime::with(|it| {
        let card =
            card.parse::<Card>().inspect_err(|error| _ = runtime::set_message(&error.to_string())).ok()?;
        let as_rank = |_| Caller::Rank { group: it.name.0.clone(), rank: it.name.1 };
        let caller = port_tag.try_into().map_or_else(as_rank, |tag| Caller::Port { tag });
        Some(it.engine.connect(Endpoint(endpoint.expose_provenance()), card, caller).0)
    });
    peer.flatten().unwrap_or(FERRY_NO_PEER)
}

/// Sends what is queued, and then reports `Closed`.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_close(peer: u32, keeps_connection: bool) -> bool {
    runtime::with(|it| it.engine.close(PeerId(peer), keeps_connection)).is_some()
}

/// Fails everything that waits on a process, and reports `Lost`. `peer` may be `FERRY_NO_PEER`.
///
/// # Safety
/// `cause` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_fail(endpoint: *mut c_void, peer: u32, cause: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let cause = unsafe { text(cause) }.unwrap_or_default();
    let peer = (peer != FERRY_NO_PEER).then_some(PeerId(peer));
    runtime::with(|it| it.engine.fail(Endpoint(endpoint.expose_provenance()), peer, cause.into())).is_some()
}

/// Tells the user that a peer has been lost, unless another rank of this node does.
///
/// # Safety
/// `name` and `cause` must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_report_loss(name: *const c_char, cause: *const c_char) {
    // SAFETY: the caller's promise.
    let [name, cause] = [name, cause].map(|it| unsafe { text(it) }.unwrap_or_default());
    runtime::with(|it| it.engine.transport().notices.peer_lost(&name, &cause));
}

/// The host will not name this peer again, and wants no more events about its endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_forget(peer: u32) {
    runtime::with(|it| it.engine.forget(PeerId(peer)));
}
