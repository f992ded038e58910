//! The thread that moves messages while the program computes. [`super::handover`] tells it what to do.

use std::time::Duration;

use super::handover::QUICKEST;

/// After this many wake-ups in a row that came to nothing, the thread pauses. A descriptor can stay readable, as a
/// listener does that has no room to accept.
const MAX_IDLE_WAKEUPS: u32 = 64;
const PAUSE: Duration = Duration::from_millis(4);

/// How a visit has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    /// Come again at once.
    Worked,
    /// Wait for the network, for this long at most.
    Watch(Duration),
    ComeBack(Duration),
    Park,
    /// The program is inside ferry.
    Busy,
    Stopped,
}

/// `wait` takes whether to watch the network, and a time-out. It says whether the bell rang, and silences that.
pub fn run(visit: impl Fn() -> Visit, wait: impl Fn(bool, Option<Duration>) -> bool) {
    let (mut period, mut idle_wakeups) = (QUICKEST, 0);
    loop {
        let outcome = visit();
        (period, idle_wakeups) = match outcome {
            Visit::ComeBack(period) => (period, 0),
            Visit::Busy => (period, 0),
            Visit::Watch(_) => (QUICKEST, idle_wakeups % MAX_IDLE_WAKEUPS + 1),
            _ => (QUICKEST, 0),
        };
        let mut has_rung = match outcome {
            Visit::Worked => false,
            Visit::Watch(_) if idle_wakeups == MAX_IDLE_WAKEUPS => wait(false, Some(PAUSE)),
            Visit::Watch(timeout) => wait(true, Some(timeout)),
            Visit::ComeBack(_) | Visit::Busy => wait(false, Some(period)),
            Visit::Park => wait(false, None),
            Visit::Stopped => return,
        };
        while has_rung {
            period = QUICKEST;
            has_rung = wait(false, Some(period));
        }
    }
}
