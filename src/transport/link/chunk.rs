//! A chunk is a piece of the stream. A channel sends it into a shared receive buffer, or writes it into a cell of a ring.
//!
//! There its 16-byte header holds the credit (4 bytes), the low bits of its number (2), its length and kind (2), and,
//! in a ring, a checksum (8). Chunks are numbered across all paths, which is what keeps the stream in order.

pub const HEADER_LEN: usize = 16;
pub const BUFFER_LEN: usize = 8192;
pub const CELL_LEN: usize = 256;

const NOTE: u16 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// How many of the other side's chunks the sender has consumed in all, wrapping.
    pub credit: u32,
    pub number: u16,
    /// Of what follows the header.
    pub len: usize,
    /// The chunk holds a note for the link layer, not stream bytes.
    pub is_note: bool,
}

impl Header {
    #[inline]
    pub fn encode(self) -> u64 {
        let len = self.len as u16 | if self.is_note { NOTE } else { 0 };
        u64::from(self.credit) | u64::from(self.number) << 32 | u64::from(len) << 48
    }

    #[inline]
    pub fn decode(word: u64) -> Self {
        let len = (word >> 48) as u16;
        Self {
            credit: word as u32,
            number: (word >> 32) as u16,
            len: (len & !NOTE).into(),
            is_note: len & NOTE != 0,
        }
    }

    /// Writes the header into a chunk of `HEADER_LEN + len` bytes, which has room to be padded to a whole word.
    /// For a ring, given the whole number, it pads and adds the checksum. Returns how many bytes to post.
    #[inline(always)]
    pub fn stamp(self, chunk: &mut [u8], ring_number: Option<u64>) -> usize {
        let (word, len) = (self.encode(), HEADER_LEN + self.len);
        chunk[..8].copy_from_slice(&word.to_le_bytes());
        let Some(number) = ring_number else { return len };
        let padded = len.next_multiple_of(8);
        if padded > len {
            chunk[len..padded].fill(0);
        }
        let sum = checksum(number, word, chunk[HEADER_LEN..padded].as_chunks().0);
        chunk[8..HEADER_LEN].copy_from_slice(&sum.to_le_bytes());
        padded
    }

    /// Reads a chunk that came by a send. `None` unless the header agrees with its size.
    pub fn of(chunk: &[u8]) -> Option<Self> {
        Some(Self::decode(u64::from_le_bytes(*chunk.first_chunk()?)))
            .filter(|it| HEADER_LEN + it.len == chunk.len())
    }
}

/// Verbs does not promise that the bytes of a write land in order, so a cell counts only when this matches.
/// The whole number goes in, so that no cell from an earlier lap can pass.
#[inline(always)]
pub fn checksum(number: u64, header: u64, body: &[[u8; 8]]) -> u64 {
    // A `fold` would not be inlined.
    let mut state = mix(mix(0, number), header);
    for word in body {
        state = mix(state, u64::from_le_bytes(*word));
    }
    state
}

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_add(0x632b_e59b_d9b4_e019)
}
