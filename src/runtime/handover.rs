//! Decides who attends to the engine, and wakes those who wait outside its lock.
//!
//! While the rank polls, the background thread only looks in now and then. Once it finds that the rank has not polled
//! for a period, it takes over: it runs rounds, and *watches* the descriptors between them. A thread of the rank's that
//! sleeps watches them too. Any call can spoil what a watcher has prepared, or take its news, so that rings its bell.
//!
//! All of this is used under the runtime's lock, and makes no system call but through [`Bell`].

use std::time::Duration;

/// How often the thread looks in: after there has been work for it, and at the least.
pub const QUICKEST: Duration = Duration::from_micros(500);
const SLOWEST: Duration = Duration::from_millis(8);

/// Ends every wait for it, from when it is rung until it is silenced.
pub trait Bell {
    fn ring(&self);
    fn silence(&self);
}

/// What the background thread is to do next. Its bell ends any wait, and it then comes back after [`QUICKEST`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Run a round, and then another or else watch.
    Work,
    ComeBack(Duration),
    Park,
}

pub struct Handover<B> {
    /// Whether anyone watches or is parked, which is all that most calls need to know.
    is_watched: bool,
    has_new_work: bool,
    /// `None` while the thread is on no timer.
    period: Option<Duration>,
    polls_seen: u64,
    thread_bell: B,
    /// Of the rank's threads.
    yielders: u32,
    sleepers: u32,
    are_sleepers_roused: bool,
    sleepers_bell: B,
}

impl<B: Bell> Handover<B> {
    pub fn new(thread_bell: B, sleepers_bell: B) -> Self {
        let (is_watched, has_new_work, polls_seen, yielders, sleepers, are_sleepers_roused) =
            Default::default();
        let period = Some(QUICKEST);
        Self {
            is_watched,
            has_new_work,
            period,
            polls_seen,
            thread_bell,
            yielders,
            sleepers,
            are_sleepers_roused,
            sleepers_bell,
        }
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    fn has_sleepers(&self) -> bool {
        self.sleepers > 0 && !self.are_sleepers_roused
    }

    /// Whether the thread will look in within the quickest period or two, if it is not watching.
    #[inline(always)]
    pub fn is_hurrying(&self) -> bool {
        self.has_new_work
    }

    /// Something has been started that the thread should soon carry on, if the rank does not.
    pub fn hurry(&mut self, polls: u64) {
        self.has_new_work = true;
        if self.period.is_some_and(|period| period > QUICKEST) {
            self.ring_thread(polls);
        }
    }

    /// After a poll. `has_news` must say whether it found any, or else prepare the sleepers' wake-up again.
    pub fn polled(&mut self, polls: u64, has_news: impl FnOnce() -> bool) {
        self.recall_thread(polls);
        if self.has_sleepers() && has_news() {
            self.rouse_sleepers();
        }
    }

    /// After any other call. Says whether it has roused a sleeper.
    pub fn called(&mut self, polls: u64, has_backlog: bool) -> bool {
        if has_backlog {
            self.recall_thread(polls);
        }
        let has_sleepers = self.has_sleepers();
        self.rouse_sleepers();
        has_sleepers
    }

    /// Puts the thread back on its timer.
    pub fn recall_thread(&mut self, polls: u64) {
        if self.period.is_none() {
            self.ring_thread(polls);
        }
    }

    fn ring_thread(&mut self, polls: u64) {
        (self.period, self.polls_seen) = (Some(QUICKEST), polls);
        self.note_watchers();
        self.thread_bell.ring();
    }

    fn rouse_sleepers(&mut self) {
        if self.has_sleepers() {
            self.are_sleepers_roused = true;
            self.note_watchers();
            self.sleepers_bell.ring();
        }
    }

    fn note_watchers(&mut self) {
        self.is_watched = self.period.is_none() || self.has_sleepers();
    }

    /// For the thread, given how many times the rank has polled.
    pub fn visit(&mut self, polls: u64) -> Duty {
        let has_polled = std::mem::replace(&mut self.polls_seen, polls) != polls;
        let has_new_work = std::mem::take(&mut self.has_new_work);
        let (duty, period) = if self.sleepers > 0 {
            (Duty::Park, None)
        } else if has_polled || self.yielders > 0 {
            let period = self.period.filter(|_| !has_new_work).map_or(QUICKEST, |it| (it * 2).min(SLOWEST));
            (Duty::ComeBack(period), Some(period))
        } else {
            (Duty::Work, None)
        };
        self.period = period;
        self.note_watchers();
        duty
    }

    /// False if the bell is still ringing for an earlier sleeper.
    pub fn begin_sleep(&mut self) -> bool {
        self.sleepers += u32::from(!self.are_sleepers_roused);
        self.note_watchers();
        !self.are_sleepers_roused
    }

    /// The rank may leave without another poll.
    pub fn end_sleep(&mut self, polls: u64) {
        self.sleepers -= 1;
        if self.sleepers == 0 {
            if std::mem::take(&mut self.are_sleepers_roused) {
                self.sleepers_bell.silence();
            }
            self.recall_thread(polls);
        }
        self.note_watchers();
    }

    /// A rank that has lost its core is not away.
    pub fn count_yielder(&mut self, is_yielding: bool) {
        self.yielders = if is_yielding { self.yielders + 1 } else { self.yielders - 1 };
    }
}
