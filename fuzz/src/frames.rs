//! Any stream from one peer, into an engine that has sends and receives under way.

use ferry::engine::frame::{Frame, HEADER_LEN, Verb, WindowFrame};
use ferry::engine::{ANY, Envelope, Request};
use ferry::transport::Signal;

use super::rig::{BYSTANDER, Rig, SUSPECT, eager, envelope};

/// The input is a script of what the peer sends and what the program does meanwhile. Whatever it says, each
/// request ends once, nothing leaks, and the other peer is served as before.
pub fn check(mut input: &[u8]) {
    let mut rig = Rig::with_pool(2);
    let (bystanders_send, id) = rig.send(BYSTANDER, 8, true, true);
    let window = rig.open_window(100);
    let (mut receives, mut sends) = (Vec::new(), Vec::new());
    while let Some((&[action, a, b, c], rest)) = input.split_first_chunk() {
        input = rest;
        match action % 14 {
            0 | 1 => drop(rig.feed(SUSPECT, input.split_off(..input.len().min(a.into())).unwrap())),
            2..=4 => drop(rig.feed(SUSPECT, &plausible_header(a, b, c))),
            5 => drop(rig.feed(SUSPECT, &vec![b; a.into()])),
            6 => {
                let choose = |bits: u8| [1, 0, 1, ANY][usize::from(bits % 4)];
                let pattern = Envelope { context: 0, source: choose(a), tag: choose(a >> 2) };
                receives.push((pattern, rig.post(pattern, b.into(), c % 2 == 0)));
            }
            7 => sends.push(rig.send(SUSPECT, a.into(), b % 2 == 0, c % 2 == 0)),
            8 => drop(rig.signal(Signal::Landed { peer: SUSPECT, transfer: (a % 4).into() })),
            9 => {
                if let Some(id) = rig.engine.transport().writes.pop() {
                    rig.signal(Signal::Written { peer: SUSPECT, id });
                }
            }
            10 if usize::from(a) < sends.len() => {
                let (request, id) = sends.swap_remove(a.into());
                rig.engine.cancel_send(SUSPECT, envelope(0, SUSPECT, 0), id, request);
            }
            10 => receives.pop().into_iter().for_each(|receive| withdraw(&mut rig, receive)),
            11 | 12 => drop(rig.feed(SUSPECT, &plausible_window_frame(a, b, c))),
            _ if a == 0 => rig.engine.revoke(0, [1]),
            _ => drop(rig.engine.probe(Envelope { context: 0, source: ANY, tag: ANY })),
        }
    }
    rig.signal(Signal::Lost(SUSPECT, "the input has ended".into()));
    receives.into_iter().for_each(|receive| withdraw(&mut rig, receive));

    rig.end(window);
    assert!(rig.is_pending[bystanders_send.0]);
    rig.feed(BYSTANDER, &Frame::Matched { id }.encode());
    // The envelope is the sender's word, so the suspect may have used this one too.
    let greeting = envelope(9, BYSTANDER, 9);
    while rig.engine.probe_and_take(greeting).is_some() {}
    let receive = rig.post(greeting, 5, true);
    rig.feed(BYSTANDER, &eager(greeting, b"hello"));
    assert_eq!(rig.received(receive), b"hello");

    assert_eq!(rig.causes[BYSTANDER.index()], None);
    assert!(!rig.is_pending.contains(&true), "a request never ended");
    assert_eq!((rig.engine.audit(), rig.engine.transport().leases), (Ok(0), 0));
}

fn withdraw(rig: &mut Rig, (pattern, request): (Envelope, Request)) {
    if rig.engine.cancel_receive(pattern.context, request) {
        rig.end(request);
    }
}

/// A header whose fields are small enough to name what is under way.
fn plausible_header(kind_and_flags: u8, fields: u8, size: u8) -> [u8; HEADER_LEN] {
    let mut header = Frame::Packet { size: size.into() }.encode();
    (header[0], header[1], header[4]) = (kind_and_flags % 14 + 1, kind_and_flags >> 4 & 1, fields % 8);
    (header[2], header[8], header[12]) = (fields >> 3 & 1, fields >> 4 & 1, fields >> 5 & 1);
    if let Ok(Frame::Grant { .. }) = Frame::decode(&header) {
        (header[1], header[8]) = (kind_and_flags >> 4 & 3, size);
    } else if let Ok(Frame::Offer { .. }) = Frame::decode(&header) {
        header[1] = kind_and_flags >> 4 & 3;
    }
    header
}

/// A whole frame for bytes near the window.
fn plausible_window_frame(verb: u8, offset: u8, len: u8) -> Vec<u8> {
    let (flag, verb, len) =
        (verb >= 128, Verb::ALL[usize::from(verb) % Verb::ALL.len()], usize::from(len % 32));
    let (count, payload) = match verb {
        Verb::Put => (0, vec![1; len]),
        Verb::Piece(action) => {
            let run =
                [offset.into(), len as u64 | 2 << 32, i64::from(offset as i8) as u64].map(u64::to_le_bytes);
            (1, [&vec![1; 2 * len * action.operands()], run.as_flattened()].concat())
        }
        _ => (len as u32, Vec::new()),
    };
    let frame = WindowFrame { window: 0, verb, count, flag, word: offset.into(), size: payload.len() };
    [&Frame::Window(frame).encode()[..], &payload].concat()
}
