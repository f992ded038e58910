//! Registers the user's buffers with every port's device, through the cache.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::sys::{self, Domain, ForkGuard, Registration, VerbsError, WriteOrder};
use crate::card::MAX_RAILS;
use crate::config::{Settings, named};
use crate::memory::{
    Access, Cache, ReceiveBuffer, Refusal, SendBuffer, Span, Watch, locked_memory_limit, page_size,
};
use crate::report::Notices;
use crate::stats::Stats;
use crate::transport::traits::{Keys, Region, Remote};

/// The most of one buffer that is exposed at a time.
const MAX_REGION: usize = 64 << 20;
/// Below this, a region's round trips cost more than copying.
const MIN_REGION: usize = 64 << 10;

pub const LOCKED_MEMORY_TOPIC: &str = "locked memory";

/// Of the same bytes, by port.
struct Registrations([Option<Registration>; MAX_RAILS]);

impl Registrations {
    fn new(
        domains: &[Option<Arc<Domain>>],
        bytes: Range<usize>,
        access: Access,
        order: WriteOrder,
    ) -> io::Result<Self> {
        let mut all = Self(Default::default());
        for (place, domain) in all.0.iter_mut().zip(domains) {
            let made = domain.as_ref().map(|domain| domain.register(bytes.clone(), access, order));
            *place = made.transpose().map_err(|error| error.source)?;
        }
        Ok(all)
    }

    fn keys(&self, key: fn(&Registration) -> u32) -> Keys {
        Keys(std::array::from_fn(|rail| self.0[rail].as_ref().map_or(Keys::NONE.0[rail], key)))
    }
}

pub struct Pinning {
    cache: Cache<Registrations>,
    /// With how many bytes each counts for.
    windows: FxHashMap<u16, (Registrations, usize)>,
    /// Unless its device has failed.
    domains: Vec<Option<Arc<Domain>>>,
    /// A transfer ends with a write whose completion tells the receiver.
    order: WriteOrder,
    max_region: usize,
    copy_limit: usize,
    /// Why the cache is off, unless the user has turned it off.
    obstacle: Option<String>,
    /// `ulimit -l`, if it is below the setting.
    tight_limit: Option<usize>,
}

impl Pinning {
    /// `reserved` bytes of locked memory are kept for other uses than those that the domains have already.
    pub fn new<'a>(
        domains: impl Iterator<Item = &'a Arc<Domain>>,
        settings: &Settings,
        reserved: usize,
    ) -> Self {
        let (limit, domains) = (locked_memory_limit(), Vec::from_iter(domains.cloned().map(Some)));
        let taken = reserved + domains.iter().flatten().map(|domain| domain.pinned().0).sum::<usize>();
        // The kernel counts a page again for each port.
        let unlocked = limit.map_or(usize::MAX, |limit| limit.saturating_sub(taken) / domains.len());
        let max_bytes = settings.pin_limit.min(unlocked);
        let (watch, obstacle) = match (settings.cache_entries > 0).then(cache_watch).transpose() {
            Ok(watch) => (watch, None),
            Err(why) => (None, Some(why)),
        };
        let has_watch = watch.is_some();
        let cache = Cache::new(watch, max_bytes, settings.cache_entries);
        let obstacle = obstacle.or((has_watch && !cache.is_on()).then(|| "it cannot start a thread".into()));
        if !cache.is_on() {
            log::info!(
                "the registration cache is off: {}",
                obstacle.clone().unwrap_or_else(|| format!("{} is 0", named("CACHE_ENTRIES")))
            );
        }
        Self {
            cache,
            windows: FxHashMap::default(),
            obstacle,
            copy_limit: settings.copy_limit,
            domains,
            order: WriteOrder::for_buffers(settings),
            max_region: MAX_REGION.min(max_bytes / 4),
            tight_limit: limit.filter(|&limit| limit < settings.pin_limit),
        }
    }

    pub fn add_notices(&self, notices: &mut Notices) {
        if sys::prepare_for_fork() == ForkGuard::Nothing {
            notices.add_early(
                "fork may corrupt messages: this kernel does not protect pinned pages, and ibv_fork_init failed, \
                 as it does once another library has registered memory; set RDMAV_FORK_SAFE=1"
                    .into(),
            );
        }
        if let Some(why) = &self.obstacle {
            notices.add_early(format!(
                "the registration cache is off: {why}; large messages are slower for it \
                 (ferry-info has the remedy, and {}=0 ends this notice)",
                named("CACHE_ENTRIES")
            ));
        }
    }

    /// Registering for one transfer programs the device twice, which only a large message repays.
    fn is_worth_registering(&mut self, address: usize, len: usize) -> bool {
        len >= self.copy_limit || self.cache.may_keep(address..address + len.min(self.max_region))
    }

    pub fn expose(&mut self, buffer: &ReceiveBuffer, notices: &mut Notices) -> Option<Region> {
        let address = buffer.address().filter(|&it| self.is_worth_registering(it, buffer.len()))?;
        let region = if self.max_region < buffer.len().min(MIN_REGION) {
            Err(Refusal::OverLimit)
        } else {
            self.register(address, buffer.len().min(self.max_region), Access::RemoteWrite)
        };
        region.inspect_err(|refusal| self.explain(refusal, buffer.len(), notices)).ok()
    }

    pub fn pin(&mut self, data: &SendBuffer, notices: &mut Notices) -> Option<Region> {
        let address = data.address().filter(|&it| self.is_worth_registering(it, data.len()))?;
        let region = match self.register(address, data.len(), Access::Local) {
            Err(Refusal::Device(_)) => self.register(address, data.len(), Access::ReadOnly),
            other => other,
        };
        region.inspect_err(|refusal| self.explain(refusal, data.len(), notices)).ok()
    }

    pub fn pin_writable(&mut self, buffer: &ReceiveBuffer, notices: &mut Notices) -> Option<Region> {
        let address = buffer.address().filter(|&it| self.is_worth_registering(it, buffer.len()))?;
        self.register(address, buffer.len(), Access::Local)
            .inspect_err(|it| self.explain(it, buffer.len(), notices))
            .ok()
    }

    /// Alone, so that its key opens nothing else; and in order, as the program may poll it.
    pub fn open_window(&mut self, window: u16, span: Span, notices: &mut Notices) -> Option<Keys> {
        let bytes = Some(span.addresses()).filter(|it| !it.is_empty())?;
        let len = bytes.end.next_multiple_of(page_size()) - bytes.start / page_size() * page_size();
        if !self.cache.reserve(len, self.max_region) {
            self.explain(&Refusal::OverLimit, len, notices);
            return None;
        }
        match Registrations::new(&self.domains, bytes, Access::RemoteReadWrite, WriteOrder::Strict) {
            Ok(registration) => Some(
                self.windows.entry(window).or_insert((registration, len)).0.keys(Registration::remote_key),
            ),
            Err(error) => {
                self.cache.unreserve(len);
                self.explain(&Refusal::Device(error), len, notices);
                None
            }
        }
    }

    pub fn close_window(&mut self, window: u16) {
        if let Some((_, len)) = self.windows.remove(&window) {
            self.cache.unreserve(len);
        }
    }

    pub fn unpin(&mut self, region: Region) {
        self.cache.release(region.lease);
    }

    fn register(&mut self, address: usize, len: usize, access: Access) -> Result<Region, Refusal> {
        let register = |bytes, access| Registrations::new(&self.domains, bytes, access, self.order);
        let lease = self.cache.acquire(address..address + len, access, register)?;
        let key =
            if access == Access::RemoteWrite { Registration::remote_key } else { Registration::local_key };
        let keys = self.cache.registration(lease).keys(key);
        Ok(Region { start: Remote { address: address as u64, keys }, len, lease })
    }

    /// A buffer that cannot be registered is copied instead, which the user hears of if a limit is the cause.
    fn explain(&self, refusal: &Refusal, len: usize, notices: &mut Notices) {
        log::debug!("copying {len} bytes that cannot be registered: {refusal:?}");
        let is_shortage =
            !matches!(refusal, Refusal::Device(error) if error.kind() != io::ErrorKind::OutOfMemory);
        if let Some(limit) = self.tight_limit.filter(|_| is_shortage) {
            notices.once(LOCKED_MEMORY_TOPIC, || {
                format!(
                    "locked memory is limited to {} KiB, too little to pin {} KiB more, \
                     so large messages are copied: raise ulimit -l",
                    limit >> 10,
                    len >> 10
                )
            });
        }
    }

    /// Unpins this much of what is idle, or all of it. False if that cannot have helped.
    pub fn make_room(&mut self, bytes: usize) -> bool {
        // With no limit, a device that is out of memory has run out of queue pairs.
        if locked_memory_limit().is_none() {
            return false;
        }
        let before = self.cache.pinned_bytes();
        while self.cache.pinned_bytes() + bytes > before && self.cache.evict().is_some() {}
        self.cache.pinned_bytes() < before
    }

    pub fn leave_out(&mut self, rail: usize) {
        self.domains[rail] = None;
    }

    pub fn tick(&mut self) {
        self.cache.apply_changes();
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        let (hits, misses) = self.cache.hits_and_misses();
        stats.cache_hits += hits;
        stats.cache_misses += misses;
    }
}

/// What to add to the error of a queue pair that could not be made.
pub fn shortage_advice(error: &VerbsError) -> String {
    match (error.is_out_of_memory(), locked_memory_limit()) {
        (false, _) => String::new(),
        (true, None) => ": it may have no queue pairs left".into(),
        (true, Some(limit)) => {
            format!(": raise ulimit -l from {} KiB, unless it has no queue pairs left", limit >> 10)
        }
    }
}

/// Starts the watch that the registration cache needs, or says why there can be none on this node.
pub fn cache_watch() -> Result<Watch, String> {
    if sys::prepare_for_fork() != ForkGuard::Kernel {
        return Err("this kernel does not say that pinned pages stay in place across fork".into());
    }
    Watch::start().map_err(|error| format!("userfaultfd cannot watch for unmaps here: {error}"))
}
