//! Has a waiting rank give up its core, if anyone else wants it.
//!
//! Counting ranks would miss spawned jobs, threads and other users, so this goes by what the kernel does. A rank
//! that has waited a while tries yielding, and keeps on while that switches it out. Yielding alone is not enough:
//! Hydra puts each rank in a scheduling group of its own, which gets its share whatever it yields. So a rank that
//! keeps losing much of its core also sleeps, until there is news.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};

/// Idle polls between yields, when the core seems to be this rank's alone.
const PATIENCE: u32 = 256;
/// On a crowded core, the most idle polls before a wait's first yield. A yield can cost a whole time slice, so
/// it pays to spin while the peer is running too, and not otherwise.
const MAX_SPIN: u32 = 64;
/// One wait in this many spins for long, to find out whether that pays again.
const TRIAL_INTERVAL: u32 = 16;
const CALM_SPELL: u8 = 64;
/// Yields between looks at whether any led anywhere. On a crowded core most do not.
const SAMPLE: u32 = 2;
const CROWDED_SAMPLE: u32 = 2048;
/// Where most yields do let another process run, a wait tries this many before it sleeps. They cost less.
const YIELDS_BEFORE_SLEEP: u32 = 64;

/// Another process that computes keeps the core for longer than this.
const MIN_TURN: Duration = Duration::from_micros(500);
/// How much time others must take, beyond a quarter of the core, before this rank sleeps. Daemons take less.
const MAX_LOSS: Duration = Duration::from_millis(10);
const SLEEPY_SPELL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Idle {
    is_enabled: bool,
    idle_polls: u32,
    /// In this wait.
    rests: u32,
    spin: u32,
    waits: u32,
    /// In a row, with no rest.
    short_waits: u8,
    crowd: Crowd,
    share: Share,
}

impl Idle {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, ..Self::default() }
    }

    /// Only yields show that a crowd has gone, so a long run of waits that needed none counts too.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowd.is_present && self.short_waits < CALM_SPELL
    }

    /// Something has happened.
    #[inline]
    pub fn end_wait(&mut self) {
        if self.rests > 0 {
            self.waits = self.waits.wrapping_add(1);
            self.spin = if self.waits.is_multiple_of(TRIAL_INTERVAL) { MAX_SPIN / 2 } else { self.spin / 4 };
            (self.share.last_look, self.short_waits) = (None, 0);
        } else {
            self.short_waits = self.short_waits.saturating_add(1);
            self.spin = self.spin.max(self.idle_polls.saturating_mul(2)).min(MAX_SPIN);
        }
        (self.idle_polls, self.rests) = (0, 0);
    }

    /// Counts an idle poll, and says whether to rest.
    #[inline]
    pub fn should_rest(&mut self) -> bool {
        self.idle_polls = self.idle_polls.saturating_add(1);
        let is_crowded = self.crowd.is_present && (self.rests > 0 || self.idle_polls > self.spin);
        (is_crowded || self.idle_polls >= PATIENCE) && self.is_enabled
    }

    /// Counts a rest, and says whether a yield would not be enough.
    pub fn needs_sleep(&mut self, may_sleep: bool) -> bool {
        (self.idle_polls, self.rests) = (0, self.rests.saturating_add(1));
        let is_yield_enough = self.crowd.takes_yields && self.rests <= YIELDS_BEFORE_SLEEP;
        let is_measured = may_sleep && self.crowd.is_present && !is_yield_enough;
        if !is_measured {
            self.share.last_look = None;
        }
        is_measured && self.share.is_short()
    }

    /// Learns from a yield whether the core is crowded, and how much of it this rank loses.
    pub fn count_yield(&mut self) {
        self.crowd.count_yield();
        self.share.look();
    }
}

/// Whether anything else runs on this core.
#[derive(Default)]
struct Crowd {
    is_present: bool,
    takes_yields: bool,
    yields: u32,
    sample: Option<Sample>,
}

/// How often the background thread has woken. Each time it may take the rank's core for a moment, which is no crowd.
pub static OWN_WAKES: AtomicI64 = AtomicI64::new(0);

#[derive(Clone, Copy)]
struct Sample {
    switches: i64,
    own_wakes: i64,
    time: Instant,
    used: Duration,
}

impl Sample {
    fn take() -> Self {
        let switches =
            getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches());
        Self { switches, own_wakes: OWN_WAKES.load(Relaxed), time: Instant::now(), used: processor_time() }
    }

    fn shows_crowd(self, earlier: Self) -> bool {
        let (switches, time) = (self.switches - earlier.switches, self.time - earlier.time);
        let loss = time.saturating_sub(self.used.saturating_sub(earlier.used));
        // A lower count is another thread's, and threads that take turns here want their turns soon.
        !(0..=self.own_wakes - earlier.own_wakes).contains(&switches)
            || (switches > 0 && loss > MIN_TURN.max(time / 8))
    }
}

impl Crowd {
    fn count_yield(&mut self) {
        self.yields += 1;
        if self.yields == 1 || self.yields > if self.is_present { CROWDED_SAMPLE } else { SAMPLE } {
            let sample = Sample::take();
            if let Some(earlier) = self.sample.replace(sample) {
                self.is_present = sample.shows_crowd(earlier);
                self.takes_yields = sample.switches - earlier.switches > i64::from(self.yields / 2);
            }
            self.yields = 1;
        }
    }
}

/// How much of its core this rank loses while it waits.
#[derive(Default)]
struct Share {
    /// The time, and this thread's processor time, at the last look in this wait.
    last_look: Option<(Instant, Duration)>,
    loss: Duration,
    sleeps_until: Option<Instant>,
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

impl Share {
    fn is_short(&mut self) -> bool {
        let now = Instant::now();
        let is_short = self.sleeps_until.is_some_and(|until| now < until);
        self.last_look = (!is_short).then(|| self.last_look.unwrap_or_else(|| (now, processor_time())));
        is_short
    }

    fn look(&mut self) {
        let Some(last) = &mut self.last_look else { return };
        let (now, used) = (Instant::now(), processor_time());
        let (then, used_then) = std::mem::replace(last, (now, used));
        self.loss = (self.loss + (now - then) * 3 / 4).saturating_sub(used.saturating_sub(used_then));
        if self.loss > MAX_LOSS {
            // Sleeping hides the loss, so it is measured again after each spell, from close to the mark.
            (self.sleeps_until, self.loss) = (Some(now + SLEEPY_SPELL), MAX_LOSS * 9 / 10);
        }
    }
}
