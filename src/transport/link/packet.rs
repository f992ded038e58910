//! The header of a packet: a datagram, or the same through a socket.
//!
//! | Bytes | 0..8  | 8..12 | 12   | 13    | 14    | 15   | 16..20 | 20..22 | 22..24 | 24..28   | 28..30  | 30..32 |
//! |-------|-------|-------|------|-------|-------|------|--------|--------|--------|----------|---------|--------|
//! | Field | token | index | kind | flags | round | echo | number | offset | rails  | consumed | arrived | offset |

use serde::{Deserialize, Serialize};

use super::chunk;

pub const HEADER_LEN: usize = 32;
/// A socket takes any chunk whole.
pub const MAX_LEN: usize = HEADER_LEN + chunk::BUFFER_LEN - chunk::HEADER_LEN;

/// A place in a stream: a chunk's number, and in the low 16 bits a byte of it.
pub type Position = u64;

#[inline(always)]
pub fn position(number: u64, offset: usize) -> Position {
    number << 16 | offset as u64
}

#[inline(always)]
pub fn split(position: Position) -> (u64, usize) {
    (position >> 16, usize::from(position as u16))
}

/// The number nearest to `near` that has these low bits.
#[inline(always)]
pub fn widen(low: u32, near: u64) -> u64 {
    near.wrapping_add_signed((low.wrapping_sub(near as u32) as i32).into())
}

/// What a process calls its end of a link. A packet that bears any other name is stale, or a stranger's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub token: u64,
    pub index: u32,
}

impl Name {
    /// Of the stream from this end. It leaves room below for [`widen`].
    pub fn first_number(self) -> u64 {
        1 << 32 | u64::from(self.token as u32)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Part of a chunk, or only the acknowledgement that every such packet has.
    #[default]
    Stream,
    /// Asks for a `Pong` of its own size and `number`, back the way that it came.
    Ping,
    Pong,
    /// The sender has released the link.
    Bye,
    /// These three open a link. A `Hello` bears no name.
    Hello,
    Ringing,
    Welcome,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub to: Name,
    pub kind: Kind,
    /// The port that it left from, and a bit for each of the sender's that is up.
    pub rail: u8,
    pub rails_up: u8,

    /// Where its bytes belong.
    pub number: u32,
    pub offset: u16,
    pub ends_chunk: bool,
    pub is_note: bool,
    /// It wants an acknowledgement at once. A ping wants its receiver to check its own routes.
    pub asks: bool,
    /// How often the sender has gone back, wrapping.
    pub round: u8,

    /// Of the other stream: the first chunk that has not been consumed, and how far beyond that all has arrived.
    pub consumed: u32,
    pub arrived: (u16, u16),
    /// A packet of this round has come too early, and was dropped.
    pub gap: Option<u8>,
}

impl Header {
    #[inline]
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let flags = [self.ends_chunk, self.is_note, self.asks, self.gap.is_some()];
        let flags = flags.into_iter().rfold(0, |bits, flag| bits << 1 | u8::from(flag));
        let mut bytes = [0; HEADER_LEN];
        bytes[..8].copy_from_slice(&self.to.token.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.to.index.to_le_bytes());
        bytes[12..16].copy_from_slice(&[self.kind as u8, flags, self.round, self.gap.unwrap_or(0)]);
        bytes[16..20].copy_from_slice(&self.number.to_le_bytes());
        bytes[20..22].copy_from_slice(&self.offset.to_le_bytes());
        bytes[22..24].copy_from_slice(&[self.rail, self.rails_up]);
        bytes[24..28].copy_from_slice(&self.consumed.to_le_bytes());
        bytes[28..30].copy_from_slice(&self.arrived.0.to_le_bytes());
        bytes[30..].copy_from_slice(&self.arrived.1.to_le_bytes());
        bytes
    }

    #[inline]
    pub fn decode(packet: &[u8]) -> Option<Self> {
        use Kind::*;
        let bytes: &[u8; HEADER_LEN] = packet.first_chunk()?;
        let short = |at: usize| u16::from_le_bytes(bytes.as_chunks().0[at / 2]);
        let long = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at / 4]);
        let flag = |bit: u8| bytes[13] >> bit & 1 != 0;
        Some(Self {
            to: Name { token: u64::from_le_bytes(bytes.as_chunks().0[0]), index: long(8) },
            kind: *[Stream, Ping, Pong, Bye, Hello, Ringing, Welcome].get(usize::from(bytes[12]))?,
            rail: bytes[22],
            rails_up: bytes[23],
            number: long(16),
            offset: short(20),
            ends_chunk: flag(0),
            is_note: flag(1),
            asks: flag(2),
            round: bytes[14],
            consumed: long(24),
            arrived: (short(28), short(30)),
            gap: flag(3).then_some(bytes[15]),
        })
    }
}
