//! The origin's side: starts each target's tasks in order, and takes its answers.

use std::num::NonZeroU64;

use super::operation::{Operation, Place, Route};
use super::pieces::{MAX_PAYLOAD, Piece};
use super::state::{Awaited, Gate, Post, Reaching, Target, Task, Tools, Work};
use crate::engine::frame::{Action, Frame, Verb, WindowFrame};
use crate::engine::host::{Event, Fault, Host, Request};
use crate::engine::matching::Receive;
use crate::engine::outgoing::Outgoing;
use crate::engine::shared::Shared;
use crate::memory::{Exposed, ReceiveBuffer, SendBuffer};
use crate::transport::{Keys, Near, PeerId, Reach, Remote, Taken, Transport};

/// A frame costs the bytes that either end may have to keep for it, and this.
pub const FRAME_COST: usize = 64;
/// What may follow the request for a lock, before the grant.
pub const MAX_EARLY: usize = 4 << 10;
/// An answer is asked for after this much, and nothing more starts with four times as much unanswered.
const ASK_INTERVAL: usize = 128 << 10;
/// Of one put or get that goes straight from and to its place. Other frames wait for no more.
const MAX_LENT: usize = 4 << 20;
const MAX_REACHING: usize = 64;
/// More short puts and gets than this between two flushes are a burst, which gains from sharing packets.
const LONE_REACHES: u32 = 2;
/// A neighbour's memory is worth a system call from this size.
const MIN_SINGLE_COPY: usize = 32 << 10;

/// One target, and all that it takes to work for it.
pub(super) struct Issuer<'a, 'b, T, H> {
    pub tools: &'a mut Tools<'b, T, H>,
    pub post: &'a mut Post,
    pub own_memory: &'a Exposed,
    pub peer: PeerId,
    pub target: &'a mut Target,
    /// The number of the task at hand.
    pub task: u64,
}

#[inline(always)]
fn finish<T, H>(shared: &mut Shared<T, H>, owner: Option<Request>, fault: Option<Fault>) {
    if let Some(request) = owner {
        shared.events.push_back(Event::Operated { request, fault });
    }
}

impl<T: Transport, H: Host> Issuer<'_, '_, T, H> {
    /// Starts all that may start.
    pub fn advance(&mut self) {
        while let Some((number, mut task)) = self.target.tasks.pop_front() {
            if !self.run(number, &mut task) {
                return self.target.tasks.push_front((number, task));
            }
        }
    }

    /// False if some of it must wait.
    pub fn run(&mut self, number: u64, task: &mut Task) -> bool {
        self.task = number;
        let has_ended = self.target.gate != Gate::Post
            && match task {
                Task::Operate(operation) => self.operate(operation),
                Task::Flush => self.flush(),
                Task::Unlock => self.confirm_writes() && self.is_done_with_memory() && self.unlock(),
                Task::Complete => self.complete(),
            };
        self.target.has_begun &= !has_ended;
        has_ended
    }

    #[inline(always)]
    pub fn try_put(&mut self, offset: u64, bytes: &[u8], has_key: bool) -> Option<()> {
        let Target { gate, ref tasks, unanswered, unasked, short_reaches, .. } = *self.target;
        let is_open = gate == Gate::Open && tasks.is_empty() && self.peer != PeerId::OWN;
        let has_room = unanswered < 4 * ASK_INTERVAL && unasked + FRAME_COST + bytes.len() < ASK_INTERVAL;
        let shares_packet = self.tools.outbox.merges() && (!has_key || short_reaches >= LONE_REACHES);
        (is_open && has_room && shares_packet && bytes.len() <= MAX_PAYLOAD).then(|| {
            let frame = WindowFrame {
                word: offset,
                size: bytes.len(),
                ..WindowFrame::new(self.post.window, Verb::Put)
            };
            self.tools.outbox.send_copy(self.tools.shared, self.peer, Frame::Window(frame), bytes);
            self.tools.shared.stats.window_operations += 1;
            self.tools.shared.stats.window_bytes += bytes.len() as u64;
            self.count(bytes.len());
        })
    }

    fn send(&mut self, frame: WindowFrame, payload: &[u8], cost: usize) {
        self.post.send(self.tools, self.peer, frame, payload);
        self.count(cost);
    }

    /// A fetch needs no flush behind it, so the first has nothing to wait for.
    fn send_fetch(&mut self, frame: WindowFrame, payload: &[u8], cost: usize) {
        self.post.is_next_alone = self.target.unanswered == 0;
        self.send(frame, payload, cost);
    }

    #[inline(always)]
    fn count(&mut self, cost: usize) {
        self.target.unanswered += FRAME_COST + cost;
        self.target.unasked += FRAME_COST + cost;
        if let Gate::Lock(early) = &mut self.target.gate {
            *early += FRAME_COST + cost;
        }
    }

    /// The last frame will be answered.
    fn expect(&mut self, awaited: Awaited) {
        let cost = std::mem::take(&mut self.target.unasked);
        self.target.completed = 0;
        self.target.awaited.push_back(Awaited { task: self.task, cost, ..awaited });
    }

    pub fn ask(&mut self, verb: Verb, awaited: Awaited) {
        self.send(WindowFrame::new(self.post.window, verb), &[], 0);
        self.expect(awaited);
    }

    fn flush(&mut self) -> bool {
        self.target.short_reaches = 0;
        if self.target.unasked > 0 {
            self.ask(Verb::Flush, Awaited::default());
        }
        self.confirm_writes()
    }

    /// False until something is on its way whose end will show that every write has landed.
    fn confirm_writes(&mut self) -> bool {
        let Some(remote) = self.target.unconfirmed else { return true };
        let reach = Reach { window: self.post.window, is_read: true, remote, len: 1 };
        if self.tools.shared.transport.reach(self.peer, reach, Near::Into(&mut ReceiveBuffer::scattered(0))) {
            self.note_reach(
                reach,
                Reaching { task: self.task, holds_buffer: false, region: None, owner: None, work: None },
            );
        } else if self.target.reaching.is_empty() {
            self.target.unconfirmed = None;
            self.ask(Verb::Flush, Awaited::default());
        }
        self.target.unconfirmed.is_none()
    }

    /// Whether the target's memory may pass to others once it has read all that has been sent.
    fn is_done_with_memory(&self) -> bool {
        self.target.reaching.is_empty() && !self.target.awaited.iter().any(|it| it.is_read_late)
    }

    fn unlock(&mut self) -> bool {
        // With nothing to confirm, only the window's end need wait for the answer.
        if self.target.unanswered == 0 {
            self.task = u64::MAX;
        }
        self.target.short_reaches = 0;
        self.ask(Verb::Unlock, Awaited::default());
        true
    }

    fn complete(&mut self) -> bool {
        // Only an answer can tell of a refusal.
        if matches!(self.own_memory, Exposed::Dynamic(_)) {
            self.flush();
        }
        let is_ready = self.confirm_writes() && self.is_done_with_memory();
        if is_ready {
            (self.target.short_reaches, self.target.completed) = (0, self.target.unasked);
            self.post.send(self.tools, self.peer, WindowFrame::new(self.post.window, Verb::Complete), &[]);
        }
        is_ready
    }

    fn operate(&mut self, operation: &mut Operation) -> bool {
        while operation.len > 0 {
            if !self.may_start(operation) {
                return false;
            }
            match (operation.route, operation.plain_offset()) {
                (Route::Mapped(_), _) => self.apply_here(operation),
                (_, Some(offset)) if self.go_direct(operation, offset) => {}
                (_, Some(offset)) => self.put_or_get(operation, offset),
                (_, None) => self.send_piece(operation),
            }
            self.target.has_begun = true;
            if self.target.unasked >= ASK_INTERVAL {
                self.ask(Verb::Flush, Awaited::default());
            }
        }
        finish(self.tools.shared, operation.owner, None);
        true
    }

    fn may_start(&self, operation: &Operation) -> bool {
        match (self.target.gate, operation.place, operation.route) {
            (Gate::Open, ..) => {
                self.target.unanswered < 4 * ASK_INTERVAL && self.target.reaching.len() < MAX_REACHING
            }
            (Gate::Lock(early), Place::Offset(_), Route::Frames | Route::Direct { .. }) => {
                early + 2 * operation.len <= MAX_EARLY
            }
            _ => false,
        }
    }

    fn apply_here(&mut self, operation: &mut Operation) {
        let Shared { host, spares, .. } = self.tools.shared;
        let (mut payload, mut fetched) = (spares.take(), spares.take());
        let (frame, _) = operation.cut(host, self.post.window, &mut self.post.runs, &mut payload);
        let (Verb::Piece(action), Route::Mapped(span)) = (frame.verb, operation.route) else {
            unreachable!()
        };
        let memory = if self.peer == PeerId::OWN { self.own_memory } else { &Exposed::Fixed(span) };
        let piece =
            Piece::parse(frame.window, action, frame.word, frame.count, &payload).expect("it was just cut");
        if piece.apply(memory, host, &mut fetched) {
            operation.result.fill(host, &fetched);
        } else {
            (self.target.fault, operation.len) = (Some(Fault::Range), 0);
            finish(self.tools.shared, operation.owner.take(), self.target.fault);
        }
        [payload, fetched].into_iter().for_each(|it| self.tools.shared.spares.give_back(it));
    }

    fn send_piece(&mut self, operation: &mut Operation) {
        let mut payload = self.tools.shared.spares.take();
        let (frame, fetched) =
            operation.cut(&mut self.tools.shared.host, self.post.window, &mut self.post.runs, &mut payload);
        let frame = WindowFrame { flag: self.target.has_begun, ..frame };
        if fetched > 0 {
            self.send_fetch(frame, &payload, payload.len() + fetched);
            self.expect_fetch(operation, fetched);
        } else {
            self.send(frame, &payload, payload.len());
        }
        self.tools.shared.spares.give_back(payload);
    }

    fn expect_fetch(&mut self, operation: &mut Operation, len: usize) {
        let fetch = Receive {
            request: operation.result.request,
            buffer: operation.result.buffer.split_off_front(len),
        };
        let owner = operation.owner.take_if(|_| operation.len == 0);
        self.expect(Awaited {
            holds_buffer: true,
            is_read_late: len > MAX_PAYLOAD,
            fetch: Some(fetch),
            owner,
            ..Awaited::default()
        });
    }

    fn put_or_get(&mut self, operation: &mut Operation, offset: u64) {
        let len = operation.len.min(MAX_LENT);
        let frame = WindowFrame {
            flag: self.target.has_begun,
            word: offset,
            ..WindowFrame::new(self.post.window, Verb::Put)
        };
        operation.advance(len);
        if operation.action == Action::Get {
            let copied = if len <= MAX_PAYLOAD { len } else { 0 };
            self.send_fetch(WindowFrame { verb: Verb::Get, count: len as u32, ..frame }, &[], copied);
            self.expect_fetch(operation, len);
        } else if len <= MAX_PAYLOAD && !self.target.has_begun {
            let mut payload = self.tools.shared.spares.take();
            operation.take_operand(&mut self.tools.shared.host, len, &mut payload);
            self.send(WindowFrame { size: len, ..frame }, &payload, len);
            self.tools.shared.spares.give_back(payload);
        } else {
            let (request, data) = &mut operation.operand;
            let lent = Outgoing::Lent(
                Frame::Window(WindowFrame { size: len, ..frame }),
                data.split_off_front(len),
                *request,
            );
            self.tools.outbox.enqueue(self.tools.shared, self.peer, lent);
            self.count(0);
            if operation.len == 0 {
                self.ask(
                    Verb::Flush,
                    Awaited { holds_buffer: true, owner: operation.owner.take(), ..Awaited::default() },
                );
            }
        }
    }

    /// Moves a put or a get past the stream. One that has begun in frames stays there, so that it ends in one place.
    fn go_direct(&mut self, operation: &mut Operation, offset: u64) -> bool {
        let (Route::Direct { base, keys }, Gate::Open) = (operation.route, self.target.gate) else {
            return false;
        };
        let (address, len, is_read) =
            (base.wrapping_add(offset), operation.len, operation.action == Action::Get);
        let has_gone = !self.target.has_begun
            && (self.copy_once(operation, address)
                || (keys != Keys::NONE
                    && self.reach(
                        operation,
                        offset,
                        Reach { window: self.post.window, is_read, remote: Remote { address, keys }, len },
                    )));
        if has_gone {
            self.tools.shared.stats.window_direct_bytes += len as u64;
            operation.advance(len);
        }
        has_gone
    }

    fn copy_once(&mut self, operation: &mut Operation, address: u64) -> bool {
        let (Shared { transport, times_copies, .. }, len) = (&mut *self.tools.shared, operation.len);
        if len < MIN_SINGLE_COPY {
            return false;
        }
        let began = transport.ticks();
        if self.target.copies.as_mut().is_some_and(|it| it.streams(len, began)) {
            return false;
        }
        let is_copied = match operation.action {
            Action::Put => {
                operation.operand.1.bytes().is_some_and(|bytes| transport.push(self.peer, address, bytes))
            }
            _ => NonZeroU64::new(address)
                .zip(operation.result.buffer.bytes_mut())
                .is_some_and(|(from, into)| transport.fetch(self.peer, from, into)),
        };
        if is_copied && *times_copies {
            self.target
                .copies
                .get_or_insert_default()
                .note_direct(len, transport.ticks().saturating_sub(began));
        }
        is_copied
    }

    fn reach(&mut self, operation: &mut Operation, offset: u64, reach: Reach) -> bool {
        let (transport, is_short) = (&mut self.tools.shared.transport, reach.len <= MAX_PAYLOAD);
        let (data, buffer) = (&operation.operand.1, &mut operation.result.buffer);
        let region = match (is_short, reach.is_read) {
            (true, _) => None,
            (false, true) => transport.pin_writable(self.peer, buffer),
            (false, false) => transport.pin(self.peer, data),
        };
        let near = match &region {
            Some(region) => Some(Near::Pinned(region)),
            None if !is_short || self.target.short_reaches >= LONE_REACHES => None,
            None if reach.is_read => buffer.address().is_some().then_some(Near::Into(buffer)),
            None => data.bytes().map(Near::From),
        };
        if !near.is_some_and(|near| transport.reach(self.peer, reach, near)) {
            region.into_iter().for_each(|region| transport.unpin(region));
            return false;
        }
        self.target.short_reaches += u32::from(is_short);
        let holds_buffer = reach.is_read || !is_short;
        let owner = operation.owner.take_if(|_| holds_buffer);
        let (Receive { request, buffer }, len) =
            (&mut operation.result, if is_short { 0 } else { reach.len });
        let work = Some(match reach.is_read {
            true => Work::Get(offset, Receive { request: *request, buffer: buffer.split_off_front(len) }),
            false => Work::Put(offset, operation.operand.0, operation.operand.1.split_off_front(len)),
        });
        self.note_reach(reach, Reaching { task: self.task, holds_buffer, region, owner, work });
        true
    }

    /// Does the oldest reach again with frames, which end as it would have. Its epoch is still open, and a flush may
    /// be counting on it.
    pub fn redo(&mut self, taken: Taken) -> Option<()> {
        let Reaching { task, region, owner, work, .. } = self.target.reaching.pop_front()?;
        region.into_iter().for_each(|region| self.tools.shared.transport.unpin(region));
        let (has_begun, nothing) = (std::mem::take(&mut self.target.has_begun), || Receive {
            request: Request(0),
            buffer: ReceiveBuffer::scattered(0),
        });
        self.task = task;
        let mut again = |action, offset, operand: (Request, SendBuffer), result: Receive| {
            let len = operand.1.len().max(result.buffer.len());
            let (place, expected) = (Place::Offset(offset), SendBuffer::scattered(0));
            let (rehearsal, route) = (None, Route::Frames);
            let mut it = Operation {
                action,
                recipe: 0,
                element: 1,
                len,
                place,
                rehearsal,
                route,
                operand,
                expected,
                result,
                owner,
            };
            while let Some(offset) = it.plain_offset().filter(|_| it.len > 0) {
                self.put_or_get(&mut it, offset);
                self.target.has_begun = true;
            }
        };
        let no_operand = (Request(0), SendBuffer::scattered(0));
        match (work, taken) {
            (Some(Work::Put(offset, ..)), Taken::From(bytes)) => {
                let frame = WindowFrame {
                    word: offset,
                    size: bytes.len(),
                    ..WindowFrame::new(self.post.window, Verb::Put)
                };
                self.send(frame, &bytes, bytes.len());
            }
            (Some(Work::Put(offset, request, data)), _) => {
                again(Action::Put, offset, (request, data), nothing())
            }
            (Some(Work::Get(offset, result)), Taken::Into(buffer)) => {
                again(Action::Get, offset, no_operand, Receive { buffer, ..result })
            }
            (Some(Work::Get(offset, result)), _) => again(Action::Get, offset, no_operand, result),
            (None, _) => {}
        }
        self.target.has_begun = has_begun;
        self.ask(Verb::Flush, Awaited::default());
        Some(())
    }

    fn note_reach(&mut self, reach: Reach, reaching: Reaching) {
        self.target.unconfirmed = (!reach.is_read).then_some(reach.remote);
        self.target.reaching.push_back(reaching);
        self.tools.outbox.add_to_backlog(self.peer);
    }
}

impl Target {
    /// Takes the next answer, whose bytes are in place. Says whether it was a grant.
    pub fn answered<T: Transport, H>(&mut self, shared: &mut Shared<T, H>, answer: WindowFrame) -> bool {
        let Awaited { cost, is_grant, owner, .. } = self.awaited.pop_front().expect("it was expected");
        self.unanswered -= cost;
        if let Some(copies) = self.copies.as_mut().filter(|_| self.awaited.is_empty()) {
            copies.note_all_answered(|| shared.transport.ticks());
        }
        self.fault = self.fault.or(answer.flag.then_some(Fault::Range));
        if is_grant {
            self.gate = Gate::Open;
        }
        finish(shared, owner, (answer.flag && answer.size == 0).then_some(Fault::Range));
        is_grant
    }

    pub fn reached<T: Transport, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        fault: Option<Fault>,
    ) -> Option<()> {
        let Reaching { region, owner, .. } = self.reaching.pop_front()?;
        region.into_iter().for_each(|region| shared.transport.unpin(region));
        finish(shared, owner, fault);
        Some(())
    }

    /// For a peer that has been released. Says whether any of its operations was unfinished.
    pub fn fail<T: Transport, H>(mut self, shared: &mut Shared<T, H>) -> bool {
        let is_needed = |it: &Awaited| it.task != u64::MAX;
        let was_busy =
            !self.tasks.is_empty() || !self.reaching.is_empty() || self.awaited.iter().any(is_needed);
        while self.reached(shared, Some(Fault::Lost)).is_some() {}
        self.awaited.iter().for_each(|it| finish(shared, it.owner, Some(Fault::Lost)));
        for (_, task) in self.tasks {
            if let Task::Operate(operation) = task {
                finish(shared, operation.owner, Some(Fault::Lost));
            }
        }
        was_busy || self.unasked > self.completed || self.unconfirmed.is_some()
    }
}
