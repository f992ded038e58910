//! Sends a stream as packets: cuts its chunks, keeps to a congestion window, and goes back after a loss.

use std::collections::VecDeque;
use std::time::Duration;

use super::chunk::HEADER_LEN;
use super::packet::{self, Header, Position, position, split, widen};
use super::sender::Sender;
use super::shared::{Path, SharedWire};
use super::wire::{Way, Wire};

/// In packets. Nothing else holds back many senders to one receiver.
pub const FIRST_WINDOW: u8 = 4;
const MAX_WINDOW: u8 = 64;
/// Two ticks, as an acknowledgement may wait for one.
const FIRST_PATIENCE: Duration = Duration::from_millis(8);
const MAX_PATIENCE: Duration = Duration::from_secs(1);
/// So many time-outs in a row take a quarter of a second.
const STALL: u8 = 5;

/// How long to wait after this many tries. `salt` keeps those that lost packets together from trying together.
pub fn patience(tries: u8, salt: u64) -> Duration {
    let longest = MAX_PATIENCE.min(FIRST_PATIENCE * (1 << tries.min(8)));
    longest - longest / 64 * (salt.rotate_right(4 * u32::from(tries)) % 16) as u32
}

#[derive(Default)]
pub struct Flight {
    /// The next byte to send, and the first that is not known to have arrived.
    cursor: Position,
    arrived: Position,
    /// Where each packet between the two ends.
    packets: VecDeque<Position>,
    way: Option<Way>,
    round: u8,

    /// It doubles with each round trip up to the threshold, and then grows by one.
    window: u8,
    threshold: u8,
    growth: u8,

    /// Whether anything has been acknowledged since the last look, and when to go back if not.
    has_progress: bool,
    deadline: Option<Duration>,
    timeouts: u8,
}

impl Flight {
    /// For one that is empty.
    pub fn restart(&mut self, number: u64, window: u8) {
        let (start, packets) = (position(number, 0), std::mem::take(&mut self.packets));
        *self =
            Self { cursor: start, arrived: start, packets, window, threshold: MAX_WINDOW, ..Self::default() };
        self.packets.clear();
    }

    pub fn window(&self) -> u8 {
        self.window
    }

    pub fn go_back(&mut self) {
        self.packets.clear();
        (self.cursor, self.round) = (self.arrived, self.round.wrapping_add(1));
    }

    /// For a path that has come to life.
    pub fn try_afresh(&mut self) {
        self.go_back();
        (self.deadline, self.timeouts) = (None, 0);
    }

    #[inline]
    pub fn can_send(&self, sender: &Sender) -> bool {
        self.packets.len() < self.window.into()
            && split(self.cursor).0.max(sender.kept().start) < sender.kept().end
    }

    /// Sends what the window allows, each packet with the acknowledgement in `base`. Says whether any has gone.
    #[inline]
    pub fn send<W: Wire>(
        &mut self,
        sender: &mut Sender,
        shared: &mut SharedWire<W>,
        path: Path,
        base: Header,
    ) -> bool {
        self.catch_up(position(sender.kept().start, 0));
        if self.way.replace(path.way).is_some_and(|way| way != path.way) {
            self.try_afresh();
        }
        let (window, before) = (usize::from(self.window), self.cursor);
        while self.packets.len() < window
            && let (number, offset) = split(self.cursor)
            && let Some(chunk) = sender.chunk(number)
        {
            let (len, count) = (chunk.len - HEADER_LEN, self.packets.len() + 1);
            let end = len.min(offset + path.mtu - packet::HEADER_LEN);
            let header = Header {
                number: number as u32,
                offset: offset as u16,
                ends_chunk: end == len,
                is_note: chunk.is_note,
                asks: base.asks || count == window || (count > 1 && count == window / 2),
                round: self.round,
                ..base
            };
            if !shared.send(path, header, chunk.body(offset..end)) {
                break;
            }
            shared.stats.resent_packets += u64::from(number < sender.output().start);
            self.cursor = if end == len { position(number + 1, 0) } else { position(number, end) };
            self.packets.push_back(self.cursor);
            if end == len {
                sender.note_departed(number + 1);
                sender.shelve(number, shared);
            }
        }
        self.cursor != before
    }

    /// Takes the acknowledgement in a packet whose credit the sender has had.
    #[inline]
    pub fn hear(&mut self, header: &Header, sender: &Sender) -> Result<(), &'static str> {
        let number = widen(header.consumed, sender.kept().start) + u64::from(header.arrived.0);
        let offset = usize::from(header.arrived.1);
        let is_inside =
            offset == 0 || sender.chunk(number).is_some_and(|chunk| HEADER_LEN + offset < chunk.len);
        if number >= sender.kept().start && !(number <= sender.output().start && is_inside) {
            return Err("an acknowledgement of bytes that were never sent");
        }
        self.catch_up(position(number, offset).max(position(sender.kept().start, 0)));
        if header.gap == Some(self.round) && !self.packets.is_empty() {
            self.threshold = (self.window / 2).max(FIRST_WINDOW);
            self.window = self.threshold;
            self.go_back();
        }
        Ok(())
    }

    #[inline]
    fn catch_up(&mut self, arrived: Position) {
        if arrived <= self.arrived {
            return;
        }
        (self.arrived, self.cursor, self.has_progress) = (arrived, self.cursor.max(arrived), true);
        while self.packets.front().is_some_and(|&end| end <= arrived) {
            self.packets.pop_front();
            self.growth += 1;
            if self.window < self.threshold || self.growth >= self.window {
                (self.window, self.growth) = (MAX_WINDOW.min(self.window + 1), 0);
            }
        }
    }

    /// For a link that awaits an answer. Says whether it has waited in vain, and when to look again.
    pub fn watch(&mut self, now: Duration, salt: u64) -> (bool, Duration) {
        if std::mem::take(&mut self.has_progress) {
            self.rest();
        }
        let is_late = self.deadline.take_if(|deadline| *deadline <= now).is_some();
        if is_late && !self.packets.is_empty() {
            if self.timeouts == 0 {
                self.threshold = (self.window / 2).max(FIRST_WINDOW);
            }
            self.window = 2;
            self.go_back();
        }
        self.timeouts = self.timeouts.saturating_add(is_late.into());
        (is_late, *self.deadline.get_or_insert(now + patience(self.timeouts, salt)))
    }

    /// For a link that awaits none.
    pub fn rest(&mut self) {
        (self.deadline, self.timeouts) = (None, 0);
    }

    pub fn is_stalled(&self) -> bool {
        self.timeouts >= STALL
    }
}
