//! Holding back an abort until the launcher has the message that explains it.

use std::io::{stderr, stdout};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A reader that has stalled must not keep a failed job alive.
const PATIENCE: Duration = Duration::from_secs(5);
/// For output that cannot be seen from here: inside a filter such as `tee`, or from a rank that failed first.
const GRACE: Duration = Duration::from_millis(100);

/// Waits, for a few seconds at most, until what this process has printed has been read.
pub fn await_readers() {
    let start = Instant::now();
    for output in [stderr().as_fd(), stdout().as_fd()] {
        while is_pipe(output) && has_reader(output) && has_unread_bytes(output) && start.elapsed() < PATIENCE
        {
            sleep(Duration::from_millis(1));
        }
    }
    sleep(GRACE);
}

fn is_pipe(file: BorrowedFd) -> bool {
    // SAFETY: F_GETPIPE_SZ takes no argument and changes nothing.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETPIPE_SZ) > 0 }
}

fn has_reader(pipe: BorrowedFd) -> bool {
    // With no event asked for, only the error of a broken pipe is reported.
    poll(&mut [PollFd::new(pipe, PollFlags::empty())], PollTimeout::ZERO) != Ok(1)
}

fn has_unread_bytes(pipe: BorrowedFd) -> bool {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int.
    unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &raw mut count) == 0 && count > 0 }
}
