//! The wire format, and what an engine does with a stream that is cut up or wrong.

#[path = "../fuzz/src/frames.rs"]
mod any_stream;
#[path = "../fuzz/src/rig.rs"]
pub mod rig;

use fastrand::Rng;
use ferry::engine::frame::{Frame, HEADER_LEN, MAX_EAGER, Verb, WindowFrame};
use ferry::engine::{ANY, Envelope, Event};
use ferry::transport::link::chunk;
use ferry::transport::{Keys, Signal};
use rig::{BYSTANDER, EAGER_LIMIT, MAX_REGION, Rig, SUSPECT, eager, envelope};

fn any_frame(rng: &mut Rng) -> Frame {
    let envelope = Envelope { context: rng.u16(..), source: rng.i32(0..), tag: rng.i32(0..) };
    let (id, transfer, flag, size) =
        (rng.u32(..), rng.u16(..), rng.bool(), rng.usize(..=isize::MAX as usize));
    let remote = rng.bool().then(|| (rng.u64(..), rng.u32(..)));
    match rng.u8(..19) {
        0 => Frame::Eager { envelope, id, size: rng.usize(..=MAX_EAGER), is_sync: flag },
        1 => Frame::Offer { envelope, id, size, is_contiguous: flag, is_held: false },
        2 => Frame::Matched { id },
        3 => Frame::Grant { id, transfer, len: rng.u32(..), is_last: flag, remote },
        4 => Frame::Data { transfer, size },
        5 => Frame::Packet { size },
        6 => Frame::Cancel { envelope, id },
        7 => Frame::Padding,
        8 => Frame::Address(rng.u64(..)),
        9 => Frame::Offer { envelope, id, size: rng.usize(..=MAX_EAGER), is_contiguous: flag, is_held: true },
        10 => Frame::Throttle(flag),
        11 => Frame::Recall { id, ticket: rng.u64(..) },
        12 => Frame::Recalled { ticket: rng.u64(..), size: rng.usize(..=MAX_EAGER) },
        13 => Frame::Pushed { transfer },
        15 => Frame::Keys { id, keys: Keys([(); 4].map(|()| rng.u32(..))) },
        14 => {
            let (verb, size) = (rng.choice(Verb::ALL).unwrap(), rng.usize(..=MAX_EAGER));
            Frame::Window(WindowFrame { window: transfer, verb, count: id, flag, word: rng.u64(..), size })
        }
        16 => Frame::Checkpoint,
        17 => Frame::CheckpointAnswer,
        _ => Frame::CancelAnswer { id, is_cancelled: flag },
    }
}

fn offer(tag: i32, size: usize, is_contiguous: bool) -> Vec<u8> {
    Frame::Offer { envelope: envelope(0, SUSPECT, tag), id: tag as u32, size, is_contiguous, is_held: false }
        .encode()
        .into()
}

fn grant(id: u32, len: usize, is_last: bool) -> Vec<u8> {
    let remote = Some((0, 0));
    Frame::Grant { id, transfer: 0, len: len as u32, is_last, remote }.encode().into()
}

#[test]
fn frames_survive_the_wire() {
    let mut rng = Rng::with_seed(1);
    for frame in (0..10_000).map(|_| any_frame(&mut rng)) {
        assert_eq!(Frame::decode(&frame.encode()), Ok(frame));
    }
}

#[test]
fn the_layout_of_a_header_is_fixed() {
    let frame =
        Frame::Eager { envelope: Envelope { context: 2, source: 4, tag: 5 }, id: 3, size: 6, is_sync: true };
    assert_eq!(frame.encode(), [1, 1, 2, 0, 3, 0, 0, 0, 4, 0, 0, 0, 5, 0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn a_stream_may_be_cut_at_any_bytes() {
    let tagged = |tag| envelope(0, SUSPECT, tag);
    let (text, header) = (*b"thirty bytes, and no fewer, ok", |frame: Frame| frame.encode().to_vec());
    let stream = [
        eager(tagged(1), &text),
        eager(tagged(2), b""),
        eager(tagged(3), &text),
        [header(Frame::Packet { size: 6 }), b"packet".into()].concat(),
        offer(4, text.len(), false),
        header(Frame::Padding),
        [header(Frame::Data { transfer: 0, size: text.len() }), text.into()].concat(),
        eager(tagged(5), &text),
    ]
    .concat();
    let two_cuts =
        (0..stream.len()).flat_map(|first| [first + 1, first + 7, first + 25].map(|end| vec![first, end]));
    for cuts in two_cuts.chain([(0..stream.len()).collect()]) {
        let mut rig = Rig::with_pool(1);
        let early = [(1, 30), (2, 0), (3, 6), (4, 30)].map(|(tag, len)| rig.post(tagged(tag), len, true));
        let mut start = 0;
        for end in cuts.iter().map(|&cut| cut.min(stream.len())).chain([stream.len()]) {
            rig.feed(SUSPECT, &stream[std::mem::replace(&mut start, end)..end]);
        }
        let late = rig.post(tagged(ANY), 30, true);
        assert_eq!(early.map(|it| rig.received(it)), [&text[..], b"", b"thirty", &text], "cut at {cuts:?}");
        assert_eq!(
            (rig.received(late), &rig.packet_bytes[..]),
            (&text[..], &b"packet"[..]),
            "cut at {cuts:?}"
        );
    }
}

#[test]
fn a_long_stream_of_data_lets_other_frames_through() {
    let (mut rig, len) = (Rig::with_pool(1), 9 << 20);
    let (request, id) = rig.send(SUSPECT, len, false, false);
    rig.feed(
        SUSPECT,
        &Frame::Grant { id, transfer: 7, len: len as u32, is_last: true, remote: None }.encode(),
    );
    assert!(!rig.is_pending[request.0]);
    let (mut output, mut sizes) = (&rig.engine.transport().output[SUSPECT.index()][HEADER_LEN..], Vec::new());
    // Each payload starts 96 bytes into its packet.
    let padding = Frame::Padding.encode().repeat(3);
    while let Some((header, rest)) = output.strip_prefix(&padding[..]).and_then(<[u8]>::split_first_chunk) {
        let Ok(Frame::Data { transfer: 7, size }) = Frame::decode(header) else {
            panic!("not data: {header:?}")
        };
        output = &rest[size..];
        sizes.push(size);
    }
    assert!(sizes.len() > 1 && sizes.iter().sum::<usize>() == len, "{sizes:?}");
}

#[test]
fn a_sender_gets_only_so_far_ahead_however_much_its_socket_takes() {
    let mut rig = Rig::with_pool(1);
    rig.engine.transport().checkpoint_interval = Some(10 * (EAGER_LIMIT as u32 + 96));
    // A payload that is only offered takes none of the receiver's memory.
    rig.send(SUSPECT, 1 << 20, true, false);
    let sends = Vec::from_iter((0..100).map(|_| rig.send(SUSPECT, EAGER_LIMIT, true, false).0));
    let ended = |rig: &Rig| sends.iter().filter(|it| !rig.is_pending[it.0]).count();
    rig.run();
    assert_eq!(ended(&rig), 40);

    // Otherwise two senders could wait for each other.
    rig.feed(SUSPECT, &Frame::Checkpoint.encode());
    rig.run();
    assert!(rig.engine.transport().output[SUSPECT.index()].ends_with(&Frame::CheckpointAnswer.encode()));

    for expected in [50, 60, 70, 80, 90, 100] {
        rig.feed(SUSPECT, &Frame::CheckpointAnswer.encode());
        rig.run();
        assert_eq!(ended(&rig), expected);
    }
}

/// The suspect owes a grant for its send 1 and has been granted transfer 1. The bystander has been granted transfer 0.
fn assert_fails_only_the_suspect(what: &str, offend: impl FnOnce(&mut Rig) -> Vec<Event>) {
    let mut rig = Rig::with_pool(4);
    let window = rig.open_window(0);
    let innocent = rig.post(envelope(0, BYSTANDER, 0), 5, true);
    let frame = Frame::Offer {
        envelope: envelope(0, BYSTANDER, 0),
        id: 1,
        size: 5,
        is_contiguous: false,
        is_held: false,
    };
    rig.feed(BYSTANDER, &frame.encode());
    assert_eq!(rig.send(SUSPECT, EAGER_LIMIT + 1, true, false).1, 1);
    [0, 1].into_iter().for_each(|tag| _ = rig.post(envelope(0, SUSPECT, tag), 100, true));
    rig.feed(SUSPECT, &offer(0, 100, true));

    let events = offend(&mut rig);
    let cause = format!("it broke the protocol with {what}");
    assert_eq!(rig.causes, [None, Some(cause.into()), None]);
    assert!(matches!(events[..], [Event::Lost { .. }, _, _, _, ..]), "{what}: {events:?}");
    assert_eq!(rig.engine.transport().is_released, [false, true, false]);

    rig.feed(BYSTANDER, &[&Frame::Data { transfer: 0, size: 5 }.encode()[..], b"hello"].concat());
    assert_eq!(rig.received(innocent), b"hello");
    rig.end(window);
    assert!(!rig.is_pending.contains(&true), "{what}");
    assert_eq!((rig.engine.audit(), rig.engine.transport().leases), (Ok(0), 0), "{what}");
}

#[test]
fn a_bad_frame_fails_its_peer_and_nothing_else() {
    let header = |frame: Frame| frame.encode().to_vec();
    let with = |index: usize, byte: u8| {
        let mut bytes = eager(envelope(0, SUSPECT, 9), b"");
        bytes[index] = byte;
        bytes
    };
    let oversized =
        Frame::Eager { envelope: envelope(0, SUSPECT, 1), id: 0, size: MAX_EAGER + 1, is_sync: false };
    let cases = [
        ("an unknown kind of frame", with(0, 0)),
        ("an unknown kind of frame", with(0, 0xff)),
        ("an unknown kind of frame", with(1, 0x80)),
        ("a negative rank or tag", with(11, 0x80)),
        ("a negative rank or tag", with(15, 0xff)),
        ("a huge size", header(oversized)),
        ("a huge size", offer(1, usize::MAX, true)),
        ("a huge size", header(Frame::Packet { size: usize::MAX })),
        ("a grant for no message", grant(2, 1, true)),
        ("a grant that does not fit its message", grant(1, 0, true)),
        ("a grant that does not fit its message", grant(1, EAGER_LIMIT + 2, true)),
        ("a grant too many", [grant(1, 1, true), grant(1, 1, true)].concat()),
        ("a grant too many", [grant(1, 1, false), grant(1, 1, false), grant(1, 1, false)].concat()),
        ("an answer for no message", header(Frame::Matched { id: 2 })),
        ("an answer for no message", [grant(1, 1, false), header(Frame::Matched { id: 1 })].concat()),
        ("an answer for no message", header(Frame::Recall { id: 2, ticket: 0 })),
        ("a frame for no window", header(Frame::Window(WindowFrame::new(1, Verb::Flush)))),
        ("an answer for nothing", header(Frame::Window(WindowFrame::new(0, Verb::Answer)))),
        (
            "a lock, or the end of an epoch, out of turn",
            header(Frame::Window(WindowFrame::new(0, Verb::Unlock))),
        ),
        ("a payload that nobody recalled", header(Frame::Recalled { ticket: 0, size: 1 })),
        ("data that nobody asked it for", header(Frame::Pushed { transfer: 0 })),
        ("an answer to no checkpoint", header(Frame::CheckpointAnswer)),
        ("an answer for no cancel", header(Frame::CancelAnswer { id: 1, is_cancelled: true })),
        ("data that nobody asked it for", header(Frame::Data { transfer: 0, size: 1 })),
        ("data that nobody asked it for", header(Frame::Data { transfer: u16::MAX, size: 1 })),
        ("more data than was granted", header(Frame::Data { transfer: 1, size: MAX_REGION + 1 })),
    ];
    for (what, bytes) in cases {
        // Nothing that follows the bad frame may count.
        let bytes = [bytes, eager(envelope(0, SUSPECT, 1), b"too late")].concat();
        assert_fails_only_the_suspect(what, |rig| {
            let events = rig.feed(SUSPECT, &bytes);
            assert!(!events.iter().any(|event| matches!(event, Event::Received { .. })), "{what}");
            events
        });
        assert_fails_only_the_suspect(what, |rig| {
            bytes.iter().flat_map(|&byte| rig.feed(SUSPECT, &[byte])).collect()
        });
    }
}

#[test]
fn a_stray_remote_write_fails_its_peer_and_nothing_else() {
    let landed = |transfer| Signal::Landed { peer: SUSPECT, transfer };
    assert_fails_only_the_suspect("data that nobody asked it for", |rig| rig.signal(landed(0)));
    assert_fails_only_the_suspect("a write into no region", |rig| {
        rig.feed(SUSPECT, &Frame::Data { transfer: 1, size: 10 }.encode());
        rig.signal(landed(1))
    });
}

#[test]
fn garbage_harms_no_other_peer() {
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let most = [3, 16, u8::MAX][seed as usize % 3];
        let input: Vec<_> =
            (0..rng.usize(..400)).map(|at| rng.u8(..=if at % 4 == 0 { u8::MAX } else { most })).collect();
        assert!(std::panic::catch_unwind(|| any_stream::check(&input)).is_ok(), "seed {seed}");
    }
}

#[test]
fn a_chunk_must_be_as_long_as_its_header_says() {
    let mut rng = Rng::with_seed(2);
    for len in [0, 1, chunk::CELL_LEN, chunk::BUFFER_LEN - chunk::HEADER_LEN] {
        for is_note in [false, true] {
            let header = chunk::Header { credit: rng.u32(..), number: rng.u16(..), len, is_note };
            let mut bytes = header.encode().to_le_bytes().to_vec();
            bytes.resize(chunk::BUFFER_LEN + 1, 0);
            for end in 0..=bytes.len() {
                assert_eq!(
                    chunk::Header::of(&bytes[..end]),
                    (end == chunk::HEADER_LEN + len).then_some(header)
                );
            }
        }
    }
}

#[test]
fn a_cell_that_is_torn_or_from_another_lap_fails_its_checksum() {
    let mut rng = Rng::with_seed(3);
    let (number, header) = (rng.u64(..1 << 40), rng.u64(..));
    let body: Vec<_> = (0..30).map(|_| rng.u64(..).to_le_bytes()).collect();
    let sum = chunk::checksum(number, header, &body);
    for bit in 0..64 {
        assert_ne!(chunk::checksum(number ^ 1 << bit, header, &body), sum);
        assert_ne!(chunk::checksum(number, header ^ 1 << bit, &body), sum);
        for word in 0..body.len() {
            let mut torn = body.clone();
            torn[word][bit / 8] ^= 1 << (bit % 8);
            assert_ne!(chunk::checksum(number, header, &torn), sum);
        }
    }
    assert_ne!(chunk::checksum(0, 0, &[]), 0, "a new ring must not look written");
}
