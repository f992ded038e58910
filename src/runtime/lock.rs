//! The only way in to a process's one runtime.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

const OFF: u8 = 0;
const FREE: u8 = 1;
const HELD: u8 = 2;
/// Held by the background thread, which takes no signals and is doing nothing that can block, so that anyone may
/// wait for it.
const VISITED: u8 = 3;
/// After a panic, for good: nothing runs on half-updated state.
const BROKEN: u8 = 4;

pub trait Halt {
    /// After a panic every call returns an error, so no device may write into a buffer, and no peer should wait.
    fn halt(&mut self);
}

/// [`AtomicU8`], or a model checker's.
pub trait State {
    fn load(&self, order: Ordering) -> u8;
    fn store(&self, value: u8, order: Ordering);
    fn compare_exchange(&self, from: u8, to: u8, success: Ordering, failure: Ordering) -> Result<u8, u8>;
    fn yield_now();
}

impl State for AtomicU8 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u8 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u8, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn compare_exchange(&self, from: u8, to: u8, success: Ordering, failure: Ordering) -> Result<u8, u8> {
        self.compare_exchange(from, to, success, failure)
    }

    fn yield_now() {
        std::thread::yield_now();
    }
}

/// A lock, a poison flag and an `Option` in one byte. A `Mutex` costs 20 instructions more on every call, and
/// there is next to no contention: the host serialises its own calls, and the thread comes when it is away.
pub struct Lock<T, S = AtomicU8> {
    state: S,
    /// The rank waits, so the background thread must not take it again at once.
    is_wanted: S,
    /// Initialised unless the state is `OFF`.
    value: UnsafeCell<MaybeUninit<T>>,
    panic: OnceLock<String>,
}

// SAFETY: only the thread that has set the state to `HELD` or `VISITED` touches the value, which may change threads.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn empty() -> Self {
        // SAFETY: they are, and do.
        unsafe { Self::from_zeros(AtomicU8::new(OFF), AtomicU8::new(0)) }
    }
}

impl<T, S> Lock<T, S> {
    /// # Safety
    /// Both must be atomic, and hold 0.
    pub const unsafe fn from_zeros(state: S, is_wanted: S) -> Self {
        Self { state, is_wanted, value: UnsafeCell::new(MaybeUninit::uninit()), panic: OnceLock::new() }
    }
}

impl<T: Halt, S: State> Lock<T, S> {
    #[inline(always)]
    fn try_hold(&self, from: u8, holder: u8) -> Result<u8, u8> {
        self.state.compare_exchange(from, holder, Ordering::Acquire, Ordering::Relaxed)
    }

    /// False if there is no value.
    #[cold]
    fn wait_to_hold(&self) -> bool {
        loop {
            let outcome = self.try_hold(FREE, HELD);
            let is_taken = matches!(outcome, Err(HELD | VISITED));
            self.is_wanted.store(is_taken.into(), Ordering::Relaxed);
            if !is_taken {
                return outcome.is_ok();
            }
            S::yield_now();
        }
    }

    /// Does the work, and lets go.
    ///
    /// # Safety
    /// The caller must have moved the state from `FREE` to `HELD` or `VISITED`.
    #[inline(always)]
    unsafe fn run_held<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the caller holds the value, which was initialised before the state became `FREE`.
        let value = unsafe { (*self.value.get()).assume_init_mut() };
        match guarded(|| work(value)) {
            Ok(result) => {
                self.state.store(FREE, Ordering::Release);
                Some(result)
            }
            Err(cause) => {
                self.break_down(value, cause);
                None
            }
        }
    }

    #[cold]
    fn break_down(&self, value: &mut T, cause: String) {
        log::error!("{}", self.panic.get_or_init(|| cause));
        if guarded(|| value.halt()).is_err() {
            std::process::abort();
        }
        self.state.store(BROKEN, Ordering::Release);
    }

    /// Why the value can be used no more, if that is a panic.
    pub fn panic(&self) -> Option<&str> {
        self.panic.get().map(String::as_str)
    }

    /// `None` if there is no value, or work has panicked, now or before.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if self.try_hold(FREE, HELD).is_ok() || self.wait_to_hold() {
            // SAFETY: either test succeeds only by taking hold.
            unsafe { self.run_held(work) }
        } else {
            None
        }
    }

    /// Like [`Self::with`], but gives `Some(None)` instead of a wait that might not end. A signal handler may call it.
    pub fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<Option<R>> {
        self.try_as(HELD, work)
    }

    /// The background thread's [`Self::try_with`]. The work must call its second argument before anything that can
    /// block, as on the allocator's lock, which a signal handler may have interrupted.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T, &dyn Fn()) -> R) -> Option<Option<R>> {
        if self.is_wanted.load(Ordering::Relaxed) != 0 {
            return Some(None);
        }
        self.try_as(VISITED, |value| work(value, &|| self.state.store(HELD, Ordering::Release)))
    }

    fn try_as<R>(&self, holder: u8, work: impl FnOnce(&mut T) -> R) -> Option<Option<R>> {
        loop {
            match self.try_hold(FREE, holder) {
                // SAFETY: this thread has taken hold.
                Ok(_) => return unsafe { self.run_held(work) }.map(Some),
                Err(VISITED) => S::yield_now(),
                Err(state) => return (state == HELD).then_some(None),
            }
        }
    }

    /// False if there is a value already, or has been a panic.
    pub fn install(&self, value: T) -> bool {
        let is_vacant = self.try_hold(OFF, HELD).is_ok();
        if is_vacant {
            // SAFETY: this thread holds the cell.
            unsafe { (*self.value.get()).write(value) };
            self.state.store(FREE, Ordering::Release);
        }
        is_vacant
    }

    pub fn remove(&self) -> Option<T> {
        self.wait_to_hold().then(|| {
            // SAFETY: this thread holds an initialised value, and `OFF` keeps it from being read twice.
            let value = unsafe { (*self.value.get()).assume_init_read() };
            self.state.store(OFF, Ordering::Release);
            value
        })
    }
}

/// Keeps a panic from unwinding into C.
#[inline(always)]
pub fn guarded<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| describe_panic(&*payload))
}

#[cold]
fn describe_panic(payload: &dyn std::any::Any) -> String {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    format!("stopped by an internal error, which is a bug in ferry: {}", text.unwrap_or("a panic"))
}
