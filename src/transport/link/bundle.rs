//! The reliable channels to a busy peer, one for each pair of ports. The first carries the stream.
//!
//! They are made and closed together, so that one exchange settles all that was under way.

use std::collections::VecDeque;
use std::time::Duration;

use super::chunk::{CELL_LEN, HEADER_LEN, Header};
use super::credit::Credit;
use super::immediate::{Immediate, Notice};
use super::jobs::{Job, Jobs, Landings};
use super::ring::RemoteRing;
use super::sender::Sender;
use super::shared::SharedWire;
use super::strand::{Hold, Strand};
use super::wire::{Operation, Payload, RailId, Spot, Wire};
use crate::memory::copy_small;
use crate::transport::traits::{HEADER_LEN as FRAME_HEADER_LEN, PeerId, Remote, Signals};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Inviting,
    /// Connected, but the inviter's ends may not be.
    Accepted,
    Open,
    /// A channel has failed, and it is about to be closed.
    Broken,
}

pub struct Bundle<C> {
    pub phase: Phase,
    pub first: Strand<C>,
    pub others: Vec<Strand<C>>,
    pub max_message: usize,
    /// When it was made, and its site's generation then.
    pub since: Duration,
    pub generation: u32,
    pub landings: Landings,
    jobs: Jobs,

    /// The number of the next chunk to be posted.
    next: u64,
    /// Unless it is paused.
    ring: Option<RemoteRing>,
    /// An offer is read in its turn, so a pause can overtake it.
    offered_ring: Option<RemoteRing>,
    is_ring_paused: bool,
    notices: VecDeque<Notice>,
}

impl<C> Bundle<C> {
    /// `None` if there is no strand.
    pub fn new(
        phase: Phase,
        mut strands: Vec<Strand<C>>,
        generation: u32,
        now: Duration,
    ) -> Option<Box<Self>> {
        let (landings, jobs, next, ring, offered_ring, is_ring_paused, notices) = Default::default();
        Some(Box::new(Self {
            phase,
            first: (!strands.is_empty()).then(|| strands.remove(0))?,
            others: strands,
            max_message: 0,
            since: now,
            generation,
            landings,
            jobs,
            next,
            ring,
            offered_ring,
            is_ring_paused,
            notices,
        }))
    }

    pub fn strands(&self) -> impl Iterator<Item = &Strand<C>> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn strands_mut(&mut self) -> impl Iterator<Item = &mut Strand<C>> {
        std::iter::once(&mut self.first).chain(&mut self.others)
    }

    pub fn into_strands(self) -> impl Iterator<Item = Strand<C>> {
        std::iter::once(self.first).chain(self.others)
    }

    pub fn open(&mut self, sender: &Sender) {
        (self.phase, self.next) = (Phase::Open, sender.kept().start);
    }

    pub fn set_ring(&mut self, ring: Option<RemoteRing>) {
        (self.offered_ring, self.ring) = (ring, ring.filter(|_| !self.is_ring_paused));
    }

    pub fn pause_ring(&mut self, is_paused: bool) {
        self.is_ring_paused = is_paused;
        self.set_ring(self.offered_ring);
    }

    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    /// A port whose device had failed when the memory was registered has no key.
    pub fn opens(&self, near: Option<Remote>, far: Remote) -> bool {
        far.keys.on(self.first.far).is_some()
            && near.is_none_or(|near| near.keys.on(self.first.near).is_some())
    }

    pub fn add_job(&mut self, job: Job, least_stripe: usize) {
        self.jobs.add(job, &self.others, least_stripe, self.max_message);
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    #[inline]
    pub fn has_unposted(&self, sender: &Sender, credit: &Credit) -> bool {
        self.next < sender.kept().end
            || credit.is_owed()
            || self.jobs.has_unposted()
            || !self.notices.is_empty()
    }

    /// Posts a whole frame as an inline chunk, which takes no buffer. `None` if it must be appended instead.
    #[inline(always)]
    pub fn post_short<W: Wire<Channel = C>>(
        &mut self,
        (sender, credit): (&mut Sender, &mut Credit),
        shared: &mut SharedWire<W>,
        frame: &[u8; FRAME_HEADER_LEN],
        body: &[u8],
    ) -> Option<Result<(), Box<str>>> {
        const BODY: usize = HEADER_LEN + FRAME_HEADER_LEN;
        let len = BODY + body.len();
        let fits = body.len() <= CELL_LEN - BODY && (len + 7) & !7 <= shared.limits.max_inline;
        if !(fits && self.next == sender.kept().end && sender.may_add() && self.first.has_room(shared)) {
            return None;
        }
        let mut spare = shared.take_spare(CELL_LEN);
        let cell: &mut [u8; CELL_LEN] = spare.first_chunk_mut()?;
        cell[HEADER_LEN..BODY].copy_from_slice(frame);
        copy_small(&mut cell[BODY..len], body);
        let (padded, remote) = self.stamp(cell, len, false, credit);
        shared.stats.ring_writes += u64::from(remote.is_some());
        let id = self.first.count(shared);
        let is_signalled = self.first.takes_signal(false, shared);
        let operation = Operation { id, remote, is_read: false, immediate: None, is_signalled };
        let posted = shared.wire.post_inline(&self.first.channel, operation, &cell[..padded]);
        sender.add(spare, len, false);
        Some(posted.map(|()| sender.note_departed(self.next)))
    }

    /// Gives the next chunk its number and the credit. Returns how many bytes to post, and its cell if it goes to the ring.
    #[inline(always)]
    fn stamp(
        &mut self,
        chunk: &mut [u8],
        len: usize,
        is_note: bool,
        credit: &mut Credit,
    ) -> (usize, Option<Spot>) {
        let number = self.next;
        self.next += 1;
        let cell = self.ring.filter(|_| len <= CELL_LEN && !is_note).map(|ring| ring.cell(number));
        let header =
            Header { credit: credit.announce(), number: number as u16, len: len - HEADER_LEN, is_note };
        (header.stamp(chunk, cell.map(|_| number)), cell)
    }

    /// Posts what there is room for.
    pub fn post<W: Wire<Channel = C>>(
        &mut self,
        sender: &mut Sender,
        credit: &mut Credit,
        shared: &mut SharedWire<W>,
    ) -> Result<(), Box<str>> {
        self.post_chunks(sender, credit, shared)?;
        let plain = Operation::default();
        // It needs no credit and no buffer of ours, so two peers that have both run out still get going.
        if credit.is_owed() && self.first.has_room(shared) {
            self.first.push(
                shared,
                Operation { immediate: Some(Immediate::Credit(credit.announce()).encode()), ..plain },
                Payload::Empty,
                None,
            )?;
        }
        while self.first.has_room(shared)
            && let Some(notice) = self.notices.pop_front()
        {
            let immediate = Some(Immediate::Notice(notice).encode());
            let operation = Operation { remote: Some(Spot::default()), immediate, ..plain };
            self.first.push(shared, operation, Payload::Empty, None)?;
        }
        self.jobs.post(&mut self.first, &mut self.others, self.max_message, shared)?;
        self.first.commit(shared)
    }

    fn post_chunks<W: Wire<Channel = C>>(
        &mut self,
        sender: &mut Sender,
        credit: &mut Credit,
        shared: &mut SharedWire<W>,
    ) -> Result<(), Box<str>> {
        // Packets may have brought the peer more than this channel has.
        self.next = self.next.max(sender.kept().start);
        let start = self.next;
        while self.first.has_room(shared)
            && let Some(slot) = sender.stage(self.next, shared)
            && let Some(chunk) = sender.chunk(self.next)
        {
            let (number, buffer) = (self.next, shared.wire.send_buffers().bytes_mut(slot));
            let (len, remote) = self.stamp(buffer, chunk.len, chunk.is_note, credit);
            shared.stats.ring_writes += u64::from(remote.is_some());
            let operation = Operation { remote, ..Operation::default() };
            if len > shared.limits.max_inline {
                sender.lend(number, slot);
                self.first.push(
                    shared,
                    operation,
                    Payload::Buffer(slot, len),
                    Some(Hold::Chunk(number, slot)),
                )?;
            } else {
                self.first.push(shared, operation, Payload::Inline(slot, len), None)?;
            }
        }
        self.first.commit(shared)?;
        sender.note_departed(self.next);
        (start..self.next).for_each(|number| sender.shelve(number, shared));
        Ok(())
    }

    /// Takes the completion of a request and of all before it.
    #[inline]
    pub fn retire<W: Wire>(
        &mut self,
        (peer, rail, id): (PeerId, RailId, u32),
        sender: &mut Sender,
        shared: &mut SharedWire<W>,
        signals: &mut Signals,
    ) {
        let mut strands = std::iter::once(&mut self.first).chain(&mut self.others);
        let Some(strand) = strands.find(|it| it.near == rail) else { return };
        strand.retire(id, shared);
        while let Some(hold) = strand.next_hold() {
            match hold {
                Hold::Chunk(number, slot) => sender.take_back(number, slot, shared),
                Hold::Job(number) | Hold::Stripe(number) => {
                    self.jobs.piece_done(number, peer, sender, shared, signals)
                }
            }
        }
    }

    /// Closes the channels, and returns the jobs that had not ended.
    pub fn close<W: Wire<Channel = C>>(mut self, sender: &mut Sender, shared: &mut SharedWire<W>) -> Jobs {
        let jobs = std::mem::take(&mut self.jobs);
        for strand in self.into_strands() {
            for hold in strand.close(&mut shared.wire) {
                if let Hold::Chunk(number, slot) = hold {
                    sender.take_back(number, slot, shared);
                }
            }
        }
        jobs
    }
}
