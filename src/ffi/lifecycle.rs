//! Starting and stopping ferry, and its connections.

use std::ffi::{CString, c_char, c_void};
use std::sync::Mutex;

use super::host::FerryHost;
use super::state::{self, RUNTIME, Runtime, start};
use super::types::{FERRY_NO_PEER, c_text, text};
use super::variables;
use crate::card::Card;
use crate::config::Settings;
use crate::engine::Endpoint;
use crate::launcher::World;
use crate::runtime::{Launch, guarded};
use crate::transport::PeerId;
use crate::transport::tcp::address::{HostList, Wish, Wishes};

#[repr(C)]
pub struct FerryOptions {
    pub host: FerryHost,
    pub group: *const c_char,
    pub rank: u32,
    pub world_size: u32,
    pub is_spawned: bool,
    /// Among the ranks of this node.
    pub local_rank: u32,
    /// How many ranks of this node may share memory, this one included.
    pub node_ranks: u32,
    /// The bits of a tag that matching overlooks.
    pub ignored_tag_bits: i32,
    /// The host's own settings for sockets. The strings may be null.
    pub interface: *const c_char,
    pub host_name: *const c_char,
    pub lowest_port: i32,
    pub highest_port: i32,
    /// What messages call those settings.
    pub interface_setting: *const c_char,
    pub ports_setting: *const c_char,
    /// The ranks on this host, if a launcher that sets `host_name` from its host list says so; else 0.
    pub launched_here: u32,
}

/// The settings that the host acts on.
#[repr(C)]
pub struct FerryFlags {
    pub bulk_connect: bool,
    pub bulk_disconnect: bool,
    /// In seconds.
    pub link_timeout: u32,
    /// Whether `SPIN` is set.
    pub wants_sleep: bool,
    pub background: bool,
    pub windows: bool,
}

static CARD: Mutex<Option<CString>> = Mutex::new(None);

/// Why the last call failed. The text is good until the next call.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_error() -> *const c_char {
    state::message()
}

/// Prints an error for a host whose own errors carry no text. It works whether or not ferry is running.
///
/// # Safety
/// `cause` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_report_error(cause: *const c_char) {
    // SAFETY: the caller's promise.
    crate::report::print("error", unsafe { text(cause) }.unwrap_or_default());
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
        host_list: HostList::new(options.launched_here, options.world_size),
        ports: Wish { name: ports_setting.unwrap_or_default(), value: ports },
    };
    let launch = Launch {
        group: group.unwrap_or_default(),
        world: World { rank: options.rank, size: options.world_size, is_spawned: options.is_spawned },
        local_rank: options.local_rank as usize,
        node_ranks: options.node_ranks as usize,
        wishes,
        ignored_tag_bits: options.ignored_tag_bits,
    };
    let start = || {
        Runtime::start(&RUNTIME, options.host, variables::take_config(), launch).map_err(|it| it.to_string())
    };
    match guarded(start).and_then(|started| started) {
        Ok((
            card,
            Settings { bulk_connect, bulk_disconnect, link_timeout, spin, background, windows, .. },
        )) => {
            *flags = FerryFlags {
                bulk_connect,
                bulk_disconnect,
                link_timeout,
                wants_sleep: spin.is_some(),
                background,
                windows,
            };
            state::lock(&CARD).insert(c_text(&card.to_string())).as_ptr()
        }
        Err(cause) => {
            state::set_message(&cause);
            std::ptr::null()
        }
    }
}

/// Whether `ferry_announce` needs rank 0's card, which a large job should not look up for nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_needs_first_card() -> bool {
    RUNTIME.with(Runtime::needs_first_card) == Some(true)
}

/// Prints the notices of start-up, unless another rank does, and starts the background thread. The host must be able
/// to identify any rank of its job from here on.
///
/// # Safety
/// `first_card` must be null, or rank 0's card as a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_announce(first_card: *const c_char) {
    // SAFETY: the caller's promise.
    let card = unsafe { text(first_card) };
    RUNTIME.with(|it| it.announce(card.and_then(|card| card.parse().ok())));
}

/// Keeps the background thread out, until as many calls have said otherwise. What it has done shows at the next poll.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_pause_background(is_paused: bool) {
    RUNTIME.with(|it| it.pause_background(is_paused));
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_finalize() -> bool {
    *state::lock(&CARD) = None;
    guarded(|| RUNTIME.remove().map(Runtime::stop)).inspect_err(|cause| _ = state::set_message(cause))
        == Ok(Some(()))
}

/// Waits, for a few seconds at most, until what this process has printed has been read. It takes no lock, and works
/// whether or not ferry is running.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_await_output() {
    crate::process::output::await_readers();
}

/// Starts to connect, as this rank or, with a tag of 0 or more, to the port with that tag. Returns the new
/// peer, or `FERRY_NO_PEER` if the card is bad. A neighbour is one of the node's ranks that `FerryOptions` counted.
/// `rank` is the callee's if it is of this job, and otherwise negative.
///
/// # Safety
/// `card` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_connect(
    endpoint: *mut c_void,
    rank: i32,
    card: *const c_char,
    port_tag: i32,
    is_neighbour: bool,
) -> u32 {
    // SAFETY: the caller's promise.
    let card = unsafe { text(card) }.unwrap_or_default();
    let peer = RUNTIME.with(|it| {
        let card =
            card.parse::<Card>().inspect_err(|error| _ = state::set_message(&error.to_string())).ok()?;
        Some(
            it.connect(
                Endpoint(endpoint.expose_provenance()),
                rank.try_into().ok(),
                card,
                port_tag.try_into().ok(),
                is_neighbour,
            )
            .0,
        )
    });
    peer.flatten().unwrap_or(FERRY_NO_PEER)
}

/// Sends what is queued, and then reports `Closed`.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_close(peer: u32, keeps_connection: bool) -> bool {
    start(|it| it.engine().close(PeerId(peer), keeps_connection)).is_some()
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
    start(|it| it.engine().fail(Endpoint(endpoint.expose_provenance()), peer, cause.into())).is_some()
}

/// Tells the user that a peer has been lost, unless another rank of this node does.
///
/// # Safety
/// `name` and `cause` must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_report_loss(name: *const c_char, cause: *const c_char) {
    // SAFETY: the caller's promise.
    let [name, cause] = [name, cause].map(|it| unsafe { text(it) }.unwrap_or_default());
    RUNTIME.with(|it| it.notices().peer_lost(&name, &cause));
}

/// The host will not name this peer again, and wants no more events about its endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_forget(peer: u32) {
    RUNTIME.with(|it| it.engine().forget(PeerId(peer)));
}
