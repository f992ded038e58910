//! The wire format. A peer's stream is a run of 24-byte little-endian headers, some followed by a payload.
//!
//! | Bytes | 0    | 1     | 2..4    | 4..8 | 8..12  | 12..16 | 16..24  |
//! |-------|------|-------|---------|------|--------|--------|---------|
//! | most  | kind | flags | context | id   | source | tag    | size    |
//! | grant | kind | flags | transfer | id   | length | key    | address |
//!
//! A ticket, or a window frame's word, takes the place of the source and the tag.

use super::host::Envelope;
pub use crate::transport::HEADER_LEN;
use crate::transport::Keys;

/// No setting allows more, which bounds what a header can make the receiver allocate.
pub const MAX_EAGER: usize = 16 << 20;

/// `id` numbers a sender's messages to one peer; `transfer` is an index into the receiver's pool of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message, with its payload. A synchronous one asks for [`Frame::Matched`].
    Eager {
        envelope: Envelope,
        id: u32,
        size: usize,
        is_sync: bool,
    },
    /// A message whose payload waits for a [`Frame::Grant`].
    Offer {
        envelope: Envelope,
        id: u32,
        size: usize,
        is_contiguous: bool,
        /// It would have been eager but for a throttle, and may be recalled.
        is_held: bool,
    },
    /// While this is on, offer every message: the receiver has no room for more.
    Throttle(bool),
    /// Asks to be told, by [`Frame::CheckpointAnswer`], that the stream has been read this far.
    Checkpoint,
    CheckpointAnswer,
    /// Send this held message's payload now, although it has not been matched.
    Recall {
        id: u32,
        ticket: u64,
    },
    /// That payload follows.
    Recalled {
        ticket: u64,
        size: usize,
    },
    /// Where the payload of the next offer lies in its sender's memory, for a receiver that can fetch it.
    Address(u64),
    /// The receiver has matched this message, and wants no more of it.
    Matched {
        id: u32,
    },
    /// The keys for this message's next grant, from a receiver that has several ports.
    Keys {
        id: u32,
        keys: Keys,
    },
    /// Send the next `len` bytes: to this address with the first port's key if you can, or else as [`Frame::Data`].
    Grant {
        id: u32,
        transfer: u16,
        len: u32,
        is_last: bool,
        remote: Option<(u64, u32)>,
    },
    /// Granted bytes follow.
    Data {
        transfer: u16,
        size: usize,
    },
    /// A neighbour has put the granted bytes in their place itself.
    Pushed {
        transfer: u16,
    },
    /// Bytes for the host's own packet handlers follow.
    Packet {
        size: usize,
    },
    Cancel {
        envelope: Envelope,
        id: u32,
    },
    CancelAnswer {
        id: u32,
        is_cancelled: bool,
    },
    Window(WindowFrame),
    /// Means nothing, and moves what follows.
    Padding,
}

/// About a window, which has the same number in all of its members. A payload of `size` bytes follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowFrame {
    pub window: u16,
    pub verb: Verb,
    /// The bytes that a get wants, or the runs that a piece has.
    pub count: u32,
    /// For a request: it is refused if the one before it was. For an answer: something has been refused since the last.
    pub flag: bool,
    /// The offset of a put or a get, or the host's recipe for a reduction.
    pub word: u64,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Each of these four, and every fetch, gets one answer, in order.
    LockShared,
    LockExclusive,
    Unlock,
    Flush,
    Answer,
    Post,
    Complete,
    Put,
    Get,
    /// Its payload is any operand, and then the runs of bytes that it is for.
    Piece(Action),
}

/// What an operation does to the target's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    /// Only finds out whether they are in the window.
    Check,
    /// The rest are atomic.
    Replace,
    Reduce,
    Fetch,
    FetchAndReplace,
    FetchAndReduce,
    /// Its operand is the new value and then the expected one.
    Swap,
}

impl Action {
    pub fn fetches(self) -> bool {
        matches!(self, Self::Get | Self::Fetch | Self::FetchAndReplace | Self::FetchAndReduce | Self::Swap)
    }

    /// How many bytes of operand it has for each of the target's.
    pub fn operands(self) -> usize {
        match self {
            Self::Get | Self::Check | Self::Fetch => 0,
            Self::Swap => 2,
            _ => 1,
        }
    }
}

impl Verb {
    /// In the order of their codes.
    pub const ALL: [Self; 18] = {
        use {Action as A, Verb::*};
        [
            LockShared,
            LockExclusive,
            Unlock,
            Flush,
            Answer,
            Post,
            Complete,
            Put,
            Get,
            Piece(A::Put),
            Piece(A::Get),
            Piece(A::Check),
            Piece(A::Replace),
            Piece(A::Reduce),
            Piece(A::Fetch),
            Piece(A::FetchAndReplace),
            Piece(A::FetchAndReduce),
            Piece(A::Swap),
        ]
    };

    #[inline(always)]
    fn code(self) -> u8 {
        match self {
            Self::LockShared => 0,
            Self::LockExclusive => 1,
            Self::Unlock => 2,
            Self::Flush => 3,
            Self::Answer => 4,
            Self::Post => 5,
            Self::Complete => 6,
            Self::Put => 7,
            Self::Get => 8,
            Self::Piece(action) => 9 + action as u8,
        }
    }
}

impl WindowFrame {
    pub fn new(window: u16, verb: Verb) -> Self {
        Self { window, verb, count: 0, flag: false, word: 0, size: 0 }
    }

    #[inline(always)]
    pub fn decode(header: &[u8; HEADER_LEN]) -> Result<Self, BadFrame> {
        let [first, word, size] = words(header);
        let verb = *Verb::ALL.get(usize::from(header[1] >> 1)).ok_or(BadFrame("an unknown kind of frame"))?;
        let size = usize::try_from(size).ok().filter(|&it| it <= MAX_EAGER).ok_or(BadFrame("a huge size"))?;
        Ok(Self {
            window: (first >> 16) as u16,
            verb,
            count: (first >> 32) as u32,
            flag: header[1] & 1 != 0,
            word,
            size,
        })
    }
}

/// Something from the wire that no correct peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it broke the protocol with {0}")]
pub struct BadFrame(pub &'static str);

const EAGER: u8 = 1;
const OFFER: u8 = 2;
const MATCHED: u8 = 3;
const GRANT: u8 = 4;
const DATA: u8 = 5;
const PACKET: u8 = 6;
const CANCEL: u8 = 7;
const CANCEL_ANSWER: u8 = 8;
const PADDING: u8 = 9;
const ADDRESS: u8 = 10;
const PUSHED: u8 = 11;
const THROTTLE: u8 = 12;
const RECALL: u8 = 13;
const RECALLED: u8 = 14;
const WINDOW: u8 = 15;
const KEYS: u8 = 16;
const CHECKPOINT: u8 = 17;
const CHECKPOINT_ANSWER: u8 = 18;

#[inline(always)]
fn words(header: &[u8; HEADER_LEN]) -> [u64; 3] {
    std::array::from_fn(|word| u64::from_le_bytes(header.as_chunks().0[word]))
}

impl Frame {
    #[inline(always)]
    pub fn encode(self) -> [u8; HEADER_LEN] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let first = |kind: u8, flags: u8, short: u16, id: u32| {
            pair(u32::from(kind) | u32::from(flags) << 8 | u32::from(short) << 16, id)
        };
        let message = |kind, flags: u8, it: Envelope, id, size: usize| {
            [first(kind, flags, it.context, id), pair(it.source as u32, it.tag as u32), size as u64]
        };
        let words = match self {
            Self::Eager { envelope, id, size, is_sync } => message(EAGER, is_sync.into(), envelope, id, size),
            Self::Offer { envelope, id, size, is_contiguous, is_held } => {
                message(OFFER, u8::from(is_contiguous) | u8::from(is_held) << 1, envelope, id, size)
            }
            Self::Throttle(is_on) => [first(THROTTLE, is_on.into(), 0, 0), 0, 0],
            Self::Checkpoint => [first(CHECKPOINT, 0, 0, 0), 0, 0],
            Self::CheckpointAnswer => [first(CHECKPOINT_ANSWER, 0, 0, 0), 0, 0],
            Self::Recall { id, ticket } => [first(RECALL, 0, 0, id), ticket, 0],
            Self::Recalled { ticket, size } => [first(RECALLED, 0, 0, 0), ticket, size as u64],
            Self::Pushed { transfer } => [first(PUSHED, 0, transfer, 0), 0, 0],
            Self::Cancel { envelope, id } => message(CANCEL, 0, envelope, id, 0),
            Self::Matched { id } => [first(MATCHED, 0, 0, id), 0, 0],
            Self::CancelAnswer { id, is_cancelled } => {
                [first(CANCEL_ANSWER, is_cancelled.into(), 0, id), 0, 0]
            }
            Self::Address(address) => [first(ADDRESS, 0, 0, 0), 0, address],
            Self::Window(WindowFrame { window, verb, count, flag, word, size }) => {
                [first(WINDOW, verb.code() << 1 | u8::from(flag), window, count), word, size as u64]
            }
            Self::Keys { id, keys: Keys([a, b, c, d]) } => [first(KEYS, 0, 0, id), pair(a, b), pair(c, d)],
            Self::Padding => [first(PADDING, 0, 0, 0), 0, 0],
            Self::Data { transfer, size } => [first(DATA, 0, transfer, 0), 0, size as u64],
            Self::Packet { size } => [first(PACKET, 0, 0, 0), 0, size as u64],
            Self::Grant { id, transfer, len, is_last, remote } => {
                let flags = u8::from(is_last) | u8::from(remote.is_some()) << 1;
                let (address, key) = remote.unwrap_or_default();
                [first(GRANT, flags, transfer, id), pair(len, key), address]
            }
        };
        let mut header = [0; HEADER_LEN];
        header.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        header
    }

    /// A short cut for the commonest frame: the envelope, id and size of a valid eager one that is not synchronous.
    #[inline(always)]
    pub fn decode_plain_eager(header: &[u8; HEADER_LEN]) -> Option<(Envelope, u32, usize)> {
        let [first, second, size] = words(header);
        let envelope =
            Envelope { context: (first >> 16) as u16, source: second as i32, tag: (second >> 32) as i32 };
        let is_plain = first as u16 == u16::from(EAGER)
            && (envelope.source | envelope.tag) >= 0
            && size <= MAX_EAGER as u64;
        is_plain.then_some((envelope, (first >> 32) as u32, size as usize))
    }

    #[inline(always)]
    pub fn is_for_window(header: &[u8; HEADER_LEN]) -> bool {
        header[0] == WINDOW
    }

    #[inline(never)]
    pub fn decode(header: &[u8; HEADER_LEN]) -> Result<Self, BadFrame> {
        let [first, second, third] = words(header);
        let (kind, flags, short, id) =
            (first as u8, (first >> 8) as u8, (first >> 16) as u16, (first >> 32) as u32);
        let (low, high, flag) = (second as u32, (second >> 32) as u32, flags & 1 != 0);
        let envelope = || match (low.try_into(), high.try_into()) {
            (Ok(source), Ok(tag)) => Ok(Envelope { context: short, source, tag }),
            _ => Err(BadFrame("a negative rank or tag")),
        };
        let size = |most: usize| {
            usize::try_from(third).ok().filter(|&size| size <= most).ok_or(BadFrame("a huge size"))
        };
        let any = isize::MAX as usize;
        Ok(match (kind, flags) {
            (EAGER, 0..=1) => {
                Self::Eager { envelope: envelope()?, id, size: size(MAX_EAGER)?, is_sync: flag }
            }
            (OFFER, 0..=3) => {
                let is_held = flags & 2 != 0;
                let size = size(if is_held { MAX_EAGER } else { any })?;
                Self::Offer { envelope: envelope()?, id, size, is_contiguous: flag, is_held }
            }
            (THROTTLE, 0..=1) => Self::Throttle(flag),
            (CHECKPOINT, 0) => Self::Checkpoint,
            (CHECKPOINT_ANSWER, 0) => Self::CheckpointAnswer,
            (RECALL, 0) => Self::Recall { id, ticket: second },
            (RECALLED, 0) => Self::Recalled { ticket: second, size: size(MAX_EAGER)? },
            (PUSHED, 0) => Self::Pushed { transfer: short },
            (CANCEL, 0) => Self::Cancel { envelope: envelope()?, id },
            (MATCHED, 0) => Self::Matched { id },
            (CANCEL_ANSWER, 0..=1) => Self::CancelAnswer { id, is_cancelled: flag },
            (WINDOW, _) => Self::Window(WindowFrame::decode(header)?),
            (KEYS, 0) => Self::Keys { id, keys: Keys([low, high, third as u32, (third >> 32) as u32]) },
            (PADDING, 0) => Self::Padding,
            (ADDRESS, 0) => Self::Address(third),
            (DATA, 0) => Self::Data { transfer: short, size: size(any)? },
            (PACKET, 0) => Self::Packet { size: size(any)? },
            (GRANT, 0..=3) => {
                let remote = (flags & 2 != 0).then_some((third, high));
                Self::Grant { id, transfer: short, len: low, is_last: flag, remote }
            }
            _ => return Err(BadFrame("an unknown kind of frame")),
        })
    }
}

impl Frame {
    /// How many of the program's bytes it stands for, if it counts as traffic.
    pub fn traffic(self) -> Option<usize> {
        match self {
            Self::Eager { size, .. } | Self::Offer { size, .. } | Self::Packet { size } => Some(size),
            Self::Window(frame) => Some(frame.size),
            _ => None,
        }
    }
}
