//! Far more sends outstanding than the request pool holds. The model's lists would be too slow for this.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use ferry::engine::{Envelope, Event, Receive, Urgency};
use ferry::transport::Look;

use crate::fabric::Fabric;
use crate::plan::Plan;
use crate::program::{Program, Purpose, Rank, reach};

const SENDS: usize = 100_000;
const LEN: usize = 16;

fn payload(tag: usize) -> Vec<u8> {
    (tag as u128 * 0x0101_0101_0101_0101_0101).to_le_bytes().into()
}

fn come_to_rest(fabric: &RefCell<Fabric>, ranks: &mut [Rank; 2]) {
    for _ in 0..100 * SENDS {
        let before = fabric.borrow().total_motion();
        for engine in ranks.iter_mut() {
            fabric.borrow_mut().stir(100);
            engine.poll(Look::Thorough);
            while let Some(event) = engine.next_event() {
                match event {
                    Event::Sent { request, is_ok: true } | Event::Received { request, .. } => {
                        assert!(std::mem::take(&mut engine.host().operations[request.0].is_pending));
                    }
                    other => assert!(matches!(other, Event::Opened { .. }), "{other:?}"),
                }
            }
            engine.audit().unwrap();
        }
        assert!(
            fabric.borrow().devices.borrow().regions.iter().filter(|(_, it)| it.is_exposed).count() <= 64
        );
        if fabric.borrow().total_motion() == before {
            return;
        }
    }
    panic!("the flood never came to rest");
}

fn linked_pair(eager_limit: usize, rings: usize) -> (Rc<RefCell<Fabric>>, [Rank; 2]) {
    let mut rng = Rng::with_seed(0);
    let (max_region, max_message, max_inline) = (8192, 8192, 256);
    let roomy =
        Plan { max_region, max_message, max_inline, buffers: 16, credits: 16, ..Plan::draw(&mut rng) };
    let roomy = Plan { queue_depth: 32, budget: 256, receive_buffers: 64, rings, mailbox_share: 0, ..roomy };
    let plan = Plan {
        ranks: 2,
        requests: 64,
        unexpected_limit: usize::MAX,
        eager_limit,
        verbs_share: 100,
        refusal_share: 30,
        bundles: 1,
        mishaps: 0,
        upsets: 0,
        ..roomy
    };
    let fabric = Rc::new(RefCell::new(Fabric::new(plan, rng)));
    let ranks = [0, 1].map(|rank| Program::start(rank, &fabric));
    (fabric, ranks)
}

fn receive_in_reverse(eager_limit: usize, is_sync: bool) -> u64 {
    let (fabric, mut ranks) = linked_pair(eager_limit, 4);
    let envelope = |tag: usize| Envelope { context: 0, source: 0, tag: tag as i32 };
    let pending = |engine: &mut Rank| engine.host().operations.iter().filter(|it| it.is_pending).count();

    let peer = reach(&mut ranks[0], 1);
    for tag in 0..SENDS {
        let (request, data) =
            ranks[0].host().lend(Purpose::Send { message: tag, is_sync }, payload(tag), true);
        ranks[0].send(peer, envelope(tag), data, request, is_sync);
    }
    come_to_rest(&fabric, &mut ranks);
    assert_eq!((pending(&mut ranks[0]), ranks[1].stats().unexpected_depth), (SENDS, SENDS as u64));

    for pattern in (0..SENDS).rev().map(envelope) {
        let (request, buffer) = ranks[1].host().lend(Purpose::Receive { pattern }, vec![0; LEN], true);
        let status = ranks[1].post(pattern, Receive { request, buffer });
        ranks[1].host().operations[request.0].is_pending = status.is_none();
    }
    come_to_rest(&fabric, &mut ranks);
    for engine in &mut ranks {
        assert_eq!((pending(engine), engine.audit()), (0, Ok(0)));
    }
    let received = ranks[1].host().operations.iter().rev();
    assert!(received.enumerate().all(|(tag, operation)| operation.memory == payload(tag)));
    ranks[1].stats().request_stalls
}

#[test]
fn synchronous_sends_need_no_slot() {
    assert_eq!(receive_in_reverse(LEN, true), 0);
}

#[test]
fn rendezvous_sends_take_turns_at_the_pool() {
    assert!(receive_in_reverse(0, false) >= (SENDS - 64) as u64);
}

/// A chunk carries only the low 16 bits of its number. The small ones go through the ring, and the others past it.
#[test]
fn chunk_numbers_wrap() {
    let (fabric, mut ranks) = linked_pair(1000, 1);
    let peer = reach(&mut ranks[0], 1);
    come_to_rest(&fabric, &mut ranks);
    for tag in 0..70_000 {
        let (pattern, bytes) = (Envelope { context: 0, source: 0, tag }, payload(tag as usize));
        let bytes = bytes.repeat(if tag % 5 == 0 { 20 } else { 1 });
        let (request, buffer) =
            ranks[1].host().lend(Purpose::Receive { pattern }, vec![0; bytes.len()], true);
        assert_eq!(ranks[1].post(pattern, Receive { request, buffer }), None);
        let copied = ranks[0].try_send(peer, pattern, &bytes, Urgency::Now);
        assert_eq!(copied.map(|it| it.is_held), (tag % 256 != 255).then_some(false), "one in 256 must poll");
        if copied.is_none() {
            let purpose = Purpose::Send { message: 0, is_sync: false };
            let (request, data) = ranks[0].host().lend(purpose, bytes.clone(), true);
            ranks[0].send(peer, pattern, data, request, false);
        }
        come_to_rest(&fabric, &mut ranks);
        assert_eq!(ranks[1].host().operations[request.0].memory, bytes);
    }
    assert!(ranks[0].stats().ring_writes > 55_000);
}
