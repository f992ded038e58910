//! One-sided windows. Each is named by a number that is the same in all of its members.
//!
//! Where a peer may be `FERRY_NO_PEER`, that stands for every target.

use std::ffi::c_void;

use super::host::FerryHost;
use super::state::start;
use super::types::{FERRY_NO_PEER, FerryBuffer, FerryOutcome};
use crate::engine::frame::Action;
use crate::engine::window::{Completion, LockKind, Operation, Place, Progress, Route, Tools, Windows};
use crate::engine::{Receive, Request};
use crate::memory::{Exposed, SendBuffer, Span};
use crate::runtime::counters;
use crate::transport::{Keys, Network, PeerId, RemoteMemory};

/// What opens a window on each of its owner's ports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FerryKeys {
    /// Whether any device has opened it.
    pub are_valid: bool,
    pub keys: [u32; 4],
}

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "the host makes these")]
pub enum FerryAction {
    Put,
    Get,
    Replace,
    Reduce,
    Fetch,
    FetchAndReplace,
    FetchAndReduce,
    Swap,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "the host makes these")]
pub enum FerryRoute {
    /// The window is dynamic.
    Frames,
    /// `memory` is the target's window, in this process.
    Mapped,
    /// `memory` is the target's window, in that process.
    Direct,
}

#[repr(C)]
pub struct FerryOperation {
    pub action: FerryAction,
    pub route: FerryRoute,
    pub memory: FerryBuffer,
    pub keys: FerryKeys,
    /// What `reduce` is given, and the size of an element.
    pub recipe: u64,
    pub element: usize,
    /// How many of the target's bytes it is for, which is not 0; and where they are, unless `layout` is set.
    pub len: usize,
    pub offset: u64,
    /// What `locate` is given.
    pub layout: *mut c_void,
    /// Whether all of its bytes must be found in the window first, and a second `layout` for that.
    pub is_rehearsed: bool,
    pub second_layout: *mut c_void,
    /// Each has `len` bytes if the action needs it, and otherwise none.
    pub operand: FerryBuffer,
    pub expected: FerryBuffer,
    pub result: FerryBuffer,
    /// What `pack` and `unpack` are given.
    pub operand_cursor: *mut c_void,
    pub result_cursor: *mut c_void,
    /// Gets `Operated`, unless it is null.
    pub owner: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "the host makes these")]
pub enum FerryLock {
    Shared,
    Exclusive,
    /// The program has promised that no other lock conflicts.
    Unchecked,
}

/// What a wait is for.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "the host makes these")]
pub enum FerryGoal {
    /// The operations before a ticket have finished with their buffers.
    Local,
    /// They have taken effect, given a flush or an unlock behind them. With the largest ticket, nothing is left.
    Remote,
    /// The target has granted its lock, or has posted. For every target: all locks have been granted.
    Access,
    /// Every origin of the exposure has completed.
    Exposure,
}

impl FerryGoal {
    fn with(self, ticket: u64) -> Completion {
        match self {
            Self::Local => Completion::Local(ticket),
            Self::Remote => Completion::Remote(ticket),
            Self::Access => Completion::Access,
            Self::Exposure => Completion::Exposure,
        }
    }
}

#[inline(always)]
fn with<R>(work: impl FnOnce(&mut Windows, &mut Tools<'_, Network, FerryHost>) -> R) -> Option<R> {
    start(|it| {
        let (windows, mut tools) = it.engine().windows();
        work(windows, &mut tools)
    })
}

fn some(peer: u32) -> Option<PeerId> {
    (peer != FERRY_NO_PEER).then_some(PeerId(peer))
}

/// Returns the keys with which other nodes' devices may use it, if that is wanted and can be had.
///
/// # Safety
/// `memory` must keep the promise of a window until it is closed. For a dynamic window it is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_window_open(
    window: u16,
    memory: FerryBuffer,
    is_dynamic: bool,
    wants_key: bool,
) -> FerryKeys {
    // SAFETY: the caller's promise.
    let span = unsafe { Span::new(memory.start.cast(), memory.len) };
    let keys = with(|windows, tools| {
        windows.open(
            window,
            if is_dynamic { Exposed::Dynamic(Default::default()) } else { Exposed::Fixed(span) },
        );
        (wants_key && !is_dynamic).then(|| tools.shared.transport.open_window(window, span))?
    });
    let keys = keys.flatten();
    FerryKeys { are_valid: keys.is_some(), keys: keys.unwrap_or(Keys::NONE).0 }
}

/// Nothing may be left of it, here or in any member.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_close(window: u16) {
    with(|windows, tools| {
        windows.close(window);
        tools.shared.transport.close_window(window);
    });
}

/// # Safety
/// As for `ferry_window_open`, until it is detached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_window_attach(window: u16, memory: FerryBuffer) -> bool {
    // SAFETY: the caller's promise.
    let span = unsafe { Span::new(memory.start.cast(), memory.len) };
    with(|windows, _| windows.memory(window).attach(span)).is_some()
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_detach(window: u16, start: *const c_void) -> bool {
    with(|windows, _| windows.memory(window).detach(start.addr())).is_some()
}

/// Its owner gets an event only if it is pending. It also says how many of this target's operations wait to start.
///
/// # Safety
/// Its buffers must be left alone until it is locally complete, and mapped memory must be a window's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_window_operate(
    window: u16,
    peer: u32,
    it: &FerryOperation,
    waiting: &mut usize,
) -> FerryOutcome {
    let request = |pointer: *mut c_void| Request(pointer.expose_provenance());
    let place = |layout: *mut c_void| {
        if layout.is_null() { Place::Offset(it.offset) } else { Place::Scattered(request(layout)) }
    };
    // SAFETY: the caller's promise.
    let (operand, expected, buffer) = unsafe { (it.operand.lend(), it.expected.lend(), it.result.lend()) };
    let operation = Operation {
        action: match it.action {
            FerryAction::Put => Action::Put,
            FerryAction::Get => Action::Get,
            FerryAction::Replace => Action::Replace,
            FerryAction::Reduce => Action::Reduce,
            FerryAction::Fetch => Action::Fetch,
            FerryAction::FetchAndReplace => Action::FetchAndReplace,
            FerryAction::FetchAndReduce => Action::FetchAndReduce,
            FerryAction::Swap => Action::Swap,
        },
        route: match it.route {
            FerryRoute::Frames => Route::Frames,
            // SAFETY: the caller's promise.
            FerryRoute::Mapped => Route::Mapped(unsafe { Span::new(it.memory.start.cast(), it.memory.len) }),
            FerryRoute::Direct => Route::Direct {
                base: it.memory.start.addr() as u64,
                keys: if it.keys.are_valid { Keys(it.keys.keys) } else { Keys::NONE },
            },
        },
        recipe: it.recipe,
        element: it.element,
        len: it.len,
        place: place(it.layout),
        rehearsal: it.is_rehearsed.then(|| (place(it.second_layout), it.len)),
        operand: (request(it.operand_cursor), operand),
        expected,
        result: Receive { request: request(it.result_cursor), buffer },
        owner: (!it.owner.is_null()).then(|| request(it.owner)),
    };
    let started = with(|windows, tools| windows.operate(tools, window, PeerId(peer), operation));
    translate(started.map(|(progress, count)| (progress, *waiting = count).0))
}

/// A short cut for a short, contiguous put, which is copied. If it returns false, it has done nothing.
///
/// # Safety
/// `data` must be readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_window_put(
    window: u16,
    peer: u32,
    offset: u64,
    data: FerryBuffer,
    has_key: bool,
) -> bool {
    // SAFETY: the caller's promise.
    let data: SendBuffer = unsafe { data.lend() };
    with(|windows, tools| windows.try_put(tools, window, PeerId(peer), offset, data.bytes()?, has_key))
        .flatten()
        .is_some()
}

fn translate(progress: Option<Progress>) -> FerryOutcome {
    match progress {
        Some(Progress::Ready(result)) => result.err().into(),
        Some(Progress::Pending) => FerryOutcome::Pending,
        None => FerryOutcome::Stopped,
    }
}

/// Where the host counts the operations that it does by itself, with atomic accesses.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_mapped_operations() -> *mut u64 {
    counters::MAPPED_OPERATIONS.as_ptr()
}

/// The same for their bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_mapped_bytes() -> *mut u64 {
    counters::MAPPED_BYTES.as_ptr()
}

/// False if it is locked already. Every target is locked only at its first use.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_lock(window: u16, peer: u32, kind: FerryLock) -> bool {
    let kind = match kind {
        FerryLock::Shared => LockKind::Shared,
        FerryLock::Exclusive => LockKind::Exclusive,
        FerryLock::Unchecked => LockKind::Unchecked,
    };
    let is_new = with(|windows, tools| match some(peer) {
        Some(peer) => Some(windows.lock(tools, window, peer, kind)),
        None => {
            windows.lock_all(window);
            None
        }
    });
    is_new.flatten() != Some(false)
}

/// This and the next two return a ticket.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_unlock(window: u16, peer: u32) -> u64 {
    with(|windows, tools| windows.unlock(tools, window, some(peer))).unwrap_or_default()
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_flush(window: u16, peer: u32) -> u64 {
    with(|windows, tools| windows.flush(tools, window, some(peer))).unwrap_or_default()
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_ticket(window: u16) -> u64 {
    with(|windows, _| windows.ticket(window)).unwrap_or_default()
}

/// Adds an origin to an exposure.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_post(window: u16, peer: u32, is_checked: bool) {
    with(|windows, tools| windows.post(tools, window, PeerId(peer), is_checked));
}

/// Has a target's operations wait for its post.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_start(window: u16, peer: u32) {
    with(|windows, tools| windows.start(tools, window, PeerId(peer)));
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_complete(window: u16, peer: u32) {
    with(|windows, tools| windows.complete(tools, window, PeerId(peer)));
}

/// While it is pending, `WindowNews` follows.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_check(window: u16, peer: u32, goal: FerryGoal, ticket: u64) -> FerryOutcome {
    translate(with(|windows, tools| windows.check(tools, window, some(peer), goal.with(ticket))))
}

/// The same, for a host that will wait while it is pending. It may poll for a moment first.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_await(window: u16, peer: u32, goal: FerryGoal, ticket: u64) -> FerryOutcome {
    translate(start(|it| it.await_window(window, some(peer), goal.with(ticket))))
}

/// A target that was lost in an access epoch fails its waits for every target, until this is called.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_window_end_epoch(window: u16) {
    with(|windows, _| windows.end_epoch(window));
}
