//! What the host does with a window: its operations, the starts and ends of its epochs, and its waits.
//!
//! The host checks that its calls come in an order that MPI allows. Nothing here blocks.

use super::operation::Operation;
use super::origin::Issuer;
use super::state::{Awaited, Gate, Post, Target, Task, Tools, Window, Windows};
use crate::engine::frame::{Verb, WindowFrame};
use crate::engine::host::{Event, Fault, Host};
use crate::memory::Exposed;
use crate::transport::{PeerId, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    Shared,
    Exclusive,
    /// The program has promised that no other lock conflicts.
    Unchecked,
}

/// Stands for all that has been started on a window so far.
pub type Ticket = u64;

/// What a wait is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// The operations before a ticket have finished with their buffers.
    Local(Ticket),
    /// They have taken effect, given a flush or an unlock behind them. With `Ticket::MAX`, nothing at all is left.
    Remote(Ticket),
    /// The target has granted its lock, or has posted. For all targets: every lock has been granted.
    Access,
    /// Every origin of the exposure has completed.
    Exposure,
}

pub type Progress = std::task::Poll<Result<(), Fault>>;

impl Windows {
    pub fn open(&mut self, window: u16, memory: Exposed) {
        let (own_frames, runs, targets, origins, locks, busy) = Default::default();
        let new = Window {
            memory,
            post: Post { window, own_frames, is_awaited: false, is_next_alone: false, runs },
            targets,
            origins,
            locks,
            busy,
            tasks_begun: 0,
            locks_all: false,
            ungranted_locks: 0,
            completions_due: 0,
            has_lost_target: false,
            has_lost_origin: false,
        };
        assert!(self.all.insert(window, new).is_none(), "window {window} is open already");
    }

    /// Nothing may be left of it, here or in any member.
    pub fn close(&mut self, window: u16) {
        self.all.swap_remove(&window);
    }

    #[inline(always)]
    fn get(&mut self, window: u16) -> &mut Window {
        self.all.find(window).expect("the host names only open windows")
    }

    pub fn memory(&mut self, window: u16) -> &mut Exposed {
        &mut self.get(window).memory
    }

    /// If it is ready, its owner gets no event. Also returns how many of this target's tasks are waiting.
    pub fn operate<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: PeerId,
        operation: Operation,
    ) -> (Progress, usize) {
        let (window, owner) = (self.get(window), operation.owner);
        tools.shared.stats.window_operations += 1;
        tools.shared.stats.window_bytes += operation.len as u64;
        if tools.outbox.is_closed(peer) {
            return (Progress::Ready(Err(Fault::Lost)), 0);
        } else if window.locks_all {
            window.lock(tools, peer, LockKind::Shared);
        }
        let (waiting, events) =
            (window.begin(tools, peer, Task::Operate(operation)), &mut tools.shared.events);
        let progress = match events.back() {
            Some(&Event::Operated { request, fault }) if Some(request) == owner => {
                outcome(events.pop_back().is_some(), || fault)
            }
            _ => Progress::Pending,
        };
        // Otherwise it waits for company, such as the flush that follows.
        if !tools.outbox.merges() {
            tools.outbox.pump_now(tools.shared, peer);
        }
        (progress, waiting)
    }

    /// A short cut for a put that can go into the stream at once, to a target that is in use already.
    #[inline(always)]
    pub fn try_put<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: PeerId,
        offset: u64,
        bytes: &[u8],
        has_key: bool,
    ) -> Option<()> {
        let Window { targets, post, memory, locks_all, .. } = self.get(window);
        let target = targets.find(peer).filter(|it| it.is_listed && (it.lock.is_some() || !*locks_all))?;
        Issuer { tools, post, own_memory: memory, peer, target, task: 0 }.try_put(offset, bytes, has_key)
    }

    /// False if it is locked already.
    pub fn lock<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: PeerId,
        kind: LockKind,
    ) -> bool {
        tools.outbox.is_closed(peer) || self.get(window).lock(tools, peer, kind)
    }

    /// Each target is locked at its first use.
    pub fn lock_all(&mut self, window: u16) {
        self.get(window).locks_all = true;
    }

    /// With no peer, every target.
    pub fn unlock<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: Option<PeerId>,
    ) -> Ticket {
        let window = self.get(window);
        window.locks_all = false;
        let mut unlock = |window: &mut Window, peer| {
            if let Some(target) = window.targets.find(peer) {
                let task = if target.lock.take() == Some(true) { Task::Unlock } else { Task::Flush };
                window.begin_now(tools, peer, task);
            }
        };
        match peer {
            Some(peer) => unlock(window, peer),
            None => {
                let open = window.targets.iter().filter(|(_, it)| it.lock.is_some() || it.is_listed);
                open.map(|(&peer, _)| peer)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|peer| unlock(window, peer));
            }
        }
        window.tasks_begun
    }

    pub fn flush<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: Option<PeerId>,
    ) -> Ticket {
        let window = self.get(window);
        match peer {
            Some(peer) => window.begin_now(tools, peer, Task::Flush),
            None => (0..window.busy.len())
                .for_each(|index| window.begin_now(tools, window.busy[index], Task::Flush)),
        }
        window.tasks_begun
    }

    pub fn ticket(&mut self, window: u16) -> Ticket {
        self.get(window).tasks_begun
    }

    /// Adds an origin to an exposure.
    pub fn post<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: PeerId,
        is_checked: bool,
    ) {
        let window = self.get(window);
        if tools.outbox.is_closed(peer) {
            window.has_lost_origin = true;
            return;
        }
        window.origins.find_or_add(peer).is_in_exposure = true;
        window.completions_due += 1;
        if is_checked {
            window.post.send(tools, peer, WindowFrame::new(window.post.window, Verb::Post), &[]);
            window.send_now(tools, peer);
        }
    }

    /// Has a target's operations wait for its post.
    pub fn start<T, H>(&mut self, tools: &mut Tools<'_, T, H>, window: u16, peer: PeerId) {
        if !tools.outbox.is_closed(peer) {
            let target = self.get(window).targets.find_or_add(peer);
            target.gate = if target.posts > 0 { Gate::Open } else { Gate::Post };
            target.posts = target.posts.saturating_sub(1);
        }
    }

    pub fn complete<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: PeerId,
    ) {
        self.get(window).begin_now(tools, peer, Task::Complete);
    }

    /// While it is pending, [`Event::WindowNews`] follows. A loss stays until [`Self::end_epoch`].
    pub fn check<T, H>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: Option<PeerId>,
        wanted: Completion,
    ) -> Progress {
        let progress = self.check_quietly(tools, window, peer, wanted);
        self.get(window).post.is_awaited |= progress.is_pending();
        progress
    }

    /// Like [`Self::check`], but no event follows.
    pub fn check_quietly<T, H>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        window: u16,
        peer: Option<PeerId>,
        wanted: Completion,
    ) -> Progress {
        let window = self.get(window);
        match (wanted, peer) {
            (Completion::Exposure, _) => outcome(window.completions_due == 0, || {
                std::mem::take(&mut window.has_lost_origin).then_some(Fault::Lost)
            }),
            (_, Some(peer)) if tools.outbox.is_closed(peer) => Progress::Ready(Err(Fault::Lost)),
            (_, Some(peer)) => {
                let target = window.targets.find_or_add(peer);
                outcome(target.has_reached(wanted), || target.fault.take_if(|_| wanted != Completion::Access))
            }
            (Completion::Access, None) => outcome(window.ungranted_locks == 0, || None),
            (_, None) => {
                outcome(window.busy.iter().all(|peer| window.targets[peer].has_reached(wanted)), || {
                    window.take_fault()
                })
            }
        }
    }

    pub fn end_epoch(&mut self, window: u16) {
        self.get(window).has_lost_target = false;
    }
}

fn outcome(has_ended: bool, fault: impl FnOnce() -> Option<Fault>) -> Progress {
    if has_ended { Progress::Ready(fault().map_or(Ok(()), Err)) } else { Progress::Pending }
}

impl Target {
    pub(super) fn has_reached(&self, wanted: Completion) -> bool {
        let (ticket, counts_all) = match wanted {
            Completion::Local(ticket) => (ticket, false),
            Completion::Remote(ticket) => (ticket, true),
            Completion::Access | Completion::Exposure => return self.gate == Gate::Open,
        };
        let is_due = |task: u64, holds_buffer: bool| task <= ticket && (holds_buffer || counts_all);
        self.tasks.front().is_none_or(|&(task, _)| task > ticket)
            && !self.awaited.iter().any(|it| is_due(it.task, it.holds_buffer))
            && !self.reaching.iter().any(|it| is_due(it.task, it.holds_buffer))
    }
}

impl Window {
    #[inline(always)]
    pub(super) fn issuer<T, H, R>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        work: impl FnOnce(&mut Issuer<'_, '_, T, H>) -> R,
    ) -> R {
        let target = self.targets.find_or_add(peer);
        if !std::mem::replace(&mut target.is_listed, true) {
            self.busy.push(peer);
        }
        work(&mut Issuer {
            tools,
            post: &mut self.post,
            own_memory: &self.memory,
            peer,
            target,
            task: self.tasks_begun,
        })
    }

    fn lock<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        kind: LockKind,
    ) -> bool {
        let (is_asked, target) = (kind != LockKind::Unchecked, self.targets.find_or_add(peer));
        if target.lock.is_some() {
            return false;
        }
        target.lock = Some(is_asked);
        if is_asked {
            (target.gate, self.ungranted_locks) = (Gate::Lock(0), self.ungranted_locks + 1);
            let verb = if kind == LockKind::Shared { Verb::LockShared } else { Verb::LockExclusive };
            self.issuer(tools, peer, |it| it.ask(verb, Awaited { is_grant: true, ..Awaited::default() }));
            self.settle(tools);
        }
        true
    }

    /// Returns how many of this target's tasks are waiting.
    fn begin<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        mut task: Task,
    ) -> usize {
        self.tasks_begun += 1;
        self.issuer(tools, peer, |it| {
            let number = it.task;
            if !(it.target.tasks.is_empty() && it.run(number, &mut task)) {
                it.target.tasks.push_back((number, task));
            }
            it.target.tasks.len()
        })
    }

    fn begin_now<T: Transport, H: Host>(&mut self, tools: &mut Tools<'_, T, H>, peer: PeerId, task: Task) {
        if !tools.outbox.is_closed(peer) {
            self.begin(tools, peer, task);
            self.send_now(tools, peer);
        }
    }

    fn send_now<T: Transport, H: Host>(&mut self, tools: &mut Tools<'_, T, H>, peer: PeerId) {
        self.settle(tools);
        tools.outbox.pump_now(tools.shared, peer);
    }

    /// Of any target. It also drops those from the list that have nothing left.
    fn take_fault(&mut self) -> Option<Fault> {
        let mut fault = None;
        self.busy.retain(|peer| {
            let target = self.targets.get_mut(peer).expect("it is listed");
            fault = fault.or(target.fault.take());
            let is_clean = target.unanswered == 0 && target.unconfirmed.is_none();
            target.is_listed = !(is_clean && target.has_reached(Completion::Remote(Ticket::MAX)));
            target.is_listed
        });
        self.has_lost_target.then_some(Fault::Lost).or(fault)
    }
}
