//! Clocks cheap enough for the poll loop.

use std::time::Duration;

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).map_or(Duration::ZERO, Duration::from)
}

/// Moves in steps of a few milliseconds, and costs no system call on any machine.
#[inline]
pub fn coarse() -> Duration {
    read(ClockId::CLOCK_MONOTONIC_COARSE)
}

/// The calling thread's time on a processor. It costs a system call.
pub fn processor_time() -> Duration {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID)
}

/// Tells when the coarse clock has moved.
#[derive(Default)]
pub struct Clock {
    last: Option<TimeSpec>,
    /// How often it has moved, wrapping.
    pub ticks: u32,
}

impl Clock {
    #[inline]
    pub fn tick(&mut self) -> Option<Duration> {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).ok()?;
        (self.last != Some(now)).then(|| {
            self.ticks = self.ticks.wrapping_add(1);
            Duration::from(*self.last.insert(now))
        })
    }
}

#[inline]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    return read(ClockId::CLOCK_MONOTONIC).as_nanos() as u64;
}
