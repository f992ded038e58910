//! How much of the heap an engine takes for a message that came before its receive.

#[path = "scale/heap.rs"]
mod heap;
#[path = "../fuzz/src/rig.rs"]
pub mod rig;

use ferry::engine::frame::Frame;
use heap::HEAP;
use rig::{Rig, SUSPECT, eager, envelope};

const MAX_OVERHEAD: usize = 128;

/// The most bytes for each message, beyond its payload, at any depth from 1,000 to 70,000.
fn worst_overhead(payload_len: usize, frame: impl Fn(i32) -> Vec<u8>) -> usize {
    let mut rig = Rig::with_pool(1);
    let (before, mut worst) = (HEAP.get(), 0);
    for depth in 1..=70_000 {
        rig.feed(SUSPECT, &frame(depth as i32));
        // Looking for the newest has all of them hashed.
        assert!(rig.engine.probe(envelope(0, SUSPECT, depth as i32)).is_some());
        if depth >= 1000 {
            worst = worst.max(HEAP.get().wrapping_sub(before).div_ceil(depth) - payload_len);
        }
    }
    worst
}

#[test]
fn an_unexpected_message_costs_little_beyond_its_payload() {
    for len in [0, 8, 21, 22, 25, 41, 1000] {
        let overhead = worst_overhead(len, |tag| eager(envelope(0, SUSPECT, tag), &vec![0; len]));
        println!("{len} bytes of payload: {overhead} more");
        assert!((1..=MAX_OVERHEAD).contains(&overhead), "{overhead} bytes beyond a payload of {len}");
    }
}

#[test]
fn an_unexpected_offer_costs_as_little_whatever_its_size() {
    let offer = |tag| Frame::Offer {
        envelope: envelope(0, SUSPECT, tag),
        id: 0,
        size: 1 << 40,
        is_contiguous: true,
        is_held: false,
    };
    let overhead = worst_overhead(0, |tag| offer(tag).encode().into());
    assert!((1..=MAX_OVERHEAD).contains(&overhead), "{overhead} bytes for an offer");
}
