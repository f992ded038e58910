//! Registrations of user memory: bounded in bytes, and kept for reuse while their pages provably stay put.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use slab::Slab;

use super::watch::private_mappings;
use super::{Watch, page_size};

/// What a registration allows. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// For memory that cannot be written. Never cached: made writable, its pages would be replaced.
    ReadOnly,
    Local,
    RemoteWrite,
}

/// One transfer's hold on a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub u32);

#[derive(Debug)]
pub enum Refusal {
    /// Transfers under way hold all the bytes that may be pinned.
    OverLimit,
    Device(io::Error),
}

struct Entry<R> {
    registration: R,
    bytes: Range<usize>,
    /// Where one mapping ends and the next begins, as in a heap that has grown.
    seams: Box<[usize]>,
    access: Access,
    leases: u32,
    last_used: u64,
    is_cached: bool,
}

pub struct Cache<R> {
    entries: Slab<Entry<R>>,
    /// The cached entries by first byte. They never overlap.
    cached: BTreeMap<usize, usize>,
    watch: Option<Watch>,
    max_bytes: usize,
    max_entries: usize,
    page: usize,
    pub pinned_bytes: usize,
    pub hits: u64,
    pub misses: u64,
}

impl<R> Cache<R> {
    /// Without a watch, nothing outlives its lease.
    pub fn new(watch: Option<Watch>, max_bytes: usize, max_entries: usize) -> Self {
        let (entries, cached, page) = (Slab::new(), BTreeMap::new(), page_size());
        Self { entries, cached, watch, max_bytes, max_entries, page, pinned_bytes: 0, hits: 0, misses: 0 }
    }

    pub fn registration(&self, lease: Lease) -> &R {
        &self.entries[lease.0 as usize].registration
    }

    pub fn acquire(
        &mut self,
        bytes: Range<usize>,
        access: Access,
        mut register: impl FnMut(Range<usize>, Access) -> io::Result<R>,
    ) -> Result<Lease, Refusal> {
        let now = self.hits + self.misses;
        if let Some(key) = self.find(&bytes, access) {
            self.hits += 1;
            self.entries[key].leases += 1;
            self.entries[key].last_used = now;
            return Ok(Lease(key as u32));
        }
        self.misses += 1;
        self.forget_overlapping(&bytes);
        let pages = self.pages(&bytes);
        while self.pinned_bytes + pages.len() > self.max_bytes {
            self.evict().ok_or(Refusal::OverLimit)?;
        }
        let has_room = self.cached.len() < self.max_entries || self.evict().is_some();
        let registration = loop {
            match register(bytes.clone(), access) {
                Ok(registration) => break registration,
                // Another part of the process may be using up the locked-memory limit.
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && self.evict().is_some() => {}
                Err(error) => return Err(Refusal::Device(error)),
            }
        };
        // Nothing can change the pages since they were pinned: the user has lent them to this transfer.
        let seams = (has_room && access > Access::ReadOnly).then(|| self.start_watching(&pages)).flatten();
        let (is_cached, seams) = (seams.is_some(), seams.unwrap_or_default());
        self.pinned_bytes += pages.len();
        let start = bytes.start;
        let key = self.entries.insert(Entry {
            registration,
            bytes,
            seams,
            access,
            leases: 1,
            last_used: now,
            is_cached,
        });
        if is_cached {
            self.cached.insert(start, key);
        }
        Ok(Lease(key as u32))
    }

    pub fn release(&mut self, lease: Lease) {
        self.entries[lease.0 as usize].leases -= 1;
        self.drop_if_unused(lease.0 as usize);
    }

    /// Unpins what the program has unmapped.
    pub fn apply_changes(&mut self) {
        while let Some(change) = self.watch.as_ref().and_then(Watch::next_change) {
            self.forget_overlapping(&change);
        }
    }

    fn find(&mut self, bytes: &Range<usize>, access: Access) -> Option<usize> {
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

    /// Returns the seams of the pages, if they can be watched.
    fn start_watching(&mut self, pages: &Range<usize>) -> Option<Box<[usize]>> {
        let watch = self.watch.as_ref()?;
        if watch.is_intact(pages) {
            // Watched already; this fails if it is by another library.
            return watch.add(pages).then(Box::default);
        }
        let bounds = private_mappings(pages)?;
        let [start, ref seams @ .., end] = *bounds else { return None };
        // A mapping that has silently taken an entry's place must not pass for the old one once it is watched.
        let inside = self.cached.range(..end).rev().map(|(_, &key)| (key, &self.entries[key]));
        let inside = inside.take_while(|(_, entry)| entry.bytes.end > start);
        let stale: Vec<_> = inside.filter(|(_, entry)| !self.is_intact(entry)).map(|(key, _)| key).collect();
        let is_watched = watch.add(&(start..end));
        stale.into_iter().for_each(|key| self.forget(key));
        is_watched.then(|| seams.into())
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

    /// Drops the idle entry that has gone unused for longest.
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
            self.pinned_bytes -= self.pages(&entry.bytes).len();
        }
    }
}
