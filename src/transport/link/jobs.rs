//! A bundle's writes and reads of the peer's memory. Each is cut into pieces, and all end in the order that they began.

use std::collections::VecDeque;

use super::immediate::{Immediate, MAX_STRIPES};
use super::note::Marks;
use super::sender::Sender;
use super::shared::SharedWire;
use super::strand::{Hold, Strand};
use super::wire::{Operation, Payload, Spot, Wire};
use crate::memory::{ReceiveBuffer, Slot};
use crate::transport::traits::{PeerId, Reach, Remote, Signal, Signals, Taken};

/// A port is given its next stripe when it has fewer than this under way, so each gets a share that fits its speed.
const STRIPES_UNDER_WAY: usize = 3;
const STRIPES_FOR_EACH_PORT: usize = 8;
const MAX_STRIPE: usize = 1 << 20;

/// A write from the user's buffer, for a transfer of the peer's.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub id: u32,
    pub transfer: u16,
    pub from: Remote,
    pub len: usize,
    pub to: Remote,
}

/// This process's end of a job.
pub enum Near {
    Pinned(Remote),
    /// A send buffer that stands in for the user's, and where the bytes that are read into it belong.
    Staged(Slot, ReceiveBuffer),
}

#[derive(Clone, Copy)]
enum Purpose {
    Write { id: u32, transfer: u16 },
    Reach { window: u16, is_read: bool },
}

pub struct Job {
    purpose: Purpose,
    near: Near,
    far: Remote,
    len: usize,
    /// The length of each piece, if they may go over any port.
    stripe: Option<usize>,
    posted: usize,
    undone: usize,
    /// The count on each of our ports after its last mark there, or 0.
    marks: Marks,
    /// A bit for each further port whose writes into a window no read has followed.
    unconfirmed: u8,
}

impl Job {
    pub fn write(Write { id, transfer, from, len, to }: Write) -> Self {
        Self::new(Purpose::Write { id, transfer }, Near::Pinned(from), to, len)
    }

    pub fn reach(Reach { window, is_read, remote, len }: Reach, near: Near) -> Self {
        Self::new(Purpose::Reach { window, is_read }, near, remote, len)
    }

    fn new(purpose: Purpose, near: Near, far: Remote, len: usize) -> Self {
        let (stripe, posted, undone, marks, unconfirmed) = Default::default();
        Self { purpose, near, far, len, stripe, posted, undone, marks, unconfirmed }
    }

    fn is_posted(&self) -> bool {
        self.posted == self.len && self.unconfirmed == 0
    }

    fn is_done(&self) -> bool {
        self.is_posted() && self.undone == 0
    }

    /// Its next request. Each stripe of a transfer is marked with their number, since nothing orders two ports.
    fn cut<C>(&mut self, strand: &Strand<C>, most: usize, max_inline: usize) -> (Operation, Payload) {
        let (offset, len) = (self.posted, most.min(self.len - self.posted));
        self.posted += len;
        let is_read = matches!(self.purpose, Purpose::Reach { is_read: true, .. });
        let immediate = match (self.purpose, self.stripe) {
            (Purpose::Write { transfer, .. }, Some(stripe)) => {
                Some(mark(transfer, self.len.div_ceil(stripe)))
            }
            (Purpose::Write { transfer, .. }, None) if self.posted == self.len => Some(mark(transfer, 1)),
            _ => None,
        };
        let payload = match self.near {
            Near::Pinned(near) => {
                Payload::Pinned(Spot::of(near, strand.near, offset).expect("it was checked"), len)
            }
            Near::Staged(slot, _) if is_read || len > max_inline => Payload::Buffer(slot, len),
            Near::Staged(slot, _) => Payload::Inline(slot, len),
        };
        let remote = Spot::of(self.far, strand.far, offset);
        (Operation { id: 0, remote, is_read, immediate, is_signalled: immediate.is_some() }, payload)
    }

    /// Gives its buffer back, and says how it has ended.
    fn end<W: Wire>(
        self,
        has_worked: bool,
        peer: PeerId,
        sender: &mut Sender,
        shared: &mut SharedWire<W>,
    ) -> Signal {
        let mut taken = Taken::Nothing;
        if let Near::Staged(slot, mut into) = self.near {
            let bytes = shared.wire.send_buffers().bytes(slot);
            match (has_worked, self.purpose) {
                (true, _) => {
                    into.bytes_mut().into_iter().for_each(|into| into.copy_from_slice(&bytes[..into.len()]))
                }
                (false, Purpose::Reach { is_read: true, .. }) => taken = Taken::Into(into),
                (false, _) => taken = Taken::From(bytes[..self.len].into()),
            }
            sender.free(slot, shared);
        }
        match (self.purpose, has_worked) {
            (Purpose::Write { id, .. }, true) => Signal::Written { peer, id },
            (Purpose::Write { id, .. }, false) => Signal::Unwritten { peer, id },
            (Purpose::Reach { window, .. }, true) => Signal::Reached { peer, window },
            (Purpose::Reach { window, .. }, false) => Signal::Unreached { peer, window, taken: taken.into() },
        }
    }
}

fn mark(transfer: u16, stripes: usize) -> u32 {
    Immediate::Mark { transfer, stripes: stripes as u16 }.encode()
}

/// The peer's transfers, of which some stripes have landed.
#[derive(Default)]
pub struct Landings {
    /// By the peer's port.
    pub marks: Marks,
    partial: Vec<(u16, u16)>,
}

impl Landings {
    /// Counts a mark, and says whether all of its transfer has landed.
    pub fn count(&mut self, far: u8, transfer: u16, stripes: u16) -> bool {
        self.marks[usize::from(far)] += 1;
        let known = self.partial.iter().position(|&(it, _)| it == transfer);
        let landed = 1 + known.map_or(0, |index| self.partial.swap_remove(index).1);
        self.partial.extend((landed < stripes).then_some((transfer, landed)));
        landed >= stripes
    }
}

#[derive(Default)]
pub struct Jobs {
    queue: VecDeque<Job>,
    /// The number of the first, and how many have been posted whole.
    first: u64,
    posted: usize,
    /// The marks that have been posted, and those of the writes that have been reported as done.
    marks: Marks,
    promised: Marks,
}

impl Jobs {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub fn has_unposted(&self) -> bool {
        self.posted < self.queue.len()
    }

    /// Both ends' keys must open it to the first strand.
    pub fn add<C>(&mut self, mut job: Job, others: &[Strand<C>], least: usize, max_message: usize) {
        if let Near::Pinned(near) = job.near
            && !others.is_empty()
            && others.iter().all(|it| near.keys.on(it.near).and(job.far.keys.on(it.far)).is_some())
        {
            let stripe = (job.len / (1 + others.len()) / STRIPES_FOR_EACH_PORT).next_multiple_of(least);
            let stripe = stripe.clamp(least, MAX_STRIPE).min(max_message);
            job.stripe = (job.len >= 2 * least && job.len.div_ceil(stripe) <= MAX_STRIPES).then_some(stripe);
        }
        self.queue.push_back(job);
    }

    /// Posts what there is room for. The chain is the first strand's, before and after.
    pub fn post<W: Wire>(
        &mut self,
        first: &mut Strand<W::Channel>,
        others: &mut [Strand<W::Channel>],
        max_message: usize,
        shared: &mut SharedWire<W>,
    ) -> Result<(), Box<str>> {
        while let Some(job) = self.queue.get_mut(self.posted) {
            let (number, first_rail) = (self.first + self.posted as u64, first.near);
            let strand = if job.stripe.is_some() {
                first.commit(shared)?;
                let is_wanted = |it: &Strand<_>| match job.posted < job.len {
                    true => it.stripes < STRIPES_UNDER_WAY,
                    false => job.unconfirmed >> it.near & 1 != 0,
                };
                let strands = std::iter::once(&mut *first).chain(&mut *others);
                strands.filter(|it| it.has_room(shared) && is_wanted(it)).min_by_key(|it| it.stripes)
            } else {
                Some(&mut *first).filter(|it| it.has_room(shared))
            };
            let Some(strand) = strand else { break };
            let (operation, payload) = if job.posted < job.len {
                job.cut(strand, job.stripe.unwrap_or(max_message), shared.limits.max_inline)
            } else {
                let remote = Spot::of(job.far, strand.far, 0);
                (Operation { remote, is_read: true, ..Operation::default() }, Payload::Scratch)
            };
            let rail = usize::from(strand.near);
            if operation.immediate.is_some() {
                self.marks[rail] += 1;
                job.marks[rail] = self.marks[rail];
            } else if strand.near != first_rail {
                job.unconfirmed = job.unconfirmed & !(1 << rail) | u8::from(!operation.is_read) << rail;
            }
            let is_striped = job.stripe.is_some();
            job.undone += 1;
            strand.stripes += usize::from(is_striped);
            self.posted += usize::from(job.is_posted());
            strand.push(
                shared,
                operation,
                payload,
                Some(if is_striped { Hold::Stripe } else { Hold::Job }(number)),
            )?;
            if is_striped {
                strand.commit(shared)?;
            }
        }
        Ok(())
    }

    pub fn piece_done<W: Wire>(
        &mut self,
        number: u64,
        peer: PeerId,
        sender: &mut Sender,
        shared: &mut SharedWire<W>,
        signals: &mut Signals,
    ) {
        self.queue[(number - self.first) as usize].undone -= 1;
        while self.queue.front().is_some_and(Job::is_done)
            && let Some(job) = self.queue.pop_front()
        {
            (self.first, self.posted) = (self.first + 1, self.posted - 1);
            self.promised = std::array::from_fn(|rail| self.promised[rail].max(job.marks[rail]));
            signals.push_back(job.end(true, peer, sender, shared));
        }
    }

    /// Ends every job, once both ends have stopped their channels. A write can fail and yet have landed, so only the
    /// peer's count says. False if that lacks one which was reported as done.
    pub fn settle<W: Wire>(
        self,
        landed: Marks,
        peer: PeerId,
        sender: &mut Sender,
        shared: &mut SharedWire<W>,
        signals: &mut Signals,
    ) -> bool {
        let have_landed = |marks: &Marks| marks.iter().zip(landed).all(|(&mark, landed)| mark <= landed);
        for job in self.queue {
            let has_worked = match job.purpose {
                Purpose::Write { .. } => job.is_posted() && have_landed(&job.marks),
                Purpose::Reach { .. } => job.is_done(),
            };
            signals.push_back(job.end(has_worked, peer, sender, shared));
        }
        have_landed(&self.promised)
    }

    /// Gives back the buffers, and tells nobody.
    pub fn discard<W: Wire>(self, sender: &mut Sender, shared: &mut SharedWire<W>) {
        for job in self.queue {
            if let Near::Staged(slot, _) = job.near {
                sender.free(slot, shared);
            }
        }
    }
}
