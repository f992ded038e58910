//! A thread that sends what the program leaves behind when it goes off to compute: the end of a merged burst,
//! or messages that waited for a connection or for room. It starts the first time that there is any.

use std::io;
use std::thread::{self, JoinHandle};
use std::time::Duration;

const QUICKEST: Duration = Duration::from_millis(1);
const SLOWEST: Duration = Duration::from_millis(32);

/// What the thread has found on one of its visits.
pub enum Visit {
    /// With when to come again, if at all.
    Done(Option<Duration>),
    /// The program is inside ferry.
    Busy,
    Stopped,
}

/// Waking the thread costs a system call, so it keeps looking for a while, ever less often, before it sleeps.
#[derive(Default)]
pub struct Background {
    thread: Option<JoinHandle<()>>,
    /// `None` while it sleeps.
    period: Option<Duration>,
    has_new_work: bool,
    polls_seen: u64,
}

impl Background {
    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.period.is_none()
    }

    /// Whether it will come within the quickest period or two.
    #[inline]
    pub fn is_hurrying(&self) -> bool {
        self.has_new_work
    }

    /// `visit` is what the thread does each time, should it have to be started.
    pub fn hurry(&mut self, visit: impl Fn() -> Visit + Send + 'static) -> io::Result<()> {
        self.has_new_work = true;
        match (self.period.replace(QUICKEST), &self.thread) {
            (Some(QUICKEST), _) => {}
            (_, Some(thread)) => thread.thread().unpark(),
            (_, None) => self.thread = Some(crate::process::thread::spawn("ferry-send", || run(visit))?),
        }
        Ok(())
    }

    /// Whether the program has not polled since the last visit.
    pub fn is_unattended(&mut self, polls: u64) -> bool {
        std::mem::replace(&mut self.polls_seen, polls) == polls
    }

    /// Ends a visit.
    pub fn next_period(&mut self, has_backlog: bool) -> Option<Duration> {
        let period = if std::mem::take(&mut self.has_new_work) { QUICKEST } else { self.period? * 2 };
        self.period = (period <= SLOWEST || has_backlog).then_some(period.min(SLOWEST));
        self.period
    }

    /// Call it once the thread's next visit will find ferry stopped.
    pub fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn run(visit: impl Fn() -> Visit) {
    let mut period = Some(QUICKEST);
    loop {
        period.map_or_else(thread::park, thread::park_timeout);
        period = match visit() {
            Visit::Done(next) => next,
            // Whatever woke this thread must not be forgotten.
            Visit::Busy => Some(period.map_or(QUICKEST, |period| period.min(4 * QUICKEST))),
            Visit::Stopped => return,
        };
    }
}
