//! The port in use, as it is now: its state, addresses and partitions can all change under a job.

use std::time::Duration;

use super::port::Port;
use super::setback::{Setback, SetbackKind};
use super::sys::Context;
use crate::config::Settings;

/// New connections wait for a port that has been out of use for less than this.
const BRIEF_OUTAGE: Duration = Duration::from_secs(10);

pub struct LivePort {
    port: Port,
    /// How many changes the device has reported.
    generation: u32,
    is_stale: bool,
    /// When it was first found out of use.
    outage: Option<Duration>,
}

impl LivePort {
    pub fn new(port: Port) -> Self {
        Self { port, generation: 0, is_stale: false, outage: None }
    }

    /// As it was last read.
    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// The news may be hours old, so it only says that the port must be read again.
    pub fn note_change(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        (self.is_stale, self.outage) = (true, None);
    }

    /// Brings [`Self::port`] up to date, and says whether a connection can be made on it.
    pub fn check(&mut self, context: &Context, settings: &Settings, now: Duration) -> Result<(), Setback> {
        if !self.is_stale {
            return Ok(());
        }
        let obstacle = match self.port.refresh(context) {
            Ok(()) => self.port.obstacle(settings),
            Err(error) => Some(error.to_string()),
        };
        self.is_stale = obstacle.is_some();
        let Some(obstacle) = obstacle else { return Ok(()) };
        let is_brief = now < *self.outage.get_or_insert(now) + BRIEF_OUTAGE;
        let kind = if is_brief { SetbackKind::Outage } else { SetbackKind::Lasting };
        Err(kind.because(format!("the port {} is out of use: {obstacle}", self.port.name())))
    }
}
