//! One epoll set for every descriptor, so that an idle poll costs the same whatever their number.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use super::{Knock, PeerId};
use crate::process::descriptor::{ParentOnly, Private};

pub const READ: EpollFlags = EpollFlags::EPOLLIN;
pub const WRITE: EpollFlags = EpollFlags::EPOLLOUT;
pub const NOTHING: EpollFlags = EpollFlags::empty();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Listener,
    Device,
    Visitor(Knock),
    Link(PeerId),
}

impl Source {
    fn encode(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Device => 1,
            Self::Visitor(knock) => u64::from(knock.0) << 2 | 2,
            Self::Link(peer) => u64::from(peer.0) << 2 | 3,
        }
    }

    fn decode(word: u64) -> Self {
        match word & 3 {
            0 => Self::Listener,
            1 => Self::Device,
            2 => Self::Visitor(Knock((word >> 2) as u32)),
            _ => Self::Link(PeerId((word >> 2) as u32)),
        }
    }
}

/// A socket, and what the poller watches it for.
pub struct Wire {
    pub socket: Private<Socket>,
    interest: EpollFlags,
}

impl Wire {
    pub fn new(socket: Private<Socket>) -> Self {
        Self { socket, interest: NOTHING }
    }
}

pub struct Poller {
    _parent_only: ParentOnly,
    epoll: Epoll,
    events: Box<[EpollEvent]>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self {
            _parent_only: ParentOnly::new(epoll.0.as_fd()),
            epoll,
            events: [EpollEvent::empty(); 128].into(),
        })
    }

    pub fn add(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        Ok(self.epoll.add(descriptor, EpollEvent::new(READ, source.encode()))?)
    }

    pub fn watch(&self, wire: &mut Wire, source: Source, interest: EpollFlags) -> io::Result<()> {
        let mut event = EpollEvent::new(interest, source.encode());
        match (wire.interest == NOTHING, interest == NOTHING) {
            (true, true) => {}
            (true, false) => self.epoll.add(&wire.socket, event)?,
            (false, true) => self.epoll.delete(&wire.socket)?,
            (false, false) => self.epoll.modify(&wire.socket, &mut event)?,
        }
        wire.interest = interest;
        Ok(())
    }

    pub fn ignore(&self, wire: &mut Wire) {
        let _ = self.watch(wire, Source::Listener, NOTHING);
    }

    /// Dropping is not enough: until a child of `vfork` or `clone` has called `exec`, its copy keeps the socket open, and in the set.
    pub fn close(&self, mut wire: Wire) {
        self.ignore(&mut wire);
        let _ = wire.socket.shutdown(Shutdown::Write);
    }

    /// Sleeps until the set, or a socket outside it, has something.
    pub fn wait(&self, outsider: Option<&Wire>, timeout: Duration) {
        let set = self.epoll.0.as_fd();
        let descriptors = [set, outsider.map_or(set, |wire| wire.socket.as_fd())];
        let _ =
            ppoll(&mut descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN)), Some(timeout.into()), None);
    }

    /// Returns how many events there are for [`Self::event`].
    pub fn check(&mut self) -> usize {
        self.epoll.wait(&mut self.events, EpollTimeout::ZERO).unwrap_or(0)
    }

    /// The source, whether it can be read (or has failed), and whether it can be written.
    pub fn event(&self, index: usize) -> (Source, bool, bool) {
        let event = self.events[index];
        (Source::decode(event.data()), event.events() != WRITE, event.events().contains(WRITE))
    }
}
