//! The real lock, hand-over and loop of the background thread under loom, which tries every order of their steps.
//!
//! The network is one mailbox whose wake-up, like a doorbell's, is used up by the first arrival or poll. No long
//! time-out ever ends here, so a wake-up that is lost leaves its work undone.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferry::runtime::background::{self, Visit};
use ferry::runtime::handover::{Bell, Duty, Handover};
use ferry::runtime::{Halt, Lock, State};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU8;
use loom::sync::{Condvar, Mutex};
use loom::thread::{JoinHandle, spawn, yield_now};

const THREAD: usize = 0;
const SLEEPERS: usize = 1;

struct Checked(AtomicU8);

impl State for Checked {
    fn load(&self, order: Ordering) -> u8 {
        self.0.load(order)
    }

    fn store(&self, value: u8, order: Ordering) {
        // Loom lets a plain store race with a failed exchange for ever.
        self.0.swap(value, order);
    }

    fn compare_exchange(&self, from: u8, to: u8, success: Ordering, failure: Ordering) -> Result<u8, u8> {
        self.0.compare_exchange(from, to, success, failure)
    }

    fn yield_now() {
        yield_now();
    }
}

#[derive(Default)]
struct Descriptors {
    is_ringing: [bool; 2],
    is_readable: bool,
    /// What each thread that waits is waiting for: a bell, and perhaps the network.
    waits: Vec<(usize, bool)>,
    running: usize,
    is_over: bool,
}

impl Descriptors {
    fn ends(&self, (bell, watches): (usize, bool)) -> bool {
        self.is_ringing[bell] || (watches && self.is_readable) || self.is_over
    }
}

#[derive(Default)]
struct Kernel {
    descriptors: Mutex<Descriptors>,
    change: Condvar,
    mail: Cell<u32>,
    is_armed: Cell<bool>,
    /// What a test takes away from the protocol, to show that it would notice.
    mute_bell: Option<usize>,
}

impl Kernel {
    fn update<R>(&self, change: impl FnOnce(&mut Descriptors) -> R) -> R {
        let result = change(&mut self.descriptors.lock().unwrap());
        self.change.notify_all();
        result
    }

    fn deliver(&self) {
        self.update(|it| {
            self.mail.set(self.mail.get() + 1);
            it.is_readable |= self.is_armed.take();
        });
    }

    fn take_mail(&self) -> u32 {
        self.descriptors.lock().unwrap().is_readable = false;
        self.is_armed.set(false);
        self.mail.take()
    }

    /// False if there is mail already.
    fn arm(&self) -> bool {
        let _step = self.descriptors.lock().unwrap();
        self.is_armed.set(true);
        self.mail.get() == 0
    }

    fn wait(&self, wait: (usize, bool)) {
        let mut descriptors = self.descriptors.lock().unwrap();
        descriptors.waits.push(wait);
        self.change.notify_all();
        while !descriptors.ends(wait) {
            descriptors = self.change.wait(descriptors).unwrap();
        }
        let index = descriptors.waits.iter().position(|&it| it == wait).unwrap();
        descriptors.waits.remove(index);
    }

    /// Until every other thread has ended, or waits in vain.
    fn await_standstill(&self) {
        let mut it = self.descriptors.lock().unwrap();
        while it.waits.len() < it.running || it.waits.iter().any(|&wait| it.ends(wait)) {
            it = self.change.wait(it).unwrap();
        }
    }
}

struct ModelBell(Rc<Kernel>, usize);

impl Bell for ModelBell {
    fn ring(&self) {
        self.0.update(|it| it.is_ringing[self.1] |= self.0.mute_bell != Some(self.1));
    }

    fn silence(&self) {
        self.0.update(|it| it.is_ringing[self.1] = false);
    }
}

struct Runtime {
    handover: Handover<ModelBell>,
    polls: u64,
    has_backlog: bool,
    received: u32,
    /// Loom fails an access that is not ordered after the one before.
    guard: UnsafeCell<()>,
}

impl Halt for Runtime {
    fn halt(&mut self) {}
}

impl Runtime {
    fn round(&mut self, kernel: &Kernel) -> bool {
        self.guard.with_mut(|_| ());
        let mail = kernel.take_mail();
        self.received += mail;
        std::mem::take(&mut self.has_backlog) || mail > 0
    }

    fn poll(&mut self, kernel: &Kernel) {
        self.polls += 1;
        let is_busy = self.round(kernel);
        if self.handover.is_watched() {
            self.handover.polled(self.polls, || is_busy || !kernel.arm());
        }
    }
}

#[derive(Clone)]
struct Process {
    kernel: Rc<Kernel>,
    lock: Rc<Lock<Runtime, Checked>>,
    /// The host lets one of its threads in at a time.
    host: Rc<Mutex<()>>,
}

impl Process {
    fn new(mute_bell: Option<usize>) -> Self {
        let kernel = Rc::new(Kernel { mute_bell, ..Kernel::default() });
        // SAFETY: both are atomic, and hold 0.
        let lock = Rc::new(unsafe { Lock::from_zeros(Checked(AtomicU8::new(0)), Checked(AtomicU8::new(0))) });
        let [thread, sleepers] = [THREAD, SLEEPERS].map(|bell| ModelBell(Rc::clone(&kernel), bell));
        let handover = Handover::new(thread, sleepers);
        assert!(lock.install(Runtime {
            handover,
            polls: 1,
            has_backlog: false,
            received: 0,
            guard: UnsafeCell::new(())
        }));
        Self { kernel, lock, host: Rc::default() }
    }

    fn start(&self, work: fn(&Self)) -> JoinHandle<()> {
        let process = self.clone();
        self.kernel.update(|it| it.running += 1);
        spawn(move || {
            work(&process);
            process.kernel.update(|it| it.running -= 1);
        })
    }

    fn with<R>(&self, work: impl FnOnce(&mut Runtime) -> R) -> R {
        let _host = self.host.lock().unwrap();
        self.lock.with(work).expect("nothing has panicked")
    }

    fn poll(&self) {
        self.with(|it| it.poll(&self.kernel));
    }

    fn send(&self) {
        self.with(|it| {
            it.guard.with_mut(|_| ());
            it.has_backlog = true;
            if it.handover.is_watched() {
                it.handover.called(it.polls, true);
            }
        });
    }

    /// Blocks until a message has come.
    fn receive(&self) {
        while !self.kernel.update(|it| it.is_over) {
            let step = self.with(|it| {
                it.poll(&self.kernel);
                (it.received == 0).then(|| self.kernel.arm() && it.handover.begin_sleep())
            });
            match step {
                None => return,
                Some(false) => yield_now(),
                Some(true) => {
                    self.kernel.wait((SLEEPERS, true));
                    // The wait may have ended by then, and the thread leave without another poll.
                    if self.with(|it| (it.handover.end_sleep(it.polls), it.received).1) > 0 {
                        return;
                    }
                }
            }
        }
    }

    fn run_background(&self) {
        let visit = |it: &mut Runtime, _: &dyn Fn()| match it.handover.visit(it.polls) {
            Duty::ComeBack => Visit::Attended,
            Duty::Park => Visit::Park,
            Duty::Work if it.round(&self.kernel) || !self.kernel.arm() => Visit::Worked,
            Duty::Work => Visit::Watch(Duration::MAX),
        };
        let wait = |watches, timeout: Option<Duration>| {
            if timeout.is_some_and(|it| it < Duration::MAX) {
                yield_now()
            } else {
                self.kernel.wait((THREAD, watches))
            }
            std::mem::take(&mut self.kernel.descriptors.lock().unwrap().is_ringing[THREAD])
        };
        let visit = || {
            let is_over = self.kernel.descriptors.lock().unwrap().is_over;
            if is_over { Visit::Stopped } else { self.lock.visit(visit).unwrap().unwrap_or(Visit::Busy) }
        };
        background::run(visit, wait);
    }

    /// Whether all came to be done: this many messages, the backlog, and every thread but the background one.
    fn finish(&self, threads: Vec<JoinHandle<()>>, messages: u32, watchers: usize) -> bool {
        self.kernel.await_standstill();
        let is_done = self.with(|it| it.received == messages && !it.has_backlog);
        let have_ended = self.kernel.update(|it| (it.is_over = true, it.running == watchers).1);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        self.lock.remove();
        is_done && have_ended
    }
}

/// Whether every order ends well.
fn always(scenario: fn(Process) -> bool, mute_bell: Option<usize>) -> bool {
    let has_failed = Arc::new(AtomicBool::new(false));
    let (mut builder, seen) = (loom::model::Builder::new(), Arc::clone(&has_failed));
    builder.preemption_bound = Some(PREEMPTIONS);
    builder.check(move || _ = seen.fetch_or(!scenario(Process::new(mute_bell)), Ordering::Relaxed));
    !has_failed.load(Ordering::Relaxed)
}

const PREEMPTIONS: usize = 2;

fn poll_then_compute(process: Process) -> bool {
    let threads = vec![process.start(Process::run_background), process.start(|it| it.kernel.deliver())];
    process.poll();
    process.finish(threads, 1, 1)
}

fn send_then_compute(process: Process) -> bool {
    let threads = vec![process.start(Process::run_background)];
    process.send();
    process.poll();
    process.send();
    process.finish(threads, 0, 1)
}

fn sleep_then_compute(process: Process) -> bool {
    let threads = vec![process.start(Process::run_background), process.start(Process::receive)];
    for _ in 0..2 {
        process.kernel.deliver();
        process.kernel.await_standstill();
    }
    process.finish(threads, 2, 1)
}

fn poll_beside_sleepers(process: Process) -> bool {
    let threads = vec![process.start(Process::receive), process.start(Process::receive)];
    process.poll();
    process.kernel.deliver();
    process.poll();
    process.finish(threads, 1, 0)
}

#[test]
fn what_comes_after_the_last_poll_is_received() {
    assert!(always(poll_then_compute, None));
    assert!(!always(poll_then_compute, Some(THREAD)));
}

#[test]
fn what_the_last_send_leaves_is_sent() {
    assert!(always(send_then_compute, None));
    assert!(!always(send_then_compute, Some(THREAD)));
}

#[test]
fn the_thread_takes_over_from_a_rank_that_has_slept() {
    assert!(always(sleep_then_compute, None));
    assert!(!always(sleep_then_compute, Some(THREAD)));
}

#[test]
fn no_thread_sleeps_through_what_another_has_polled() {
    assert!(always(poll_beside_sleepers, None));
    assert!(!always(poll_beside_sleepers, Some(SLEEPERS)));
}
