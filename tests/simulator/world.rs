//! One run: random steps with faults, and then a calm in which everything must drain.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use fastrand::Rng;
use ferry::transport::link::Wire;

use crate::actions::{Action, CONTEXTS, OPTIONAL, USUAL};
use crate::fabric::{Carrier, Fabric, Phase};
use crate::model::{Fate, Model};
use crate::plan::{Plan, pick};
use crate::program::{Program, Purpose, Rank};

pub const MAX_ROUNDS: usize = 20_000;

/// How often each noteworthy thing has happened.
#[derive(Debug, Default)]
pub struct Tally(pub BTreeMap<&'static str, u64>);

impl Tally {
    pub fn note(&mut self, what: &'static str) {
        self.add(what, 1);
    }

    pub fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }
}

pub struct World {
    pub plan: Plan,
    pub rng: Rng,
    pub fabric: Rc<RefCell<Fabric>>,
    pub ranks: Vec<Rank>,
    pub model: Model,
    /// The packet bytes that each rank has sent to each, and that have yet to come out.
    pub packets: Vec<Vec<VecDeque<u8>>>,
    /// The pairs of ranks that a fault has come between. Only their operations may fail.
    pub is_broken: Vec<Vec<bool>>,
    pub tally: Tally,
    repertoire: Vec<Action>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Plan::draw(&mut rng);
        let fabric = Rc::new(RefCell::new(Fabric::new(plan.clone(), rng.fork())));
        let mut ranks: Vec<_> = (0..plan.ranks).map(|rank| Program::start(rank, &fabric)).collect();
        ranks.iter_mut().for_each(|engine| CONTEXTS.iter().for_each(|&context| engine.attach(context)));
        let actions = USUAL.into_iter().chain(OPTIONAL.into_iter().filter(|_| rng.bool()));
        Self {
            repertoire: actions.flat_map(|(action, weight)| std::iter::repeat_n(action, weight)).collect(),
            model: Model::new(plan.ranks),
            packets: vec![vec![VecDeque::new(); plan.ranks]; plan.ranks],
            is_broken: vec![vec![false; plan.ranks]; plan.ranks],
            tally: Tally::default(),
            plan,
            rng,
            fabric,
            ranks,
        }
    }

    pub fn run(mut self) -> Tally {
        let (has_faults, busyness) = (self.rng.u8(..3) == 0, pick(&mut self.rng, &[10, 25, 50]));
        let absence = pick(&mut self.rng, &[0, 30, 90]);
        for step in 0..self.plan.steps {
            // Otherwise most runs would end while their links were still opening.
            if step == self.plan.steps / 4 && self.rng.bool() {
                self.come_to_rest();
            }
            let Some(rank) = self.rng.choice(self.living()) else { break };
            self.fabric.borrow_mut().upset();
            match self.rng.u8(..100) {
                0 if has_faults => self.inject_fault(rank),
                1..5 => _ = self.work_in_background(rank),
                5..8 => _ = self.ranks[rank].transport().prepare_to_sleep(),
                roll if roll < 8 + busyness => self.act(rank),
                99 => self.outwait_budget(rank),
                roll if roll % 2 == 0 && self.rng.u8(..100) < absence => _ = self.work_in_background(rank),
                roll if roll % 2 == 0 => self.progress(rank, true),
                _ => self.stir(60),
            }
            self.check(rank);
        }
        self.drain();
        self.take_turns();
        self.drain();
        self.finish()
    }

    /// A calm ending, in which one rank sends and the others receive.
    fn take_turns(&mut self) {
        let Some(sender) = self.rng.choice(self.living()) else { return };
        for _ in 0..4 {
            self.send_some(sender);
            self.progress(sender, false);
        }
        for rank in self.living() {
            self.receive_in_step(rank);
            self.check(rank);
        }
    }

    pub fn is_dead(&self, rank: usize) -> bool {
        self.fabric.borrow().is_dead[rank]
    }

    pub fn living(&self) -> Vec<usize> {
        (0..self.plan.ranks).filter(|&rank| !self.is_dead(rank)).collect()
    }

    pub fn act(&mut self, rank: usize) {
        pick(&mut self.rng, &self.repertoire)(self, rank);
    }

    pub fn stir(&mut self, percent: u8) {
        self.fabric.borrow_mut().stir(percent);
    }

    /// Links that may take sockets need no port.
    pub fn mend(&mut self) {
        if !self.plan.allows_sockets || self.rng.bool() {
            self.fabric.borrow().devices.borrow_mut().mend();
        }
    }

    pub fn break_pair(&mut self, one: usize, other: usize) {
        (self.is_broken[one][other], self.is_broken[other][one]) = (true, true);
    }

    /// Kills the rank, or breaks any one connection of the network as a lost host does.
    fn inject_fault(&mut self, rank: usize) {
        let fabric = Rc::clone(&self.fabric);
        let fabric = &mut *fabric.borrow_mut();
        if self.rng.bool() {
            (0..self.plan.ranks).for_each(|other| self.break_pair(rank, other));
            fabric.bury(rank);
            self.tally.note("death");
        } else if let Some(index) = self.rng.choice(0..fabric.ends.len())
            && fabric.ends[index].carrier != Carrier::Mailbox
        {
            self.break_pair(fabric.ends[index].rank, fabric.ends[index ^ 1].rank);
            [index, index ^ 1].into_iter().for_each(|index| fabric.cut(index));
            self.tally.note("broken connection");
        }
    }

    /// What must hold after any step of a rank's.
    fn check(&mut self, rank: usize) {
        if self.is_dead(rank) {
            return;
        }
        let (engine, lists) = (&self.ranks[rank], &self.model.ranks[rank]);
        engine.audit().unwrap();
        let stats = engine.stats();
        let depths = (stats.posted_depth as usize, stats.unexpected_depth as usize);
        assert_eq!(depths, (lists.posted.len(), lists.unexpected.len()), "the queues of rank {rank}");

        let fabric = self.fabric.borrow();
        let leases =
            fabric.devices.borrow().regions.iter().filter(|(_, it)| it.rank == rank && it.is_exposed).count();
        assert!(leases <= self.plan.requests.min(lists.verdicts.len()), "a lease without a transfer");
        let holds_buffers = fabric.ends_of(rank).any(|end| !end.output.staged.is_empty());
        assert!(
            !holds_buffers || engine.has_backlog(),
            "a buffer and its credit are held, with no flush due"
        );
    }

    /// Runs every rank and the network until nothing moves any more.
    fn come_to_rest(&mut self) {
        let living = self.living();
        self.mend();
        for _ in 0..MAX_ROUNDS {
            let before = self.fabric.borrow().total_motion();
            self.stir(100);
            for &rank in &living {
                self.progress(rank, false);
                self.check(rank);
            }
            if self.fabric.borrow().total_motion() == before {
                return;
            }
        }
        panic!("still busy after {MAX_ROUNDS} rounds");
    }

    fn drain(&mut self) {
        if self.rng.bool() {
            self.compute_until_rest();
        }
        // Before anything new is posted: no unmatched message may hold up a matched one, or a later one.
        self.come_to_rest();
        for rank in self.living() {
            assert_eq!(self.model.ranks[rank].verdicts, [], "receives of rank {rank} are stuck");
        }
        for message in self.model.messages.iter().filter(|it| !self.is_broken[it.from()][it.to]) {
            assert_ne!(
                message.fate,
                Fate::Underway,
                "{:?} never reached rank {}",
                message.envelope,
                message.to
            );
        }

        if self.rng.bool() {
            self.rely_on_buffering();
        }
        for rank in self.living() {
            self.empty_queues(rank);
        }
        self.come_to_rest();
    }

    /// Sends that would have been eager end in time, although nobody receives them.
    fn rely_on_buffering(&mut self) {
        while let Some(rank) = self.living().into_iter().find(|&rank| self.ranks[rank].is_holding_senders()) {
            self.outwait_budget(rank);
            self.come_to_rest();
        }
        for rank in self.living() {
            for operation in self.ranks[rank].host().operations.iter().filter(|it| it.is_pending) {
                let Purpose::Send { message, is_sync: false } = operation.purpose else { continue };
                let message = &self.model.messages[message];
                assert!(
                    message.to == rank || message.payload.len() > self.plan.eager_limit,
                    "a send is held for good"
                );
            }
        }
    }

    /// Checks that every request has ended, and that closing gives everything back.
    fn finish(mut self) -> Tally {
        let living = self.living();
        // A call that waited for an earlier connection to close opens one more.
        for _ in 0..3 {
            for &rank in &living {
                (0..self.plan.ranks).for_each(|other| self.try_goodbye(rank, other));
            }
            self.drain();
        }
        for rank in living {
            let program = self.ranks[rank].host();
            let open = program.operations.iter().filter(|it| it.is_pending || it.awaits_cancel);
            let open: Vec<Purpose> = open.map(|it| it.purpose).collect();
            assert!(open.is_empty(), "requests of rank {rank} never ended: {open:?}");
            assert!(program.links.iter().all(|it| it.peer.is_none() || it.is_lost), "a close never ended");
            let mut routes = self.packets[rank].iter().zip(&self.is_broken[rank]);
            assert!(routes.all(|(bytes, &is_broken)| is_broken || bytes.is_empty()), "packets went missing");

            let (engine, fabric) = (&mut self.ranks[rank], self.fabric.borrow());
            if fabric.ends_of(rank).all(|end| end.peer.is_none()) {
                if !self.is_broken[rank].contains(&true) {
                    let free = engine.transport().mailboxes().free_buffers();
                    assert_eq!(free, usize::from(self.plan.layout.buffers), "shared buffers went missing");
                }
                let links = engine.transport().links();
                assert_eq!(links.outstanding(), 0, "part of the budget went missing");
                assert_eq!(
                    links.wire_mut().send_buffers().free(),
                    self.plan.buffers,
                    "send buffers went missing"
                );
            }
            assert!(fabric.devices.borrow().has_all_buffers(rank), "receive buffers went missing");
            assert_eq!((engine.audit(), engine.has_backlog()), (Ok(0), false), "rank {rank} is not idle");
            for end in fabric.ends_of(rank).filter(|end| end.peer.is_some()) {
                assert!(self.plan.keeps_connections, "a connection was never released");
                assert!(end.phase == Phase::Lost || end.output.credits_used() == 0, "credits went missing");
            }
            let stats = engine.stats();
            assert_eq!(stats.unexpected_bytes, 0, "part of the budget for unexpected messages went missing");
            self.tally.add("message held for want of room", stats.held_messages);
            self.tally.add("byte written remotely", stats.rdma_bytes);
            self.tally.add("byte fetched", stats.single_copy_bytes);
            self.tally.add("message through a mailbox", stats.shm_messages);
            self.tally.add("message to self", stats.own_messages);
            self.tally.add("byte streamed", stats.streamed_bytes);
            self.tally.add("wait for the request pool", stats.request_stalls);
            self.tally.add("promotion", stats.promotions);
            self.tally.add("demotion", stats.demotions);
            self.tally.add("resent packet", stats.resent_packets);
            self.tally.add("wait for credit", stats.credit_stalls);
            self.tally.add("wait for a buffer", stats.buffer_stalls);
        }
        self.fabric.borrow().devices.borrow().tally.iter().for_each(|what| self.tally.note(what));
        self.fabric
            .borrow()
            .ends
            .iter()
            .flat_map(|it| &it.output.control_frames)
            .for_each(|what| self.tally.note(what));
        self.tally.add("crossed call", self.fabric.borrow().calls_given_up as u64);
        self.tally
    }
}
