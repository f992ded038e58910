//! The word that a send or a write can carry beside its bytes.
//!
//! Its top bits give its kind. A completion's opcode cannot: before rdma-core 52, irdma has one opcode for both.

const NOTICE: u32 = 0b10 << 30;
const CREDIT: u32 = 0b11 << 30;
pub const MAX_STRIPES: usize = (1 << 15) - 1;

/// What the two ends tell each other about a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Pause,
    /// The answer, which follows the last write.
    Paused,
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Immediate {
    /// On each stripe of a transfer, with how many there are.
    Mark { transfer: u16, stripes: u16 },
    /// On an empty write.
    Notice(Notice),
    /// On an empty send: the count of chunks consumed.
    Credit(u32),
}

impl Immediate {
    #[inline]
    pub fn encode(self) -> u32 {
        match self {
            Self::Mark { transfer, stripes } => u32::from(transfer) | u32::from(stripes) << 16,
            Self::Notice(notice) => NOTICE | notice as u32,
            Self::Credit(consumed) => CREDIT | consumed,
        }
    }

    /// A credit has lost its top bits, and is taken to be the count that is nearest to `credited`.
    #[inline]
    pub fn decode(word: u32, credited: u32) -> Option<Self> {
        match word {
            ..NOTICE => Some(Self::Mark { transfer: word as u16, stripes: (word >> 16) as u16 }),
            NOTICE..CREDIT => [Notice::Pause, Notice::Paused, Notice::Resume]
                .map(Self::Notice)
                .into_iter()
                .find(|notice| notice.encode() == word),
            CREDIT.. => {
                let gain = (word.wrapping_sub(credited) << 2) as i32 >> 2;
                Some(Self::Credit(credited.wrapping_add_signed(gain)))
            }
        }
    }
}
