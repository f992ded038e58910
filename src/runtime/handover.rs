//! Decides who attends to the engine, and wakes those who wait outside its lock.
//!
//! While the rank polls, the background thread only looks in now and then. Once it finds that the rank has not polled
//! since its last look, it takes over: it runs rounds, and *watches* the descriptors between them. A thread of the
//! rank's that sleeps watches them too. Any call can spoil what a watcher has prepared, or take its news, so that rings
//! its bell.
//!
//! All of this is used under the runtime's lock, and makes no system call but through [`Bell`].

/// Ends every wait for it, from when it is rung until it is silenced.
pub trait Bell {
    fn ring(&self);
    fn silence(&self);
}

/// What the background thread is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Run a round, and then another or else watch.
    Work,
    ComeBack,
    /// Wait for the bell.
    Park,
}

pub struct Handover<B> {
    /// Whether anyone needs a bell, which is all that most calls need to know.
    is_watched: bool,
    is_thread_on_timer: bool,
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
        Self {
            is_watched: false,
            is_thread_on_timer: true,
            polls_seen: 0,
            thread_bell,
            yielders: 0,
            sleepers: 0,
            are_sleepers_roused: false,
            sleepers_bell,
        }
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    fn note_watchers(&mut self) {
        self.is_watched = !self.is_thread_on_timer || self.has_sleepers();
    }

    fn has_sleepers(&self) -> bool {
        self.sleepers > 0 && !self.are_sleepers_roused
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
        self.has_sleepers().then(|| self.rouse_sleepers()).is_some()
    }

    /// Puts the thread back on its timer.
    pub fn recall_thread(&mut self, polls: u64) {
        if !std::mem::replace(&mut self.is_thread_on_timer, true) {
            self.polls_seen = polls;
            self.note_watchers();
            self.thread_bell.ring();
        }
    }

    fn rouse_sleepers(&mut self) {
        self.are_sleepers_roused = true;
        self.note_watchers();
        self.sleepers_bell.ring();
    }

    /// For the thread, given how many times the rank has polled.
    pub fn visit(&mut self, polls: u64) -> Duty {
        let has_polled = std::mem::replace(&mut self.polls_seen, polls) != polls;
        let duty = match () {
            () if self.sleepers > 0 => Duty::Park,
            () if has_polled || self.yielders > 0 => Duty::ComeBack,
            () => Duty::Work,
        };
        self.is_thread_on_timer = duty == Duty::ComeBack;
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

    pub fn is_rank_resting(&self) -> bool {
        self.sleepers + self.yielders > 0
    }

    /// A rank that has lost its core is not away.
    pub fn count_yielder(&mut self, is_yielding: bool) {
        self.yielders = if is_yielding { self.yielders + 1 } else { self.yielders - 1 };
    }
}
