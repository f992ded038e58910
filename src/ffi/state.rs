//! The process's one runtime, and the text that the host was last pointed to.

use std::ffi::{CString, c_char};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::host::FerryHost;
use super::types::c_text;
use crate::runtime::Lock;

pub type Runtime = crate::runtime::Runtime<FerryHost>;

pub static RUNTIME: Lock<Runtime> = Lock::empty();
static MESSAGE: Mutex<Option<CString>> = Mutex::new(None);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The pointer is good until the next message is set.
pub fn set_message(text: &str) -> *const c_char {
    lock(&MESSAGE).insert(c_text(text)).as_ptr()
}

pub fn message() -> *const c_char {
    RUNTIME.panic().map_or_else(|| lock(&MESSAGE).as_deref().unwrap_or(c"not running").as_ptr(), set_message)
}

/// Runs something that may leave output behind, or end another thread's wait.
#[inline(always)]
pub fn start<R>(work: impl FnOnce(&mut Runtime) -> R) -> Option<R> {
    RUNTIME.with(|it| {
        let result = work(it);
        it.note_call();
        result
    })
}
