//! The choice between one copy and two, against made-up timings.

use ferry::engine::copy_choice::{CopyChoice, Way};

const SIZE: usize = 1 << 20;

/// How many of 1,024 messages are streamed, given the ticks that a fetch and a stream take for each.
fn streamed(choice: &mut CopyChoice, size: usize, ticks: impl Fn(u64) -> [u64; 2]) -> usize {
    let is_streamed = |&message: &u64| {
        let way = choice.choose(size);
        choice.learn(way, size, size, ticks(message)[way as usize]);
        way == Way::Stream
    };
    (0..1024).filter(is_streamed).count()
}

#[test]
fn the_first_messages_are_fetched_and_so_are_those_that_follow_an_unfinished_trial() {
    let mut choice = CopyChoice::default();
    let ways: Vec<_> = (0..64).map(|_| choice.choose(SIZE)).collect();
    assert_eq!(ways, [[Way::Direct; 8].as_slice(), &[Way::Stream; 8], &[Way::Direct; 48]].concat());
}

#[test]
fn the_faster_way_carries_all_but_the_trials_and_a_fetch_wins_a_close_race() {
    for (ticks, expected) in [([100, 200], 16), ([100, 95], 16), ([0, 0], 16)] {
        assert_eq!(streamed(&mut CopyChoice::default(), SIZE, |_| ticks), expected, "{ticks:?}");
    }
    assert!(streamed(&mut CopyChoice::default(), SIZE, |_| [200, 100]) >= 1000);
}

#[test]
fn a_cold_start_and_a_lost_core_do_not_decide() {
    let ticks = |message| [200, if message % 100 == 8 { 100_000 } else { 100 }];
    assert!(streamed(&mut CopyChoice::default(), SIZE, ticks) >= 1000);
}

#[test]
fn a_sender_that_starts_to_compute_is_fetched_from_until_it_stops() {
    let mut choice = CopyChoice::default();
    streamed(&mut choice, SIZE, |_| [200, 100]);
    assert!(streamed(&mut choice, SIZE, |_| [200, 100_000]) <= 20);
    assert!(streamed(&mut choice, SIZE, |_| [200, 100]) >= 1000);
}

#[test]
fn sizes_are_judged_apart() {
    let mut choice = CopyChoice::default();
    streamed(&mut choice, 64 * SIZE, |_| [200, 100]);
    assert_eq!(streamed(&mut choice, SIZE / 8, |_| [100, 200]), 16);
    assert_eq!(choice.choose(64 * SIZE), Way::Stream);
}
