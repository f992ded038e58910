//! Whether, when and at what MTU a caller offers another queue pair after a setback.

use std::time::Duration;

use crate::transport::verbs::{MAX_MTU, MIN_MTU, SetbackKind};

/// Together they outlast what an open connection would survive with the default settings.
const PAUSES_MS: [u64; 10] = [50, 100, 200, 400, 800, 1500, 2000, 2000, 2000, 2000];

#[derive(Default)]
pub struct Retries {
    pauses: usize,
    narrowed_to: Option<u32>,
}

impl Retries {
    /// How long to pause first. `None` to give up.
    pub fn after(&mut self, setback: SetbackKind) -> Option<Duration> {
        match setback {
            SetbackKind::Narrow(mtu) if (MIN_MTU..self.mtu()).contains(&mtu) => {
                self.narrowed_to = Some(mtu);
                Some(Duration::ZERO)
            }
            SetbackKind::Outage | SetbackKind::Unresolved => {
                let pause = PAUSES_MS.get(self.pauses)?;
                self.pauses += 1;
                Some(Duration::from_millis(*pause))
            }
            _ => None,
        }
    }

    pub fn narrowed_to(&self) -> Option<u32> {
        self.narrowed_to
    }

    /// The most to offer.
    pub fn mtu(&self) -> u32 {
        self.narrowed_to.unwrap_or(MAX_MTU)
    }
}
