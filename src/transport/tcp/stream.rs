//! Reading and writing one open TCP connection, through buffers that all of them share.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::ops::Range;
use std::time::Duration;

use super::health::{Health, Liveness};
use super::poller::{NOTHING, READ, Source, WRITE, WatchedSocket};
use super::socket::{hung_up, is_transient};
use crate::memory::{BufferPool, Slot};
use crate::per_peer::PeerId;

/// Just under two of the kernel's largest packets. All 16 fit one huge page.
const BUFFER_LEN: usize = 124 << 10;

/// From this size, a copy costs more than a system call of its own.
pub const DIRECT_MIN: usize = 16 << 10;
/// What to read when nothing is known: many small messages, but little of a large one.
const BLIND_READ: usize = 8 << 10;
/// What to read behind a large payload: the next header, and little else.
const TAIL_READ: usize = 256;

pub type Pool = BufferPool<BUFFER_LEN>;

/// What one read has brought.
#[derive(Default)]
pub struct Arrival {
    pub direct_len: usize,
    pub inbox_len: usize,
    /// Whether the socket may hold more.
    pub is_partial: bool,
}

pub struct Stream {
    socket: WatchedSocket,
    /// A shared buffer, held only until the next flush, and how much is in it.
    staged: Option<(Slot, usize)>,
    /// What a full socket left over. On the heap, so that a peer that does not read holds no shared buffer.
    unsent: Vec<u8>,
    /// How many bytes the kernel has taken, and how many it had at the last look at the connection's health.
    sent: u64,
    sent_when_checked: u64,
    /// Set when the socket is full, until the poller finds room.
    is_blocked: bool,
    /// Set while more is to come. A flush clears it.
    expects_more: bool,
    /// Whether the kernel holds back a part-filled packet. `MSG_MORE` would last only until the next ACK.
    is_corked: bool,
    /// The first error. Writes are dropped from then on, and reads report it when they run dry.
    error: Option<io::Error>,
    liveness: Liveness,
}

impl Stream {
    pub fn new(socket: WatchedSocket) -> Self {
        Self {
            socket,
            staged: None,
            unsent: Vec::new(),
            sent: 0,
            sent_when_checked: 0,
            is_blocked: false,
            expects_more: false,
            is_corked: false,
            error: None,
            liveness: Liveness::default(),
        }
    }

    pub fn socket(&self) -> &WatchedSocket {
        &self.socket
    }

    #[inline(always)]
    pub fn read(&mut self, direct: &mut [u8], inbox: &mut [u8], expected: usize) -> io::Result<Arrival> {
        let mut socket = &*self.socket;
        let (direct_room, inbox_room, result) = if direct.len() < BLIND_READ {
            let room = (expected + BLIND_READ).min(BUFFER_LEN);
            (0, room, socket.read(&mut inbox[..room]))
        } else {
            let room = direct.len();
            (
                room,
                TAIL_READ,
                socket.read_vectored(&mut [direct, &mut inbox[..TAIL_READ]].map(IoSliceMut::new)),
            )
        };
        match result {
            Ok(0) => Err(self.error.take().unwrap_or_else(hung_up)),
            Ok(len) => {
                let inbox_len = len.saturating_sub(direct_room);
                Ok(Arrival { direct_len: len - inbox_len, inbox_len, is_partial: inbox_len == inbox_room })
            }
            Err(error) if is_transient(&error) => self.error.take().map_or(Ok(Arrival::default()), Err),
            Err(error) => Err(error),
        }
    }

    /// Whether the next byte would go straight to the kernel, and leave at once.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.has_own_bytes() && !self.needs_attention() && !self.is_corked
    }

    /// Whether the socket is full or has failed.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.is_blocked || self.error.is_some()
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    #[inline]
    fn has_own_bytes(&self) -> bool {
        self.staged.is_some() || !self.unsent.is_empty()
    }

    /// For an idle stream. False if some of the bytes are kept for a flush.
    #[inline(always)]
    pub fn send_short(&mut self, bytes: &[u8]) -> bool {
        match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Ok(len) if len == bytes.len() => self.sent += len as u64,
            result => {
                let len = self.account(result, bytes.len());
                self.unsent = bytes[len..].to_vec();
            }
        }
        self.unsent.is_empty()
    }

    /// Claims more of the staged buffer, if it has that much: its slot, and the range in it.
    #[inline(always)]
    pub fn extend(&mut self, least: usize, most: usize) -> Option<(Slot, Range<usize>)> {
        let (slot, len) = self.staged.as_mut()?;
        let start = *len;
        if start > BUFFER_LEN || least > BUFFER_LEN - start {
            return None;
        }
        *len += most.min(BUFFER_LEN - start);
        Some((*slot, start..*len))
    }

    /// Sends what is staged, and takes an empty buffer unless the socket is full. False if the pool had none.
    pub fn stage(&mut self, pool: &mut Pool) -> bool {
        if self.has_own_bytes() {
            self.send(pool, &[], true);
        }
        if !self.unsent.is_empty() || self.needs_attention() {
            return true;
        }
        self.staged = pool.take().map(|slot| (slot, 0));
        self.staged.is_some()
    }

    /// Returns how many of the bytes went.
    pub fn write(&mut self, pool: &mut Pool, bytes: &[u8]) -> usize {
        self.send(pool, bytes, self.expects_more)
    }

    pub fn cork(&mut self) {
        self.expects_more = true;
    }

    pub fn flush(&mut self, pool: &mut Pool) -> bool {
        if self.has_own_bytes() {
            self.send(pool, &[], false);
        }
        self.expects_more = false;
        if self.is_corked {
            self.is_corked = self.socket.set_tcp_cork(false).is_err();
        }
        !self.has_own_bytes()
    }

    /// Writes the stream's own bytes and then `more`, in one call. Returns how much of `more` went.
    fn send(&mut self, pool: &mut Pool, more: &[u8], expects_more: bool) -> usize {
        if self.needs_attention() {
            return 0;
        }
        // Nothing is staged while anything is unsent.
        let (staged, unsent) = (self.staged.take(), std::mem::take(&mut self.unsent));
        let own = staged.map_or(unsent.as_slice(), |(slot, len)| &pool.bytes(slot)[..len]);
        if expects_more && !self.is_corked {
            self.is_corked = self.socket.set_tcp_cork(true).is_ok();
        }
        let result = match more {
            [] => self.socket.send_with_flags(own, libc::MSG_NOSIGNAL),
            _ => self.socket.send_vectored_with_flags(&[own, more].map(IoSlice::new), libc::MSG_NOSIGNAL),
        };
        let sent = self.account(result, own.len() + more.len());
        let more_sent = sent.saturating_sub(own.len());
        self.unsent = own[sent - more_sent..].to_vec();
        if let Some((slot, _)) = staged {
            pool.give_back(slot);
        }
        more_sent
    }

    /// Returns how many of `wanted` bytes the kernel took.
    fn account(&mut self, result: io::Result<usize>, wanted: usize) -> usize {
        let sent = result.unwrap_or_else(|error| {
            self.error = Some(error).filter(|error| !is_transient(error));
            0
        });
        self.sent += sent as u64;
        self.is_blocked = sent < wanted && self.error.is_none();
        sent
    }

    pub fn unblock(&mut self) {
        self.is_blocked = false;
    }

    pub fn output(&self) -> Range<u64> {
        self.sent..self.sent + (self.unsent.len() + self.staged.map_or(0, |(_, len)| len)) as u64
    }

    /// Has the poller watch for room if the socket is full, and for arrivals unless every poll reads it anyway.
    pub fn watch(&mut self, peer: PeerId, is_hot: bool) -> io::Result<()> {
        let interest = if is_hot { NOTHING } else { READ };
        self.socket.watch(Source::Peer(peer), if self.is_blocked { interest | WRITE } else { interest })
    }

    pub fn is_silent(&mut self, health: &Health, now: Duration) -> bool {
        let has_written = std::mem::replace(&mut self.sent_when_checked, self.sent) != self.sent;
        health.is_silent(&mut self.liveness, &self.socket, has_written || self.is_blocked, now)
    }

    pub fn close(self, pool: &mut Pool) {
        if let Some((slot, _)) = self.staged {
            pool.give_back(slot);
        }
        self.socket.close();
    }
}
