//! What a process keeps of each window, and of each member that it has dealt with there.

use std::collections::VecDeque;

use super::copies::Copies;
use super::locks::Locks;
use super::operation::Operation;
use super::pieces::Run;
use super::recent::RecentMap;
use crate::engine::frame::{Frame, WindowFrame};
use crate::engine::host::{Event, Fault, Request};
use crate::engine::matching::Receive;
use crate::engine::outbox::Outbox;
use crate::engine::shared::Shared;
use crate::memory::{Exposed, SendBuffer};
use crate::transport::{PeerId, Region, Transport};

/// The parts of the engine that windows work with.
pub struct Tools<'a, T, H> {
    pub shared: &'a mut Shared<T, H>,
    pub outbox: &'a mut Outbox,
}

#[derive(Default)]
pub struct Windows {
    pub(super) all: RecentMap<u16, Window>,
}

pub(super) struct Window {
    pub memory: Exposed,
    pub post: Post,
    /// Those that this process is an origin for, and those for which it is a target.
    pub targets: RecentMap<PeerId, Target>,
    pub origins: RecentMap<PeerId, Origin>,
    pub locks: Locks,
    /// The targets that may have something unfinished.
    pub busy: Vec<PeerId>,
    /// Numbers the tasks, so that a wait is only for those before it.
    pub tasks_begun: u64,
    /// Every target is locked at its first use.
    pub locks_all: bool,
    pub ungranted_locks: usize,
    /// The origins of the exposure that have yet to complete.
    pub completions_due: usize,
    /// A member has been lost with something unfinished, in this access epoch or this exposure.
    pub has_lost_target: bool,
    pub has_lost_origin: bool,
}

/// Sends a window's frames and its news.
pub(super) struct Post {
    pub window: u16,
    /// To this process itself. None has a payload.
    pub own_frames: VecDeque<WindowFrame>,
    /// The host has found a wait unfinished.
    pub is_awaited: bool,
    /// No frame is likely to follow the next, so that need not wait for company.
    pub is_next_alone: bool,
    pub runs: Vec<Run>,
}

impl Post {
    pub fn send<T: Transport, H>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        to: PeerId,
        frame: WindowFrame,
        payload: &[u8],
    ) {
        match (to, std::mem::take(&mut self.is_next_alone)) {
            (PeerId::OWN, _) => self.own_frames.push_back(frame),
            (_, true) => tools.outbox.send_alone(tools.shared, to, Frame::Window(frame), payload),
            _ => tools.outbox.send_copy(tools.shared, to, Frame::Window(frame), payload),
        }
    }

    #[inline(always)]
    pub fn announce<T, H>(&mut self, shared: &mut Shared<T, H>) {
        if std::mem::take(&mut self.is_awaited) {
            shared.events.push_back(Event::WindowNews);
        }
    }
}

/// What keeps an origin's operations from starting.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Gate {
    #[default]
    Open,
    /// This much has been sent behind the request.
    Lock(usize),
    Post,
}

pub(super) enum Task {
    Operate(Operation),
    Flush,
    Unlock,
    Complete,
}

/// An answer that is due from a target.
#[derive(Default)]
pub(super) struct Awaited {
    pub task: u64,
    /// Of the frames that it answers for.
    pub cost: usize,
    pub is_grant: bool,
    /// The user's buffer is in use until then.
    pub holds_buffer: bool,
    /// The target reads its window only as this answer leaves.
    pub is_read_late: bool,
    pub fetch: Option<Receive>,
    pub owner: Option<Request>,
}

/// A reach into a target's window that is under way.
pub(super) struct Reaching {
    pub task: u64,
    pub holds_buffer: bool,
    pub region: Option<Region>,
    pub owner: Option<Request>,
    /// What to send instead if it fails, unless it only confirms writes.
    pub work: Option<Work>,
}

/// A put or a get at this offset. Its buffer is empty if the transport has taken that.
pub(super) enum Work {
    Put(u64, Request, SendBuffer),
    Get(u64, Receive),
}

#[derive(Default)]
pub(super) struct Target {
    pub gate: Gate,
    /// `Some(false)` if the program has promised that no lock conflicts, so that the target has not been asked.
    pub lock: Option<bool>,
    /// Exposures that it has announced, and that no access epoch has taken yet.
    pub posts: u32,
    pub tasks: VecDeque<(u64, Task)>,
    /// Whether the first task has had a piece already.
    pub has_begun: bool,
    pub awaited: VecDeque<Awaited>,
    pub reaching: VecDeque<Reaching>,
    /// The cost of all the frames that it has not answered for, and of those for which no answer has been asked.
    pub unanswered: usize,
    pub unasked: usize,
    /// How much of the latter belongs to access epochs that have ended.
    pub completed: usize,
    /// Where the last write went that no read has followed.
    pub unconfirmed: Option<crate::transport::Remote>,
    /// Since the last flush.
    pub short_reaches: u32,
    /// Only for a neighbour whose memory has taken a single copy.
    pub copies: Option<Box<Copies>>,
    pub fault: Option<Fault>,
    pub is_listed: bool,
}

#[derive(Default)]
pub(super) struct Origin {
    /// Set while it waits for the lock.
    pub deferred: Option<Deferred>,
    pub is_refusing: bool,
    /// Since the last answer.
    pub has_refused: bool,
    pub is_in_exposure: bool,
}

/// What an origin has sent behind its request for the lock.
#[derive(Default)]
pub(super) struct Deferred {
    pub frames: Vec<(WindowFrame, Vec<u8>)>,
    pub cost: usize,
}
