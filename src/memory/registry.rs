//! The cache's table: what is registered, what may serve again, and what must go.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use slab::Slab;

use super::coverage::Coverage;
use super::mapping::page_size;
use super::watch::Watch;

/// What a registration allows. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// For memory that cannot be written. Never cached: made writable, its pages would be replaced.
    ReadOnly,
    Local,
    RemoteWrite,
    /// For windows, which are registered outside the cache.
    RemoteReadWrite,
}

#[derive(Debug)]
pub enum Refusal {
    /// Transfers under way hold all the bytes that may be pinned.
    OverLimit,
    Device(io::Error),
}

struct Entry<R> {
    /// Away while there are leases.
    registration: Option<R>,
    bytes: Range<usize>,
    /// Where one mapping ends and the next begins.
    seams: Box<[usize]>,
    access: Access,
    leases: u32,
    last_used: u64,
    is_cached: bool,
}

pub struct Registry<R> {
    entries: Slab<Entry<R>>,
    /// The cached entries by first byte. They never overlap.
    cached: BTreeMap<usize, usize>,
    watch: Option<Arc<Watch>>,
    coverage: Coverage,
    max_bytes: usize,
    reserved: usize,
    max_entries: usize,
    page: usize,
    pinned_bytes: Arc<AtomicUsize>,
}

impl<R> Registry<R> {
    pub fn new(max_bytes: usize, max_entries: usize, pinned_bytes: Arc<AtomicUsize>) -> Self {
        Self {
            entries: Slab::new(),
            cached: BTreeMap::new(),
            watch: None,
            coverage: Coverage::default(),
            max_bytes,
            reserved: 0,
            max_entries,
            page: page_size(),
            pinned_bytes,
        }
    }

    pub fn start_caching(&mut self, watch: Arc<Watch>) {
        self.watch = Some(watch);
    }

    pub fn may_keep(&mut self, bytes: &Range<usize>) -> bool {
        let pages = self.pages(bytes);
        let fits = self.max_entries > 0 && pages.len() <= self.max_bytes;
        let may_keep = self.watch.is_some() && fits && !self.coverage.skips(&pages);
        if !may_keep {
            // This transfer will not come to `find`.
            self.coverage.count_transfer(bytes.len());
        }
        may_keep
    }

    pub fn find(&mut self, bytes: &Range<usize>, access: Access) -> Option<usize> {
        self.coverage.count_transfer(bytes.len());
        self.apply_changes();
        let (_, &key) = self.cached.range(..=bytes.start).next_back()?;
        let entry = &self.entries[key];
        if entry.bytes.end < bytes.end || entry.access < access {
            return None;
        }
        let is_intact = self.is_intact(entry);
        self.apply_changes();
        (is_intact && self.entries.get(key)?.is_cached).then_some(key)
    }

    /// The new entry must be lent at once.
    pub fn insert(
        &mut self,
        bytes: Range<usize>,
        access: Access,
        mut register: impl FnMut(Range<usize>, Access) -> io::Result<R>,
    ) -> Result<usize, Refusal> {
        self.forget_overlapping(&bytes);
        let pages = self.pages(&bytes);
        while self.pinned_bytes.load(Ordering::Relaxed) + pages.len() > self.max_bytes {
            self.evict().ok_or(Refusal::OverLimit)?;
        }
        let has_room = self.cached.len() < self.max_entries || self.evict().is_some();
        let registration = loop {
            match register(bytes.clone(), access) {
                Ok(registration) => break Some(registration),
                // Another part of the process may be using up the locked-memory limit.
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && self.evict().is_some() => {}
                Err(error) => return Err(Refusal::Device(error)),
            }
        };
        if access == Access::ReadOnly {
            self.coverage.refuse(pages.clone());
        }
        // Nothing can change the pages since they were pinned: the user has lent them to this transfer.
        let seams = (has_room && access > Access::ReadOnly).then(|| self.start_watching(&pages)).flatten();
        let (is_cached, seams) = (seams.is_some(), seams.unwrap_or_default());
        self.pinned_bytes.fetch_add(pages.len(), Ordering::Relaxed);
        let start = bytes.start;
        let entry = Entry { registration, bytes, seams, access, leases: 0, last_used: 0, is_cached };
        let key = self.entries.insert(entry);
        if is_cached {
            self.cached.insert(start, key);
        }
        Ok(key)
    }

    /// Counts memory that is pinned elsewhere against the limit. False if that would not leave `spared` bytes.
    pub fn reserve(&mut self, len: usize, spared: usize) -> bool {
        if self.reserved + len + spared > self.max_bytes {
            return false;
        }
        while self.pinned_bytes.load(Ordering::Relaxed) + len > self.max_bytes {
            if self.evict().is_none() {
                return false;
            }
        }
        self.reserved += len;
        self.pinned_bytes.fetch_add(len, Ordering::Relaxed);
        true
    }

    pub fn unreserve(&mut self, len: usize) {
        self.reserved -= len;
        self.pinned_bytes.fetch_sub(len, Ordering::Relaxed);
    }

    /// The first lease takes the registration away.
    pub fn lend(&mut self, key: usize, now: u64) -> Option<R> {
        let entry = &mut self.entries[key];
        entry.leases += 1;
        entry.last_used = now;
        entry.registration.take()
    }

    /// The last lease brings it back.
    pub fn take_back(&mut self, key: usize, registration: &mut Option<R>) {
        let entry = &mut self.entries[key];
        entry.leases -= 1;
        if entry.leases == 0 {
            entry.registration = registration.take();
            self.drop_if_unused(key);
        }
    }

    pub fn apply_changes(&mut self) {
        while let Some(change) = self.watch.as_deref().and_then(Watch::next_change) {
            self.forget_overlapping(&change);
        }
    }

    /// Returns the seams of the pages, if they can be watched.
    fn start_watching(&mut self, pages: &Range<usize>) -> Option<Box<[usize]>> {
        let watch = self.watch.as_deref()?;
        if watch.is_intact(pages) && watch.is_anonymous(pages) && watch.is_ours(pages) {
            return Some(Box::default());
        }
        let around = self.coverage.plan(watch, pages)?;
        // A mapping that has silently taken an entry's place must not pass for the old one once it is watched.
        let Range { start, end } = around.joinable;
        let inside = self.cached.range(..end).rev().map(|(_, &key)| (key, &self.entries[key]));
        let inside = inside.take_while(|(_, entry)| entry.bytes.end > start);
        let stale: Vec<_> = inside.filter(|(_, entry)| !self.is_intact(entry)).map(|(key, _)| key).collect();
        let is_watched = self.coverage.extend(watch, &around, pages);
        stale.into_iter().for_each(|key| self.forget(key));
        is_watched.then(|| around.seams.into())
    }

    fn is_intact(&self, entry: &Entry<R>) -> bool {
        let Range { mut start, end } = self.pages(&entry.bytes);
        let mut pieces = entry.seams.iter().chain([&end]).map(|&end| std::mem::replace(&mut start, end)..end);
        self.watch.as_ref().is_some_and(|watch| pieces.all(|piece| watch.is_intact(&piece)))
    }

    fn pages(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start / self.page * self.page..bytes.end.next_multiple_of(self.page)
    }

    fn overlapping(&self, bytes: &Range<usize>) -> Option<usize> {
        let (_, &key) = self.cached.range(..bytes.end).next_back()?;
        (self.entries[key].bytes.end > bytes.start).then_some(key)
    }

    fn forget_overlapping(&mut self, bytes: &Range<usize>) {
        while let Some(key) = self.overlapping(bytes) {
            self.forget(key);
        }
    }

    pub fn evict(&mut self) -> Option<()> {
        let idle = self.entries.iter().filter(|(_, entry)| entry.leases == 0);
        let (key, _) = idle.min_by_key(|(_, entry)| entry.last_used)?;
        self.forget(key);
        Some(())
    }

    fn forget(&mut self, key: usize) {
        self.entries[key].is_cached = false;
        self.cached.remove(&self.entries[key].bytes.start);
        self.drop_if_unused(key);
    }

    fn drop_if_unused(&mut self, key: usize) {
        if self.entries[key].leases == 0 && !self.entries[key].is_cached {
            let entry = self.entries.remove(key);
            self.pinned_bytes.fetch_sub(self.pages(&entry.bytes).len(), Ordering::Relaxed);
        }
    }
}
