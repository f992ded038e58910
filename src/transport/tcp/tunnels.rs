//! Sockets that carry a link's packets, while its datagrams go unanswered. Each packet follows its 16-bit length.
//!
//! Either end may make one, so a link has up to two.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::health::{Health, Liveness};
use super::poller::{READ, Source, WRITE, WatchedSocket};
use super::socket::{hung_up, is_transient};
use crate::per_peer::PeerId;

const READ_LEN: usize = 64 << 10;
/// More packets than this wait in their sockets.
const MAX_PACKETS: usize = 1024;

/// A link's socket, and whether this process made it.
pub type TunnelId = (PeerId, bool);

struct Tunnel {
    socket: WatchedSocket,
    /// The end of a packet that the kernel had no room for, and the front of one that has not all arrived.
    unsent: Vec<u8>,
    partial: Vec<u8>,
    liveness: Liveness,
}

pub struct Tunnels {
    all: FxHashMap<TunnelId, Tunnel>,
    packets: Slab<Box<[u8]>>,
    arrived: VecDeque<u32>,
    health: Health,
}

impl Tunnels {
    pub fn new(health: Health) -> Self {
        Self { all: FxHashMap::default(), packets: Slab::new(), arrived: VecDeque::new(), health }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has(&self, peer: PeerId) -> bool {
        [true, false].iter().any(|&is_ours| self.all.contains_key(&(peer, is_ours)))
    }

    pub fn socket(&self, peer: PeerId) -> Option<&WatchedSocket> {
        [true, false].iter().find_map(|&is_ours| self.all.get(&(peer, is_ours))).map(|it| &it.socket)
    }

    pub fn add(&mut self, id: TunnelId, mut socket: WatchedSocket) -> io::Result<()> {
        self.close(id);
        socket.watch(Source::Tunnel(id.0, id.1), READ)?;
        self.all.insert(
            id,
            Tunnel { socket, unsent: Vec::new(), partial: Vec::new(), liveness: Liveness::default() },
        );
        Ok(())
    }

    /// False if there was none.
    pub fn close(&mut self, id: TunnelId) -> bool {
        self.all.remove(&id).map(|tunnel| tunnel.socket.close()).is_some()
    }

    pub fn close_all(&mut self) {
        self.all.drain().for_each(|(_, tunnel)| tunnel.socket.close());
    }

    /// False if there is no room yet. A socket that has failed loses the packet, and says so when it is read.
    pub fn send(&mut self, peer: PeerId, header: &[u8], body: &[u8]) -> bool {
        let is_ours = self.all.contains_key(&(peer, true));
        let Some(tunnel) = self.all.get_mut(&(peer, is_ours)) else { return true };
        if !tunnel.unsent.is_empty() {
            return false;
        }
        let parts = [&((header.len() + body.len()) as u16).to_le_bytes(), header, body];
        let sent =
            tunnel.socket.send_vectored_with_flags(&parts.map(IoSlice::new), libc::MSG_NOSIGNAL).unwrap_or(0);
        if sent < 2 + header.len() + body.len() {
            tunnel.unsent = parts.concat().split_off(sent);
            _ = tunnel.socket.watch(Source::Tunnel(peer, is_ours), READ | WRITE);
        }
        true
    }

    /// Takes the poller's news of a socket. After an error it must be closed.
    pub fn wake(&mut self, id: TunnelId) -> io::Result<()> {
        let Some(Tunnel { socket, unsent, partial, .. }) = self.all.get_mut(&id) else { return Ok(()) };
        if !unsent.is_empty() {
            unsent.drain(..socket.send_with_flags(unsent, libc::MSG_NOSIGNAL).unwrap_or(0));
            socket.watch(Source::Tunnel(id.0, id.1), if unsent.is_empty() { READ } else { READ | WRITE })?;
        }
        if self.packets.len() >= MAX_PACKETS {
            return Ok(());
        }
        let before = partial.len();
        partial.resize(before + READ_LEN, 0);
        let read = (&**socket).read(&mut partial[before..]);
        partial.truncate(before + read.as_ref().map_or(0, |&len| len));
        let mut rest = &partial[..];
        while let Some((len, after)) = rest.split_first_chunk()
            && let Some((packet, after)) = after.split_at_checked(u16::from_le_bytes(*len).into())
        {
            self.arrived.push_back(self.packets.insert(packet.into()) as u32);
            rest = after;
        }
        partial.drain(..partial.len() - rest.len());
        match read {
            Ok(0) => Err(hung_up()),
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Those whose hosts have stopped answering. Each is pinged all the time, so it always has data outstanding.
    pub fn find_silent(&mut self, now: Duration) -> Vec<TunnelId> {
        let silent = self.all.iter_mut().filter_map(|(&id, it)| {
            self.health.is_silent(&mut it.liveness, &it.socket, true, now).then_some(id)
        });
        silent.collect()
    }

    /// The number and the length of a packet, which must go to [`Self::recycle`].
    #[inline]
    pub fn next_packet(&mut self) -> Option<(u32, usize)> {
        self.arrived.pop_front().map(|number| (number, self.packet(number).len()))
    }

    pub fn packet(&self, number: u32) -> &[u8] {
        &self.packets[number as usize]
    }

    pub fn recycle(&mut self, number: u32) {
        self.packets.remove(number as usize);
    }
}
