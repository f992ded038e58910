//! Notices, through userfaultfd, when the pages behind an address change.
//!
//! Ranges are registered for write protection and never protected, so no fault is ever delivered: only the
//! events for `munmap`, `mremap` and `madvise`. The thread that causes one sleeps until it has been read.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Mapping, page_size};

// From linux/userfaultfd.h. Every structure that these calls take is an array of 64-bit words.
const API: u64 = 0xAA;
const USER_MODE_ONLY: i32 = 1;
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6; // remap, remove, unmap
const MODE_WRITE_PROTECT: u64 = 2;
const EVENT_REMAP: u8 = 0x14;
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x3F);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x00);
const IOCTL_ZEROPAGE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x04);

const MAX_CHANGES: usize = 256;

/// The descriptor that a forked child must let go of, or -1. If it kept that open after the reader had gone,
/// the parent's next unmap would wait for ever.
static NOT_FOR_CHILDREN: AtomicI32 = AtomicI32::new(-1);

extern "C" fn close_in_child() {
    // SAFETY: the child has no reader and may not use MPI, so nothing in it uses the descriptor.
    unsafe { libc::close(NOT_FOR_CHILDREN.swap(-1, Ordering::Relaxed)) };
}

struct Shared {
    file: File,
    stop: EventFd,
    /// Never reallocated: the thread that waits for the reader may hold the allocator's lock.
    changes: Mutex<Vec<Range<usize>>>,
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
            file: unsafe { File::from_raw_fd(descriptor as i32) },
            stop: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            changes: Mutex::new(Vec::with_capacity(MAX_CHANGES)),
        });
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler makes one async-signal-safe call.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        NOT_FOR_CHILDREN.store(descriptor as i32, Ordering::Relaxed);
        let mut watch = Self { shared: Arc::clone(&shared), reader: None };
        watch.control(IOCTL_API, [API, FEATURES, 0, 0])?;
        watch.reader = Some(crate::process::thread::spawn("ferry-watch", move || shared.read_events())?);
        watch.prove()?;
        Ok(watch)
    }

    fn prove(&self) -> io::Result<()> {
        let mut trial = Mapping::new(1, false)?;
        trial.bytes_mut(0..1)[0] = 1;
        let start = trial.pointer(&(0..1)).addr();
        let page = start..start + page_size();
        self.control(IOCTL_REGISTER, [start as u64, page.len() as u64, MODE_WRITE_PROTECT, 0])?;
        let was_intact = self.is_intact(&page);
        drop(trial);
        let seen = was_intact && self.next_change() == Some(page.clone()) && !self.is_intact(&page);
        if seen { Ok(()) } else { Err(io::Error::other("a trial unmap went unnoticed")) }
    }

    fn control(&self, request: libc::Ioctl, mut words: [u64; 4]) -> nix::Result<()> {
        // SAFETY: no request used here takes more than four words, and none changes what a page holds.
        let result = unsafe { libc::ioctl(self.shared.file.as_raw_fd(), request, words.as_mut_ptr()) };
        nix::errno::Errno::result(result).map(drop)
    }

    /// Watches whole mappings for as long as they last. Watching a part would split its mapping, and the
    /// program's own `mremap` would then fail.
    pub fn add(&self, mappings: &Range<usize>) -> bool {
        self.control(IOCTL_REGISTER, [mappings.start as u64, mappings.len() as u64, MODE_WRITE_PROTECT, 0])
            .is_ok()
    }

    /// Whether pinned pages are still one watched mapping, with no event on its way.
    ///
    /// Events alone miss two cases: `shmat` replaces a mapping without one, and another thread can reuse an
    /// address before its event is read. Asking to fill the range tells both apart from the healthy answer,
    /// that its first page is there already. Call this before [`Self::next_change`].
    pub fn is_intact(&self, pages: &Range<usize>) -> bool {
        self.control(IOCTL_ZEROPAGE, [pages.start as u64, pages.len() as u64, 0, 0])
            == Err(nix::Error::EEXIST)
    }

    pub fn next_change(&self) -> Option<Range<usize>> {
        self.shared.changes.lock().unwrap_or_else(PoisonError::into_inner).pop()
    }
}

impl Shared {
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
            let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
            let mut event = [0; 32];
            while (&self.file).read(&mut event).is_ok_and(|len| len == event.len()) {
                let word = |index: usize| u64::from_ne_bytes(event.as_chunks().0[index]) as usize;
                let mut change = word(1)..if event[0] == EVENT_REMAP { word(1) + word(3) } else { word(2) };
                if changes.len() == MAX_CHANGES {
                    changes.clear();
                    change = 0..usize::MAX;
                }
                changes.push(change);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(reader) = self.reader.take()
            && self.shared.stop.write(1).is_ok()
        {
            let _ = reader.join();
        }
        let _ = NOT_FOR_CHILDREN.compare_exchange(
            self.shared.file.as_raw_fd(),
            -1,
            Ordering::Relaxed,
            Ordering::Relaxed,
        );
    }
}

/// The bounds of the mappings that hold these pages, in order. `None` if any belongs to a file or is shared, as another
/// process can take such pages away with no event.
pub fn private_mappings(pages: &Range<usize>) -> Option<Vec<usize>> {
    enclosing(&String::from_utf8_lossy(&std::fs::read("/proc/self/maps").ok()?), pages)
}

fn enclosing(maps: &str, pages: &Range<usize>) -> Option<Vec<usize>> {
    let (mut bounds, mut covered) = (Vec::new(), pages.start);
    for line in maps.lines() {
        let mut fields = line.split_ascii_whitespace();
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let (start, end) =
            fields.next()?.split_once('-').and_then(|(start, end)| hex(start).zip(hex(end)))?;
        if end <= covered {
            continue;
        } else if start > covered || !fields.next()?.ends_with('p') || fields.nth(2)? != "0" {
            return None;
        }
        bounds.push(start);
        covered = end;
        if covered >= pages.end {
            bounds.push(end);
            return Some(bounds);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::enclosing;

    #[test]
    fn only_whole_private_anonymous_mappings_are_watched() {
        let maps = "1000-3000 rw-p 00000000 00:00 0\n\
                    3000-4000 rw-p 00000000 00:00 0    [heap]\n\
                    4000-5000 rw-p 00000000 fe:00 77   /data\n\
                    5000-6000 rw-s 00000000 00:01 0    /SYSV00000000 (deleted)\n\
                    7000-8000 rw-p 00000000 00:00 0\n";
        assert_eq!(enclosing(maps, &(0x2000..0x4000)), Some(vec![0x1000, 0x3000, 0x4000]));
        assert_eq!(enclosing(maps, &(0x7000..0x8000)), Some(vec![0x7000, 0x8000]));
        for refused in [0x3000..0x5000, 0x5000..0x6000, 0x6000..0x8000, 0x7000..0x9000] {
            assert_eq!(enclosing(maps, &refused), None, "{refused:x?}");
        }
    }
}
