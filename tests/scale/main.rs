//! One real rank among 100,000 scripted peers. `cargo bench --bench scale` times the same.

mod heap;
mod peers;
mod rank;

use std::time::Duration;

use ferry::engine::Event;
use heap::HEAP;
use rank::Rank;

const PEERS: u32 = 100_000;
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_rank_has_met_every_other() {
    let mut rank = Rank::new(PEERS);
    let before = HEAP.get();
    (1..=PEERS).for_each(|peer| rank.call(peer));
    rank.run_until(SECOND / 10, |_| false);
    let each = HEAP.get().wrapping_sub(before) / PEERS as usize;
    println!("{each} bytes for each peer");
    assert!(each <= 512, "a peer takes {each} bytes");
    assert_eq!(rank.engine.transport().links.wire().routes, PEERS.div_ceil(128), "one route for each node");

    let packets = |rank: &mut Rank| rank.engine.transport().links.wire().packets;
    let before = packets(&mut rank);
    rank.run_until(SECOND, |_| false);
    assert!(packets(&mut rank) - before <= 700, "an idle rank pings at a fixed rate");

    // The sweep would take minutes to reach it.
    let victim = PEERS / 2;
    rank.engine.transport().links.wire_mut().dead = Some(victim);
    rank.expect(victim);
    let noticed = rank.run_until(3 * SECOND, |event| matches!(event, Event::ReceiveFailed { .. }));
    println!("a death is noticed after {:?}", noticed.expect("a death went unnoticed"));
    rank.echo(victim + 1);
}
