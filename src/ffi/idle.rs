//! Has a waiting rank give up its core, if anyone else wants it.
//!
//! Counting ranks would miss spawned jobs, threads and other users. So a rank that has waited a while tries
//! yielding, and goes on doing so at every idle poll for as long as the kernel really switches it out.

use nix::sys::resource::{UsageWho, getrusage};

/// Idle polls between yields, when the core seems to be this rank's alone.
const PATIENCE: u32 = 256;
/// Yields between looks at whether they led anywhere.
const SAMPLE: u32 = 8;

pub struct Idle {
    is_enabled: bool,
    is_crowded: bool,
    idle_polls: u32,
    yields: u32,
    switches: i64,
}

impl Idle {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, is_crowded: false, idle_polls: 0, yields: 0, switches: 0 }
    }

    #[inline]
    pub fn reset(&mut self) {
        self.idle_polls = 0;
    }

    /// Counts an idle poll, and says whether to yield now.
    #[inline]
    pub fn should_yield(&mut self) -> bool {
        self.idle_polls += 1;
        let is_due = self.is_crowded || self.idle_polls >= PATIENCE;
        if is_due {
            self.count_yield();
        }
        is_due && self.is_enabled
    }

    fn count_yield(&mut self) {
        (self.idle_polls, self.yields) = (0, self.yields.wrapping_add(1));
        let sample = if self.is_crowded { 8 * SAMPLE } else { SAMPLE };
        if self.yields == 1 || self.yields > sample {
            let switches =
                getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches());
            if self.yields > 1 {
                self.is_crowded = self.is_enabled && switches - self.switches >= i64::from(sample / 4);
            }
            (self.switches, self.yields) = (switches, 1);
        }
    }
}
