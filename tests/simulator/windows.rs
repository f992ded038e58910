//! A run in which every rank has a window and a script. A rank whose script has ended only computes.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Waker};

use fastrand::Rng;
use ferry::engine::{Endpoint, Event};
use ferry::memory::{Exposed, Span};
use ferry::transport::{Look, RemoteMemory};

use crate::fabric::Fabric;
use crate::plan::{Plan, pick};
use crate::program::Program;
use crate::window_script::{Job, Member, Script, WINDOW};
use crate::world::{MAX_ROUNDS, Tally};

pub const EXPECTED: [&str; 18] = [
    "byte past the stream",
    "call that fails for a death",
    "death",
    "epoch under a lock",
    "epoch under all locks",
    "exposure",
    "fetched result",
    "operation on mapped memory",
    "put by the short cut",
    "reach that is done again",
    "read of a window",
    "read under the lock",
    "refusal",
    "request that ended later",
    "round for a target that computes",
    "scattered target",
    "write into a window",
    "write under the lock",
];

fn open(rank: usize, fabric: &Rc<RefCell<Fabric>>, len: usize, is_dynamic: bool) -> Member {
    let (mut engine, mut memory) = (Program::start(rank, fabric), vec![0; len]);
    // SAFETY: the memory lasts as long as the engine, and only the scripts' checks read it besides.
    let span = unsafe { Span::new(memory.as_mut_ptr(), len) };
    let mut exposed = if is_dynamic { Exposed::Dynamic(Default::default()) } else { Exposed::Fixed(span) };
    exposed.attach(span);
    engine.windows().0.open(WINDOW, exposed);
    let keys = engine.transport().open_window(WINDOW, span);
    Member { engine, span, keys, model: memory.clone(), memory, has_news: false, wait: None }
}

impl Job {
    fn progress(&mut self, rank: usize) {
        let member = &mut self.members[rank];
        member.engine.poll(Look::Thorough);
        while let Some(event) = member.engine.next_event() {
            match event {
                Event::Operated { request, .. } => {
                    assert!(std::mem::take(&mut member.engine.host().operations[request.0].is_pending));
                    self.tally.note("request that ended later");
                }
                Event::Lost { endpoint: Endpoint(other), .. } => {
                    assert!(self.fabric.borrow().is_dead[other], "{event:?}");
                    member.engine.host().links[other].is_finished = true;
                }
                Event::WindowNews => member.has_news = true,
                _ => assert!(matches!(event, Event::Opened { .. }), "{event:?}"),
            }
        }
        member.engine.audit().unwrap();
    }

    fn compute(&mut self, rank: usize) {
        let engine = &mut self.members[rank].engine;
        engine.host().is_computing = true;
        engine.work_in_background();
        engine.host().is_computing = false;
    }
}

pub fn run(seed: u64) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let mut plan = Plan { is_one_job: true, ..Plan::draw(&mut rng) };
    // Half of the runs go deep into reaches that fail.
    if seed.is_multiple_of(2) {
        plan = Plan {
            verbs_share: 100,
            mailbox_share: 0,
            bundles: 64,
            retries: 0,
            upsets: plan.upsets.max(15),
            ..plan
        };
    }
    let slot = pick(&mut rng, &[12, 12, 120, 120, 1200, 36_000]);
    for piece in [&mut plan.max_chunk, &mut plan.max_read, &mut plan.max_message] {
        *piece = (*piece).max(slot / 10);
    }
    plan.stripe = plan.stripe.max(slot / 10);
    let (ranks, is_dynamic) = (plan.ranks, rng.u8(..4) == 0);
    let fabric = Rc::new(RefCell::new(Fabric::new(plan, rng.fork())));
    let members =
        (0..ranks).map(|rank| open(rank, &fabric, Job::window_len(ranks, slot), is_dynamic)).collect();
    let (is_mapped, tally) = (!is_dynamic && rng.u8(..5) == 0, Tally::default());
    let job = RefCell::new(Job { members, fabric: Rc::clone(&fabric), slot, is_dynamic, is_mapped, tally });

    let script =
        |rank| Script { job: &job, rank, rng: Rng::with_seed(seed << 8 | rank as u64), pending: Vec::new() };
    let mut scripts: Vec<_> = (0..ranks).map(|rank| Some(Box::pin(script(rank).run(seed)))).collect();
    let death = (rng.u8(..4) == 0).then(|| (rng.usize(..300), rng.usize(..ranks)));
    let mut idle_rounds = 0;
    for round in 0..10 * MAX_ROUNDS {
        if let Some((_, rank)) = death.filter(|&(when, _)| when == round) {
            fabric.borrow_mut().bury(rank);
            job.borrow_mut().tally.note("death");
            scripts[rank] = None;
        }
        let (rank, before) = (rng.usize(..ranks), fabric.borrow().total_motion());
        if round < 5000 {
            fabric.borrow_mut().upset();
        } else if round % 300 == 1 {
            fabric.borrow().devices.borrow_mut().mend();
        }
        fabric.borrow_mut().stir(pick(&mut rng, &[30, 60, 100]));
        match &mut scripts[rank] {
            _ if fabric.borrow().is_dead[rank] => {}
            Some(script) if rng.u8(..4) > 0 => {
                job.borrow_mut().progress(rank);
                if script.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                    scripts[rank] = None;
                }
            }
            script => {
                job.borrow_mut().compute(rank);
                job.borrow_mut().tally.add("round for a target that computes", script.is_none().into());
            }
        }
        fabric.borrow_mut().parsed.clear();
        idle_rounds = if fabric.borrow().total_motion() == before { idle_rounds + 1 } else { 0 };
        if idle_rounds > 1000 {
            break;
        }
    }
    let waits: Vec<_> = job.borrow().members.iter().map(|it| it.wait).collect();
    assert!(scripts.iter().all(Option::is_none), "a script is stuck: {waits:?}, after {death:?}");
    drop(scripts);
    finish(job.into_inner())
}

fn finish(mut job: Job) -> Tally {
    let is_dead = job.fabric.borrow().is_dead.clone();
    for rank in (0..is_dead.len()).filter(|&rank| !is_dead[rank]) {
        // The first round may hear of a loss.
        (0..2).for_each(|_| job.progress(rank));
        (0..is_dead.len())
            .filter(|&origin| !is_dead[origin])
            .for_each(|origin| job.check_stripe(origin, rank));
        let engine = &mut job.members[rank].engine;
        engine.transport().close_window(WINDOW);
        engine.windows().0.close(WINDOW);
        assert_eq!((engine.audit(), engine.has_backlog()), (Ok(0), false), "rank {rank} is not idle");
        job.tally.add("byte past the stream", engine.stats().window_direct_bytes);
    }
    let fabric = job.fabric.borrow();
    let devices = fabric.devices.borrow();
    assert!(devices.regions.iter().all(|(_, it)| is_dead[it.rank]), "a buffer is still pinned");
    devices.tally.iter().for_each(|what| job.tally.note(what));
    job.tally
}
