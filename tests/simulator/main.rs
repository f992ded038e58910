//! Real engines, links and mailboxes on a simulated network, checked at every step against a plain model of MPI's matching.
//!
//! A seed decides everything. `FERRY_SEEDS=17` replays one, and `FERRY_SEEDS=0..100000` runs a range:
//!
//! ```text
//! FERRY_SEEDS=0..100000 cargo test --test simulator seeds -- --nocapture
//! ```

mod actions;
mod adapter;
mod background;
mod cables;
mod device;
mod events;
mod fabric;
mod flood;
mod model;
mod paths;
mod plan;
mod program;
mod segment;
mod sockets;
mod station;
mod stream;
mod window_model;
mod window_script;
mod windows;
mod wire;
mod world;

use std::ops::Range;

use world::{Tally, World};

const USUAL_SEEDS: Range<u64> = 0..1500;

/// A run of the usual seeds that never saw one of these would prove less than it seems to.
const EXPECTED: [&str; 62] = [
    "answered checkpoint",
    "background round beside a packet handler",
    "broken connection",
    "busy background round",
    "byte fetched",
    "byte streamed",
    "byte written remotely",
    "cancel too late",
    "cancelled send",
    "cancelled send to self",
    "chunk by datagram",
    "chunk through a socket",
    "close that allows another call",
    "copied send",
    "credit without a chunk",
    "crossed call",
    "datagram with no buffer",
    "death",
    "demotion",
    "direct receive",
    "fail-back",
    "fail-over from a port that is down",
    "fail-over from a route",
    "failed channel",
    "failed matched receive",
    "failed posted receive",
    "failed send",
    "held send",
    "last close",
    "late write that is kept out",
    "lifted throttle",
    "lost packet",
    "matched probe",
    "message held for want of room",
    "message through a mailbox",
    "message to self",
    "narrow path",
    "notice about a ring",
    "overtaken packet",
    "packet",
    "parked packet",
    "pushed piece",
    "raised budget",
    "recalled payload",
    "receive",
    "receiver not ready",
    "repeated packet",
    "resent packet",
    "revoked receive",
    "ring write",
    "round slept through",
    "send",
    "short send",
    "sleep that is woken",
    "sleep that nothing ends",
    "stripe",
    "torn ring write",
    "truncated receive",
    "wait for a buffer",
    "wait for credit",
    "wait for the request pool",
    "write that is streamed instead",
];

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("FERRY_SEEDS").ok().filter(|text| !text.is_empty())?;
    let seeds = match text.split_once("..") {
        Some((first, end)) => first.parse().and_then(|first| Ok(first..end.parse()?)),
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1)),
    };
    let seeds = seeds.ok().filter(|seeds| !seeds.is_empty());
    Some(seeds.unwrap_or_else(|| panic!("FERRY_SEEDS={text} is not valid: expected SEED or FIRST..END")))
}

impl Tally {
    fn expect(&self, seeds: Range<u64>, expected: &[&str]) {
        println!("seeds {seeds:?}: {:#?}", self.0);
        for what in expected.iter().filter(|_| seeds == USUAL_SEEDS) {
            assert!(self.0.get(what).is_some_and(|&count| count >= 100), "too few of: {what}");
        }
    }
}

fn run(seed: u64) -> Tally {
    std::panic::catch_unwind(|| World::new(seed).run())
        .unwrap_or_else(|_| panic!("replay this with FERRY_SEEDS={seed}: {:?}", World::new(seed).plan))
}

#[test]
fn seeds_agree_with_the_model() {
    let (seeds, mut total) = (chosen_seeds().unwrap_or(USUAL_SEEDS), Tally::default());
    seeds.clone().flat_map(|seed| run(seed).0).for_each(|(what, count)| total.add(what, count));
    total.expect(seeds, &EXPECTED);
}

#[test]
fn window_seeds_agree_with_the_model() {
    let (seeds, mut total) = (chosen_seeds().unwrap_or(USUAL_SEEDS), Tally::default());
    for seed in seeds.clone() {
        let tally = std::panic::catch_unwind(|| windows::run(seed));
        let tally = tally.unwrap_or_else(|_| panic!("replay this with FERRY_SEEDS={seed}"));
        tally.0.into_iter().for_each(|(what, count)| total.add(what, count));
    }
    total.expect(seeds, &windows::EXPECTED);
}

#[test]
fn a_seed_replays_exactly() {
    (0..20).for_each(|seed| assert_eq!(run(seed).0, run(seed).0));
}
