//! A bell that a thread can wait for together with another descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::handover::Bell;
use crate::process::descriptor::Private;

#[derive(Clone)]
pub struct EventBell(Arc<Private<EventFd>>);

impl EventBell {
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(Arc::new(Private::open(|| Ok(EventFd::from_flags(flags)?))?)))
    }

    /// Says whether it is ringing. A signal also ends the wait.
    pub fn wait(&self, other: Option<BorrowedFd<'_>>, timeout: Option<Duration>) -> bool {
        let bell = self.0.as_fd();
        let mut watched = [bell, other.unwrap_or(bell)].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let _ = ppoll(&mut watched[..1 + usize::from(other.is_some())], timeout.map(Into::into), None);
        watched[0].any() == Some(true)
    }
}

impl Bell for EventBell {
    fn ring(&self) {
        let _ = self.0.write(1);
    }

    fn silence(&self) {
        let _ = self.0.read();
    }
}
