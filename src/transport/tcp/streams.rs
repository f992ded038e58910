//! The peers whose messages go over TCP, and which of their sockets is read without asking epoll.

use std::io;
use std::ops::Range;
use std::time::Duration;

use super::health::Health;
use super::poller::WatchedSocket;
use super::socket::describe_loss;
use super::stream::{Arrival, DIRECT_MIN, Pool, Stream};
use crate::config::Settings;
use crate::memory::{Slot, copy_small};
use crate::per_peer::PerPeer;
use crate::stats::Stats;
use crate::transport::traits::{HEADER_LEN, PeerId, Short, Signal, Signals};

const MAX_SEND_BUFFERS: usize = 15;
/// After this many reads in a row from one socket, it is *hot*: polls read it directly. It leaves the epoll set,
/// which spares each arriving packet a wake-up.
const HOT_STREAK: u32 = 16;
/// How many times a round may go back to a socket that had more than one read could take.
const REREADS: u32 = 16;
/// At one time. A larger job takes turns.
const MAX_HEALTH_CHECKS: usize = 1024;
const MAX_SHORT_FRAME: usize = 256;

struct Entry {
    stream: Stream,
    is_signalled: bool,
    awaits_room: bool,
}

impl Entry {
    #[inline]
    fn signal(&mut self, peer: PeerId, signals: &mut Signals) {
        if !std::mem::replace(&mut self.is_signalled, true) {
            signals.push_back(Signal::Readable(peer));
        }
    }
}

pub struct Streams {
    /// A peer that is lost has none, although it has yet to be released.
    entries: PerPeer<Option<Box<Entry>>>,
    pool: Pool,
    inbox: Slot,
    inbox_len: usize,
    short_frame: [u8; MAX_SHORT_FRAME],
    health: Health,
    last_checked: u32,

    /// The socket that was read last, and how many times in a row.
    streak: Option<(PeerId, u32)>,
    hot: Option<PeerId>,
    rereads: u32,
    awaiting_room: usize,
    socket_stalls: u64,
    buffer_stalls: u64,
}

#[inline(always)]
fn find(entries: &mut PerPeer<Option<Box<Entry>>>, peer: PeerId) -> Option<&mut Entry> {
    entries.get_mut(peer)?.as_deref_mut()
}

impl Streams {
    pub fn new(settings: &Settings, health: Health) -> io::Result<Self> {
        let mut pool = Pool::new(settings.send_buffers.min(MAX_SEND_BUFFERS) + 1, settings.hugepage)?;
        let inbox = pool.take().expect("one more than was asked for");
        Ok(Self {
            entries: PerPeer::default(),
            pool,
            inbox,
            inbox_len: 0,
            short_frame: [0; _],
            health,
            last_checked: 0,
            streak: None,
            hot: None,
            rereads: 0,
            awaiting_room: 0,
            socket_stalls: 0,
            buffer_stalls: 0,
        })
    }

    /// The socket must be watched for arrivals already.
    pub fn add(&mut self, peer: PeerId, socket: WatchedSocket) {
        let entry = Entry { stream: Stream::new(socket), is_signalled: false, awaits_room: false };
        self.entries.set(peer, Some(Box::new(entry)));
    }

    pub fn socket(&self, peer: PeerId) -> Option<&WatchedSocket> {
        Some(self.entries.get(peer)?.as_ref()?.stream.socket())
    }

    pub fn release(&mut self, peer: PeerId) {
        let Some(entry) = self.entries.take(peer) else { return };
        self.awaiting_room -= usize::from(entry.awaits_room);
        self.hot.take_if(|hot| *hot == peer);
        entry.stream.close(&mut self.pool);
    }

    pub fn close_all(&mut self) {
        self.entries.peers().for_each(|peer| self.release(peer));
    }

    #[cold]
    fn lose(&mut self, peer: PeerId, error: &io::Error, signals: &mut Signals) {
        self.release(peer);
        signals.push_back(Signal::Lost(peer, describe_loss(error)));
    }

    /// Puts the hot socket back in the epoll set.
    pub fn cool(&mut self, signals: &mut Signals) {
        self.streak = None;
        if let Some(peer) = self.hot.take() {
            self.update_interest(peer, signals);
        }
    }

    #[inline]
    pub fn has_hot_socket(&self) -> bool {
        self.hot.is_some()
    }

    #[inline]
    pub fn awaits_room(&self) -> bool {
        self.awaiting_room > 0
    }

    #[inline]
    pub fn poll(&mut self, signals: &mut Signals) {
        self.rereads = 0;
        if let Some(peer) = self.hot
            && let Some(entry) = find(&mut self.entries, peer)
        {
            entry.signal(peer, signals);
        }
    }

    /// Takes the poller's news of a socket.
    pub fn wake(&mut self, peer: PeerId, is_readable: bool, is_writable: bool, signals: &mut Signals) {
        let Some(entry) = find(&mut self.entries, peer) else { return };
        if is_readable {
            entry.signal(peer, signals);
        }
        if is_writable {
            entry.stream.unblock();
            self.update_interest(peer, signals);
        }
    }

    fn update_interest(&mut self, peer: PeerId, signals: &mut Signals) {
        let Some(entry) = find(&mut self.entries, peer) else { return };
        self.awaiting_room -= usize::from(entry.awaits_room);
        entry.awaits_room = entry.stream.is_blocked();
        self.awaiting_room += usize::from(entry.awaits_room);
        if let Err(error) = entry.stream.watch(peer, self.hot == Some(peer)) {
            self.lose(peer, &error, signals);
        }
    }

    #[inline(always)]
    pub fn read(&mut self, peer: PeerId, direct: &mut [u8], expected: usize, signals: &mut Signals) -> usize {
        let Some(entry) = find(&mut self.entries, peer) else { return 0 };
        entry.is_signalled = false;
        match entry.stream.read(direct, self.pool.bytes_mut(self.inbox), expected) {
            Ok(Arrival { direct_len: 0, inbox_len: 0, .. }) => 0,
            Ok(Arrival { direct_len, inbox_len, is_partial }) => {
                self.inbox_len = inbox_len;
                if is_partial && self.rereads < REREADS {
                    self.rereads += 1;
                    entry.signal(peer, signals);
                }
                if self.hot != Some(peer) {
                    self.lengthen_streak(peer, signals);
                }
                direct_len
            }
            Err(error) => {
                self.lose(peer, &error, signals);
                0
            }
        }
    }

    fn lengthen_streak(&mut self, peer: PeerId, signals: &mut Signals) {
        let length = self.streak.filter(|&(last, _)| last == peer).map_or(1, |(_, length)| length + 1);
        self.streak = Some((peer, length));
        let hot = (length >= HOT_STREAK).then_some(peer);
        if let Some(changed) = std::mem::replace(&mut self.hot, hot).or(hot) {
            self.update_interest(changed, signals);
        }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &[u8] {
        &self.pool.bytes(self.inbox)[..self.inbox_len]
    }

    #[inline]
    pub fn clear_inbox(&mut self) {
        self.inbox_len = 0;
    }

    /// Runs one write, and attends to a socket that it has found full or failed.
    #[inline(always)]
    fn writing<R>(
        &mut self,
        peer: PeerId,
        signals: &mut Signals,
        write: impl FnOnce(&mut Stream, &mut Pool) -> R,
    ) -> Option<R> {
        let stream = &mut find(&mut self.entries, peer)?.stream;
        let result = write(stream, &mut self.pool);
        if stream.needs_attention() {
            self.attend(peer, signals);
        }
        Some(result)
    }

    #[cold]
    fn attend(&mut self, peer: PeerId, signals: &mut Signals) {
        let Some(entry) = find(&mut self.entries, peer) else { return };
        if !entry.stream.is_blocked() {
            // The read reports the failure, after whatever has arrived. Not every error wakes epoll.
            entry.signal(peer, signals);
        } else if !entry.awaits_room {
            self.socket_stalls += 1;
            self.update_interest(peer, signals);
        }
    }

    #[inline(always)]
    pub fn send_short(
        &mut self,
        peer: PeerId,
        header: &[u8; HEADER_LEN],
        body: &[u8],
        signals: &mut Signals,
    ) -> Short {
        let stream = find(&mut self.entries, peer).map(|entry| &mut entry.stream).filter(|it| it.is_idle());
        let Some((stream, frame)) = stream.zip(self.short_frame.get_mut(..HEADER_LEN + body.len())) else {
            return Short::Refused;
        };
        frame[..HEADER_LEN].copy_from_slice(header);
        copy_small(&mut frame[HEADER_LEN..], body);
        if stream.send_short(frame) {
            return Short::Sent;
        }
        self.attend(peer, signals);
        Short::Appended
    }

    #[inline(always)]
    pub fn append(
        &mut self,
        peer: PeerId,
        least: usize,
        most: usize,
        signals: &mut Signals,
    ) -> Option<&mut [u8]> {
        let (slot, range) = match find(&mut self.entries, peer)?.stream.extend(least, most) {
            Some(room) => room,
            None => self.restage(peer, least, most, signals)?,
        };
        Some(&mut self.pool.bytes_mut(slot)[range])
    }

    #[inline(never)]
    fn restage(
        &mut self,
        peer: PeerId,
        least: usize,
        most: usize,
        signals: &mut Signals,
    ) -> Option<(Slot, Range<usize>)> {
        let had_buffer = self.writing(peer, signals, Stream::stage)?;
        self.buffer_stalls += u64::from(!had_buffer);
        find(&mut self.entries, peer)?.stream.extend(least, most)
    }

    pub fn write(&mut self, peer: PeerId, bytes: &[u8], signals: &mut Signals) -> Option<usize> {
        let write = |stream: &mut Stream, pool: &mut Pool| stream.write(pool, bytes);
        (bytes.len() >= DIRECT_MIN).then(|| self.writing(peer, signals, write).unwrap_or(0))
    }

    pub fn cork(&mut self, peer: PeerId) {
        if let Some(entry) = find(&mut self.entries, peer) {
            entry.stream.cork();
        }
    }

    pub fn flush(&mut self, peer: PeerId, signals: &mut Signals) -> bool {
        self.writing(peer, signals, Stream::flush) == Some(true)
    }

    /// Nothing more leaves a stream that is lost.
    pub fn output(&self, peer: PeerId) -> Range<u64> {
        self.entries[peer].as_ref().map_or(0..u64::MAX, |entry| entry.stream.output())
    }

    pub fn check_health(&mut self, now: Duration, signals: &mut Signals) {
        for _ in 0..self.entries.len().min(MAX_HEALTH_CHECKS) {
            self.last_checked = (self.last_checked + 1) % self.entries.len() as u32;
            let peer = PeerId(self.last_checked);
            if find(&mut self.entries, peer).is_some_and(|entry| entry.stream.is_silent(&self.health, now)) {
                self.lose(peer, &io::ErrorKind::TimedOut.into(), signals);
            }
        }
    }

    pub fn huge_bytes(&self) -> usize {
        self.pool.huge_bytes()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.credit_stalls += self.socket_stalls;
        stats.buffer_stalls += self.buffer_stalls;
        stats.huge_page_bytes += self.huge_bytes() as u64;
    }
}
