//! The real mailboxes of two processes under loom, which tries every order in which each may see the other's writes.

use std::cell::{Cell, UnsafeCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use ferry::transport::mailbox::{Layout, Mailboxes, Segment, Word};
use ferry::transport::{PeerId, Signal, Signals};
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread::Builder;

const LAYOUT: Layout = Layout { slots: 1, cells: 2, buffers: 1 };
const PEER: PeerId = PeerId(1);
/// One fits a cell, and the other takes the buffer.
const SHORT: usize = 40;
const LONG: usize = 100;

/// What a test takes away from the protocol, to show that it would notice.
const INTACT: u8 = 0;
const NO_FENCES: u8 = 1;
const ALL_RELAXED: u8 = 2;

struct Checked<const FLAW: u8>(AtomicU64);

impl<const FLAW: u8> Checked<FLAW> {
    fn order(order: Ordering) -> Ordering {
        if FLAW == ALL_RELAXED { Relaxed } else { order }
    }
}

impl<const FLAW: u8> Word for Checked<FLAW> {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(Self::order(order))
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, Self::order(order));
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, Self::order(order))
    }

    fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_or(value, Self::order(order))
    }

    fn fence() {
        if FLAW == INTACT {
            fence(SeqCst);
        }
    }
}

struct Memory<const FLAW: u8> {
    words: Vec<Checked<FLAW>>,
    bytes: Vec<UnsafeCell<u8>>,
    /// One for each cell, and the last for the buffer. Loom fails an access that is not ordered after the one before.
    guards: Vec<loom::cell::UnsafeCell<()>>,
    is_woken: Cell<bool>,
}

#[derive(Clone)]
struct Shared<const FLAW: u8>(Rc<Memory<FLAW>>);

impl<const FLAW: u8> Shared<FLAW> {
    fn new() -> Self {
        Self(Rc::new(Memory {
            words: (0..LAYOUT.pool().start / 8).map(|_| Checked(AtomicU64::new(0))).collect(),
            bytes: (0..LAYOUT.pool().start + 4 * LONG).map(|_| UnsafeCell::new(0)).collect(),
            guards: (0..=LAYOUT.pool().start / 64).map(|_| loom::cell::UnsafeCell::new(())).collect(),
            is_woken: Cell::new(false),
        }))
    }

    fn locate(&self, range: Range<usize>) -> (&loom::cell::UnsafeCell<()>, *mut [u8]) {
        let guard = &self.0.guards[range.start.min(LAYOUT.pool().start) / 64];
        let bytes = &self.0.bytes[range];
        (guard, std::ptr::slice_from_raw_parts_mut(UnsafeCell::raw_get(bytes.as_ptr()), bytes.len()))
    }
}

impl<const FLAW: u8> Segment for Shared<FLAW> {
    type Word = Checked<FLAW>;

    fn word(&self, offset: usize) -> &Self::Word {
        &self.0.words[offset / 8]
    }

    fn bytes(&self, range: Range<usize>) -> &[u8] {
        let (guard, bytes) = self.locate(range);
        // SAFETY: loom's threads take turns at atomic operations, and no slice is kept across one.
        guard.with(|_| unsafe { &*bytes })
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let (guard, bytes) = self.locate(range);
        // SAFETY: as above.
        guard.with_mut(|_| unsafe { &mut *bytes })
    }

    fn wake(&self) {
        self.0.is_woken.set(true);
    }
}

struct Process<const FLAW: u8> {
    mailboxes: Box<Mailboxes<Shared<FLAW>>>,
    own: Shared<FLAW>,
    /// What it has sent, or received.
    stream: Vec<u8>,
}

impl<const FLAW: u8> Process<FLAW> {
    /// A sender and a receiver.
    fn pair() -> [Self; 2] {
        let segments = [Shared::new(), Shared::new()];
        [0, 1].map(|index| {
            let mut mailboxes = Box::new(Mailboxes::new(segments[index].clone(), LAYOUT));
            let slot = mailboxes.reserve().unwrap();
            mailboxes.add(PEER, slot, segments[1 - index].clone(), LAYOUT, 0);
            mailboxes.poll(&mut Signals::new());
            Self { mailboxes, own: segments[index].clone(), stream: Vec::new() }
        })
    }

    /// The same, with the receiver watching the ring.
    fn busy_pair() -> [Self; 2] {
        let [mut sender, mut receiver] = Self::pair();
        sender.send(LONG);
        receiver.receive();
        [sender, receiver]
    }

    fn send(&mut self, len: usize) -> bool {
        let Some(room) = self.mailboxes.append(PEER, len, len) else { return false };
        room.fill(self.stream.len() as u8 + 1);
        self.stream.extend_from_slice(room);
        self.mailboxes.flush(PEER)
    }

    fn receive(&mut self) {
        let mut signals = Signals::new();
        self.mailboxes.poll(&mut signals);
        while let Some(signal) = signals.pop_front() {
            assert!(matches!(signal, Signal::Readable(PEER)), "{signal:?}");
            self.mailboxes.read(PEER, &mut signals);
            self.stream.extend_from_slice(self.mailboxes.inbox());
            self.mailboxes.clear_inbox();
        }
    }
}

/// Loom's own stacks are too small to build mailboxes on.
fn check(property: fn()) {
    loom::model(move || Builder::new().stack_size(1 << 16).spawn(property).unwrap().join().unwrap());
}

/// Runs one step in each process at once, and returns them.
fn race<const FLAW: u8>(
    [mut sender, mut receiver]: [Process<FLAW>; 2],
    sending: impl FnOnce(&mut Process<FLAW>) + 'static,
    receiving: impl FnOnce(&mut Process<FLAW>),
) -> [Process<FLAW>; 2] {
    let thread = loom::thread::spawn(move || {
        sending(&mut sender);
        sender
    });
    receiving(&mut receiver);
    [thread.join().unwrap(), receiver]
}

fn assert_all_arrives<const FLAW: u8>([sender, mut receiver]: [Process<FLAW>; 2]) {
    receiver.receive();
    assert_eq!(receiver.stream, sender.stream, "mail is lost");
}

fn room_is_reused_only_once_it_is_read<const FLAW: u8>() {
    for lengths in [[SHORT; 3], [LONG, LONG, SHORT]] {
        let send_all = move |it: &mut Process<FLAW>| lengths.into_iter().for_each(|len| _ = it.send(len));
        assert_all_arrives(race(Process::busy_pair(), send_all, Process::receive));
    }
}

fn a_ring_that_is_no_longer_watched_loses_nothing<const FLAW: u8>() {
    let tick_twice = |it: &mut Process<FLAW>| (0..2).for_each(|_| it.mailboxes.tick());
    assert_all_arrives(race(Process::busy_pair(), |it| _ = it.send(SHORT), tick_twice));
}

fn mail_wakes_a_receiver<const FLAW: u8>() {
    for pair in [Process::<FLAW>::pair, Process::busy_pair] {
        let mut sleeps = false;
        let [_, receiver] =
            race(pair(), |it| _ = it.send(SHORT), |it| sleeps = it.mailboxes.prepare_to_sleep());
        assert!(!sleeps || receiver.own.0.is_woken.get(), "it sleeps through its mail");
    }
}

fn room_wakes_a_sender<const FLAW: u8>() {
    let [mut sender, receiver] = Process::<FLAW>::pair();
    assert_eq!([(); 3].map(|()| sender.send(SHORT)), [true, true, false]);
    let sleep =
        |it: &mut Process<FLAW>| _ = it.mailboxes.prepare_to_sleep() || it.own.0.is_woken.replace(true);
    let [sender, _] = race([sender, receiver], sleep, Process::receive);
    assert!(sender.own.0.is_woken.get(), "it sleeps beside an empty ring");
}

fn a_fetch_that_meets_a_reused_buffer_is_void<const FLAW: u8>() {
    let buffer = Rc::new(AtomicU64::new(1));
    let reused = Rc::clone(&buffer);
    let give_up = move |it: &mut Process<FLAW>| {
        it.mailboxes.release(PEER);
        reused.store(2, Relaxed);
    };
    let mut fetched = None;
    race(Process::pair(), give_up, |it| {
        fetched = Some(buffer.load(Relaxed)).filter(|_| it.mailboxes.is_attached(PEER))
    });
    assert_ne!(fetched, Some(2), "it keeps the wrong bytes");
}

macro_rules! holds_unless {
    ($($property:ident: $flaw:ident => $symptom:literal,)*) => {$(
        mod $property {
            #[test]
            fn holds() {
                super::check(super::$property::<{ super::INTACT }>);
            }

            #[test]
            #[should_panic = $symptom]
            fn fails_with_weaker_ordering() {
                super::check(super::$property::<{ super::$flaw }>);
            }
        }
    )*};
}

holds_unless! {
    room_is_reused_only_once_it_is_read: ALL_RELAXED => "Causality violation",
    a_ring_that_is_no_longer_watched_loses_nothing: NO_FENCES => "mail is lost",
    mail_wakes_a_receiver: NO_FENCES => "sleeps through its mail",
    room_wakes_a_sender: NO_FENCES => "sleeps beside an empty ring",
    a_fetch_that_meets_a_reused_buffer_is_void: NO_FENCES => "keeps the wrong bytes",
}
