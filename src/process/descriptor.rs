//! Descriptors that stay out of the program's way: never 0, 1 or 2, and closed in a forked child.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A bit for each descriptor, up to the kernel's usual ceiling. A fork handler can read it with no lock.
static PARENT_ONLY: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// While this lives, a forked child closes its copy of a descriptor. A child that kept a socket open would hide
/// its parent's death. Drop this before the descriptor is closed.
pub struct ParentOnly(usize);

impl ParentOnly {
    pub fn new(descriptor: BorrowedFd<'_>) -> Self {
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler is async-signal-safe.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        let number = descriptor.as_raw_fd() as usize;
        WORDS_USED.fetch_max(number / 64 + 1, Relaxed);
        if let Some(word) = PARENT_ONLY.get(number / 64) {
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self(number)
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        if let Some(word) = PARENT_ONLY.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), Relaxed);
        }
    }
}

extern "C" fn close_in_child() {
    for (index, word) in PARENT_ONLY.iter().enumerate().take(WORDS_USED.swap(0, Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: a child may not use its parent's MPI, so nothing in it uses or closes the descriptor again.
            unsafe { libc::close((index * 64 + bit) as i32) };
        }
    }
}

/// Runs something that opens descriptors. A program that has closed a standard stream may still write to it.
pub fn sparing_standard_streams<R>(open: impl FnOnce() -> R) -> R {
    // Reading or writing such a placeholder fails just as it does on a closed descriptor.
    let placeholder = || File::options().read(true).custom_flags(libc::O_PATH).open("/").ok();
    let _held: Vec<_> = std::iter::from_fn(placeholder).take_while(|it| it.as_raw_fd() <= 2).collect();
    open()
}

/// Owns a descriptor that is neither a standard stream's nor a child's.
pub struct Private<T> {
    _parent_only: ParentOnly,
    owner: T,
}

impl<T: AsFd> Private<T> {
    /// Raises the soft limit on descriptors to the hard one, if that is what it takes.
    pub fn open(open: impl Fn() -> io::Result<T>) -> io::Result<Self> {
        let is_full = |result: &io::Result<T>| matches!(result, Err(error) if error.raw_os_error() == Some(libc::EMFILE));
        let mut result = sparing_standard_streams(&open);
        if is_full(&result) {
            let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
            if soft < hard && setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok() {
                result = sparing_standard_streams(&open);
            }
            if is_full(&result) {
                let text =
                    format!("all {hard} descriptors are in use, and each peer needs one: raise ulimit -n");
                return Err(io::Error::new(io::ErrorKind::QuotaExceeded, text));
            }
        }
        result.map(Self::new)
    }

    /// For a descriptor that was opened under [`sparing_standard_streams`].
    pub fn new(owner: T) -> Self {
        Self { _parent_only: ParentOnly::new(owner.as_fd()), owner }
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}
