//! What two partners do in a round. Each in turn gives the orders and keeps the time, by its own clock.
//!
//! Other work on a node can only make a figure worse, so the best of several counts.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::messenger::{Messenger, Transfer, Wait};
use super::pattern;
use crate::launcher::Rank;
use crate::options::Plan;
use crate::survey::{Fault, Figures};

const WAITS: [Wait; 4] = [Wait::Sleep, Wait::Spin, Wait::Sleep, Wait::Spin];
const ECHOES: std::ops::RangeInclusive<usize> = 3..=1000;

/// A burst's messages are all under way at once: enough of them to keep a card busy.
const BURST_BYTES: usize = 8 << 20;
const BURST_MESSAGES: usize = 64;
/// Bursts start at this size, and grow while they are quick, so that a slow path is not taken for a dead one.
const FIRST_BURST: usize = 64 << 10;
const GROWTH: usize = 4;
const QUICK: Duration = Duration::from_millis(25);

/// The size of an order, and so of the messages that measure latency.
pub const ORDER_LEN: usize = 8;

/// Each is answered with itself, and a burst once more when it has arrived.
#[derive(Serialize, Deserialize)]
enum Order {
    Echo { number: u32, wait: Wait },
    Burst { bytes: u32, wait: Wait },
    End,
}

type Encoded = [u8; ORDER_LEN];

impl Order {
    fn encode(&self) -> Encoded {
        let mut bytes = [0; _];
        postcard::to_slice(self, &mut bytes).expect("an order fits");
        bytes
    }
}

/// Room for the largest burst.
pub fn buffer(plan: &Plan) -> Vec<u8> {
    vec![1; plan.size * (BURST_BYTES / plan.size).clamp(1, BURST_MESSAGES)]
}

pub struct Trial<'a> {
    messenger: &'a mut Messenger,
    partner: Rank,
    plan: &'a Plan,
    buffer: &'a mut [u8],
    bursts: u32,
}

impl<'a> Trial<'a> {
    pub fn new(messenger: &'a mut Messenger, partner: Rank, plan: &'a Plan, buffer: &'a mut [u8]) -> Self {
        Self { messenger, partner, plan, buffer, bursts: 0 }
    }

    pub fn run(mut self) -> Result<Figures, Fault> {
        let figures = if self.messenger.rank < self.partner {
            self.lead().and_then(|figures| self.follow().map(|()| figures))
        } else {
            self.follow().and_then(|()| self.lead())
        };
        figures.inspect_err(|fault| self.messenger.give_up(self.partner, fault.clone()))
    }

    /// Latency and bandwidth each get half of this end's half of the time.
    fn lead(&mut self) -> Result<Figures, Fault> {
        let time = self.plan.time / 4;
        let mut latency = Duration::MAX;
        for wait in WAITS {
            latency = latency.min(self.time_echoes(wait, time / WAITS.len() as u32)?);
        }
        let (bytes, took) = self.time_bursts(time, QUICK + 10 * latency)?;
        self.ask(&Order::End)?;
        let bandwidth = bytes as f32 / took.as_secs_f32();
        Ok(Figures { latency: latency.as_secs_f32(), bandwidth, size: bytes.min(self.plan.size) })
    }

    /// Returns half of the median round trip.
    fn time_echoes(&mut self, wait: Wait, time: Duration) -> Result<Duration, Fault> {
        self.messenger.wait = wait;
        let (mut trips, end) = (Vec::with_capacity(*ECHOES.end()), Instant::now() + time);
        while trips.len() < *ECHOES.start() || (trips.len() < *ECHOES.end() && Instant::now() < end) {
            let start = Instant::now();
            self.ask(&Order::Echo { number: trips.len() as u32, wait })?;
            trips.push(start.elapsed());
        }
        trips.sort_unstable();
        Ok(trips[trips.len() / 2] / 2)
    }

    /// Returns the size of the largest burst, and its best time.
    fn time_bursts(&mut self, time: Duration, quick: Duration) -> Result<(usize, Duration), Fault> {
        let end = Instant::now() + time;
        let (mut bytes, mut best, mut tries) = (FIRST_BURST.min(self.buffer.len()), Duration::MAX, 0);
        while tries < WAITS.len() || Instant::now() < end {
            best = best.min(self.send_burst(bytes, WAITS[tries % WAITS.len()])?);
            tries += 1;
            if best < quick && bytes < self.buffer.len() {
                (bytes, best, tries) = ((bytes * GROWTH).min(self.buffer.len()), Duration::MAX, 0);
            }
        }
        Ok((bytes, best))
    }

    fn send_burst(&mut self, bytes: usize, wait: Wait) -> Result<Duration, Fault> {
        let (seed, order) = (self.next_seed(), Order::Burst { bytes: bytes as u32, wait });
        pattern::fill(&mut self.buffer[..bytes], seed);
        self.messenger.wait = wait;
        self.ask(&order)?;

        let mut receipt = [0; ORDER_LEN];
        let messages = self.buffer[..bytes].chunks(self.plan.size).map(|it| Transfer::to(self.partner, it));
        let mut transfers = Vec::from_iter(messages.chain([Transfer::from(self.partner, &mut receipt)]));
        let start = Instant::now();
        self.messenger.exchange(&mut transfers);
        let took = start.elapsed();
        self.check_answer(order.encode(), receipt).map(|()| took)
    }

    fn ask(&mut self, order: &Order) -> Result<(), Fault> {
        let order = order.encode();
        let answer = self.swap(order);
        self.check_answer(order, answer)
    }

    fn check_answer(&mut self, order: Encoded, answer: Encoded) -> Result<(), Fault> {
        self.messenger.check(self.partner)?;
        if answer == order { Ok(()) } else { Err(Fault::Damaged("an echo is not what was sent".into())) }
    }

    /// Obeys until the partner has its figures, or the time is up.
    fn follow(&mut self) -> Result<(), Fault> {
        let mut order = self.receive();
        loop {
            self.messenger.check(self.partner)?;
            match postcard::from_bytes(&order) {
                Ok(Order::Echo { wait, .. }) => {
                    self.messenger.wait = wait;
                    order = self.swap(order);
                }
                Ok(Order::Burst { bytes, wait }) if bytes as usize <= self.buffer.len() => {
                    self.messenger.wait = wait;
                    self.receive_burst(bytes as usize, order)?;
                    order = self.receive();
                }
                Ok(Order::End) => return self.send(order),
                _ => return Err(Fault::Damaged("a small message makes no sense".into())),
            }
        }
    }

    /// The bytes are verified after the receipt, when the clock has stopped.
    fn receive_burst(&mut self, bytes: usize, order: Encoded) -> Result<(), Fault> {
        let messages =
            self.buffer[..bytes].chunks_mut(self.plan.size).map(|it| Transfer::from(self.partner, it));
        self.messenger.exchange(&mut Vec::from_iter(messages.chain([Transfer::to(self.partner, &order)])));
        self.send(order)?;
        let seed = self.next_seed();
        pattern::verify(&self.buffer[..bytes], seed).map_err(Fault::Damaged)
    }

    fn next_seed(&mut self) -> u64 {
        self.bursts += 1;
        rustc_hash::FxBuildHasher.hash_one((self.messenger.meeting, self.bursts))
    }

    fn send(&mut self, message: Encoded) -> Result<(), Fault> {
        self.messenger.exchange(&mut [Transfer::to(self.partner, &message)]);
        self.messenger.check(self.partner)
    }

    fn receive(&mut self) -> Encoded {
        let mut message = [0; _];
        self.messenger.exchange(&mut [Transfer::from(self.partner, &mut message)]);
        message
    }

    /// Sends one message, and receives the next.
    fn swap(&mut self, message: Encoded) -> Encoded {
        let (mut next, partner) = ([0; _], self.partner);
        self.messenger.exchange(&mut [Transfer::to(partner, &message), Transfer::from(partner, &mut next)]);
        next
    }
}
