//! Memory straight from the kernel: private, on huge pages if asked, or shared with other processes.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

pub fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The first word after `key` in a file of "Key: value" lines.
fn field(path: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.into())
}

pub fn huge_page_size() -> Option<usize> {
    Some(field("/proc/meminfo", "Hugepagesize:")?.parse::<usize>().ok()? << 10)
}

/// How many bytes this process may pin, if anything limits that.
pub fn locked_memory_limit() -> Option<usize> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (limit != RLIM_INFINITY && !may_ignore_locked_memory_limit()).then_some(limit as usize)
}

/// The capability counts only in the first user namespace, and so not for root in a rootless container.
fn may_ignore_locked_memory_limit() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    /// The kernel fixes this inode number. A map of user ids would not tell, as any namespace can have a full one.
    const FIRST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let capabilities =
        field("/proc/self/status", "CapEff:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let is_nested =
        std::fs::metadata("/proc/self/ns/user").is_ok_and(|file| file.ino() != FIRST_USER_NAMESPACE);
    capabilities.unwrap_or(0) & CAP_IPC_LOCK != 0 && !is_nested
}

/// Zeroed, page-aligned memory that never moves.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    is_huge: bool,
}

// SAFETY: a mapping owns its memory, as a box would.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Takes ordinary pages where huge ones are wanted and not to be had.
    pub fn new(len: usize, wants_huge: bool) -> io::Result<Self> {
        let huge = wants_huge.then(huge_page_size).flatten();
        match huge.and_then(|size| Self::map(len.next_multiple_of(size), MapFlags::MAP_HUGETLB).ok()) {
            Some(mapping) => Ok(mapping),
            None => Self::map(len.next_multiple_of(page_size()), MapFlags::empty()),
        }
    }

    fn map(len: usize, flags: MapFlags) -> io::Result<Self> {
        let length = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(None, length, protection, MapFlags::MAP_PRIVATE | flags) }?;
        Self { start: start.cast(), len, is_huge: flags.contains(MapFlags::MAP_HUGETLB) }.kept_from_children()
    }

    /// Maps a file that cannot shrink. Its other users must keep off the bytes that are borrowed here.
    pub fn shared(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let length = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, file, 0) }?;
        Self { start: start.cast(), len, is_huge: false }.kept_from_children()
    }

    fn kept_from_children(self) -> io::Result<Self> {
        // SAFETY: the range is this mapping. A forked child has no use for it, and must not share its pages.
        unsafe { madvise(self.start.cast(), self.len, MmapAdvise::MADV_DONTFORK) }?;
        Ok(self)
    }

    /// The aligned word that holds this byte.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.len);
        // SAFETY: the word is aligned, and within the mapping's pages. `bytes_mut` cannot overlap this borrow.
        unsafe { self.start.add(offset & !7).cast().as_ref() }
    }

    pub fn huge_bytes(&self) -> usize {
        if self.is_huge { self.len } else { 0 }
    }

    /// Where a range starts, for a device or for volatile reads.
    #[inline]
    pub fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.as_ptr().wrapping_add(range.start)
    }

    /// Only the range is borrowed, so a device may be writing elsewhere in the mapping.
    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `pointer` checked the range, and mapped memory is initialised.
        unsafe { std::slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    #[inline]
    pub fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the mapping is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }
}

/// A mapping that a device may write while it is read.
pub struct SharedWords(Mapping);

impl SharedWords {
    pub fn new(count: usize) -> io::Result<Self> {
        Mapping::new(count * 8, false).map(Self)
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and initialised, and this is the only view of it.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr().cast(), self.0.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made, and nothing borrows it any more.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
