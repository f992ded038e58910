//! A thread that sends what the program leaves behind when it goes off to compute: the end of a merged burst,
//! or messages that waited for a connection or for room. It starts the first time that there is any.

use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::runtime::{self, Runtime};

const QUICKEST: Duration = Duration::from_millis(1);
const SLOWEST: Duration = Duration::from_millis(32);

/// Waking the thread costs a system call, so it keeps looking for a while, ever less often, before it sleeps.
#[derive(Default)]
pub struct Courier {
    thread: Option<JoinHandle<()>>,
    /// `None` while it sleeps.
    period: Option<Duration>,
    has_new_work: bool,
    polls_seen: u64,
}

impl Courier {
    /// Call it once the runtime is out of the thread's reach.
    pub fn stop(&mut self) {
        if let Some(courier) = self.thread.take() {
            courier.thread().unpark();
            let _ = courier.join();
        }
    }
}

impl Runtime {
    /// For a message that is being held: it leaves within the quickest period or two.
    #[inline]
    pub fn hurry_courier(&mut self) {
        if !self.courier.has_new_work {
            self.wake_courier();
        }
    }

    /// Call it before returning to a program that may not come back for a while.
    #[inline]
    pub fn mind_backlog(&mut self) {
        if self.engine.has_backlog() && self.courier.period.is_none() {
            self.wake_courier();
        }
    }

    #[cold]
    fn wake_courier(&mut self) {
        self.courier.has_new_work = true;
        if self.courier.period.replace(QUICKEST) == Some(QUICKEST) {
            return;
        } else if let Some(courier) = &self.courier.thread {
            return courier.thread().unpark();
        }
        match crate::process::thread::spawn("ferry-courier", run) {
            Ok(courier) => self.courier.thread = Some(courier),
            Err(error) => {
                log::warn!(
                    "cannot start a thread to send for ranks that compute, so no sends are merged: {error}"
                );
                self.engine.stop_merging();
            }
        }
    }

    /// Returns when to come again.
    fn do_round(&mut self) -> Option<Duration> {
        let is_unattended =
            std::mem::replace(&mut self.courier.polls_seen, self.engine.polls()) == self.engine.polls();
        if is_unattended && self.engine.has_backlog() {
            self.while_counters_stand_still(|it| it.engine.send_in_background());
        }
        let is_lively = std::mem::take(&mut self.courier.has_new_work);
        let period = if is_lively { QUICKEST } else { self.courier.period? * 2 };
        self.courier.period = (period <= SLOWEST || self.engine.has_backlog()).then_some(period.min(SLOWEST));
        self.courier.period
    }
}

fn run() {
    let mut period = Some(QUICKEST);
    loop {
        period.map_or_else(thread::park, thread::park_timeout);
        match runtime::visit(Runtime::do_round) {
            Some(Some(next)) => period = next,
            // The program is inside ferry. Whatever woke this thread must not be forgotten.
            Some(None) => period = Some(period.map_or(QUICKEST, |period| period.min(4 * QUICKEST))),
            None => return,
        }
    }
}
