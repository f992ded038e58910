//! The registration cache, with a make-believe device and the kernel's real news of unmaps.
//!
//! Where the kernel refuses userfaultfd, the same tests demand that nothing is ever cached.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::with_exposed_provenance_mut as pointer;
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferry::memory::{Access, Cache, Lease, Refusal, Watch, page_size};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED};

const PAGES: usize = 16;

/// A cache, and a mapping of the test's own to register parts of.
struct Bench {
    cache: Cache<Rc<()>>,
    /// Each live registration holds a copy.
    device: Rc<()>,
    is_watched: bool,
    start: usize,
    /// A process has one watch, and a test that unmaps must get its addresses back.
    _alone: MutexGuard<'static, ()>,
}

/// # Safety
/// With `MAP_FIXED`, the range must be the caller's, and hold nothing of value.
unsafe fn map(start: usize, pages: usize, flags: i32, descriptor: i32) -> usize {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's promise.
    let start = unsafe { libc::mmap(pointer(start), pages * page_size(), protection, flags, descriptor, 0) };
    assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
    start.expose_provenance()
}

impl Bench {
    fn with_watch(watch: impl FnOnce() -> Option<Watch>, max_pages: usize, max_entries: usize) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        // Shared pages on both sides keep the mapping from merging with the process's others.
        // SAFETY: the kernel picks the first range, and the second lies within it.
        let start = unsafe {
            let fenced = map(0, PAGES + 2, MAP_SHARED | MAP_ANONYMOUS, -1);
            map(fenced + page_size(), PAGES, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1)
        };
        let watch = watch();
        let (is_watched, cache) = (watch.is_some(), Cache::new(watch, max_pages * page_size(), max_entries));
        Self { cache, device: Rc::new(()), is_watched, start, _alone }
    }

    fn new(max_pages: usize, max_entries: usize) -> Self {
        let watch = || Watch::start().inspect_err(|error| println!("nothing may be cached: {error}")).ok();
        Self::with_watch(watch, max_pages, max_entries)
    }

    fn bytes(&self, pages: Range<usize>) -> Range<usize> {
        self.start + pages.start * page_size()..self.start + pages.end * page_size()
    }

    fn acquire(&mut self, bytes: Range<usize>, access: Access) -> Result<Lease, Refusal> {
        self.cache.acquire(bytes, access, |bytes, _| {
            // SAFETY: the bytes are in the test's own mapping. A device, too, faults in what it pins.
            unsafe { pointer::<u8>(bytes.start).write_bytes(1, bytes.len()) };
            Ok(Rc::clone(&self.device))
        })
    }

    /// Uses some bytes once, and checks whether an earlier registration served.
    #[track_caller]
    fn transfer_with(&mut self, bytes: Range<usize>, access: Access, should_hit: bool) {
        let (hits, lease) = (self.cache.hits, self.acquire(bytes, access).unwrap());
        self.cache.release(lease);
        assert_eq!(self.cache.hits > hits, should_hit && self.is_watched);
    }

    #[track_caller]
    fn transfer(&mut self, pages: Range<usize>, should_hit: bool) {
        self.transfer_with(self.bytes(pages), Access::RemoteWrite, should_hit);
    }

    /// The registrations that are alive, and the pages that the cache counts for them.
    fn pinned(&self) -> (usize, usize) {
        (Rc::strong_count(&self.device) - 1, self.cache.pinned_bytes / page_size())
    }

    #[track_caller]
    fn assert_keeps(&self, registrations: usize, pages: usize) {
        assert_eq!(self.pinned(), if self.is_watched { (registrations, pages) } else { (0, 0) });
    }

    fn remap(&self, pages: Range<usize>, flags: i32, descriptor: i32) {
        // SAFETY: the pages are the test's own, and nothing borrows them.
        unsafe { map(self.bytes(pages.clone()).start, pages.len(), flags | MAP_FIXED, descriptor) };
    }
}

const HIT: bool = true;
const MISS: bool = false;

#[test]
fn a_registration_serves_whatever_lies_within_its_bytes_and_rights() {
    let mut bench = Bench::new(PAGES, 8);
    let Range { start, end } = bench.bytes(0..4);
    bench.transfer_with(start + 8..end - 8, Access::Local, MISS);
    bench.transfer_with(start + 9..end - 9, Access::ReadOnly, HIT);
    bench.transfer_with(start + 8..end - 8, Access::RemoteWrite, MISS);
    bench.transfer_with(start + 8..end - 8, Access::Local, HIT);
    bench.transfer_with(start + 8..end - 7, Access::RemoteWrite, MISS);
    bench.transfer_with(start + 7..end - 7, Access::RemoteWrite, MISS);
    bench.assert_keeps(1, 4);
}

#[test]
fn nothing_is_kept_without_a_watch_or_without_entries_or_if_read_only() {
    let benches: [(fn() -> Bench, _); 3] = [
        (|| Bench::with_watch(|| None, PAGES, 8), Access::Local),
        (|| Bench::new(PAGES, 0), Access::Local),
        (|| Bench::new(PAGES, 8), Access::ReadOnly),
    ];
    for (bench, access) in benches {
        let mut bench = bench();
        (0..2).for_each(|_| bench.transfer_with(bench.bytes(0..2), access, MISS));
        bench.assert_keeps(0, 0);
    }
}

#[test]
fn either_bound_evicts_what_has_gone_unused_for_longest() {
    for (max_pages, max_entries) in [(4, 8), (PAGES, 2)] {
        let mut bench = Bench::new(max_pages, max_entries);
        for (first, outcome) in [(0, MISS), (2, MISS), (0, HIT), (4, MISS), (0, HIT), (4, HIT), (2, MISS)] {
            bench.transfer(first..first + 2, outcome);
        }
        bench.assert_keeps(2, 4);
    }
}

#[test]
fn leased_pages_are_never_evicted() {
    let mut bench = Bench::new(4, 8);
    let lease = bench.acquire(bench.bytes(0..3), Access::Local).unwrap();
    assert!(matches!(bench.acquire(bench.bytes(4..6), Access::Local), Err(Refusal::OverLimit)));
    assert_eq!(bench.pinned(), (1, 3));
    bench.cache.release(lease);
    bench.transfer(4..6, MISS);
    bench.assert_keeps(1, 2);
}

#[test]
fn a_device_that_is_out_of_memory_gets_the_idle_pages_back() {
    let mut bench = Bench::new(PAGES, 8);
    (0..3).for_each(|page| bench.transfer(page..page + 1, MISS));
    for (kind, kept) in [(io::ErrorKind::PermissionDenied, 3), (io::ErrorKind::OutOfMemory, 0)] {
        let refusal = bench.cache.acquire(bench.bytes(8..9), Access::Local, |_, _| Err(kind.into()));
        assert!(matches!(refusal, Err(Refusal::Device(error)) if error.kind() == kind));
        bench.assert_keeps(kept, kept);
    }
}

/// `replace` puts other memory behind page 2, and leaves pages 8 to 10 alone.
fn assert_noticed(replace: impl FnOnce(&Bench, *mut libc::c_void), is_private: bool) {
    let mut bench = Bench::new(PAGES, 8);
    [0..4, 8..10].into_iter().for_each(|pages| bench.transfer(pages, MISS));
    bench.transfer(0..4, HIT);
    replace(&bench, pointer(bench.bytes(2..3).start));
    bench.transfer(0..4, MISS);
    bench.transfer(8..10, HIT);
    if !is_private {
        bench.transfer(0..4, MISS);
        bench.assert_keeps(1, 2);
    }
}

#[test]
fn munmap_is_noticed() {
    let replace = |bench: &Bench, page| {
        // SAFETY: the page is the test's own, and nothing borrows it.
        assert_eq!(unsafe { libc::munmap(page, page_size()) }, 0);
        // Another thread may have taken the address, and must not lose it.
        // SAFETY: the flag keeps the call from replacing anything.
        unsafe {
            map(bench.bytes(2..3).start, 1, MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE, -1)
        };
    };
    assert_noticed(replace, true);
}

#[test]
fn a_fixed_mapping_is_noticed() {
    assert_noticed(|bench, _| bench.remap(2..3, MAP_PRIVATE | MAP_ANONYMOUS, -1), true);
}

#[test]
fn mremap_is_noticed_at_both_of_its_ends() {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    for is_source in [true, false] {
        let replace = |bench: &Bench, page| {
            let other = pointer(bench.bytes(14..15).start);
            let (from, to) = if is_source { (page, other) } else { (other, page) };
            // SAFETY: both pages are the test's own, and nothing borrows them.
            assert_eq!(unsafe { libc::mremap(from, page_size(), page_size(), flags, to) }, to);
        };
        assert_noticed(replace, true);
    }
}

#[test]
fn madvise_is_noticed() {
    for advice in [libc::MADV_DONTNEED, libc::MADV_FREE] {
        // SAFETY: the page is the test's own, and nothing borrows it.
        assert_noticed(|_, page| assert_eq!(unsafe { libc::madvise(page, page_size(), advice) }, 0), true);
    }
}

#[test]
fn a_segment_attached_on_top_is_noticed() {
    // SAFETY: the page is the test's own, nothing borrows it, and the segment is private to this process.
    let replace = |_: &Bench, page: *mut libc::c_void| unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, page_size(), 0o600);
        let attached = libc::shmat(segment, page, libc::SHM_REMAP);
        libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
        assert_eq!(attached, page);
    };
    assert_noticed(replace, false);
}

#[test]
fn shared_pages_and_those_of_files_are_never_cached() {
    assert_noticed(|bench, _| bench.remap(2..3, MAP_SHARED | MAP_ANONYMOUS, -1), false);
    // SAFETY: the name is a C string, and nothing else owns the new descriptor.
    let file = unsafe { std::fs::File::from_raw_fd(libc::memfd_create(c"pages".as_ptr(), 0)) };
    file.set_len(page_size() as u64).unwrap();
    for flags in [MAP_SHARED, MAP_PRIVATE] {
        assert_noticed(|bench, _| bench.remap(2..3, flags, file.as_raw_fd()), false);
    }
}

#[test]
fn a_replaced_registration_lasts_as_long_as_its_lease_and_no_longer() {
    let mut bench = Bench::new(PAGES, 8);
    let lease = bench.acquire(bench.bytes(0..2), Access::Local).unwrap();
    bench.transfer(4..6, MISS);
    bench.remap(0..8, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    bench.cache.apply_changes();
    assert_eq!(bench.pinned(), (1, 2));
    bench.cache.release(lease);
    assert_eq!(bench.pinned(), (0, 0));
}

#[test]
fn more_changes_than_the_watch_can_list_lose_none() {
    let mut bench = Bench::new(PAGES, 8);
    bench.transfer(0..2, MISS);
    for page in [0].into_iter().chain([8; 1000]) {
        // SAFETY: the page is the test's own, and nothing borrows it.
        unsafe { libc::madvise(pointer(bench.bytes(page..page).start), page_size(), libc::MADV_DONTNEED) };
    }
    bench.cache.apply_changes();
    bench.assert_keeps(0, 0);
}
