//! The sockets of peers whose messages go over verbs. Each stays open and silent: its end shows a death at once.

use std::io;
use std::time::Duration;

use super::health::{Health, Liveness};
use super::poller::WatchedSocket;
use super::socket::{describe_loss, expect_silence};
use crate::per_peer::{PeerId, PerPeer};

/// A sentinel's last news.
pub enum Fall {
    /// The peer has gone, for this reason.
    Peer(Box<str>),
    /// Only the socket is known to have failed, and its network need not be the link's.
    Socket(io::Error),
}

pub struct Sentinels {
    sockets: PerPeer<Option<(WatchedSocket, Liveness)>>,
    health: Health,
}

impl Sentinels {
    pub fn new(health: Health) -> Self {
        Self { sockets: PerPeer::default(), health }
    }

    pub fn add(&mut self, peer: PeerId, socket: WatchedSocket) {
        self.sockets.set(peer, Some((socket, Liveness::after_write())));
    }

    pub fn release(&mut self, peer: PeerId) {
        if let Some((socket, _)) = self.sockets.take(peer) {
            socket.close();
        }
    }

    /// For a socket that has become readable.
    pub fn read(&mut self, peer: PeerId) -> Option<Fall> {
        let (socket, _) = self.sockets.get_mut(peer)?.as_mut()?;
        let error = expect_silence(socket).err()?;
        socket.ignore();
        // A death closes the socket in good order. A reset may come from a firewall, or from a host that gave up first.
        Some(if error.raw_os_error().is_some() {
            Fall::Socket(error)
        } else {
            Fall::Peer(describe_loss(&error))
        })
    }

    /// Shows each peer whose host has stopped answering.
    pub fn check_health(&mut self, now: Duration, mut show: impl FnMut(PeerId, Fall)) {
        for peer in self.sockets.peers() {
            if let Some((socket, liveness)) = &mut self.sockets[peer]
                && self.health.is_silent(liveness, socket, false, now)
            {
                *liveness = Liveness::default();
                socket.ignore();
                show(peer, Fall::Socket(io::ErrorKind::TimedOut.into()));
            }
        }
    }

    pub fn close_all(&mut self) {
        self.sockets.peers().for_each(|peer| self.release(peer));
    }
}
