//! One channel of a bundle, and what each of its requests holds.

use std::collections::VecDeque;
use std::time::Duration;

use super::shared::SharedWire;
use super::wire::{MAX_CHAIN, Operation, Payload, RailId, Spot, Wire};
use crate::memory::Slot;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const STALL: Duration = Duration::from_millis(200);

/// What waits for a request to be done.
#[derive(Clone, Copy)]
pub enum Hold {
    /// The chunk with this number.
    Chunk(u64, Slot),
    /// A piece of the job with this number.
    Job(u64),
    Stripe(u64),
}

pub struct Strand<C> {
    pub channel: C,
    /// Our port, and the peer's.
    pub near: RailId,
    pub far: RailId,
    pub mtu: u32,
    /// How many stripes it has under way.
    pub stripes: usize,

    /// The ids of the requests that are not known to be done, wrapping.
    oldest_id: u32,
    next_id: u32,
    holds: VecDeque<(u32, Hold)>,
    unsignalled: usize,
    needs_signal: bool,
    /// The oldest id at the last look, and since when it has been waiting, or the channel idle.
    seen: (u32, Duration),
    is_waiting: bool,
}

impl<C> Strand<C> {
    pub fn new(channel: C, (near, far): (RailId, RailId), mtu: u32, now: Duration) -> Self {
        let (stripes, oldest_id, next_id, holds, unsignalled, needs_signal, is_waiting) = Default::default();
        Self {
            channel,
            near,
            far,
            mtu,
            stripes,
            oldest_id,
            next_id,
            holds,
            unsignalled,
            needs_signal,
            seen: (0, now),
            is_waiting,
        }
    }

    #[inline]
    pub fn outstanding(&self) -> usize {
        self.next_id.wrapping_sub(self.oldest_id) as usize
    }

    #[inline(always)]
    pub fn has_room<W>(&self, shared: &SharedWire<W>) -> bool {
        self.outstanding() < shared.limits.depth && shared.budget > 0
    }

    pub fn has_holds(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Counts a request, and returns its id.
    #[inline(always)]
    pub fn count<W>(&mut self, shared: &mut SharedWire<W>) -> u32 {
        shared.budget -= 1;
        self.unsignalled += 1;
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        id
    }

    /// Whether the request that was counted last must be signalled. Nothing else would ever free it.
    #[inline(always)]
    pub fn takes_signal<W>(&mut self, is_needed: bool, shared: &SharedWire<W>) -> bool {
        let is_signalled = is_needed
            || self.unsignalled >= shared.limits.depth / 4
            || shared.budget < shared.limits.budget / 2;
        if is_signalled {
            self.unsignalled = 0;
        }
        is_signalled
    }

    /// Adds a request, for which there must be room, to the chain. No other strand may add to that before [`Self::commit`].
    #[inline]
    pub fn push<W: Wire<Channel = C>>(
        &mut self,
        shared: &mut SharedWire<W>,
        operation: Operation,
        payload: Payload,
        hold: Option<Hold>,
    ) -> Result<(), Box<str>> {
        let id = self.count(shared);
        if let Some(hold) = hold {
            self.holds.push_back((id, hold));
        }
        self.needs_signal |= hold.is_some() || operation.is_signalled;
        shared.chain.push((Operation { id, ..operation }, payload));
        if shared.chain.len() < MAX_CHAIN { Ok(()) } else { self.commit(shared) }
    }

    #[inline]
    pub fn commit<W: Wire<Channel = C>>(&mut self, shared: &mut SharedWire<W>) -> Result<(), Box<str>> {
        let Some(last) = shared.chain.len().checked_sub(1) else { return Ok(()) };
        let is_needed = std::mem::take(&mut self.needs_signal);
        shared.chain[last].0.is_signalled = self.takes_signal(is_needed, shared);
        let posted = shared.wire.post(&self.channel, &shared.chain);
        shared.chain.clear();
        posted
    }

    /// Has a completion follow the last request. The peer's device answers an empty write alone.
    fn beat<W: Wire<Channel = C>>(&mut self, shared: &mut SharedWire<W>) -> Result<(), Box<str>> {
        if self.has_room(shared) {
            let heartbeat =
                Operation { remote: Some(Spot::default()), is_signalled: true, ..Operation::default() };
            self.push(shared, heartbeat, Payload::Empty, None)?;
        }
        self.commit(shared)
    }

    /// Whether every request is done. If not, a completion will say when.
    pub fn drain<W: Wire<Channel = C>>(&mut self, shared: &mut SharedWire<W>) -> Result<bool, Box<str>> {
        if self.unsignalled > 0 {
            self.beat(shared)?;
        }
        Ok(self.outstanding() == 0)
    }

    /// To be called several times a second. Says whether the channel has stopped moving.
    pub fn watch<W: Wire<Channel = C>>(&mut self, shared: &mut SharedWire<W>) -> Result<bool, Box<str>> {
        if self.seen.0 != self.oldest_id {
            (self.seen, self.is_waiting) = ((self.oldest_id, shared.now), false);
            return Ok(false);
        }
        if self.outstanding() == self.unsignalled
            && (self.unsignalled > 0 || shared.now >= self.seen.1 + HEARTBEAT_INTERVAL)
        {
            self.beat(shared)?;
        }
        if self.outstanding() > 0 && !std::mem::replace(&mut self.is_waiting, true) {
            self.seen.1 = shared.now;
        }
        Ok(self.is_waiting && shared.now >= self.seen.1 + STALL)
    }

    /// Frees the requests up to this one. What they held is then had from [`Self::next_hold`].
    #[inline]
    pub fn retire<W>(&mut self, done: u32, shared: &mut SharedWire<W>) {
        let age = done.wrapping_sub(self.oldest_id) as usize;
        if age < self.outstanding() {
            shared.budget += age + 1;
            self.oldest_id = done.wrapping_add(1);
        }
    }

    #[inline]
    pub fn next_hold(&mut self) -> Option<Hold> {
        let &(id, hold) = self.holds.front()?;
        (id.wrapping_sub(self.oldest_id) as usize >= self.outstanding()).then(|| {
            self.holds.pop_front();
            self.stripes -= usize::from(matches!(hold, Hold::Stripe(_)));
            hold
        })
    }

    /// Closes the channel, and returns what its requests held.
    pub fn close<W: Wire<Channel = C>>(self, wire: &mut W) -> impl Iterator<Item = Hold> + use<C, W> {
        let outstanding = self.outstanding();
        wire.close(self.channel, outstanding);
        self.holds.into_iter().map(|(_, hold)| hold)
    }
}
