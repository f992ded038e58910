//! The business card: all that a process must know to call another.
//!
//! On paper it reads `<version>-<length>-<base64>`. The length tells a cut card from a damaged one.

mod port;

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use serde::{Deserialize, Serialize};

pub use port::*;

pub const VERSION: u32 = 3;

/// MPI's port names hold 256 characters, and MPICH puts a tag and a key before the card.
pub const MAX_LEN: usize = 190;

/// What a caller must present before anything else is read from it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Secret(pub [u8; 16]);

impl Secret {
    pub fn draw() -> std::io::Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(Self(bytes))
    }

    /// Compares in constant time.
    pub fn matches(&self, presented: &[u8; 16]) -> bool {
        u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(*presented) == 0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret(..)")
    }
}

/// An address at which to call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ListenAddress {
    pub ip: IpAddr,
    pub standing: Standing,
}

/// What an address is to the host that offers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Standing {
    /// An interface's, which the user chose or the host's name leads to.
    Named,
    Plain,
    /// A bridge's or the like, which other hosts may have too.
    Virtual,
    /// Named, but no interface's: a router may pass it on.
    Outside,
}

impl From<IpAddr> for ListenAddress {
    fn from(ip: IpAddr) -> Self {
        Self { ip, standing: Standing::Plain }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Card {
    pub secret: Secret,
    /// The same for processes that share a network stack.
    pub host: u64,
    pub port: u16,
    /// The best first.
    pub addresses: Vec<ListenAddress>,
    /// Whether loopback reaches the listener too.
    pub listens_everywhere: bool,
    /// Its RDMA ports, the best first.
    pub rails: Vec<PortAddress>,
    /// The socket at which the ranks of its node can get its shared memory, if it has any.
    pub local_socket: Option<u32>,
    /// A digest of this process's start-up notices, so that others need not repeat them.
    pub notices: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CardError {
    #[error("the business card is not one of ferry's: every process must use the same netmod")]
    Foreign,
    #[error(
        "the business card has version {0}, and this ferry reads version {VERSION}: use one build everywhere"
    )]
    Version(u32),
    #[error("the business card is cut short: {found} of {expected} characters")]
    Cut { found: usize, expected: usize },
    #[error("the business card is too long: {found} characters instead of {expected}")]
    TooLong { found: usize, expected: usize },
    #[error("the business card is damaged")]
    Damaged,
}

impl Card {
    pub fn is_sound(&self) -> bool {
        self.port != 0 && !self.addresses.is_empty() && self.rails.len() <= MAX_RAILS
    }

    /// Drops what is least promising until the card fits. A greeting brings the whole card later, so further GIDs and
    /// ports go first. Of the addresses, the named one is the surest, if not the fastest.
    pub fn shorten(&mut self) {
        while self.to_string().len() > MAX_LEN {
            if let Some(rail) =
                self.rails.iter_mut().filter(|it| it.gids.len() > 1).max_by_key(|it| it.gids.len())
            {
                rail.gids.pop();
                continue;
            } else if self.rails.len() > 1 {
                self.rails.pop();
                continue;
            }
            let unnamed = self.addresses.iter().rposition(|it| it.standing != Standing::Named);
            self.addresses.remove(unnamed.filter(|&index| index > 0).unwrap_or(self.addresses.len() - 1));
        }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = BASE64.encode(postcard::to_stdvec(self).map_err(|_| fmt::Error)?);
        write!(out, "{VERSION}-{}-{body}", body.len())
    }
}

impl FromStr for Card {
    type Err = CardError;

    fn from_str(text: &str) -> Result<Self, CardError> {
        if text.len() > MAX_LEN {
            return Err(CardError::TooLong { found: text.len(), expected: MAX_LEN });
        }
        let (version, rest) = text.split_once('-').ok_or(CardError::Foreign)?;
        match version.parse().map_err(|_| CardError::Foreign)? {
            VERSION => {}
            other => return Err(CardError::Version(other)),
        }
        let (length, body) = rest.split_once('-').ok_or(CardError::Damaged)?;
        let (found, expected) = (body.len(), length.parse().map_err(|_| CardError::Damaged)?);
        if found < expected {
            return Err(CardError::Cut { found, expected });
        } else if found > expected {
            return Err(CardError::TooLong { found, expected });
        }
        let bytes = BASE64.decode(body).map_err(|_| CardError::Damaged)?;
        match postcard::take_from_bytes::<Self>(&bytes) {
            Ok((card, [])) if card.is_sound() => Ok(card),
            _ => Err(CardError::Damaged),
        }
    }
}
