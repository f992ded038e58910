//! The registration cache, with a make-believe device and the kernel's real news of unmaps.
//!
//! They fail where the kernel refuses userfaultfd, as they could prove nothing there.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use ferry::memory::{Access, Cache, Lease, Refusal, Watch, page_size};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED};

const PAGES: usize = 16;
const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS;
const SHARED: i32 = MAP_SHARED | MAP_ANONYMOUS;
const PATIENCE: Duration = Duration::from_secs(120);

/// A cache, and a mapping of the test's own to register parts of.
struct Bench {
    cache: Cache<Arc<()>>,
    /// Each live registration holds a copy.
    device: Arc<()>,
    start: usize,
    mappings: Vec<Fenced>,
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

/// A private mapping between shared pages, which keep it from merging with the process's others.
struct Fenced(Range<usize>);

impl Fenced {
    fn new(pages: usize) -> Self {
        // SAFETY: the kernel picks the first range, and the second lies within it.
        let start =
            unsafe { map(map(0, pages + 2, SHARED, -1) + page_size(), pages, PRIVATE | MAP_FIXED, -1) };
        Self(start..start + pages * page_size())
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: the range is the one that `new` mapped, and nothing borrows it.
        unsafe { libc::munmap(pointer(self.0.start - page_size()), self.0.len() + 2 * page_size()) };
    }
}

fn discard(bytes: Range<usize>) {
    // SAFETY: the pages are a test's own, and nothing borrows them.
    assert_eq!(unsafe { libc::madvise(pointer(bytes.start), bytes.len(), libc::MADV_DONTNEED) }, 0);
}

fn watch() -> Watch {
    Watch::start().expect("these tests need userfaultfd: allow it in the container's seccomp profile")
}

impl Bench {
    fn with_watch(watch: impl FnOnce() -> Option<Watch>, max_pages: usize, max_entries: usize) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let mapping = Fenced::new(PAGES);
        let cache = Cache::new(watch(), max_pages * page_size(), max_entries);
        Self { cache, device: Arc::new(()), start: mapping.0.start, mappings: vec![mapping], _alone }
    }

    fn new(max_pages: usize, max_entries: usize) -> Self {
        Self::with_watch(|| Some(watch()), max_pages, max_entries)
    }

    fn bytes(&self, pages: Range<usize>) -> Range<usize> {
        self.start + pages.start * page_size()..self.start + pages.end * page_size()
    }

    fn acquire(&mut self, bytes: Range<usize>, access: Access) -> Result<Lease, Refusal> {
        self.cache.acquire(bytes, access, |bytes, _| {
            // SAFETY: the bytes are in the test's own mapping. A device, too, faults in what it pins.
            unsafe { pointer::<u8>(bytes.start).write_bytes(1, bytes.len()) };
            Ok(Arc::clone(&self.device))
        })
    }

    /// Uses some bytes once, and tells whether an earlier registration served.
    fn is_hit(&mut self, bytes: Range<usize>, access: Access) -> bool {
        let (hits, lease) = (self.cache.hits_and_misses().0, self.acquire(bytes, access).unwrap());
        self.cache.release(lease);
        self.cache.hits_and_misses().0 > hits
    }

    #[track_caller]
    fn transfer_with(&mut self, bytes: Range<usize>, access: Access, should_hit: bool) {
        assert_eq!(self.is_hit(bytes, access), should_hit);
    }

    #[track_caller]
    fn transfer(&mut self, pages: Range<usize>, should_hit: bool) {
        self.transfer_with(self.bytes(pages), Access::RemoteWrite, should_hit);
    }

    /// The registrations that are alive, and the pages that the cache counts for them.
    fn pinned(&self) -> (usize, usize) {
        (Arc::strong_count(&self.device) - 1, self.cache.pinned_bytes() / page_size())
    }

    #[track_caller]
    fn assert_keeps(&self, registrations: usize, pages: usize) {
        assert_eq!(self.pinned(), (registrations, pages));
    }

    fn remap(&self, pages: Range<usize>, flags: i32, descriptor: i32) {
        // SAFETY: the pages are the test's own, and nothing borrows them.
        unsafe { map(self.bytes(pages.clone()).start, pages.len(), flags | MAP_FIXED, descriptor) };
    }

    fn protect(&self, pages: Range<usize>, protection: i32) {
        let bytes = self.bytes(pages);
        // SAFETY: the pages are the test's own, and nothing borrows them.
        assert_eq!(unsafe { libc::mprotect(pointer(bytes.start), bytes.len(), protection) }, 0);
    }

    /// Moves the bench to a larger mapping.
    fn widen(&mut self, pages: usize) {
        let mapping = Fenced::new(pages);
        self.start = mapping.0.start;
        self.mappings.push(mapping);
    }

    fn mappings_in(&self, pages: Range<usize>) -> usize {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let starts = maps.lines().map(|line| usize::from_str_radix(line.split('-').next().unwrap(), 16));
        let bytes = self.bytes(pages);
        starts.filter(|start| bytes.contains(start.as_ref().unwrap())).count()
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
        unsafe { map(bench.bytes(2..3).start, 1, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1) };
    };
    assert_noticed(replace, true);
}

#[test]
fn a_fixed_mapping_is_noticed() {
    assert_noticed(|bench, _| bench.remap(2..3, PRIVATE, -1), true);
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
    assert_noticed(|bench, _| bench.remap(2..3, SHARED, -1), false);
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
    bench.remap(0..8, PRIVATE, -1);
    bench.cache.apply_changes();
    assert_eq!(bench.pinned(), (1, 2));
    bench.cache.release(lease);
    assert_eq!(bench.pinned(), (0, 0));
}

#[test]
fn more_changes_than_the_watch_can_list_lose_none() {
    let (bench, watch) = (Bench::with_watch(|| None, PAGES, 8), watch());
    assert!(watch.add(&bench.bytes(0..PAGES)));
    [0].into_iter().chain([8; 1000]).for_each(|page| discard(bench.bytes(page..page + 1)));
    assert!(std::iter::from_fn(|| watch.next_change()).any(|change| change.contains(&bench.start)));
}

#[test]
fn no_registration_is_stale_while_other_threads_cause_and_take_changes() {
    let bench = Bench::with_watch(|| None, PAGES, 8);
    let mut cache = Cache::new(Some(watch()), PAGES * page_size(), 8);
    let (buffer, neighbour) = (bench.bytes(0..2), bench.bytes(8..9));
    std::thread::scope(|scope| {
        scope.spawn(|| (0..1000).for_each(|_| discard(neighbour.clone())));
        for round in 0..2000 {
            if round % 4 == 0 {
                discard(buffer.clone());
            }
            // SAFETY: the byte is the test's own.
            unsafe { pointer::<u8>(buffer.start).write_volatile(1) };
            let lease = cache.acquire(buffer.clone(), Access::Local, |_, _| Ok(round / 4)).unwrap();
            assert_eq!(*cache.registration(lease), round / 4);
            cache.release(lease);
        }
    });
    assert!(cache.hits_and_misses().0 > 0);
}

#[test]
fn a_registration_lasts_until_its_last_lease_ends() {
    let mut bench = Bench::new(PAGES, 8);
    let [first, second] = [0, 1].map(|_| bench.acquire(bench.bytes(0..2), Access::Local).unwrap());
    bench.remap(0..2, PRIVATE, -1);
    bench.cache.apply_changes();
    bench.cache.release(first);
    assert!(Arc::ptr_eq(bench.cache.registration(second), &bench.device));
    bench.cache.release(second);
    bench.assert_keeps(0, 0);
}

#[test]
fn shared_pages_are_not_cached_even_if_they_came_to_be_watched() {
    let (mut bench, watch) = (Bench::with_watch(|| None, PAGES, 8), watch());
    bench.remap(0..2, SHARED, -1);
    // Before Linux 5.19 they cannot be.
    watch.add(&bench.bytes(0..2));
    bench.cache = Cache::new(Some(watch), PAGES * page_size(), 8);
    (0..3).for_each(|_| bench.transfer(0..2, MISS));
}

#[test]
fn a_reservation_that_is_committed_step_by_step_stays_one_mapping() {
    for is_upwards in [true, false] {
        let mut bench = Bench::new(PAGES, 8);
        bench.protect(0..PAGES, libc::PROT_NONE);
        for step in 0..PAGES {
            let page = if is_upwards { step } else { PAGES - 1 - step };
            bench.protect(page..page + 1, libc::PROT_READ | libc::PROT_WRITE);
            bench.transfer(page..page + 1, MISS);
            bench.transfer(page..page + 1, HIT);
        }
        assert_eq!(bench.mappings_in(0..PAGES), 1);
    }
}

#[test]
fn a_mapping_is_whole_again_once_a_guard_within_it_is_lifted() {
    let mut bench = Bench::new(PAGES, 8);
    // SAFETY: the pages are the test's own. Parts that are first written apart would never merge.
    unsafe { pointer::<u8>(bench.start).write_bytes(1, PAGES * page_size()) };
    bench.protect(8..9, libc::PROT_NONE);
    bench.transfer(0..2, MISS);
    bench.protect(8..9, libc::PROT_READ | libc::PROT_WRITE);
    assert_eq!(bench.mappings_in(0..PAGES), 1);
    bench.transfer(0..2, HIT);
}

#[test]
fn new_mappings_beside_watched_ones_are_kept_apart_only_up_to_a_bound() {
    const BOUND: usize = 4096;
    const BLOCKS: usize = 4 * BOUND;
    let mut bench = Bench::new(PAGES, 8);
    bench.widen(BLOCKS);
    bench.remap(0..BLOCKS, SHARED, -1);
    // Downwards, as the kernel places them.
    for page in (0..BLOCKS).rev() {
        bench.remap(page..page + 1, PRIVATE, -1);
        (0..4).for_each(|_| _ = bench.is_hit(bench.bytes(page..page + 1), Access::Local));
    }
    assert_eq!(bench.mappings_in(0..BLOCKS), BOUND + 1);

    bench.remap(0..BLOCKS, PRIVATE, -1);
    assert!((0..100).any(|_| bench.is_hit(bench.bytes(0..1), Access::Local)), "unmapping makes room");
}

#[test]
fn unmapped_pages_are_unpinned_with_no_call_to_the_cache() {
    let mut bench = Bench::new(PAGES, 8);
    [0..4, 8..10].into_iter().for_each(|pages| bench.transfer(pages, MISS));
    bench.remap(0..4, PRIVATE, -1);
    let start = Instant::now();
    while bench.pinned() != (1, 2) {
        assert!(start.elapsed() < PATIENCE, "{:?} still pinned", bench.pinned());
        std::thread::sleep(Duration::from_millis(1));
    }
    bench.transfer(8..10, HIT);
}

#[test]
fn unpinning_may_wait_for_a_lock_that_is_held_across_unmaps() {
    static ALLOCATOR: Mutex<()> = Mutex::new(());
    struct Allocated(mpsc::Sender<()>);
    impl Drop for Allocated {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            drop(ALLOCATOR.lock());
        }
    }

    let (done, finished) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bench = Bench::with_watch(|| None, PAGES, 8);
        bench.transfer(0..PAGES, MISS);
        let (dropping, is_dropping) = mpsc::channel();
        let mut cache = Cache::new(Some(watch()), PAGES * page_size(), 8);
        let lease = cache.acquire(bench.bytes(0..2), Access::Local, |_, _| Ok(Allocated(dropping.clone())));
        cache.release(lease.unwrap());

        let in_free = ALLOCATOR.lock();
        bench.remap(0..2, PRIVATE, -1);
        is_dropping.recv().unwrap();
        bench.remap(4..6, PRIVATE, -1);
        assert_eq!(cache.pinned_bytes(), 0);
        drop((in_free, cache));
        done.send(()).unwrap();
    });
    finished.recv_timeout(PATIENCE).expect("a deadlock");
}

/// Lays thousands of mappings below the pages that `buffer` gives for each transfer, and returns the bytes read
/// for a transfer.
fn bytes_read_among_many_mappings(
    bench: &mut Bench,
    mut buffer: impl FnMut(&mut Bench, usize) -> Range<usize>,
) -> usize {
    const CROWD: usize = 5000;
    const TRANSFERS: usize = 400;
    let bytes_read = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    bench.widen(CROWD + TRANSFERS);
    (0..CROWD).step_by(2).for_each(|page| bench.protect(page..page + 1, libc::PROT_NONE));
    bench.start += CROWD * page_size();
    let before = bytes_read();
    for round in 0..TRANSFERS {
        let pages = buffer(bench, round);
        bench.transfer(pages, MISS);
    }
    (bytes_read() - before) / TRANSFERS
}

#[test]
fn no_kind_of_buffer_has_the_list_of_mappings_read_for_each_transfer() {
    let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
    for (flags, descriptor) in [(SHARED, -1), (MAP_PRIVATE, file.as_raw_fd()), (PRIVATE, -1)] {
        for stride in [0, 1] {
            let read = bytes_read_among_many_mappings(&mut Bench::new(PAGES, 8), |bench, round| {
                let pages = round * stride..round * stride + 1;
                bench.remap(pages.clone(), flags, descriptor);
                pages
            });
            assert!(read < 8 << 10, "{read} bytes for flags {flags:#x} and stride {stride}");
        }
    }
}

#[test]
fn a_lasting_buffer_comes_to_be_cached_among_many_that_cannot_be() {
    let mut bench = Bench::new(PAGES, 8);
    let lasting = bench.bytes(0..2);
    let mut is_cached = false;
    bytes_read_among_many_mappings(&mut bench, |bench, round| {
        is_cached = round >= 10 && bench.is_hit(lasting.clone(), Access::Local);
        bench.remap(round..round + 1, SHARED, -1);
        round..round + 1
    });
    assert!(is_cached);
}

#[test]
fn the_cache_tells_what_it_may_keep() {
    assert!(!Bench::with_watch(|| None, PAGES, 8).cache.may_keep(0..1));
    assert!(!Bench::new(PAGES, 0).cache.may_keep(0..1));
    let mut bench = Bench::new(4, 8);
    assert!(!bench.cache.may_keep(bench.bytes(0..5)));

    // A caller that registers only what may be kept.
    let registered = |bench: &mut Bench| {
        let transfer = |_: &usize| {
            let may_keep = bench.cache.may_keep(bench.bytes(0..2));
            if may_keep {
                bench.is_hit(bench.bytes(0..2), Access::RemoteWrite);
            }
            may_keep
        };
        (0..1000).filter(transfer).count()
    };
    bench.remap(0..2, SHARED, -1);
    assert!(registered(&mut bench) < 30);
    bench.remap(0..2, PRIVATE, -1);
    assert!(registered(&mut bench) > 500);
    bench.transfer(0..2, HIT);
}
