//! When a connection counts as lost, against a made-up kernel that doubles its pauses.

use std::time::Duration;

use ferry::transport::tcp::health::{Health, Liveness, Sample};
use socket2::{Domain, Socket, Type};

const LOOK: Duration = Duration::from_millis(500);
const CUT: Duration = Duration::from_secs(1000);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// How long after the cut the host is given up, unless a packet gets through first.
fn verdict(timeout: u64, outage: Duration, longest_pause: Duration, is_shut: bool) -> Option<Duration> {
    let (health, mut liveness) = (Health::new(seconds(timeout), 15), Liveness::default());
    let (mut pause, mut tries) = (Duration::from_millis(200), 0u8);
    let mut next_try = pause;
    // With a shut window the last answer may be old.
    let quiet_before = if is_shut { longest_pause } else { seconds(timeout / 8) };
    for elapsed in (0..).map(|looks| LOOK * looks) {
        while next_try <= elapsed {
            if next_try >= outage {
                return None;
            }
            (tries, pause) = (tries.wrapping_add(1), longest_pause.min(pause * 2));
            next_try += pause;
        }
        let (retransmits, probes) = if is_shut { (0, tries) } else { (tries, 0) };
        let sample = Sample { has_queued: true, retransmits, probes, quiet: quiet_before + elapsed };
        if health.judge(&mut liveness, sample, CUT + elapsed) {
            return Some(elapsed);
        }
    }
    unreachable!()
}

#[test]
fn a_shorter_outage_is_survived_and_a_cut_shows_within_a_pause() {
    for timeout in [2, 5, 30, 60, 300, 3600] {
        for longest_pause in [seconds(u64::div_ceil(timeout, 8).min(120)), seconds(120)] {
            for is_shut in [false, true] {
                let case = format!("{timeout} {longest_pause:?} {is_shut}");
                assert_eq!(verdict(timeout, seconds(timeout), longest_pause, is_shut), None, "{case}");
                let noticed = verdict(timeout, Duration::MAX, longest_pause, is_shut).unwrap();
                assert!(noticed <= seconds(timeout + 4) + longest_pause.min(seconds(timeout + 2)), "{case}");
            }
        }
    }
}

#[test]
fn an_answer_between_two_looks_starts_the_time_again() {
    let (health, mut liveness) = (Health::new(seconds(2), 15), Liveness::default());
    for look in 0..100 {
        let sample = Sample { has_queued: true, retransmits: 1 + look % 2, probes: 0, quiet: LOOK / 2 };
        assert!(!health.judge(&mut liveness, sample, CUT + LOOK * look.into()));
    }
}

#[test]
fn keep_alive_probes_until_the_time_out_has_passed_and_not_much_longer() {
    for timeout in (2..130).chain([500, 3600, 86400]) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        Health::new(seconds(timeout), 15).configure(&socket).unwrap();
        let (interval, probes) =
            (socket.tcp_keepalive_interval().unwrap(), socket.tcp_keepalive_retries().unwrap());
        assert!(interval * (probes - 1) > seconds(timeout), "{timeout}");
        assert!(socket.tcp_keepalive_time().unwrap() + interval * probes <= seconds(timeout) + interval * 3);
    }
}

#[test]
fn a_kernel_that_would_give_up_first_is_told_not_to() {
    for (timeout, kernel_retries, is_told) in [(60, 15, false), (1000, 15, true), (60, 5, true)] {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        Health::new(seconds(timeout), kernel_retries).configure(&socket).unwrap();
        assert_eq!(socket.tcp_user_timeout().unwrap().is_some_and(|it| it > seconds(86400)), is_told);
    }
}
