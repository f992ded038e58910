//! A bell that a thread can wait for together with the network.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::handover::Bell;
use crate::process::descriptor::Private;
use crate::transport::tcp::poller::Poller;

#[derive(Clone)]
pub struct EventBell(Arc<Private<EventFd>>);

impl EventBell {
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(Arc::new(Private::open(|| Ok(EventFd::from_flags(flags)?))?)))
    }

    /// Says whether it is ringing. A signal also ends the wait.
    pub fn wait(&self, network: Option<&Poller>, timeout: Option<Duration>) -> bool {
        let bell = self.0.as_fd();
        let mut watched =
            [bell, network.map_or(bell, Poller::as_fd)].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let _ = ppoll(&mut watched[..1 + usize::from(network.is_some())], timeout.map(Into::into), None);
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
