//! What a message there and back costs one real rank, among few scripted peers and among many. The peers' time counts too.

#[allow(dead_code, reason = "the test uses the rest")]
#[path = "../tests/scale/peers.rs"]
mod peers;
#[allow(dead_code, reason = "the test uses the rest")]
#[path = "../tests/scale/rank.rs"]
mod rank;

use std::time::Instant;

const MESSAGES: u32 = 500_000;
const ROUNDS: usize = 5;

fn main() {
    for (met, busy) in [(100, 100), (100_000, 100), (100_000, 100_000)] {
        let mut rank = rank::Rank::new(met);
        (1..=met).for_each(|peer| rank.call(peer));
        let mut times = [(); ROUNDS].map(|()| {
            let start = Instant::now();
            (0..MESSAGES).for_each(|message| rank.echo(1 + message % busy * (met / busy)));
            start.elapsed() / MESSAGES
        });
        times.sort();
        println!("{met:>7} peers, {busy:>7} of them in turn: {:?}", times[ROUNDS / 2]);
    }
}
