//! Registrations of user memory: bounded in bytes, and kept for reuse while their pages provably stay put.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::registry::{Access, Refusal, Registry};
use super::watch::Watch;

/// A rank that is in MPI unpins for itself meanwhile, and a run of unmaps wakes the sweeper only once.
const SWEEP_DELAY: Duration = Duration::from_millis(2);

/// One transfer's hold on a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub u32);

pub struct Cache<R> {
    /// The registrations that transfers hold, by lease. The idle ones are in the registry.
    leased: Vec<Option<R>>,
    registry: Arc<Mutex<Registry<R>>>,
    sweeper: Option<Sweeper>,
    pinned_bytes: Arc<AtomicUsize>,
    hits: u64,
    misses: u64,
}

impl<R: Send + 'static> Cache<R> {
    /// Without a watch, nothing outlives its lease.
    pub fn new(watch: Option<Watch>, max_bytes: usize, max_entries: usize) -> Self {
        let pinned_bytes = Arc::default();
        let registry = Arc::new(Mutex::new(Registry::new(max_bytes, max_entries, Arc::clone(&pinned_bytes))));
        let sweeper = watch.and_then(|watch| {
            let sweeper = Sweeper::start(watch, &registry);
            sweeper.inspect_err(|error| log::info!("no thread to unpin freed memory: {error}")).ok()
        });
        Self { leased: Vec::new(), registry, sweeper, pinned_bytes, hits: 0, misses: 0 }
    }

    pub fn is_on(&self) -> bool {
        self.sweeper.is_some()
    }

    pub fn registration(&self, lease: Lease) -> &R {
        self.leased[lease.0 as usize].as_ref().expect("a lease holds its registration")
    }

    pub fn hits_and_misses(&self) -> (u64, u64) {
        (self.hits, self.misses)
    }

    /// Takes no lock, so a signal handler may ask.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_bytes.load(Ordering::Relaxed)
    }

    /// Whether registering these bytes is likely to serve more than one transfer. It makes no system call, and so
    /// learns only from [`Self::acquire`] what cannot be kept; now and then it says yes to have that tried again.
    pub fn may_keep(&mut self, bytes: Range<usize>) -> bool {
        lock(&self.registry).may_keep(&bytes)
    }

    pub fn acquire(
        &mut self,
        bytes: Range<usize>,
        access: Access,
        register: impl FnMut(Range<usize>, Access) -> io::Result<R>,
    ) -> Result<Lease, Refusal> {
        let mut registry = lock(&self.registry);
        let key = if let Some(key) = registry.find(&bytes, access) {
            self.hits += 1;
            key
        } else {
            self.misses += 1;
            registry.insert(bytes, access, register)?
        };
        if let Some(registration) = registry.lend(key, self.hits + self.misses) {
            self.leased.resize_with(self.leased.len().max(key + 1), || None);
            self.leased[key] = Some(registration);
        }
        Ok(Lease(key as u32))
    }

    pub fn release(&mut self, lease: Lease) {
        let key = lease.0 as usize;
        lock(&self.registry).take_back(key, &mut self.leased[key]);
    }

    /// See [`Registry::reserve`].
    pub fn reserve(&mut self, len: usize, spared: usize) -> bool {
        lock(&self.registry).reserve(len, spared)
    }

    pub fn unreserve(&mut self, len: usize) {
        lock(&self.registry).unreserve(len);
    }

    /// Unpins now what the program has unmapped.
    pub fn apply_changes(&mut self) {
        lock(&self.registry).apply_changes();
    }

    /// Drops the idle entry that has gone unused for longest.
    pub fn evict(&mut self) -> Option<()> {
        lock(&self.registry).evict()
    }
}

fn lock<R>(registry: &Mutex<Registry<R>>) -> MutexGuard<'_, Registry<R>> {
    registry.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The thread that unpins freed memory while the rank computes.
///
/// The watch's reader cannot do that. Deregistering calls `free`, and a thread that is inside `free` may hold the
/// allocator's lock until the reader has read its unmap.
struct Sweeper {
    watch: Arc<Watch>,
    thread: Option<JoinHandle<()>>,
}

impl Sweeper {
    fn start<R: Send + 'static>(watch: Watch, registry: &Arc<Mutex<Registry<R>>>) -> io::Result<Self> {
        let watch = Arc::new(watch);
        let thread = crate::process::thread::spawn("ferry-unpin", {
            let (watch, registry) = (Arc::clone(&watch), Arc::clone(registry));
            move || {
                while watch.wait_for_change() {
                    std::thread::sleep(SWEEP_DELAY);
                    lock(&registry).apply_changes();
                }
            }
        })?;
        lock(registry).start_caching(Arc::clone(&watch));
        Ok(Self { watch, thread: Some(thread) })
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        self.watch.end_waiting();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
