//! The pace of the thread that moves messages while the program computes.
//!
//! Each look takes the rank's core for some microseconds. So the thread looks often only for as long as somebody has
//! lately been waiting for it, and ever less often otherwise.

use std::time::Duration;

const QUICKEST: Duration = Duration::from_micros(250);
const SLOWEST: Duration = Duration::from_millis(4);
/// The rank counts as away if it does not poll for this long.
const SECOND_LOOK: Duration = Duration::from_micros(500);
/// After this many wake-ups in a row that came to nothing, the thread pauses. A descriptor can stay readable, as a
/// listener does that has no room to accept.
const MAX_IDLE_WAKEUPS: u32 = 64;
const PAUSE: Duration = Duration::from_millis(4);

/// How a visit has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    Worked,
    /// The same, and a peer was waiting for it.
    Helped,
    /// Wait for the network, for this long at most.
    Watch(Duration),
    /// The rank has polled since the last visit, but is outside ferry now.
    Attended,
    /// It is inside ferry, or there is nothing to watch for.
    Busy,
    Park,
    Stopped,
}

/// `wait` takes whether to watch the network, and a time-out. It says whether the bell rang, and silences that.
pub fn run(visit: impl Fn() -> Visit, wait: impl Fn(bool, Option<Duration>) -> bool) {
    let (mut period, mut idle_wakeups, mut is_second_look) = (QUICKEST, 0, false);
    loop {
        let outcome = visit();
        is_second_look = outcome == Visit::Attended && !is_second_look && period > SECOND_LOOK;
        idle_wakeups =
            if matches!(outcome, Visit::Watch(_)) { idle_wakeups % MAX_IDLE_WAKEUPS + 1 } else { 0 };
        let is_rank_here = match outcome {
            Visit::Worked => false,
            Visit::Helped => {
                period = QUICKEST;
                false
            }
            Visit::Watch(_) if idle_wakeups == MAX_IDLE_WAKEUPS => wait(false, Some(PAUSE)),
            Visit::Watch(timeout) => wait(true, Some(timeout)),
            Visit::Attended if is_second_look => wait(false, Some(SECOND_LOOK)),
            Visit::Attended | Visit::Busy => true,
            Visit::Park => wait(false, None),
            Visit::Stopped => return,
        };
        if is_rank_here {
            period = (period * 2).min(SLOWEST);
            wait(false, Some(period));
        }
    }
}
