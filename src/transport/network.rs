//! The real transport. Every connection begins on a socket, and then stays there or moves to verbs.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::door::Door;
use super::handshake::{FINALIZED, expect_silence};
use super::poller::{NOTHING, Poller, READ, Source, WRITE, Wire};
use super::setup::Setup;
use super::tcp::health::{Health, Watch};
use super::tcp::routes::Routes;
use super::tcp::{Stream, Streams};
use super::verbs::Verbs;
use super::{Answer, Caller, Knock, PeerId, Remote, Signal, Transport, Window, clock};
use crate::card::Card;
use crate::config::Settings;
use crate::memory::{Buffer, Lease, Refusal, locked_memory_limit};
use crate::report::Notices;
use crate::stats::Stats;

/// After this many reads in a row from one socket, polls read it directly instead of asking epoll first.
const HOT_STREAK: u32 = 16;
/// How many times a round may go back to a socket that had more than one read could take.
const REREADS: u32 = 16;
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Network {
    pub(super) links: Vec<Option<Link>>,
    pub(super) door: Door,
    pub(super) poller: Poller,
    pub(super) streams: Streams,
    /// Or why there is none.
    pub(super) verbs: Result<Box<Verbs>, String>,
    pub(super) signals: VecDeque<Signal>,
    pub(super) settings: Settings,
    pub(super) card: Card,
    pub(super) routes: Routes,
    pub(super) health: Health,
    pub notices: Notices,
    /// The links that are still being set up.
    pub(super) setups: Vec<PeerId>,
    pub(super) pace: Pace,
}

/// What decides how often a poll asks the kernel.
#[derive(Default)]
pub(super) struct Pace {
    pub tcp_links: u64,
    pub verbs_links: u64,
    pub tcp_opened: u64,
    pub verbs_opened: u64,
    blocked_links: usize,
    /// The socket that was read last, and how many times in a row.
    streak: Option<(PeerId, u32)>,
    hot: Option<PeerId>,
    rereads: u32,
    polls_since_check: u32,
    last_tick: Duration,
    next_health_check: Duration,
}

pub(super) struct Link {
    /// Under verbs it stays open and silent: its end is how a peer's death shows at once.
    pub wire: Wire,
    pub phase: Phase,
    is_signalled: bool,
    awaits_room: bool,
    watch: Watch,
}

#[repr(u8)] // A plain tag is quicker to test than one folded into a field.
pub(super) enum Phase {
    Setup(Box<Setup>),
    Tcp(Stream),
    Verbs,
    /// A TCP link that waits to be released.
    Lost,
}

impl Link {
    pub fn new(wire: Wire, setup: Setup) -> Self {
        Self {
            wire,
            phase: Phase::Setup(Box::new(setup)),
            is_signalled: false,
            awaits_room: false,
            watch: Watch::default(),
        }
    }

    #[inline]
    fn signal(&mut self, peer: PeerId, signals: &mut VecDeque<Signal>) {
        if !std::mem::replace(&mut self.is_signalled, true) {
            signals.push_back(Signal::Readable(peer));
        }
    }
}

#[inline(always)]
pub(super) fn find(links: &mut [Option<Link>], peer: PeerId) -> Option<&mut Link> {
    links.get_mut(peer.index())?.as_mut()
}

impl Network {
    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.settings.link_timeout.into())
    }

    /// Ends every connection for good, trusting no bookkeeping and freeing no buffer.
    pub fn halt(&mut self) {
        self.verbs.iter_mut().for_each(|verbs| verbs.halt());
        self.links.clear();
        self.door.close();
    }

    /// Sleeps for this long at most, and less if a socket has news.
    pub fn nap(&mut self, length: Duration) {
        let hot = self.pace.hot.and_then(|peer| find(&mut self.links, peer));
        self.poller.wait(hot.map(|link| &link.wire), length);
        self.pace.polls_since_check = u32::MAX - 1;
    }

    fn check_sockets(&mut self) {
        self.pace.polls_since_check = 0;
        for index in 0..self.poller.check() {
            match self.poller.event(index) {
                (Source::Listener, ..) => self.door.accept(&self.poller, &mut self.signals),
                (Source::Visitor(knock), ..) => self.door.listen_to(knock, &self.poller, &mut self.signals),
                (Source::Device, ..) => {
                    self.verbs.iter_mut().for_each(|verbs| verbs.handle_alarms(&mut self.signals))
                }
                (Source::Link(peer), is_readable, is_writable) => {
                    self.link_is_ready(peer, is_readable, is_writable)
                }
            }
        }
    }

    fn link_is_ready(&mut self, peer: PeerId, is_readable: bool, is_writable: bool) {
        let Some(link) = find(&mut self.links, peer) else { return };
        match (&mut link.phase, &mut self.verbs) {
            (Phase::Setup(_), _) => self.advance_setup(peer),
            (Phase::Tcp(stream), _) => {
                stream.is_blocked &= !is_writable;
                if is_readable {
                    link.signal(peer, &mut self.signals);
                }
                if is_writable {
                    self.update_interest(peer);
                }
            }
            (Phase::Verbs, Ok(verbs)) => {
                if let Err(error) = expect_silence(&link.wire.socket) {
                    self.poller.ignore(&mut link.wire);
                    verbs.hang_up(peer, describe_loss(&error), &mut self.signals);
                }
            }
            _ => {}
        }
    }

    /// Has epoll watch a TCP link for what it needs now. The hot link needs nothing: every poll reads it, and
    /// leaving the set spares each arriving packet a wake-up.
    fn update_interest(&mut self, peer: PeerId) {
        let Some(Link { wire, phase: Phase::Tcp(stream), awaits_room, .. }) = find(&mut self.links, peer)
        else {
            return;
        };
        self.pace.blocked_links =
            self.pace.blocked_links + usize::from(stream.is_blocked) - usize::from(*awaits_room);
        *awaits_room = stream.is_blocked;
        let interest = if self.pace.hot == Some(peer) { NOTHING } else { READ };
        let interest = if stream.is_blocked { interest | WRITE } else { interest };
        if let Err(error) = self.poller.watch(wire, Source::Link(peer), interest) {
            self.lose_stream(peer, format!("epoll_ctl failed: {error}"));
        }
    }

    #[inline]
    fn note_read(&mut self, peer: PeerId) {
        if self.pace.hot == Some(peer) {
            return;
        }
        let length = self.pace.streak.filter(|&(last, _)| last == peer).map_or(1, |(_, length)| length + 1);
        self.pace.streak = Some((peer, length));
        let hot = (length >= HOT_STREAK).then_some(peer);
        let changed = std::mem::replace(&mut self.pace.hot, hot).or(hot);
        changed.into_iter().for_each(|peer| self.update_interest(peer));
    }

    /// Stops using a TCP link. Its socket stays open until the release.
    fn retire_stream(&mut self, peer: PeerId) {
        let Some(link) = find(&mut self.links, peer) else { return };
        if let Phase::Tcp(stream) = &mut link.phase {
            self.streams.discard(stream);
            self.poller.ignore(&mut link.wire);
            self.pace.blocked_links -= usize::from(link.awaits_room);
            self.pace.hot.take_if(|hot| *hot == peer);
            link.phase = Phase::Lost;
        }
    }

    fn lose_stream(&mut self, peer: PeerId, cause: String) {
        self.retire_stream(peer);
        self.signals.push_back(Signal::Lost(peer, cause.into()));
    }

    /// Runs one write on a TCP link, and has epoll say when there is room again if it found none.
    #[inline(always)]
    fn with_stream<R>(
        &mut self,
        peer: PeerId,
        act: impl FnOnce(&mut Streams, &mut Stream, &Wire) -> R,
    ) -> Option<R> {
        let Link { wire, phase: Phase::Tcp(stream), awaits_room, .. } = find(&mut self.links, peer)? else {
            return None;
        };
        let result = act(&mut self.streams, stream, wire);
        if stream.has_failed() {
            // The read reports it, after whatever has arrived. Not every error wakes epoll.
            find(&mut self.links, peer)?.signal(peer, &mut self.signals);
        } else if stream.is_blocked != *awaits_room {
            self.update_interest(peer);
        }
        Some(result)
    }

    #[inline(never)]
    fn restage(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        let (slot, start, len) = self.with_stream(peer, |streams, stream, wire| {
            streams.stage(stream, &wire.socket);
            stream.extend(least, most)
        })??;
        Some(&mut self.streams.pool.bytes_mut(slot)[start..][..len])
    }

    /// The verbs transport, if this link uses it.
    #[inline(always)]
    fn verbs_of(&mut self, peer: PeerId) -> Option<(&mut Verbs, &mut VecDeque<Signal>)> {
        let Phase::Verbs = find(&mut self.links, peer)?.phase else { return None };
        Some((self.verbs.as_mut().ok()?, &mut self.signals))
    }

    #[cold]
    fn tick(&mut self, now: Duration) {
        self.pace.last_tick = now;
        self.door.tick(now, &self.poller, &mut self.signals);
        self.check_dials(now);
        self.verbs.iter_mut().for_each(|verbs| verbs.tick(now, &mut self.signals));
        if now >= self.pace.next_health_check {
            self.pace.next_health_check = now + HEALTH_INTERVAL;
            self.check_health(now);
        }
    }

    fn check_health(&mut self, now: Duration) {
        for peer in (0..self.links.len() as u32).map(PeerId) {
            let Some(Link { wire, phase, watch, .. }) = find(&mut self.links, peer) else { continue };
            let has_written = match phase {
                Phase::Tcp(stream) => std::mem::take(&mut stream.has_written),
                Phase::Setup(_) => true,
                Phase::Verbs => false,
                Phase::Lost => continue,
            };
            if !self.health.is_silent(watch, &wire.socket, has_written, now) {
                continue;
            }
            let error = io::ErrorKind::TimedOut.into();
            match (phase, &mut self.verbs) {
                (Phase::Setup(_), _) => self.setback(peer, &error),
                (Phase::Verbs, Ok(verbs)) => {
                    *watch = Watch::default();
                    self.poller.ignore(wire);
                    verbs.hang_up(peer, describe_loss(&error), &mut self.signals);
                }
                _ => self.lose_stream(peer, describe_loss(&error)),
            }
        }
    }

    /// A buffer that cannot be registered is copied instead, which the user hears of if a limit is the cause.
    fn note_refusal(&mut self, refusal: &Refusal, len: usize) {
        let is_shortage =
            !matches!(refusal, Refusal::Device(error) if error.kind() != io::ErrorKind::OutOfMemory);
        log::debug!("copying {len} bytes that cannot be registered: {refusal:?}");
        if is_shortage && !self.notices.has_covered("locked memory") {
            let limit = locked_memory_limit().filter(|&limit| limit < self.settings.pin_limit);
            let text = limit.map(|limit| {
                format!(
                    "locked memory is limited to {} KiB, too little to pin {} KiB more",
                    limit >> 10,
                    len >> 10
                )
            });
            self.notices.once(
                "locked memory",
                text.map(|text| format!("{text}, so large messages are copied: raise ulimit -l")),
            );
        }
    }
}

pub(super) fn describe_loss(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => {
            format!("its host has stopped answering ({error}; see MPIR_CVAR_NEMESIS_FERRY_LINK_TIMEOUT)")
        }
        _ if error.raw_os_error() == Some(libc::EFAULT) => {
            format!("{error}: check the message's buffer and count")
        }
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
            format!("{error}; it has probably died")
        }
        _ => format!("the connection failed: {error}"),
    }
}

impl Transport for Network {
    fn dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        self.start_dial(peer, card, caller);
    }

    fn answer(&mut self, knock: Knock, answer: Answer) {
        let refusal = match answer {
            Answer::Admit(peer) => return self.admit(knock, peer),
            Answer::Later if !self.door.is_overdue(knock) => {
                return self.door.postpone(knock, Some(self.timeout()));
            }
            Answer::Later => "it does not know this process group",
            Answer::Refuse => FINALIZED,
        };
        self.door.dismiss(knock, Some(refusal.into()), &self.poller, &mut self.signals);
    }

    fn release(&mut self, peer: PeerId) {
        self.retire_stream(peer);
        self.verbs.iter_mut().for_each(|verbs| verbs.release(peer));
        self.signals.retain(|signal| signal.peer() != Some(peer));
        let Some(link) = self.links.get_mut(peer.index()).and_then(Option::take) else { return };
        match link.phase {
            Phase::Setup(_) => self.setups.retain(|&other| other != peer),
            Phase::Verbs => self.pace.verbs_links -= 1,
            Phase::Tcp(_) | Phase::Lost => self.pace.tcp_links -= 1,
        }
        self.poller.close(link.wire);
    }

    #[inline]
    fn poll(&mut self) {
        if let Ok(verbs) = &mut self.verbs {
            verbs.poll(&mut self.signals);
            if !verbs.probes.is_empty() {
                self.finish_probes();
            }
        }
        let pace = &mut self.pace;
        if let Some((peer, link)) = pace.hot.and_then(|peer| Some((peer, find(&mut self.links, peer)?))) {
            link.signal(peer, &mut self.signals);
        }
        // Where no traffic is expected through epoll, it is asked only now and then, and on every tick.
        let interval = match (pace.tcp_links, pace.hot) {
            _ if pace.blocked_links > 0 || !self.setups.is_empty() => 1,
            (0, _) => 256,
            (1, Some(_)) => 64,
            (_, Some(_)) => 8,
            (_, None) => 1,
        };
        (pace.polls_since_check, pace.rereads) = (pace.polls_since_check + 1, 0);
        let now = clock::coarse();
        if now != pace.last_tick {
            self.check_sockets();
            self.tick(now);
        } else if pace.polls_since_check >= interval {
            self.check_sockets();
        }
    }

    #[inline]
    fn next_signal(&mut self) -> Option<Signal> {
        self.signals.pop_front()
    }

    #[inline]
    fn read(&mut self, peer: PeerId, direct: &mut [u8], expected: usize) -> usize {
        if let Some((verbs, signals)) = self.verbs_of(peer) {
            verbs.read(peer, signals);
            return 0;
        }
        let Some(link) = find(&mut self.links, peer) else { return 0 };
        let Phase::Tcp(stream) = &mut link.phase else { return 0 };
        link.is_signalled = false;
        match self.streams.read(stream, &link.wire.socket, direct, expected) {
            Ok((0, _)) if self.streams.is_inbox_empty() => 0,
            Ok((len, has_more)) => {
                if has_more && self.pace.rereads < REREADS {
                    self.pace.rereads += 1;
                    link.signal(peer, &mut self.signals);
                }
                self.note_read(peer);
                len
            }
            Err(error) => {
                self.lose_stream(peer, describe_loss(&error));
                0
            }
        }
    }

    #[inline(always)]
    fn inbox(&self) -> &[u8] {
        match &self.verbs {
            Ok(verbs) if self.streams.is_inbox_empty() => verbs.inbox(),
            _ => self.streams.inbox(),
        }
    }

    #[inline]
    fn clear_inbox(&mut self) {
        self.streams.clear_inbox();
        self.verbs.iter_mut().for_each(|verbs| verbs.clear_inbox());
    }

    #[inline]
    fn eager_limit(&self, peer: PeerId) -> Option<usize> {
        match self.links.get(peer.index())?.as_ref()?.phase {
            Phase::Tcp(_) => Some(self.settings.tcp_eager_limit),
            Phase::Verbs => Some(self.settings.verbs_eager_limit),
            Phase::Setup(_) | Phase::Lost => None,
        }
    }

    #[inline(always)]
    fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        let Phase::Tcp(stream) = &mut find(&mut self.links, peer)?.phase else {
            let (verbs, signals) = self.verbs_of(peer)?;
            return verbs.append(peer, least, most, signals);
        };
        match stream.extend(least, most) {
            Some((slot, start, len)) => Some(&mut self.streams.pool.bytes_mut(slot)[start..][..len]),
            None => self.restage(peer, least, most),
        }
    }

    fn write(&mut self, peer: PeerId, bytes: &[u8]) -> Option<usize> {
        self.with_stream(peer, |streams, stream, wire| streams.write(stream, &wire.socket, bytes))?
    }

    fn cork(&mut self, peer: PeerId) {
        self.with_stream(peer, |_, stream, _| stream.expects_more = true);
    }

    #[inline(never)]
    fn flush(&mut self, peer: PeerId) -> bool {
        match self.verbs_of(peer) {
            Some((verbs, signals)) => verbs.flush(peer, signals),
            None => {
                self.with_stream(peer, |streams, stream, wire| streams.flush(stream, &wire.socket))
                    == Some(true)
            }
        }
    }

    fn output(&self, peer: PeerId) -> std::ops::Range<u64> {
        match (self.links.get(peer.index()), &self.verbs) {
            (Some(Some(Link { phase: Phase::Tcp(stream), .. })), _) => stream.output(),
            (Some(Some(Link { phase: Phase::Verbs, .. })), Ok(verbs)) => verbs.output(peer),
            // Nothing more leaves a link that is lost.
            _ => 0..u64::MAX,
        }
    }

    fn drain(&mut self, peer: PeerId) -> bool {
        match self.verbs_of(peer) {
            Some((verbs, signals)) => verbs.drain(peer, signals),
            None => self.flush(peer),
        }
    }

    fn expose(&mut self, peer: PeerId, buffer: &Buffer) -> Option<Window> {
        let window = self.verbs_of(peer)?.0.expose(buffer.address()?, buffer.len());
        window.inspect_err(|refusal| self.note_refusal(refusal, buffer.len())).ok()
    }

    fn conceal(&mut self, lease: Lease) {
        self.verbs.iter_mut().for_each(|verbs| verbs.conceal(lease));
    }

    fn write_remote(&mut self, peer: PeerId, data: &Buffer, to: Remote, id: u32, slot: u16) -> bool {
        let Some((verbs, signals)) = self.verbs_of(peer) else { return false };
        let started = verbs.write_remote(peer, data, to, id, slot).map(|()| verbs.flush(peer, signals));
        started.inspect_err(|refusal| self.note_refusal(refusal, data.len())).is_ok()
    }

    #[inline]
    fn ticks(&self) -> u64 {
        clock::ticks()
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.tcp_connections += self.pace.tcp_links;
        stats.verbs_connections += self.pace.verbs_links;
        stats.tcp_connections_total += self.pace.tcp_opened;
        stats.verbs_connections_total += self.pace.verbs_opened;
        stats.credit_stalls += self.streams.socket_stalls;
        stats.buffer_stalls += self.streams.buffer_stalls;
        stats.huge_page_bytes += self.streams.huge_bytes() as u64;
        self.verbs.iter().for_each(|verbs| verbs.add_stats(stats));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.links.drain(..).flatten().for_each(|link| self.poller.close(link.wire));
    }
}
