//! Why two queue pairs have not been connected, which decides whether it is worth trying again.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{why}")]
pub struct Setback {
    pub kind: SetbackKind,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetbackKind {
    /// Another try would end the same way.
    Lasting,
    /// One end's port is down, or has just changed.
    Outage,
    /// The other port's Ethernet address was not found in time.
    Unresolved,
    /// The path loses full packets, and may carry those of this many bytes.
    Narrow(u32),
    /// The path loses every packet.
    Unreachable,
}

impl SetbackKind {
    pub fn because(self, why: impl Into<String>) -> Setback {
        Setback { kind: self, why: why.into() }
    }

    pub fn may_pass(self) -> bool {
        matches!(self, Self::Outage | Self::Unresolved | Self::Narrow(_))
    }
}

impl From<String> for Setback {
    fn from(why: String) -> Self {
        SetbackKind::Lasting.because(why)
    }
}

impl From<&str> for Setback {
    fn from(why: &str) -> Self {
        SetbackKind::Lasting.because(why)
    }
}
