//! The calls and sockets between the ranks. Nothing in it moves until it is told to, and then one thing at a time.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;
use ferry::transport::link::Greeting;
use ferry::transport::{PeerId, Signal, Signals};

use crate::device::{Devices, MAX_DELAY};
use crate::plan::Plan;
use crate::segment::MadeUpSegment;
use crate::stream::{Mark, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The call has not been admitted yet.
    Calling,
    Ringing,
    Admitted,
    Open,
    Lost,
    Released,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    Socket,
    Link,
    Mailbox,
}

/// One end of a connection. The caller's has an even index, and the callee's the next.
pub struct End {
    pub rank: usize,
    pub peer: Option<PeerId>,
    pub phase: Phase,
    pub carrier: Carrier,
    /// For a mailbox: its slot in this end's segment, and once it has been added, how many bytes it has flushed.
    pub slot: u16,
    pub flushed: Option<usize>,
    /// For a link: what its other end must know, and how many bytes it has sent.
    pub greeting: Option<Greeting>,
    pub sent: usize,
    /// Nothing more gets through from this end.
    pub is_cut: bool,
    /// Only a socket carries its bytes in this. The others are merely tapped.
    pub output: Stream,
}

pub struct Fabric {
    pub plan: Plan,
    pub rng: Rng,
    pub ends: Vec<End>,
    pub is_dead: Vec<bool>,
    pub signals: Vec<Signals>,
    pub devices: Rc<RefCell<Devices>>,
    pub segments: Vec<MadeUpSegment>,
    /// How many messages each rank has begun to send to each.
    pub messages_begun: Vec<Vec<usize>>,
    /// What the engine that ran last has parsed, and from whom.
    pub parsed: Vec<(usize, Mark)>,
    /// Counts everything that happens, so that a standstill shows.
    pub motion: u64,
    pub calls_given_up: usize,
}

impl Fabric {
    pub fn new(plan: Plan, mut rng: Rng) -> Self {
        Self {
            signals: (0..plan.ranks).map(|_| Signals::new()).collect(),
            devices: Rc::new(RefCell::new(Devices::new(plan.clone(), rng.fork()))),
            segments: (0..plan.ranks).map(|_| MadeUpSegment::new(plan.layout)).collect(),
            messages_begun: vec![vec![0; plan.ranks]; plan.ranks],
            is_dead: vec![false; plan.ranks],
            plan,
            rng,
            ends: Vec::new(),
            parsed: Vec::new(),
            motion: 0,
            calls_given_up: 0,
        }
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn ends_of(&self, rank: usize) -> impl Iterator<Item = &End> {
        self.ends.iter().filter(move |end| end.rank == rank && end.phase != Phase::Released)
    }

    pub fn find(&self, rank: usize, peer: PeerId) -> Option<usize> {
        self.ends.iter().position(|end| end.rank == rank && end.peer == Some(peer))
    }

    pub fn call(&mut self, from: usize, peer: PeerId, to: usize) {
        let network = if self.chance(self.plan.verbs_share) { Carrier::Link } else { Carrier::Socket };
        let carrier = if self.chance(self.plan.mailbox_share) { Carrier::Mailbox } else { network };
        self.ends.extend([(from, Some(peer)), (to, None)].map(|(rank, peer)| End {
            rank,
            peer,
            phase: Phase::Calling,
            carrier,
            slot: 0,
            flushed: None,
            greeting: None,
            sent: 0,
            is_cut: false,
            output: Stream::default(),
        }));
        if self.is_dead[to] {
            self.release(self.ends.len() - 1);
        }
    }

    /// Stops the traffic from an end, at any byte of what is in flight.
    pub fn cut(&mut self, index: usize) {
        let end = &mut self.ends[index];
        if !std::mem::replace(&mut end.is_cut, true) {
            let survivors = end.output.flying.drain(..).flatten().take(self.rng.usize(..100));
            end.output.arrived.extend(Some(survivors.collect::<Vec<_>>()).filter(|it| !it.is_empty()));
            self.motion += 1;
        }
    }

    pub fn release(&mut self, index: usize) {
        self.cut(index);
        let end = &mut self.ends[index];
        if let Some(peer) = end.peer.take() {
            self.signals[end.rank].retain(|signal| signal.peer() != Some(peer));
        }
        end.phase = Phase::Released;
    }

    /// Ends a dead rank's connections, and refuses the calls that come later.
    pub fn bury(&mut self, rank: usize) {
        self.is_dead[rank] = true;
        self.devices.borrow_mut().bury(rank);
        for index in 0..self.ends.len() {
            if self.ends[index].rank == rank {
                self.release(index);
            }
        }
    }

    /// Whether the other end has gone, and all that came from it has been handed over.
    pub fn has_run_dry(&self, index: usize) -> bool {
        let other = &self.ends[index ^ 1];
        let has_unread = self.ends[index].phase == Phase::Open && !other.output.arrived.is_empty();
        other.is_cut && !has_unread
    }

    /// Lets each kind of thing that is under way at an end take a step, with this chance.
    fn advance(&mut self, index: usize, percent: u8) {
        for step in [Self::open, Self::deliver_chunk, Self::return_credits] {
            if self.chance(percent) && step(self, index).is_some() {
                self.motion += 1;
            }
        }
    }

    fn signal(&mut self, index: usize, signal: impl FnOnce(PeerId) -> Signal) {
        let end = &self.ends[index];
        self.signals[end.rank].extend(end.peer.map(signal));
    }

    /// The caller's end opens first.
    fn open(&mut self, index: usize) -> Option<()> {
        let (end, other) = (&self.ends[index], &self.ends[index ^ 1]);
        match (index % 2, end.phase, other.phase) {
            _ if other.is_cut && end.phase != Phase::Admitted => return None,
            (1, Phase::Calling, _) => self.ends[index].phase = Phase::Ringing,
            (0, Phase::Calling, Phase::Admitted) | (1, Phase::Admitted, Phase::Open) => {
                self.ends[index].phase = Phase::Open;
                // A link opens when it is ready.
                if self.ends[index].carrier != Carrier::Link {
                    self.signal(index, Signal::Opened);
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn deliver_chunk(&mut self, index: usize) -> Option<()> {
        let End { output, is_cut, .. } = &mut self.ends[index];
        let chunk = output.flying.pop_front()?;
        output.arrived.extend((!*is_cut).then_some(chunk));
        Some(())
    }

    fn return_credits(&mut self, index: usize) -> Option<()> {
        (std::mem::take(&mut self.ends[index].output.credits_owed) > 0).then_some(())
    }

    /// Lets virtual time pass, and each end take its steps with this chance. At 100 all that is under way is due.
    pub fn stir(&mut self, percent: u8) {
        (0..self.ends.len()).for_each(|index| self.advance(index, percent));
        let ticks = if percent == 100 { MAX_DELAY } else { self.rng.u64(..MAX_DELAY) };
        self.devices.borrow_mut().advance(ticks);
    }

    /// Now and then fails a port or a channel, which no operation may notice.
    pub fn upset(&mut self) {
        if self.rng.u16(..1000) < self.plan.upsets {
            self.devices.borrow_mut().upset();
        }
    }

    pub fn total_motion(&self) -> u64 {
        self.motion + self.devices.borrow().motion
    }

    /// How many bytes of an end's stream have left its process.
    pub fn departed(&self, index: usize) -> usize {
        let end = &self.ends[index];
        match end.carrier {
            Carrier::Socket => end.output.unsent().start,
            Carrier::Link => end.sent,
            Carrier::Mailbox => end.flushed.unwrap_or(0),
        }
    }

    /// Whether a device could still read or write any of these addresses.
    pub fn can_touch(&self, addresses: &Range<usize>) -> bool {
        self.devices.borrow().regions.iter().any(|(_, region)| addresses.contains(&region.addresses.start))
    }
}
