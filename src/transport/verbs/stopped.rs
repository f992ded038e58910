//! Closed queue pairs. Destroyed at once, one would take with it the shared receive buffers that it was filling.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::queue_pair::QueuePair;
use crate::memory::USUAL_ENTRIES;

/// For devices that never report a queue pair's last receive, such as Soft-RoCE in Linux 6.1.
const BACKSTOP: Duration = Duration::from_secs(2);

struct Entry {
    number: u32,
    queue_pair: Option<QueuePair>,
    outstanding: usize,
    /// Set by the first tick after the stop.
    until: Option<Duration>,
}

pub struct Stopped {
    entries: Vec<Entry>,
    /// The queue pairs that will complete no more receives. One that has failed may be here before it is closed.
    flushed: FxHashSet<u32>,
}

impl Default for Stopped {
    fn default() -> Self {
        let flushed = FxHashSet::with_capacity_and_hasher(USUAL_ENTRIES, Default::default());
        Self { entries: Vec::with_capacity(USUAL_ENTRIES), flushed }
    }
}

impl Stopped {
    /// False if it has been destroyed already.
    pub fn add(&mut self, queue_pair: QueuePair, outstanding: usize, may_hold_receives: bool) -> bool {
        let number = queue_pair.number();
        // One that will not stop is destroyed instead, so that it cannot touch what its owner frees next.
        let queue_pair = queue_pair.stop().is_ok().then_some(queue_pair);
        // These hold no shared buffer. They wait only until the completions that bear their number have been taken.
        let is_kept = queue_pair.is_some();
        let until = (!is_kept || !may_hold_receives).then_some(Duration::ZERO);
        self.entries.push(Entry { number, queue_pair, outstanding, until });
        is_kept
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn mark_flushed(&mut self, number: u32) {
        self.flushed.insert(number);
    }

    /// Whether [`Self::destroy_due`] has work.
    pub fn tick(&mut self, now: Duration) -> bool {
        let mut has_due = false;
        for entry in &mut self.entries {
            if self.flushed.contains(&entry.number) {
                entry.until = Some(Duration::ZERO);
            }
            has_due |= *entry.until.get_or_insert(now + BACKSTOP) <= now;
        }
        has_due
    }

    /// Shows how many requests each had outstanding; and its number, unless that was free for reuse before.
    pub fn destroy_due(&mut self, now: Duration, mut show: impl FnMut(Option<u32>, usize)) {
        for entry in self.entries.extract_if(.., |entry| entry.until.is_some_and(|until| until <= now)) {
            let number = entry.queue_pair.map(|queue_pair| queue_pair.number());
            if !self.flushed.remove(&entry.number) && entry.until != Some(Duration::ZERO) {
                log::debug!("the device never reported the last receive of queue pair {}", entry.number);
            }
            show(number, entry.outstanding);
        }
    }
}
