//! The made-up ports, and the packets between them: lost, repeated, overtaken, or held up until they are stale.

use std::collections::VecDeque;

use fastrand::Rng;
use ferry::card::{Card, PortAddress, Secret};

use crate::plan::Plan;

/// A rank, and one of its ports.
pub type Plug = (usize, u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Up,
    /// Its owner is told.
    Down,
    /// It loses everything, and nobody is told.
    Silent,
}

pub struct Packet {
    due: u64,
    from: Plug,
    pub to: Plug,
    pub bytes: Vec<u8>,
}

pub struct Cables {
    pub plan: Plan,
    rng: Rng,
    pub states: Vec<Vec<State>>,
    pub is_dead: Vec<bool>,
    /// In order of when they are due.
    flying: VecDeque<Packet>,
}

impl Cables {
    pub fn new(plan: Plan, rng: Rng) -> Self {
        let states = vec![vec![State::Up; plan.rails.into()]; plan.ranks];
        Self { states, is_dead: vec![false; plan.ranks], flying: VecDeque::new(), plan, rng }
    }

    /// A port's LID stands for its plug.
    pub fn card(&self, rank: usize) -> Card {
        let port = |rail| PortAddress {
            lid: (rank as u16) << 8 | u16::from(rail),
            mtu: self.plan.mtu,
            ..PortAddress::default()
        };
        Card {
            secret: Secret([rank as u8; 16]),
            host: rank as u64,
            port: 1,
            addresses: vec![std::net::IpAddr::from([127, 0, 0, 1]).into()],
            rails: (0..self.plan.rails).map(port).collect(),
            ..Card::default()
        }
    }

    /// Where fabrics are apart, each rank has its ports in another order.
    pub fn reaches(&self, from: Plug, to: Plug) -> bool {
        let fabric = |(rank, rail): Plug| (rank + usize::from(rail)) % usize::from(self.plan.rails);
        let works = |(rank, rail): Plug| self.states[rank][usize::from(rail)] == State::Up;
        works(from)
            && works(to)
            && !self.is_dead[to.0]
            && (!self.plan.has_separate_fabrics || fabric(from) == fabric(to))
    }

    pub fn send(&mut self, now: u64, from: Plug, to: Plug, bytes: &[u8], tally: &mut Vec<&'static str>) {
        assert!(bytes.len() <= self.plan.mtu as usize, "a datagram is too long");
        let mut chance = |what| (self.rng.u8(..100) < self.plan.mishaps).then(|| tally.push(what)).is_some();
        let (copies, is_late) = (1 + usize::from(chance("repeated packet")), chance("overtaken packet"));
        if chance("lost packet") || bytes.len() > self.plan.path_mtu as usize || !self.reaches(from, to) {
            return;
        }
        for copy in 0..copies {
            let delay = if copy > 0 { self.rng.u64(..3000) } else { u64::from(is_late) * self.rng.u64(..60) };
            let place = self.flying.partition_point(|it| it.due <= now + delay);
            self.flying.insert(place, Packet { due: now + delay, from, to, bytes: bytes.into() });
        }
    }

    pub fn next_arrival(&mut self, now: u64) -> Option<Packet> {
        while self.flying.front()?.due <= now {
            let packet = self.flying.pop_front().filter(|it| self.reaches(it.from, it.to));
            if packet.is_some() {
                return packet;
            }
        }
        None
    }
}
