//! Shares a runtime between the rank and its background thread, and lets either sleep with no lock held.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::background::{self, Visit};
use super::bell::EventBell;
use super::counters;
use super::crew::Crew;
use super::crowding::OWN_WAKES;
use super::handover::{Bell, Duty};
use super::lock::Lock;
use super::rank::{BUDGET_INTERVAL, Runtime};
use super::vigil::Stance;
use crate::diagnosis::Names;
use crate::engine::{Host, Shift};
use crate::process::thread;
use crate::transport::Repose;
use crate::transport::tcp::poller::Poller;

/// How long a light sleep lasts: a tick of the transport's clock.
const LIGHT_SLEEP: Duration = Duration::from_millis(4);
/// The transport checks its connections' health about this often.
const LONGEST_WATCH: Duration = Duration::from_millis(500);

/// The rank's side.
impl<H: Host + Names + Send> Runtime<H> {
    /// The rank has polled while others watched.
    #[cold]
    pub(super) fn take_over(&mut self, has_news: bool) {
        let engine = &mut self.engine;
        self.handover
            .polled(engine.polls(), || has_news || engine.transport().prepare_to_sleep() == Repose::None);
    }

    /// Call it after anything but a poll that may leave output behind, or end another thread's wait.
    #[inline(always)]
    pub fn note_call(&mut self) {
        if self.handover.is_watched() {
            self.tell_watchers();
        }
    }

    #[cold]
    fn tell_watchers(&mut self) {
        if self.handover.called(self.engine.polls(), self.engine.has_backlog()) {
            self.waiting.end_wait();
        }
    }

    /// Keeps the thread out until as many calls have said otherwise.
    pub fn pause_background(&mut self, is_paused: bool) {
        let pauses = &mut self.crew.pauses;
        *pauses = if is_paused { *pauses + 1 } else { *pauses - 1 };
        self.tell_engine();
        self.handover.recall_thread(self.engine.polls());
    }

    fn tell_engine(&mut self) {
        let Crew { thread, wants_merging, pauses, .. } = &self.crew;
        self.engine.set_background(thread.is_some() && *pauses == 0, *wants_merging);
    }

    /// Gives up the core, after a round that has said to. `outside` runs the rest with the host's own lock let go.
    pub fn rest(home: &Lock<Self>, may_sleep: bool, outside: impl FnOnce(&dyn Fn())) {
        let Some(sleep) = home.with(|it| it.begin_rest(may_sleep)) else { return };
        match sleep {
            Rest::None => {}
            Rest::Yield => {
                outside(&std::thread::yield_now);
                home.with(|it| {
                    it.handover.count_yielder(false);
                    it.waiting.count_yield();
                    it.keep_vigil(Stance::Rested);
                });
            }
            Rest::Sleep(bell, network, timeout) => {
                outside(&|| _ = bell.wait(Some(network.as_fd()), Some(timeout)));
                home.with(|it| {
                    it.handover.end_sleep(it.engine.polls());
                    it.keep_vigil(Stance::Rested);
                });
            }
        }
    }

    fn begin_rest(&mut self, may_sleep: bool) -> Rest {
        // A rank that waits is hardly ever outside ferry.
        if counters::are_wanted() {
            self.publish_counters();
        }
        if let Some(longest) = self.waiting.choose_rest(may_sleep) {
            let Some(timeout) = self.prepare_to_sleep(longest) else { return Rest::None };
            if self.handover.begin_sleep() {
                self.sleeps += 1;
                self.publish_counters();
                return Rest::Sleep(
                    self.crew.sleepers_bell.clone(),
                    self.engine.transport().poller().clone(),
                    timeout,
                );
            }
        }
        self.handover.count_yielder(true);
        Rest::Yield
    }

    /// Returns for how long, unless there is news.
    fn prepare_to_sleep(&mut self, longest: Duration) -> Option<Duration> {
        match self.engine.transport().prepare_to_sleep() {
            Repose::None => None,
            _ if self.engine.has_unsent_news() => None,
            Repose::Light => Some(longest.min(LIGHT_SLEEP)),
            Repose::Deep if self.engine.is_holding_senders() => Some(longest.min(BUDGET_INTERVAL)),
            Repose::Deep => Some(longest),
        }
    }
}

enum Rest {
    None,
    Yield,
    Sleep(EventBell, Poller, Duration),
}

/// The thread's side.
impl<H: Host + Names + Send> Runtime<H> {
    pub(super) fn start_background(&mut self) {
        if !std::mem::take(&mut self.crew.wants_thread) {
            return;
        }
        let (home, bell) = (self.home, self.crew.thread_bell.clone());
        let network = self.engine.transport().poller().clone();
        let visit = move || home.visit(Self::visit).map_or(Visit::Stopped, |it| it.unwrap_or(Visit::Busy));
        let wait = move |watches: bool, timeout| {
            let has_rung = bell.wait(watches.then(|| network.as_fd()), timeout);
            OWN_WAKES.fetch_add(1, Ordering::Relaxed);
            has_rung.then(|| bell.silence()).is_some()
        };
        let started = thread::spawn("ferry", move || {
            thread::ask_for_short_turns();
            background::run(visit, wait);
        });
        match started {
            Ok(thread) => self.crew.thread = Some(thread),
            Err(error) => self.notices().once("thread", || {
                format!("cannot start a thread, so messages move only inside MPI calls and no sends are merged: {error}")
            }),
        }
        self.tell_engine();
    }

    fn visit(&mut self, may_block: &dyn Fn()) -> Visit {
        match self.handover.visit(self.engine.polls()) {
            Duty::ComeBack => return Visit::Attended,
            Duty::Work if self.crew.pauses == 0 => {}
            Duty::Work | Duty::Park => return Visit::Park,
        }
        // Readers take the counters as they are now, instead of waiting.
        self.publish_counters();
        may_block();
        if self.engine.budget_needs_minding() {
            self.mind_budget(true);
        }
        match self.engine.work_in_background() {
            Shift::Busy { has_sent } => {
                self.waiting.end_wait();
                if has_sent { Visit::Helped } else { Visit::Worked }
            }
            Shift::Blocked if self.engine.has_backlog() => Visit::Busy,
            Shift::Blocked => Visit::Park,
            Shift::Idle => self.prepare_to_sleep(LONGEST_WATCH).map_or(Visit::Worked, Visit::Watch),
        }
    }
}
