//! One epoll set for every descriptor, so that an idle poll costs the same whatever their number.

use std::io;
use std::net::Shutdown;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::Socket;

use crate::process::descriptor::{ParentOnly, Private};
use crate::transport::traits::{CallId, PeerId};

pub const READ: EpollFlags = EpollFlags::EPOLLIN;
pub const WRITE: EpollFlags = EpollFlags::EPOLLOUT;
pub const NOTHING: EpollFlags = EpollFlags::empty();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Listener,
    /// Of the port at this place.
    Device(u8),
    Completions(u8),
    Call(CallId),
    Peer(PeerId),
    /// With whether this process made it.
    Tunnel(PeerId, bool),
}

impl Source {
    fn encode(self) -> u64 {
        let (kind, number) = match self {
            Self::Listener => (0, 0),
            Self::Device(rail) => (1, rail.into()),
            Self::Completions(rail) => (2, rail.into()),
            Self::Call(call) => (3, call.0),
            Self::Peer(peer) => (4, peer.0),
            Self::Tunnel(peer, is_ours) => (5 + u64::from(is_ours), peer.0),
        };
        kind << 32 | u64::from(number)
    }

    fn decode(word: u64) -> Self {
        match (word >> 32, word as u32) {
            (0, _) => Self::Listener,
            (1, rail) => Self::Device(rail as u8),
            (2, rail) => Self::Completions(rail as u8),
            (3, call) => Self::Call(CallId(call)),
            (4, peer) => Self::Peer(PeerId(peer)),
            (kind, peer) => Self::Tunnel(PeerId(peer), kind == 6),
        }
    }
}

/// A handle to the set.
#[derive(Clone)]
pub struct Poller(Arc<(ParentOnly, Epoll)>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self(Arc::new((ParentOnly::new(epoll.0.as_fd()), epoll))))
    }

    fn epoll(&self) -> &Epoll {
        &self.0.1
    }

    pub fn add(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        Ok(self.epoll().add(descriptor, EpollEvent::new(READ, source.encode()))?)
    }

    pub fn remove(&self, descriptor: impl AsFd) {
        let _ = self.epoll().delete(descriptor);
    }
}

/// Readable while any source has something.
impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll().0.as_fd()
    }
}

/// What one look at the set has found.
pub struct Readiness(Box<[EpollEvent]>);

impl Default for Readiness {
    fn default() -> Self {
        Self([EpollEvent::empty(); 128].into())
    }
}

impl Readiness {
    /// Returns how many sources there are for [`Self::get`].
    pub fn refresh(&mut self, poller: &Poller) -> usize {
        poller.epoll().wait(&mut self.0, EpollTimeout::ZERO).unwrap_or(0)
    }

    /// The source, whether it can be read (or has failed), and whether it can be written.
    pub fn get(&self, index: usize) -> (Source, bool, bool) {
        let event = self.0[index];
        (Source::decode(event.data()), event.events() != WRITE, event.events().contains(WRITE))
    }
}

/// A socket, and what the poller watches it for.
pub struct WatchedSocket {
    socket: Private<Socket>,
    poller: Poller,
    interest: EpollFlags,
}

impl WatchedSocket {
    pub fn new(socket: Private<Socket>, poller: &Poller) -> Self {
        Self { socket, poller: poller.clone(), interest: NOTHING }
    }

    pub fn watch(&mut self, source: Source, interest: EpollFlags) -> io::Result<()> {
        let (epoll, mut event) = (self.poller.epoll(), EpollEvent::new(interest, source.encode()));
        match (self.interest == NOTHING, interest == NOTHING) {
            (true, true) => {}
            (true, false) => epoll.add(&self.socket, event)?,
            (false, true) => epoll.delete(&self.socket)?,
            (false, false) => epoll.modify(&self.socket, &mut event)?,
        }
        self.interest = interest;
        Ok(())
    }

    pub fn ignore(&mut self) {
        let _ = self.watch(Source::Listener, NOTHING);
    }

    pub fn into_unwatched(mut self) -> Private<Socket> {
        self.ignore();
        self.socket
    }

    /// Dropping is not enough: until a child of `vfork` or `clone` has called `exec`, its copy keeps the socket
    /// open, and in the set.
    pub fn close(self) {
        let _ = self.into_unwatched().shutdown(Shutdown::Write);
    }
}

impl Deref for WatchedSocket {
    type Target = Socket;

    #[inline]
    fn deref(&self) -> &Socket {
        &self.socket
    }
}
