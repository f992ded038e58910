//! Bounds how far a sender gets ahead of its receiver's reading.
//!
//! A throttle cannot stop what is on its way, and a kernel may buffer tens of megabytes for one socket. So a checkpoint
//! goes between the messages now and then, and they wait while too many of those are unanswered.

use super::frame::BadFrame;
use super::traffic::{ENTRY_COST, Traffic};

const MAX_UNANSWERED: u8 = 3;

#[derive(Default)]
pub struct Lead {
    /// The cost of all that was sent before the last checkpoint, and of the payloads that have only been offered since.
    settled: u32,
    unanswered: u8,
}

/// As a budget would count it. It wraps.
fn cost(sent: Traffic) -> u32 {
    (sent.bytes as u32).wrapping_add((sent.messages as u32).wrapping_mul(ENTRY_COST as u32))
}

impl Lead {
    pub fn needs_checkpoint(&self, sent: Traffic, interval: u32) -> bool {
        cost(sent).wrapping_sub(self.settled) >= interval
    }

    /// `None` if it must wait for an answer.
    pub fn add_checkpoint(&mut self, sent: Traffic) -> Option<()> {
        (self.unanswered < MAX_UNANSWERED)
            .then(|| *self = Self { settled: cost(sent), unanswered: self.unanswered + 1 })
    }

    pub fn discount_offer(&mut self, size: usize) {
        self.settled = self.settled.wrapping_add(size as u32);
    }

    pub fn take_answer(&mut self) -> Result<(), BadFrame> {
        self.unanswered = self.unanswered.checked_sub(1).ok_or(BadFrame("an answer to no checkpoint"))?;
        Ok(())
    }
}
