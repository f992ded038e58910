//! What a rank does with the windows, in calls that block as MPI's do, and what it may then rely on.

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use fastrand::Rng;
use ferry::engine::frame::Action;
use ferry::engine::window::{Completion, LockKind, Operation, Place, Route, Ticket, Tools, Windows};
use ferry::engine::{Block, Fault, Receive, Request};
use ferry::memory::Span;
use ferry::transport::Keys;
use ferry::transport::PeerId;

use crate::adapter::Adapter;
use crate::fabric::Fabric;
use crate::plan::pick;
use crate::program::{BLANK, Program, Purpose, Rank, reach};
use crate::window_model::{Access, ELEMENT};
use crate::world::Tally;

pub const WINDOW: u16 = 40;
/// In a stripe. The first is for accumulates. Each of the others has one put or get between two flushes.
const SLOTS: usize = 4;

pub struct Member {
    pub engine: Rank,
    pub memory: Vec<u8>,
    pub span: Span,
    pub keys: Option<Keys>,
    /// Its memory, once every operation that has been started has taken effect.
    pub model: Vec<u8>,
    pub has_news: bool,
    /// For the report on a script that is stuck.
    pub wait: Option<(Option<usize>, Completion)>,
}

pub struct Job {
    pub members: Vec<Member>,
    pub fabric: Rc<RefCell<Fabric>>,
    /// The size of one.
    pub slot: usize,
    pub is_dynamic: bool,
    /// Whether each rank maps the memory of the one that differs from it in the lowest bit.
    pub is_mapped: bool,
    pub tally: Tally,
}

impl Job {
    pub fn window_len(ranks: usize, slot: usize) -> usize {
        (ranks + 1) * SLOTS * slot
    }

    /// The one behind the last origin's is the lock's.
    fn stripe(&self, origin: usize) -> Range<usize> {
        origin * SLOTS * self.slot..(origin + 1) * SLOTS * self.slot
    }

    pub fn check_stripe(&self, origin: usize, target: usize) {
        let (Member { memory, model, .. }, stripe) = (&self.members[target], self.stripe(origin));
        let is_dead = &self.fabric.borrow().is_dead;
        assert!(
            is_dead[origin] || is_dead[target] || memory[stripe.clone()] == model[stripe],
            "the operations of rank {origin} have not all taken effect in rank {target}"
        );
    }

    fn maps(&self, origin: usize, target: usize) -> bool {
        origin == target || (self.is_mapped && origin ^ 1 == target)
    }
}

/// An operation whose buffers are still in use.
pub struct Pending {
    operand: Request,
    result: Request,
    owner: Option<Request>,
    /// `None` for the lock's stripe.
    expected: Option<Vec<u8>>,
}

pub struct Script<'a> {
    pub job: &'a RefCell<Job>,
    pub rank: usize,
    pub rng: Rng,
    pub pending: Vec<Pending>,
}

impl Script<'_> {
    /// All ranks draw the same pairs for exposures from `seed`.
    pub async fn run(mut self, seed: u64) {
        let (mut agreed, ranks) = (Rng::with_seed(seed), self.job.borrow().members.len());
        for _ in 0..agreed.usize(..4) {
            let [origin, target] = [(); 2].map(|()| agreed.usize(..ranks));
            self.expose(origin, target).await;
        }
        for _ in 0..self.rng.usize(..6) {
            let target = self.rng.usize(..ranks);
            match self.rng.u8(..4) {
                0 => self.under_lock(target).await,
                1 => self.under_all_locks(ranks).await,
                _ => self.share_stripe(target, ranks).await,
            }
            self.call(|windows, _| windows.end_epoch(WINDOW));
        }
        self.call(|windows, tools| windows.flush(tools, WINDOW, None));
        _ = self.wait(None, Completion::Remote(Ticket::MAX)).await;
    }

    fn note(&self, what: &'static str) {
        self.job.borrow_mut().tally.note(what);
    }

    fn call<R>(&self, work: impl FnOnce(&mut Windows, &mut Tools<'_, Adapter, Program>) -> R) -> R {
        let job = &mut *self.job.borrow_mut();
        let (windows, mut tools) = job.members[self.rank].engine.windows();
        work(windows, &mut tools)
    }

    fn peer(&self, other: usize) -> PeerId {
        if other == self.rank {
            PeerId::OWN
        } else {
            reach(&mut self.job.borrow_mut().members[self.rank].engine, other)
        }
    }

    /// It looks again only when it is told to.
    async fn wait(&self, other: Option<usize>, wanted: Completion) -> Result<(), Fault> {
        let (peer, mut is_first) = (other.map(|it| self.peer(it)), true);
        self.job.borrow_mut().members[self.rank].wait = Some((other, wanted));
        let outcome = poll_fn(|_| {
            let has_news = std::mem::take(&mut self.job.borrow_mut().members[self.rank].has_news);
            match std::mem::take(&mut is_first) || has_news {
                true => self.call(|windows, tools| windows.check(tools, WINDOW, peer, wanted)),
                false => Poll::Pending,
            }
        });
        let outcome = outcome.await;
        self.job.borrow_mut().members[self.rank].wait = None;
        if outcome == Err(Fault::Lost) {
            let is_dead = self.job.borrow().fabric.borrow().is_dead.clone();
            assert!(other.map_or(is_dead.contains(&true), |it| is_dead[it]), "a wait failed, with no death");
            self.note("call that fails for a death");
        }
        outcome
    }

    async fn dawdle(&mut self) {
        let mut rounds = 0..pick(&mut self.rng, &[0, 0, 0, 2, 20]);
        self.job.borrow().fabric.borrow_mut().motion += 1;
        poll_fn(|_| rounds.next().map_or(Poll::Ready(()), |_| Poll::Pending)).await;
    }

    /// Whole elements in all, of which some have gaps.
    fn draw_blocks(&mut self, within: Range<usize>) -> Vec<Block> {
        let (start, elements) = (within.start as u64, self.rng.usize(1..=within.len() / ELEMENT));
        if self.rng.u8(..3) > 0 || elements < 2 {
            return vec![Block { offset: start, len: elements * ELEMENT }];
        }
        self.note("scattered target");
        let (is_regular, longest) = (self.rng.bool(), pick(&mut self.rng, &[1, 7, 300]));
        let (mut blocks, mut left, mut offset) = (Vec::new(), elements.min(3000) / 2 * ELEMENT, start);
        while left > 0 {
            let len = left.min(if is_regular { longest } else { self.rng.usize(1..=longest) });
            blocks.push(Block { offset, len });
            (left, offset) = (left - len, offset + len as u64 + 1);
        }
        if self.rng.bool() {
            blocks.reverse();
        }
        blocks
    }

    fn draw_access(&mut self, target: usize, action: Action, mut blocks: Vec<Block>) -> Access {
        if action == Action::Swap {
            blocks =
                vec![Block { offset: blocks[0].offset - blocks[0].offset % ELEMENT as u64, len: ELEMENT }];
        }
        let mut access = Access {
            action,
            blocks,
            recipe: self.rng.u64(..) | 1,
            operand: Vec::new(),
            expected: Vec::new(),
        };
        access.operand = (0..access.len() * action.operands().min(1)).map(|_| self.rng.u8(..)).collect();
        if action == Action::Swap {
            access.expected = access.gather(&self.job.borrow().members[target].model);
            access.expected[0] ^= self.rng.u8(..2);
        }
        access
    }

    fn start(&mut self, target: usize, access: &Access, expected: Option<Vec<u8>>) {
        let (peer, job) = (self.peer(target), &mut *self.job.borrow_mut());
        let Member { span, keys, .. } = job.members[target];
        let base = span.addresses().start as u64;
        let route = match (job.maps(self.rank, target), job.is_dynamic) {
            (true, _) => Route::Mapped(span),
            (false, true) => Route::Frames,
            (false, false) => Route::Direct { base, keys: keys.unwrap_or(Keys::NONE) },
        };
        job.tally.add("operation on mapped memory", matches!(route, Route::Mapped(_)).into());
        let shift = |it: &Block| Block { offset: it.offset + if job.is_dynamic { base } else { 0 }, ..*it };
        let (blocks, len) = (access.blocks.iter().map(shift).collect::<Vec<_>>(), access.len());
        let engine = &mut job.members[self.rank].engine;
        if let ([block], Action::Put, Route::Frames | Route::Direct { .. }) =
            (&blocks[..], access.action, route)
            && len <= 4096
            && let (windows, mut tools) = engine.windows()
            && windows
                .try_put(&mut tools, WINDOW, peer, block.offset, &access.operand, keys.is_some())
                .is_some()
        {
            return job.tally.note("put by the short cut");
        }
        let program = engine.host();
        let [place, again] = [(); 2].map(|()| match blocks[..] {
            [Block { offset, .. }] => Place::Offset(offset),
            _ => {
                program.layouts.push(blocks.clone().into());
                Place::Scattered(Request(program.layouts.len() - 1))
            }
        });
        let operand = program.lend(Purpose::Window, access.operand.clone(), self.rng.u8(..4) > 0);
        let blank = vec![BLANK; if access.action.fetches() { len } else { 0 }];
        let (result, buffer) = program.lend(Purpose::Window, blank, self.rng.u8(..4) > 0);
        let owner = self.rng.bool().then(|| program.begin(Purpose::Window, Vec::new(), true));
        self.pending.push(Pending { operand: operand.0, result, owner, expected });
        let operation = Operation {
            action: access.action,
            recipe: access.recipe,
            element: if matches!(access.action, Action::Put | Action::Get) { 1 } else { ELEMENT },
            len,
            place,
            rehearsal: (job.is_dynamic && (blocks.len() > 1 || len > 4096)).then_some((again, len)),
            route,
            operand,
            expected: program.lend(Purpose::Window, access.expected.clone(), true).1,
            result: Receive { request: result, buffer },
            owner,
        };
        let (windows, mut tools) = engine.windows();
        if let Poll::Ready(outcome) = windows.operate(&mut tools, WINDOW, peer, operation).0 {
            owner.into_iter().for_each(|it| engine.host().operations[it.0].is_pending = false);
            assert!(outcome != Err(Fault::Lost) || job.fabric.borrow().is_dead[target], "{outcome:?}");
            self.pending.pop_if(|_| outcome.is_err());
        }
    }

    /// The program reads the results, and uses the buffers for something else.
    fn retire(&mut self, outcome: Result<(), Fault>, is_chosen: impl Fn(&Pending, &Program) -> bool) {
        let job = &mut *self.job.borrow_mut();
        let (program, has_death) =
            (job.members[self.rank].engine.host(), job.fabric.borrow().is_dead.contains(&true));
        let chosen: Vec<_> = self.pending.extract_if(.., |it| is_chosen(it, program)).collect();
        for Pending { operand, result, expected, .. } in chosen {
            let fetched = &program.operations[result.0].memory;
            match expected {
                _ if fetched.is_empty() || outcome.is_err() => {}
                Some(expected) => assert!(*fetched == expected, "a wrong result"),
                None => assert!(
                    has_death || fetched.iter().all(|&it| it == fetched[0]),
                    "a writer was within the lock"
                ),
            }
            job.tally.add("fetched result", (!fetched.is_empty()).into());
            for request in [operand, result] {
                let operation = &mut program.operations[request.0];
                assert!(
                    operation.memory.is_empty() || !job.fabric.borrow().can_touch(&operation.addresses())
                );
                operation.memory.fill(BLANK);
                operation.is_pending = false;
            }
        }
    }

    /// All that may come between two flushes, in this rank's stripe.
    async fn operate(&mut self, target: usize) {
        use Action::*;
        let (stripe, slot) = (self.job.borrow().stripe(self.rank), self.job.borrow().slot);
        let mut free: Vec<_> = (1..SLOTS).collect();
        for _ in 0..pick(&mut self.rng, &[0, 1, 1, 3, 8]) {
            let (index, action) = match free.pop_if(|_| self.rng.bool()) {
                Some(index) => (index, pick(&mut self.rng, &[Put, Get])),
                None => {
                    (0, pick(&mut self.rng, &[Replace, Reduce, Fetch, FetchAndReplace, FetchAndReduce, Swap]))
                }
            };
            let blocks = self.draw_blocks(stripe.start + index * slot..stripe.start + (index + 1) * slot);
            let access = self.draw_access(target, action, blocks);
            let old = access.apply(&mut self.job.borrow_mut().members[target].model);
            self.start(target, &access, Some(old));
            self.dawdle().await;
            if !self.job.borrow().fabric.borrow().is_dead.contains(&true) {
                self.retire(Ok(()), |it, program| {
                    it.owner.is_some_and(|it| !program.operations[it.0].is_pending)
                });
            }
        }
    }

    async fn finish(&mut self, target: Option<usize>, wanted: Completion) -> Result<(), Fault> {
        let outcome = self.wait(target, wanted).await;
        assert_ne!(outcome, Err(Fault::Range));
        self.retire(outcome, |_, _| true);
        outcome
    }

    async fn flush(&mut self, target: Option<usize>) {
        if self.rng.u8(..3) == 0 {
            let ticket = self.call(|windows, _| windows.ticket(WINDOW));
            _ = self.finish(target, Completion::Local(ticket)).await;
        }
        let peer = target.map(|it| self.peer(it));
        let ticket = self.call(|windows, tools| windows.flush(tools, WINDOW, peer));
        _ = self.finish(target, Completion::Remote(ticket)).await;
        self.check_stripes(target);
    }

    fn check_stripes(&self, target: Option<usize>) {
        let job = self.job.borrow();
        target.map_or(0..job.members.len(), |it| it..it + 1).for_each(|it| job.check_stripe(self.rank, it));
    }

    async fn lock(&self, target: usize, kind: LockKind) {
        let peer = self.peer(target);
        assert!(self.call(|windows, tools| windows.lock(tools, WINDOW, peer, kind)));
        if self.job.borrow().maps(self.rank, target) {
            _ = self.wait(Some(target), Completion::Access).await;
        }
    }

    async fn unlock(&mut self, target: Option<usize>) {
        let peer = target.map(|it| self.peer(it));
        let ticket = self.call(|windows, tools| windows.unlock(tools, WINDOW, peer));
        _ = self.finish(target, Completion::Remote(ticket)).await;
        self.check_stripes(target);
    }

    async fn under_lock(&mut self, target: usize) {
        let kind = pick(&mut self.rng, &[LockKind::Shared, LockKind::Exclusive, LockKind::Unchecked]);
        self.lock(target, kind).await;
        for _ in 0..self.rng.usize(..3) {
            self.operate(target).await;
            self.flush(Some(target)).await;
        }
        if self.job.borrow().is_dynamic {
            self.overstep(target).await;
        }
        self.operate(target).await;
        self.unlock(Some(target)).await;
        self.note("epoch under a lock");
    }

    /// It begins in this rank's stripe, and ends beyond the window.
    async fn overstep(&mut self, target: usize) {
        let (stripe, end) =
            (self.job.borrow().stripe(self.rank), self.job.borrow().members[target].memory.len());
        let mut blocks = self.draw_blocks(stripe.clone());
        if let [block] = &mut blocks[..] {
            block.len = end + ELEMENT - stripe.start;
        } else {
            blocks.push(Block { offset: end as u64 - 1, len: ELEMENT });
        }
        let action =
            pick(&mut self.rng, &[Action::Put, Action::Get, Action::Reduce, Action::FetchAndReplace]);
        let (access, peer) = (self.draw_access(target, action, blocks), self.peer(target));
        self.start(target, &access, None);
        let ticket = self.call(|windows, tools| windows.flush(tools, WINDOW, Some(peer)));
        let outcome = self.wait(Some(target), Completion::Remote(ticket)).await;
        assert!(outcome.is_err(), "an access beyond a window was allowed");
        self.retire(outcome, |_, _| true);
        self.check_stripes(Some(target));
        self.note("refusal");
    }

    async fn under_all_locks(&mut self, ranks: usize) {
        self.call(|windows, _| windows.lock_all(WINDOW));
        let mapped: Vec<_> = (0..ranks).filter(|&it| self.job.borrow().maps(self.rank, it)).collect();
        for target in mapped {
            self.lock(target, LockKind::Shared).await;
        }
        for rounds_left in (0..self.rng.usize(1..3)).rev() {
            for target in 0..ranks {
                self.operate(target).await;
            }
            if rounds_left > 0 {
                self.flush(None).await;
            }
        }
        self.unlock(None).await;
        self.note("epoch under all locks");
    }

    /// Fills the lock's stripe in two halves, or reads it.
    async fn share_stripe(&mut self, target: usize, ranks: usize) {
        let (stripe, is_writing) = (self.job.borrow().stripe(ranks), self.rng.bool());
        let part = |skipped, len| vec![Block { offset: (stripe.start + skipped) as u64, len }];
        self.lock(target, if is_writing { LockKind::Exclusive } else { LockKind::Shared }).await;
        let (value, len) = (self.rng.u8(..), if is_writing { stripe.len() / 2 } else { stripe.len() });
        for skipped in (0..stripe.len()).step_by(len) {
            let action = pick(
                &mut self.rng,
                if is_writing { &[Action::Put, Action::Replace] } else { &[Action::Get, Action::Fetch] },
            );
            let mut access = self.draw_access(target, action, part(skipped, len));
            access.operand.fill(value);
            self.start(target, &access, None);
            self.dawdle().await;
        }
        self.unlock(Some(target)).await;
        self.note(if is_writing { "write under the lock" } else { "read under the lock" });
    }

    /// Nothing lands before the post, and everything has by the end of the wait.
    async fn expose(&mut self, origin: usize, target: usize) {
        if self.rank == target {
            let stripe = self.job.borrow().stripe(origin);
            let before = self.job.borrow().members[target].memory[stripe.clone()].to_vec();
            self.dawdle().await;
            assert!(
                self.job.borrow().members[target].memory[stripe] == before,
                "an operation came before its post"
            );
            let peer = self.peer(origin);
            self.call(|windows, tools| windows.post(tools, WINDOW, peer, true));
        }
        if self.rank == origin {
            let peer = self.peer(target);
            self.call(|windows, tools| windows.start(tools, WINDOW, peer));
            if self.job.borrow().maps(origin, target) {
                _ = self.wait(Some(target), Completion::Access).await;
            }
            self.operate(target).await;
            self.call(|windows, tools| windows.complete(tools, WINDOW, peer));
            let ticket = self.call(|windows, _| windows.ticket(WINDOW));
            _ = self.finish(None, Completion::Local(ticket)).await;
            self.call(|windows, _| windows.end_epoch(WINDOW));
        }
        if self.rank == target {
            _ = self.wait(None, Completion::Exposure).await;
            self.job.borrow().check_stripe(origin, target);
            self.note("exposure");
        }
        if origin != target {
            self.meet(origin, target).await;
        }
    }

    /// The origin must leave its stripe alone until the target has checked it.
    async fn meet(&self, origin: usize, target: usize) {
        if self.rank == target {
            let peer = self.peer(origin);
            self.call(|windows, tools| windows.post(tools, WINDOW, peer, true));
            _ = self.wait(None, Completion::Exposure).await;
        } else if self.rank == origin {
            let peer = self.peer(target);
            self.call(|windows, tools| windows.start(tools, WINDOW, peer));
            _ = self.wait(Some(target), Completion::Access).await;
            self.call(|windows, tools| windows.complete(tools, WINDOW, peer));
        }
    }
}
