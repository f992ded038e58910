//! What each end of a link must know of the other.

use serde::{Deserialize, Serialize};

use super::packet::Name;
use crate::card::{Card, Secret};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Greeting {
    pub name: Name,
    /// Whole, and as its ports are now.
    pub card: Card,
    /// How many chunks may be on their way to this end.
    pub credits: u16,
    pub allows_socket: bool,
    /// For one more bundle.
    pub has_room: bool,
}

impl Greeting {
    pub fn is_sound(&self) -> bool {
        (1..=256).contains(&self.credits) && self.card.is_sound()
    }
}

/// The front of a hello. The caller and its greeting follow, and are read only if this is right.
#[derive(Serialize, Deserialize)]
pub struct Knock {
    pub version: u16,
    pub secret: Secret,
    pub proof: Option<u64>,
}
