//! The process's one engine, and the only way in to it.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::c_text;
use super::courier::Courier;
use super::host::FerryHost;
use super::idle::Idle;
use crate::engine::Engine;
use crate::transport::Network;

pub struct Runtime {
    pub engine: Engine<Network, FerryHost>,
    pub courier: Courier,
    pub idle: Idle,
    /// This process's group and rank.
    pub name: (String, u32),
    pub prints_stats: bool,
}

const OFF: u8 = 0;
const FREE: u8 = 1;
const HELD: u8 = 2;
/// Held by the courier, which takes no signals and is doing nothing that can block, so anyone may wait for it.
const VISITED: u8 = 3;
/// After a panic, for good: nothing runs on half-updated state.
const BROKEN: u8 = 4;

/// A lock, a poison flag and an `Option` in one byte. A `Mutex` costs 20 instructions more on every call, and
/// there is next to no contention: the host serialises its own calls, and the courier comes when it is away.
struct Guarded {
    state: AtomicU8,
    /// Initialised unless the state is `OFF`.
    runtime: UnsafeCell<MaybeUninit<Runtime>>,
}

// SAFETY: only the thread that has set the state to `HELD` or `VISITED` touches the runtime, which may change threads.
unsafe impl Sync for Guarded where Runtime: Send {}

static RUNTIME: Guarded =
    Guarded { state: AtomicU8::new(OFF), runtime: UnsafeCell::new(MaybeUninit::uninit()) };

/// The text that the host was last pointed to, or will be.
static MESSAGE: Mutex<Option<CString>> = Mutex::new(None);

#[inline(always)]
fn try_hold(from: u8, holder: u8) -> Result<u8, u8> {
    RUNTIME.state.compare_exchange(from, holder, Ordering::Acquire, Ordering::Relaxed)
}

/// False if ferry is not running.
#[cold]
fn wait_to_hold() -> bool {
    loop {
        match try_hold(FREE, HELD) {
            Err(HELD | VISITED) => std::thread::yield_now(),
            outcome => return outcome.is_ok(),
        }
    }
}

/// Does the work, and lets go.
///
/// # Safety
/// The caller must have moved the state from `FREE` to `HELD` or `VISITED`.
#[inline(always)]
unsafe fn run_held<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<R> {
    // SAFETY: the caller holds the runtime, which was initialised before the state became `FREE`.
    let result = guarded(|| work(unsafe { (*RUNTIME.runtime.get()).assume_init_mut() }));
    if result.is_none() {
        // SAFETY: as above, and the work's borrow has ended.
        halt(unsafe { (*RUNTIME.runtime.get()).assume_init_mut() });
    }
    RUNTIME.state.store(if result.is_some() { FREE } else { BROKEN }, Ordering::Release);
    result
}

/// Every call is about to return an error, after which no device may write into a buffer and no peer should wait.
#[cold]
fn halt(runtime: &mut Runtime) {
    log::error!("{}", lock(&MESSAGE).as_deref().unwrap_or_default().to_string_lossy());
    if catch_unwind(AssertUnwindSafe(|| runtime.engine.transport().halt())).is_err() {
        std::process::abort();
    }
}

impl Runtime {
    /// For the courier's work that may block, as on the allocator's lock, which a signal handler may have interrupted.
    /// Readers take the counters as they were just before, instead of waiting.
    pub(super) fn while_counters_stand_still(&mut self, work: impl FnOnce(&mut Self)) {
        self.publish_counters();
        RUNTIME.state.store(HELD, Ordering::Release);
        work(self);
    }
}

/// `None` if ferry is not running, or has panicked, now or before.
#[inline(always)]
pub fn with<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<R> {
    // SAFETY: either test succeeds only by taking hold.
    if try_hold(FREE, HELD).is_ok() || wait_to_hold() { unsafe { run_held(work) } } else { None }
}

/// Like [`with`], but gives `Some(None)` instead of waiting for the host to leave. A signal handler may call it.
pub fn try_with<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<Option<R>> {
    try_as(HELD, work)
}

/// The courier's [`try_with`].
pub fn visit<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<Option<R>> {
    try_as(VISITED, work)
}

fn try_as<R>(holder: u8, work: impl FnOnce(&mut Runtime) -> R) -> Option<Option<R>> {
    loop {
        match try_hold(FREE, holder) {
            // SAFETY: this thread has taken hold.
            Ok(_) => return unsafe { run_held(work) }.map(Some),
            Err(VISITED) => std::thread::yield_now(),
            Err(state) => return (state == HELD).then_some(None),
        }
    }
}

/// False if ferry is running already, or has panicked.
pub fn install(runtime: Runtime) -> bool {
    let is_vacant = try_hold(OFF, HELD).is_ok();
    if is_vacant {
        // SAFETY: this thread holds the cell.
        unsafe { (*RUNTIME.runtime.get()).write(runtime) };
        RUNTIME.state.store(FREE, Ordering::Release);
    }
    is_vacant
}

pub fn remove() -> Option<Runtime> {
    wait_to_hold().then(|| {
        // SAFETY: this thread holds an initialised runtime, and `OFF` keeps it from being read twice.
        let runtime = unsafe { (*RUNTIME.runtime.get()).assume_init_read() };
        RUNTIME.state.store(OFF, Ordering::Release);
        runtime
    })
}

/// Keeps a panic from unwinding into C.
#[inline(always)]
pub fn guarded<R>(work: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(work)).map_err(record_panic).ok()
}

#[cold]
fn record_panic(payload: Box<dyn Any + Send>) {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    set_message(&format!(
        "stopped by an internal error, which is a bug in ferry: {}",
        text.unwrap_or("a panic")
    ));
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The pointer is good until the next message is set.
pub fn set_message(text: &str) -> *const c_char {
    lock(&MESSAGE).insert(c_text(text)).as_ptr()
}

pub fn message() -> *const c_char {
    lock(&MESSAGE).as_deref().unwrap_or(c"not running").as_ptr()
}
