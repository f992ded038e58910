//! Reading and writing open TCP connections, through buffers that all of them share.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::ops::Range;

use socket2::Socket;

use crate::config::Settings;
use crate::memory::{BufferPool, Slot};
use crate::transport::handshake::{hung_up, is_transient};

/// Just under two of the kernel's largest packets. All 16 fit one huge page.
const BUFFER_LEN: usize = 124 << 10;
const MAX_SEND_BUFFERS: usize = 15;

/// From this size, a copy costs more than a system call of its own.
const DIRECT_MIN: usize = 16 << 10;
/// What to read when nothing is known: many small messages, but little of a large one.
const BLIND_READ: usize = 8 << 10;
/// What to read behind a large payload: the next header, and little else.
const TAIL_READ: usize = 256;

/// One connection's output that the kernel has not taken yet.
#[derive(Default)]
pub struct Stream {
    /// A shared buffer, held only until the next flush, and how much is in it.
    staged: Option<(Slot, usize)>,
    /// What a full socket left over. On the heap, so that a peer that does not read holds no shared buffer.
    unsent: Vec<u8>,
    /// Set when the socket is full. Its owner clears it when there is room again.
    pub is_blocked: bool,
    /// Set by its owner while more is to come. A flush clears it.
    pub expects_more: bool,
    /// Whether the kernel holds back a part-filled packet. `MSG_MORE` would last only until the next ACK.
    is_corked: bool,
    /// Set by a write; its owner clears it when it checks the connection's health.
    pub has_written: bool,
    /// How many bytes the kernel has taken.
    sent: u64,
    /// The first error. Writes are dropped from then on, and reads report it when they run dry.
    error: Option<io::Error>,
}

pub struct Streams {
    pub pool: BufferPool<BUFFER_LEN>,
    inbox: Slot,
    inbox_len: usize,
    pub socket_stalls: u64,
    pub buffer_stalls: u64,
}

impl Streams {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let mut pool = BufferPool::new(settings.send_buffers.min(MAX_SEND_BUFFERS) + 1, settings.hugepage)?;
        let inbox = pool.take().expect("one more than was asked for");
        Ok(Self { pool, inbox, inbox_len: 0, socket_stalls: 0, buffer_stalls: 0 })
    }

    pub fn huge_bytes(&self) -> usize {
        self.pool.huge_bytes()
    }

    #[inline]
    pub fn is_inbox_empty(&self) -> bool {
        self.inbox_len == 0
    }

    #[inline(always)]
    pub fn inbox(&self) -> &[u8] {
        &self.pool.bytes(self.inbox)[..self.inbox_len]
    }

    #[inline]
    pub fn clear_inbox(&mut self) {
        self.inbox_len = 0;
    }

    /// Returns how many bytes went into `direct`, and whether the socket may hold more.
    #[inline]
    pub fn read(
        &mut self,
        stream: &mut Stream,
        mut socket: &Socket,
        direct: &mut [u8],
        expected: usize,
    ) -> io::Result<(usize, bool)> {
        let inbox = self.pool.bytes_mut(self.inbox);
        let (direct_len, inbox_len, result) = if direct.len() < BLIND_READ {
            let len = (expected + BLIND_READ).min(BUFFER_LEN);
            (0, len, socket.read(&mut inbox[..len]))
        } else {
            let len = direct.len();
            (
                len,
                TAIL_READ,
                socket.read_vectored(&mut [direct, &mut inbox[..TAIL_READ]].map(IoSliceMut::new)),
            )
        };
        match result {
            Ok(0) => Err(stream.error.take().unwrap_or_else(hung_up)),
            Ok(len) => {
                self.inbox_len = len.saturating_sub(direct_len);
                Ok((len.min(direct_len), self.inbox_len == inbox_len))
            }
            Err(error) if is_transient(&error) => stream.error.take().map_or(Ok((0, false)), Err),
            Err(error) => Err(error),
        }
    }

    /// Sends what is staged, and gives the stream an empty buffer unless its socket is full.
    #[inline]
    pub fn stage(&mut self, stream: &mut Stream, socket: &Socket) {
        if stream.staged.is_some() || !stream.unsent.is_empty() {
            self.send(stream, socket, &[], true);
        }
        if stream.unsent.is_empty() && !stream.is_blocked && stream.error.is_none() {
            stream.staged = self.pool.take().map(|slot| (slot, 0));
            self.buffer_stalls += u64::from(stream.staged.is_none());
        }
    }

    pub fn write(&mut self, stream: &mut Stream, socket: &Socket, bytes: &[u8]) -> Option<usize> {
        (bytes.len() >= DIRECT_MIN).then(|| self.send(stream, socket, bytes, stream.expects_more))
    }

    #[inline]
    pub fn flush(&mut self, stream: &mut Stream, socket: &Socket) -> bool {
        if stream.staged.is_some() || !stream.unsent.is_empty() {
            self.send(stream, socket, &[], false);
        }
        stream.expects_more = false;
        if stream.is_corked {
            stream.is_corked = socket.set_tcp_cork(false).is_err();
        }
        stream.unsent.is_empty()
    }

    /// Writes the stream's own bytes and then `more`, in one call. Returns how much of `more` went.
    fn send(&mut self, stream: &mut Stream, socket: &Socket, more: &[u8], expects_more: bool) -> usize {
        if stream.is_blocked || stream.error.is_some() {
            return 0;
        }
        // Nothing is staged while anything is unsent.
        let staged = stream.staged.take();
        let own = staged.map_or(stream.unsent.as_slice(), |(slot, len)| &self.pool.bytes(slot)[..len]);
        if expects_more && !stream.is_corked {
            stream.is_corked = socket.set_tcp_cork(true).is_ok();
        }
        let result = match more {
            [] => socket.send_with_flags(own, libc::MSG_NOSIGNAL),
            _ => socket.send_vectored_with_flags(&[own, more].map(IoSlice::new), libc::MSG_NOSIGNAL),
        };
        let sent = result.unwrap_or_else(|error| {
            stream.error = Some(error).filter(|error| !is_transient(error));
            0
        });
        stream.sent += sent as u64;
        stream.has_written = true;
        stream.is_blocked = sent < own.len() + more.len() && stream.error.is_none();
        self.socket_stalls += u64::from(stream.is_blocked);
        let more_sent = sent.saturating_sub(own.len());
        stream.unsent = own[sent - more_sent..].to_vec();
        if let Some((slot, _)) = staged {
            self.pool.give_back(slot);
        }
        more_sent
    }

    pub fn discard(&mut self, stream: &mut Stream) {
        if let Some((slot, _)) = stream.staged.take() {
            self.pool.give_back(slot);
        }
    }
}

impl Stream {
    /// Claims more of the staged buffer, if it has that much: the slot, and the start and length.
    #[inline(always)]
    pub fn extend(&mut self, least: usize, most: usize) -> Option<(Slot, usize, usize)> {
        let (slot, len) = self.staged.as_mut()?;
        let start = *len;
        if start > BUFFER_LEN || least > BUFFER_LEN - start {
            return None;
        }
        let added = most.min(BUFFER_LEN - start);
        *len += added;
        Some((*slot, start, added))
    }

    pub fn output(&self) -> Range<u64> {
        self.sent..self.sent + (self.unsent.len() + self.staged.map_or(0, |(_, len)| len)) as u64
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }
}
