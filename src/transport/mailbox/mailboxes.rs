//! One process's streams to all of its neighbours.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::inlet::Inlet;
use super::outlet::Outlet;
use super::pool::Pool;
use super::segment::*;
use crate::memory::copy_small;
use crate::per_peer::PerPeer;
use crate::stats::Stats;
use crate::transport::traits::{HEADER_LEN, PeerId, Short, Signal, Signals};

/// How many rings a poll looks into. Other neighbours ring the doorbell.
const MAX_WATCHED: usize = 16;
/// How many reads a round takes beyond one for each neighbour, as a fast sender could refill its ring for ever.
const QUOTA: u32 = 64;
/// How many cells one read gathers.
const BATCH: usize = 32;
/// How often a blocking receive looks at its sender's next cell between polls: about as long as a round trip.
const LINGER: usize = 1024;

struct Mailbox<S> {
    peer: PeerId,
    /// Ours for it.
    slot: u16,
    theirs: S,
    their_pool: Range<usize>,
    outlet: Outlet,
    inlet: Inlet,
    is_signalled: bool,
    is_watched: bool,
    /// How many chunks had been taken at the last tick.
    taken_at_tick: u64,
    /// While it lacks room: how many chunks had been consumed when that was last found.
    stalled_at: Option<u64>,
    /// Set when the neighbour has gone, and reported once all that it sent has been read.
    failure: Option<Box<str>>,
    is_lost: bool,
}

enum Slot<S> {
    Vacant,
    Reserved,
    Open(PeerId),
    /// Released here, while the neighbour may still write its ring and read our buffers.
    Parted(Box<Mailbox<S>>),
}

enum Inbox {
    /// This many bytes of `gathered`.
    Cells(usize),
    /// In the segment of the neighbour in this slot.
    Buffer(u16, Range<usize>),
}

pub struct Mailboxes<S> {
    own: S,
    layout: Layout,
    mailboxes: PerPeer<Option<Box<Mailbox<S>>>>,
    slots: Vec<Slot<S>>,
    pool: Pool,
    watched: Vec<PeerId>,
    stalled: Vec<PeerId>,
    /// Like the doorbell, for news that has been seen and left.
    unread: u64,
    quota: u32,
    inbox: Inbox,
    gathered: [u8; BATCH * INLINE_LEN],
    stats: Stats,
}

#[inline(always)]
fn find<S>(mailboxes: &mut PerPeer<Option<Box<Mailbox<S>>>>, peer: PeerId) -> &mut Mailbox<S> {
    mailboxes[peer].as_mut().expect("the peer has a mailbox")
}

impl<S: Segment> Mailbox<S> {
    #[inline(always)]
    fn signal(&mut self, signals: &mut Signals) {
        if !std::mem::replace(&mut self.is_signalled, true) {
            signals.push_back(Signal::Readable(self.peer));
        }
    }

    fn doorbell_bit(&self) -> u64 {
        1 << (usize::from(self.slot) % DOORBELL_BITS)
    }

    #[inline(always)]
    fn report(&mut self, own: &S) {
        if self.inlet.report(own) {
            self.outlet.ring_doorbell(&self.theirs);
        }
    }

    /// A neighbour that has hung up without a word is dead.
    fn has_left(&self, own: &S) -> bool {
        self.inlet.has_parted(own, Parting::Done)
            || (self.failure.is_some() && !self.inlet.has_parted(own, Parting::Begun))
    }

    #[cold]
    fn lose(&mut self, cause: Box<str>, signals: &mut Signals) {
        if !std::mem::replace(&mut self.is_lost, true) {
            signals.push_back(Signal::Lost(self.peer, cause));
        }
    }
}

/// Connections.
impl<S: Segment> Mailboxes<S> {
    pub fn new(own: S, layout: Layout) -> Self {
        Self {
            own,
            layout,
            mailboxes: PerPeer::default(),
            slots: (0..layout.slots).map(|_| Slot::Vacant).collect(),
            pool: Pool::new(layout),
            watched: Vec::with_capacity(MAX_WATCHED),
            stalled: Vec::with_capacity(layout.slots.into()),
            unread: 0,
            quota: 0,
            inbox: Inbox::Cells(0),
            gathered: [0; _],
            stats: Stats { shm_bytes: layout.bytes() as u64, ..Stats::default() },
        }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// A slot to tell a neighbour of. Unless [`Self::add`] follows, it is never used again.
    pub fn reserve(&mut self) -> Option<u16> {
        let is_vacant = |slot: &Slot<S>| matches!(slot, Slot::Vacant);
        if !self.slots.iter().any(is_vacant) {
            self.vacate();
        }
        let slot = self.slots.iter().position(is_vacant)?;
        self.slots[slot] = Slot::Reserved;
        Some(slot as u16)
    }

    fn vacate(&mut self) {
        self.reclaim();
        for (index, slot) in (0..).zip(&mut self.slots) {
            let is_in_use =
                self.pool.has_lent_to(index) || matches!(self.inbox, Inbox::Buffer(it, _) if it == index);
            if matches!(slot, Slot::Parted(it) if !is_in_use && it.has_left(&self.own)) {
                *slot = Slot::Vacant;
                Inlet::wipe(&self.own, self.layout, index);
            }
        }
    }

    /// Opens a connection, on a slot of ours and one of theirs. What they have written already is kept.
    pub fn add(&mut self, peer: PeerId, slot: u16, theirs: S, their_layout: Layout, their_slot: u16) {
        let mailbox = Mailbox {
            peer,
            slot,
            theirs,
            their_pool: their_layout.pool(),
            outlet: Outlet::new(their_layout, their_slot),
            inlet: Inlet::new(self.layout, slot),
            is_signalled: false,
            is_watched: false,
            taken_at_tick: 0,
            stalled_at: None,
            failure: None,
            is_lost: false,
        };
        self.unread |= mailbox.doorbell_bit();
        self.slots[usize::from(slot)] = Slot::Open(peer);
        self.mailboxes.set(peer, Some(Box::new(mailbox)));
        self.stats.shm_connections_total += 1;
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerId> + use<S> {
        self.mailboxes.peers()
    }

    pub fn segment_of(&mut self, peer: PeerId) -> Option<&mut S> {
        Some(&mut self.mailboxes.get_mut(peer)?.as_mut()?.theirs)
    }

    /// Whether the neighbour still stands by its sends. Ask after a fetch.
    pub fn is_attached(&mut self, peer: PeerId) -> bool {
        S::Word::fence();
        !find(&mut self.mailboxes, peer).inlet.has_parted(&self.own, Parting::Begun)
    }

    /// Runs a write into a neighbour's memory, unless it has begun to part. Either this sees that, or its
    /// [`Self::refuse_pushes`] sees this.
    pub fn push(&mut self, peer: PeerId, write: impl FnOnce() -> bool) -> bool {
        let announce = |this: &mut Self, is_pushing| {
            let Mailbox { outlet, theirs, .. } = find(&mut this.mailboxes, peer);
            outlet.set_pushing(theirs, is_pushing);
        };
        announce(self, true);
        let is_written = self.is_attached(peer) && write();
        announce(self, false);
        is_written
    }

    /// Begins to part. False while a neighbour that lives may still be writing into this process's memory.
    pub fn refuse_pushes(&mut self, peer: PeerId) -> bool {
        let Some(Some(mailbox)) = self.mailboxes.get(peer) else { return true };
        mailbox.outlet.part(&mailbox.theirs, Parting::Begun);
        mailbox.failure.is_some() || !mailbox.inlet.is_pushing(&self.own)
    }

    /// The neighbour has released this process, or has died.
    pub fn hang_up(&mut self, peer: PeerId, cause: Box<str>, signals: &mut Signals) {
        let mailbox = find(&mut self.mailboxes, peer);
        mailbox.failure.get_or_insert(cause);
        mailbox.signal(signals);
    }

    /// Returns the neighbour's segment, which stays for as long as the inbox may be in it.
    pub fn release(&mut self, peer: PeerId) -> Option<&mut S> {
        let mailbox = self.mailboxes.take(peer)?;
        let is_being_read = matches!(self.inbox, Inbox::Buffer(slot, _) if slot == mailbox.slot);
        mailbox.outlet.part(&mailbox.theirs, if is_being_read { Parting::Begun } else { Parting::Done });
        self.watched.retain(|&other| other != peer);
        self.stalled.retain(|&other| other != peer);
        let slot = &mut self.slots[usize::from(mailbox.slot)];
        *slot = Slot::Parted(mailbox);
        let Slot::Parted(mailbox) = slot else { unreachable!() };
        Some(&mut mailbox.theirs)
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.add(&self.stats);
    }

    /// How many buffers are free, once all that can be have been taken back.
    pub fn free_buffers(&mut self) -> usize {
        self.reclaim();
        self.pool.free()
    }
}

/// Sending.
impl<S: Segment> Mailboxes<S> {
    #[inline(always)]
    pub fn send_short(&mut self, peer: PeerId, header: &[u8; HEADER_LEN], body: &[u8]) -> Short {
        let Mailbox { outlet, theirs, failure, .. } = find(&mut self.mailboxes, peer);
        let len = HEADER_LEN + body.len();
        if len > INLINE_LEN || outlet.has_draft() || failure.is_some() || !outlet.has_cell(theirs) {
            return Short::Refused;
        }
        let start = outlet.cell().start;
        let (front, back) = theirs.bytes_mut(start..start + len).split_at_mut(HEADER_LEN);
        front.copy_from_slice(header);
        copy_small(back, body);
        outlet.publish(theirs, 0, len);
        Short::Sent
    }

    #[inline]
    pub fn append(&mut self, peer: PeerId, least: usize, most: usize) -> Option<&mut [u8]> {
        let (range, is_in_buffer) = match find(&mut self.mailboxes, peer).outlet.extend(least, most) {
            Some(room) => room,
            None => self.next_chunk(peer, least, most)?,
        };
        let segment = if is_in_buffer { &mut self.own } else { &mut find(&mut self.mailboxes, peer).theirs };
        Some(segment.bytes_mut(range))
    }

    #[inline(never)]
    fn next_chunk(&mut self, peer: PeerId, least: usize, most: usize) -> Option<(Range<usize>, bool)> {
        let Mailbox { outlet, theirs, slot, failure, .. } = find(&mut self.mailboxes, peer);
        let wants_buffer = outlet.overflow(theirs) || most > INLINE_LEN;
        let (slot, number, cell) = (*slot, outlet.sent() + 1, outlet.cell());
        if failure.is_some() {
            return None;
        } else if !outlet.has_cell(theirs) {
            return self.stall(peer, |stats| &mut stats.credit_stalls);
        }
        let (room, is_in_buffer) = match wants_buffer.then(|| self.lend(slot, most, number)).flatten() {
            Some(buffer) => {
                let start = buffer + if least < HEADER_LEN { 0 } else { CELL_LEN - HEADER_LEN };
                (start..start + CHUNK_LEN, true)
            }
            // A neighbour that holds no buffer would free none, so its stream goes on in cells.
            None if most <= INLINE_LEN || (least <= INLINE_LEN && !self.pool.has_lent_to(slot)) => {
                (cell, false)
            }
            None => return self.stall(peer, |stats| &mut stats.buffer_stalls),
        };
        let mailbox = find(&mut self.mailboxes, peer);
        if mailbox.stalled_at.take().is_some() {
            self.stalled.retain(|&other| other != peer);
        }
        mailbox.outlet.begin(room, is_in_buffer);
        Some(mailbox.outlet.fill(most))
    }

    fn stall<T>(&mut self, peer: PeerId, counter: fn(&mut Stats) -> &mut u64) -> Option<T> {
        let mailbox = find(&mut self.mailboxes, peer);
        if mailbox.stalled_at.replace(mailbox.outlet.consumed()).is_none() {
            *counter(&mut self.stats) += 1;
            self.stalled.push(peer);
        }
        None
    }

    fn lend(&mut self, slot: u16, len: usize, until: u64) -> Option<usize> {
        if !self.pool.has_one_for(slot, len) {
            self.reclaim();
        }
        self.pool.lend(slot, len, until)
    }

    fn reclaim(&mut self) {
        let mut last_looked_at = None;
        self.pool.reclaim(|loan| match &self.slots[usize::from(loan.slot)] {
            &Slot::Open(peer) => {
                let Mailbox { outlet, theirs, .. } = find(&mut self.mailboxes, peer);
                if outlet.consumed() < loan.until && last_looked_at.replace(peer) != Some(peer) {
                    outlet.look(theirs);
                }
                outlet.consumed() >= loan.until
            }
            Slot::Parted(mailbox) => mailbox.has_left(&self.own),
            Slot::Vacant | Slot::Reserved => unreachable!("a loan outlived its slot"),
        });
    }

    /// False if the neighbour has gone.
    #[inline]
    pub fn flush(&mut self, peer: PeerId) -> bool {
        let Mailbox { outlet, theirs, failure, .. } = find(&mut self.mailboxes, peer);
        outlet.flush(theirs);
        failure.is_none()
    }

    /// Nothing more leaves for a neighbour that has gone.
    pub fn output(&self, peer: PeerId) -> Range<u64> {
        let outlet = self.mailboxes[peer].as_ref().filter(|it| it.failure.is_none()).map(|it| &it.outlet);
        outlet.map_or(0..u64::MAX, |it| it.sent()..it.sent() + u64::from(it.has_draft()))
    }
}

/// Receiving.
impl<S: Segment> Mailboxes<S> {
    #[inline(always)]
    pub fn poll(&mut self, signals: &mut Signals) {
        self.quota = QUOTA;
        for &peer in &self.watched {
            let mailbox = find(&mut self.mailboxes, peer);
            if mailbox.inlet.peek(&self.own).is_some() {
                mailbox.signal(signals);
            }
        }
        if self.own.word(DOORBELL).load(Relaxed) | self.unread != 0 {
            self.answer_doorbell(signals);
        }
    }

    #[inline(never)]
    fn answer_doorbell(&mut self, signals: &mut Signals) {
        let mut bits =
            (self.own.word(DOORBELL).swap(0, Acquire) | std::mem::take(&mut self.unread)) & !ASLEEP;
        while bits != 0 {
            for slot in self.slots.iter().skip(bits.trailing_zeros() as usize).step_by(DOORBELL_BITS) {
                let &Slot::Open(peer) = slot else { continue };
                let mailbox = find(&mut self.mailboxes, peer);
                if mailbox.inlet.peek(&self.own).is_none() && mailbox.failure.is_none() {
                    continue;
                }
                mailbox.signal(signals);
                if !mailbox.is_watched && self.watched.len() < MAX_WATCHED {
                    (mailbox.is_watched, mailbox.taken_at_tick) = (true, u64::MAX);
                    mailbox.inlet.set_watched(&self.own, true);
                    self.watched.push(peer);
                }
            }
            bits &= bits - 1;
        }
    }

    /// Waits a moment for a neighbour's next chunk, as a whole poll would add a third to its latency.
    #[inline(always)]
    pub fn linger(&mut self, peer: PeerId) {
        let inlet = &find(&mut self.mailboxes, peer).inlet;
        for _ in 0..LINGER {
            if inlet.peek(&self.own).is_some() {
                break;
            }
        }
    }

    /// Puts the stream's next bytes in the inbox, if any are here.
    #[inline(always)]
    pub fn read(&mut self, peer: PeerId, signals: &mut Signals) {
        let mailbox = find(&mut self.mailboxes, peer);
        mailbox.is_signalled = false;
        let mut len = 0;
        let has_more = loop {
            let Some(stamp) = mailbox.inlet.peek(&self.own).filter(|_| !mailbox.is_lost) else { break false };
            if stamp.offset != 0 || usize::from(stamp.len) > INLINE_LEN {
                if len == 0 {
                    return self.read_buffer(peer, stamp, signals);
                }
                break true;
            }
            let Some(room) = self.gathered.get_mut(len..len + INLINE_LEN) else { break true };
            room.copy_from_slice(self.own.bytes(mailbox.inlet.take()));
            len += usize::from(stamp.len);
        };
        self.inbox = Inbox::Cells(len);
        if mailbox.inlet.is_report_due() {
            mailbox.report(&self.own);
        }
        if has_more || mailbox.failure.is_some() {
            self.come_back(peer, signals);
        }
    }

    #[inline(never)]
    fn read_buffer(&mut self, peer: PeerId, stamp: Stamp, signals: &mut Signals) {
        let mailbox = find(&mut self.mailboxes, peer);
        let chunk = stamp.offset as usize..stamp.offset as usize + usize::from(stamp.len);
        if chunk.is_empty() || chunk.start < mailbox.their_pool.start || chunk.end > mailbox.their_pool.end {
            return mailbox.lose("it broke the protocol with a chunk outside its pool".into(), signals);
        }
        mailbox.inlet.take();
        self.inbox = Inbox::Buffer(mailbox.slot, chunk);
        if mailbox.inlet.peek(&self.own).is_some() || mailbox.failure.is_some() {
            self.come_back(peer, signals);
        }
    }

    /// For a ring that has more, or whose writer has gone.
    #[inline(never)]
    fn come_back(&mut self, peer: PeerId, signals: &mut Signals) {
        let mailbox = find(&mut self.mailboxes, peer);
        match &mailbox.failure {
            Some(cause) if mailbox.is_lost || matches!(self.inbox, Inbox::Cells(0)) => {
                mailbox.lose(cause.clone(), signals)
            }
            None if self.quota == 0 => self.unread |= mailbox.doorbell_bit(),
            _ => {
                self.quota = self.quota.saturating_sub(1);
                mailbox.signal(signals);
            }
        }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &[u8] {
        match &self.inbox {
            Inbox::Cells(len) => &self.gathered[..*len],
            Inbox::Buffer(slot, chunk) => self.buffer(*slot, chunk.clone()),
        }
    }

    #[inline(never)]
    fn buffer(&self, slot: u16, chunk: Range<usize>) -> &[u8] {
        let mailbox = match &self.slots[usize::from(slot)] {
            Slot::Open(peer) => self.mailboxes[*peer].as_ref(),
            Slot::Parted(mailbox) => Some(mailbox),
            Slot::Vacant | Slot::Reserved => None,
        };
        mailbox.expect("the inbox keeps its slot").theirs.bytes(chunk)
    }

    #[inline(always)]
    pub fn clear_inbox(&mut self) {
        if let Inbox::Buffer(slot, _) = std::mem::replace(&mut self.inbox, Inbox::Cells(0)) {
            self.return_buffer(slot);
        }
    }

    #[inline(never)]
    fn return_buffer(&mut self, slot: u16) {
        match &self.slots[usize::from(slot)] {
            Slot::Open(peer) => find(&mut self.mailboxes, *peer).report(&self.own),
            Slot::Parted(mailbox) => mailbox.outlet.part(&mailbox.theirs, Parting::Done),
            Slot::Vacant | Slot::Reserved => unreachable!("the inbox keeps its slot"),
        }
    }
}

/// Resting.
impl<S: Segment> Mailboxes<S> {
    /// Stops watching the rings that have been quiet since the last tick.
    pub fn tick(&mut self) {
        self.unwatch(|it| std::mem::replace(&mut it.taken_at_tick, it.inlet.taken()) == it.inlet.taken());
    }

    fn unwatch(&mut self, is_quiet: impl Fn(&mut Mailbox<S>) -> bool) {
        self.watched.retain(|&peer| {
            let mailbox = find(&mut self.mailboxes, peer);
            if is_quiet(mailbox) {
                mailbox.is_watched = false;
                mailbox.inlet.set_watched(&self.own, false);
                S::Word::fence();
                self.unread |= mailbox.inlet.peek(&self.own).map_or(0, |_| mailbox.doorbell_bit());
            }
            mailbox.is_watched
        });
    }

    /// Has the next news, or room for a stream that lacks it, end in [`Segment::wake`]. That holds until the next
    /// poll. False if there is some already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.unwatch(|_| true);
        let mut is_quiet =
            self.own.word(DOORBELL).fetch_or(ASLEEP, AcqRel) & !ASLEEP == 0 && self.unread == 0;
        self.stalled.retain(|&peer| {
            let Mailbox { outlet, theirs, stalled_at, .. } = find(&mut self.mailboxes, peer);
            outlet.ask_for_room(theirs);
            S::Word::fence();
            outlet.look(theirs);
            is_quiet &= stalled_at.take_if(|then| *then != outlet.consumed()).is_none();
            stalled_at.is_some()
        });
        is_quiet
    }
}
