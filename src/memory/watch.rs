//! Notices, through userfaultfd, when the pages behind an address change.
//!
//! Ranges are registered for write protection and never protected, so no fault is ever delivered: only the
//! events for `munmap`, `mremap` and `madvise`. The thread that causes one sleeps until it has been read.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::mapping::{Mapping, page_size};
use crate::process::descriptor::Private;

// From linux/userfaultfd.h. Every structure that these calls take is an array of 64-bit words.
const API: u64 = 0xAA;
const USER_MODE_ONLY: i32 = 1;
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6; // remap, remove, unmap
const MODE_WRITE_PROTECT: u64 = 2;
const EVENT_REMAP: u8 = 0x14;
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x3F);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x00);
const IOCTL_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xAA, 0x01);
const IOCTL_ZEROPAGE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x04);
const IOCTL_CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x07);
const IOCTL_WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x06);

const MAX_CHANGES: usize = 256;

struct Shared {
    /// If a child kept it open after the reader had gone, the parent's next unmap would wait for ever.
    file: Private<File>,
    stop: Private<EventFd>,
    /// Never reallocated: the thread that waits for the reader may hold the allocator's lock.
    changes: Mutex<Vec<Range<usize>>>,
    changed: Condvar,
    is_waiting_over: AtomicBool,
    /// Where the watched part of the heap ends, or 0.
    heap_end: AtomicUsize,
}

pub struct Watch {
    shared: Arc<Shared>,
    reader: Option<JoinHandle<()>>,
}

impl Watch {
    /// Fails unless a trial on this kernel shows that changes are seen.
    pub fn start() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes only flags.
        let descriptor = nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })?;
        let shared = Arc::new(Shared {
            // SAFETY: the descriptor is new, and nothing else owns it.
            file: Private::new(unsafe { File::from_raw_fd(descriptor as i32) }),
            stop: Private::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?),
            changes: Mutex::new(Vec::with_capacity(MAX_CHANGES)),
            changed: Condvar::new(),
            is_waiting_over: AtomicBool::new(false),
            heap_end: AtomicUsize::new(0),
        });
        let mut watch = Self { shared: Arc::clone(&shared), reader: None };
        watch.shared.control(IOCTL_API, [API, FEATURES, 0, 0])?;
        watch.reader = Some(crate::process::thread::spawn("ferry-watch", move || shared.read_events())?);
        watch.prove()?;
        Ok(watch)
    }

    fn prove(&self) -> io::Result<()> {
        let mut trial = Mapping::new(1, false)?;
        trial.bytes_mut(0..1)[0] = 1;
        let start = trial.pointer(&(0..1)).addr();
        let page = start..start + page_size();
        self.shared.control_range(IOCTL_REGISTER, &page, MODE_WRITE_PROTECT)?;
        let was_intact = self.is_intact(&page) && self.is_anonymous(&page);
        drop(trial);
        let seen = was_intact && self.next_change() == Some(page.clone()) && !self.is_intact(&page);
        if seen { Ok(()) } else { Err(io::Error::other("a trial unmap went unnoticed")) }
    }

    /// Watches a range for as long as it is mapped. One that ends within a mapping splits it.
    pub fn add(&self, range: &Range<usize>) -> bool {
        let is_added = self.shared.control_range(IOCTL_REGISTER, range, MODE_WRITE_PROTECT).is_ok();
        let tip = heap_tip();
        if is_added && (tip.start..=tip.end).contains(&range.end) {
            self.shared.heap_end.store(range.end, Ordering::Relaxed);
        }
        is_added
    }

    /// Whether a page may still be watched. Asks to lift a protection that was never set.
    pub fn covers(&self, page: usize) -> bool {
        let answer = self.shared.control_range(IOCTL_WRITEPROTECT, &(page..page + page_size()), 0);
        answer != Err(nix::Error::ENOENT)
    }

    /// Whether pinned pages are still one watched mapping, with no event on its way.
    ///
    /// Events alone miss two cases: `shmat` replaces a mapping without one, and another thread can reuse an
    /// address before its event is read. Asking to fill the range tells both apart from the healthy answer,
    /// that its first page is there already. Call this before [`Self::next_change`].
    pub fn is_intact(&self, pages: &Range<usize>) -> bool {
        self.shared.control_range(IOCTL_ZEROPAGE, pages, 0) == Err(nix::Error::EEXIST)
    }

    /// Whether intact pages are private and anonymous: only those have no page cache to continue from. Others come
    /// to be watched if a thread maps them just as their addresses are added.
    pub fn is_anonymous(&self, pages: &Range<usize>) -> bool {
        self.shared.control_range(IOCTL_CONTINUE, pages, 0) == Err(nix::Error::EINVAL)
    }

    /// Whether it is this watch, and not another library's, that has intact pages.
    pub fn is_ours(&self, pages: &Range<usize>) -> bool {
        self.shared.control_range(IOCTL_REGISTER, pages, MODE_WRITE_PROTECT).is_ok()
    }

    pub fn next_change(&self) -> Option<Range<usize>> {
        self.shared.changes().pop()
    }

    /// Sleeps until there is a change to take. False after [`Self::end_waiting`].
    pub fn wait_for_change(&self) -> bool {
        let is_over = || self.shared.is_waiting_over.load(Ordering::Relaxed);
        let changes = self.shared.changes();
        drop(self.shared.changed.wait_while(changes, |changes| changes.is_empty() && !is_over()));
        !is_over()
    }

    pub fn end_waiting(&self) {
        let _changes = self.shared.changes();
        self.shared.is_waiting_over.store(true, Ordering::Relaxed);
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn control(&self, request: libc::Ioctl, mut words: [u64; 4]) -> nix::Result<()> {
        // SAFETY: no request used here takes more than four words, and none changes what a page holds.
        let result = unsafe { libc::ioctl(self.file.as_raw_fd(), request, words.as_mut_ptr()) };
        nix::errno::Errno::result(result).map(drop)
    }

    fn control_range(&self, request: libc::Ioctl, range: &Range<usize>, mode: u64) -> nix::Result<()> {
        self.control(request, [range.start as u64, range.len() as u64, mode, 0])
    }

    fn changes(&self) -> MutexGuard<'_, Vec<Range<usize>>> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_events(&self) {
        loop {
            let mut ready =
                [self.file.as_fd(), self.stop.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut ready, PollTimeout::NONE).is_ok() && ready[1].any() == Some(true) {
                // Ending a thread discards its stack, which may be watched; and nobody would read that event.
                // SAFETY: both descriptors are ours, and `file` stays valid as a copy of the other.
                unsafe { libc::dup3(self.stop.as_raw_fd(), self.file.as_raw_fd(), libc::O_CLOEXEC) };
                return;
            }
            // Reading wakes the thread that made the change. The lock keeps it from the cache until the
            // change is on record.
            let mut changes = self.changes();
            for change in [self.unwatch_heap_tip(), self.read_event()].into_iter().flatten() {
                if changes.len() < MAX_CHANGES {
                    changes.push(change);
                } else {
                    changes.clear();
                    changes.push(0..usize::MAX);
                }
            }
            drop(changes);
            self.changed.notify_one();
        }
    }

    fn read_event(&self) -> Option<Range<usize>> {
        let mut event = [0; 32];
        (&*self.file).read(&mut event).ok().filter(|&len| len == event.len())?;
        let word = |index: usize| u64::from_ne_bytes(event.as_chunks().0[index]) as usize;
        Some(word(1)..if event[0] == EVENT_REMAP { word(1) + word(3) } else { word(2) })
    }

    /// A heap that has shrunk into its watched part would grow again as a new mapping. This must come before the
    /// event is read, while the thread that shrank it still sleeps.
    fn unwatch_heap_tip(&self) -> Option<Range<usize>> {
        let tip = Some(heap_tip()).filter(|tip| tip.end < self.heap_end.load(Ordering::Relaxed))?;
        self.heap_end.store(tip.start, Ordering::Relaxed);
        self.control_range(IOCTL_UNREGISTER, &tip, 0).ok().map(|()| tip)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(reader) = self.reader.take()
            && self.shared.stop.write(1).is_ok()
        {
            let _ = reader.join();
        }
    }
}

/// The last page of the heap that `brk` moves.
pub fn heap_tip() -> Range<usize> {
    // SAFETY: the kernel refuses this break, and answers with the present one.
    let end = (unsafe { libc::syscall(libc::SYS_brk, 0usize) } as usize).next_multiple_of(page_size());
    end.saturating_sub(page_size())..end
}
