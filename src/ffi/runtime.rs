//! The process's one engine, and the only way in to it.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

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

/// The host serialises its own calls, so only the courier ever competes for this. A panic poisons it, which
/// stops ferry for good: nothing runs on half-updated state.
static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);

/// The text that the host was last pointed to, or will be.
static MESSAGE: Mutex<Option<CString>> = Mutex::new(None);

/// `None` if ferry is not running, or has panicked, now or before.
#[inline(always)]
pub fn with<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<R> {
    guarded(|| RUNTIME.lock().ok()?.as_mut().map(work))?
}

/// Like [`with`], but gives `Some(None)` instead of waiting for the host to leave.
pub fn try_with<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<Option<R>> {
    guarded(|| match RUNTIME.try_lock() {
        Ok(mut runtime) => runtime.as_mut().map(work).map(Some),
        Err(TryLockError::WouldBlock) => Some(None),
        Err(TryLockError::Poisoned(_)) => None,
    })?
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

pub fn replace(runtime: Option<Runtime>) -> Option<Runtime> {
    std::mem::replace(&mut *lock(&RUNTIME), runtime)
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
