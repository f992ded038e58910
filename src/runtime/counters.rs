//! The counters as last published, for readers that cannot get at the engine.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::stats::{Stats, VARIABLES};

static VALUES: [AtomicU64; VARIABLES.len()] = [const { AtomicU64::new(0) }; _];
/// Operations that the host has done by itself, in memory that it maps. It counts them under its own lock.
pub static MAPPED_OPERATIONS: AtomicU64 = AtomicU64::new(0);
pub static MAPPED_BYTES: AtomicU64 = AtomicU64::new(0);
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// Any thread or signal handler may call this. If `refresh` cannot publish, a waiting rank soon does.
pub fn read(index: usize, refresh: impl FnOnce()) -> u64 {
    IS_WANTED.store(true, Relaxed);
    refresh();
    VALUES.get(index).map_or(0, |value| value.load(Relaxed))
}

pub(super) fn are_wanted() -> bool {
    IS_WANTED.load(Relaxed)
}

pub(super) fn publish(stats: &Stats) {
    IS_WANTED.store(false, Relaxed);
    VALUES.iter().zip(VARIABLES).for_each(|(value, variable)| value.store((variable.read)(stats), Relaxed));
}
