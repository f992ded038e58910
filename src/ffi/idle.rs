//! Has a waiting rank give up its core, if anyone else wants it.
//!
//! Counting ranks would miss spawned jobs, threads and other users. So a rank that has waited a while tries
//! yielding, and takes the core for crowded for as long as the kernel really switches it out.

use nix::sys::resource::{UsageWho, getrusage};

/// Idle polls between yields, when the core seems to be this rank's alone.
const PATIENCE: u32 = 256;
/// On a crowded core, the most idle polls before a wait's first yield. A yield can cost a whole time slice, so
/// it pays to spin while the peer is running too, and not otherwise.
const MAX_SPIN: u32 = 64;
/// One wait in this many spins for long, to find out whether that pays again.
const TRIAL_INTERVAL: u32 = 16;
/// Yields between looks at whether any led anywhere. On a crowded core most may not, as the scheduler keeps to a
/// process that is owed time, and Hydra puts each rank in a scheduling group of its own.
const SAMPLE: u32 = 2;
const CROWDED_SAMPLE: u32 = 2048;

#[derive(Default)]
pub struct Idle {
    is_enabled: bool,
    is_crowded: bool,
    idle_polls: u32,
    has_yielded: bool,
    spin: u32,
    waits: u32,
    yields: u32,
    switches: i64,
}

impl Idle {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, ..Self::default() }
    }

    /// Something has happened.
    #[inline]
    pub fn end_wait(&mut self) {
        if self.has_yielded {
            self.waits = self.waits.wrapping_add(1);
            self.spin = if self.waits.is_multiple_of(TRIAL_INTERVAL) { MAX_SPIN / 2 } else { self.spin / 4 };
        } else {
            self.spin = self.spin.max(2 * self.idle_polls).min(MAX_SPIN);
        }
        (self.idle_polls, self.has_yielded) = (0, false);
    }

    /// Counts an idle poll, and says whether to yield now.
    #[inline]
    pub fn should_yield(&mut self) -> bool {
        self.idle_polls += 1;
        let is_due = self.idle_polls >= PATIENCE
            || (self.is_crowded && (self.has_yielded || self.idle_polls > self.spin));
        if is_due {
            self.count_yield();
        }
        is_due && self.is_enabled
    }

    fn count_yield(&mut self) {
        (self.idle_polls, self.has_yielded, self.yields) = (0, true, self.yields + 1);
        let sample = if self.is_crowded { CROWDED_SAMPLE } else { SAMPLE };
        if self.yields == 1 || self.yields > sample {
            let usage = getrusage(UsageWho::RUSAGE_THREAD);
            let switches = usage.map_or(0, |usage| usage.involuntary_context_switches());
            if self.yields > 1 {
                self.is_crowded = self.is_enabled && switches > self.switches;
            }
            (self.switches, self.yields) = (switches, 1);
        }
    }
}
