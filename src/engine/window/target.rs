//! What becomes of a window's frames as they arrive.

use super::origin::{FRAME_COST, MAX_EARLY};
use super::pieces::{MAX_PAYLOAD, Piece};
use super::state::{Gate, Origin, Post, Tools, Window, Windows};
use crate::engine::frame::{BadFrame, Frame, Verb, WindowFrame};
use crate::engine::host::{Host, Request};
use crate::engine::matching::Receive;
use crate::engine::outgoing::Outgoing;
use crate::memory::{Exposed, ReceiveBuffer};
use crate::transport::{PeerId, Taken, Transport};

/// Where a frame's payload goes.
pub enum Arrival {
    /// Straight into the window, or nowhere if it is refused. Nothing else is left to do.
    Place(Receive),
    /// Into [`Windows::fetch`].
    Fetch,
    /// Aside, to be handed over whole.
    Gather(Vec<u8>),
}

impl Windows {
    #[inline(always)]
    fn find(&mut self, window: u16) -> Result<&mut Window, BadFrame> {
        self.all.find(window).ok_or(BadFrame("a frame for no window"))
    }

    /// Takes a frame's header. [`Self::take`] and [`Self::arrived`] follow.
    #[inline(always)]
    pub fn begin<T, H>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        frame: WindowFrame,
    ) -> Result<Arrival, BadFrame> {
        let window = self.find(frame.window)?;
        if frame.verb == Verb::Answer {
            let awaited = window
                .targets
                .find(peer)
                .and_then(|it| it.awaited.front())
                .ok_or(BadFrame("an answer for nothing"))?;
            let wanted = awaited.fetch.as_ref().map_or(0, |it| it.buffer.len());
            let fits = frame.size == wanted || (frame.size == 0 && frame.flag);
            return fits.then_some(Arrival::Fetch).ok_or(BadFrame("an answer of the wrong size"));
        }
        let origin = window.origins.find_or_add(peer);
        if frame.verb == Verb::Put && origin.deferred.is_none() {
            let buffer = origin.judge(frame, || window.memory.at(frame.word, frame.size));
            let buffer = buffer.unwrap_or(ReceiveBuffer::scattered(0));
            return Ok(Arrival::Place(Receive { request: Request(0), buffer }));
        }
        (frame.size <= MAX_PAYLOAD)
            .then(|| Arrival::Gather(tools.shared.spares.take()))
            .ok_or(BadFrame("a huge size"))
    }

    /// Where the answer that is arriving goes.
    #[inline(always)]
    pub fn fetch(&mut self, window: u16, peer: PeerId) -> &mut Receive {
        let target = self.all.find(window).and_then(|it| it.targets.find(peer));
        target.and_then(|it| it.awaited.front_mut()?.fetch.as_mut()).expect("its size was checked")
    }

    #[inline(always)]
    pub fn take(
        &mut self,
        host: &mut impl Host,
        peer: PeerId,
        frame: WindowFrame,
        arrival: &mut Arrival,
        bytes: &[u8],
    ) {
        match arrival {
            _ if bytes.is_empty() => {}
            Arrival::Place(receive) => receive.fill(host, bytes),
            Arrival::Fetch => self.fetch(frame.window, peer).fill(host, bytes),
            Arrival::Gather(payload) => payload.extend_from_slice(bytes),
        }
    }

    /// `is_last` says that nothing more of this peer's has been read.
    #[inline(always)]
    pub fn arrived<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        frame: WindowFrame,
        arrival: Arrival,
        is_last: bool,
    ) -> Result<(), BadFrame> {
        let payload = match arrival {
            Arrival::Place(_) => return Ok(()),
            Arrival::Fetch => Vec::new(),
            Arrival::Gather(payload) => payload,
        };
        let window = self.find(frame.window)?;
        window.post.is_next_alone = is_last && !matches!(frame.verb, Verb::Answer | Verb::Post);
        let served = window.serve(tools, peer, frame, payload);
        window.post.is_next_alone = false;
        window.settle(tools);
        served
    }

    /// A reach of this process's has ended.
    pub fn reached<T: Transport, H: Host>(&mut self, tools: &mut Tools<'_, T, H>, peer: PeerId, window: u16) {
        if let Some(window) = self.all.find(window) {
            window.issuer(tools, peer, |it| it.target.reached(it.tools.shared, None).map(|()| it.advance()));
            window.post.announce(tools.shared);
            tools.shared.was_busy = true;
        }
    }

    pub fn unreached<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        window: u16,
        taken: Taken,
    ) {
        if let Some(window) = self.all.find(window) {
            window.issuer(tools, peer, |it| it.redo(taken).map(|()| it.advance()));
            tools.shared.was_busy = true;
        }
    }

    /// The targets that may owe an answer.
    pub fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        self.all.values().flat_map(|window| window.busy.iter().copied())
    }

    /// Takes every lock from a peer that has gone.
    pub fn evict<T: Transport, H: Host>(&mut self, tools: &mut Tools<'_, T, H>, peer: PeerId) {
        for window in self.all.values_mut() {
            if window.origins.swap_remove(&peer).is_some_and(|origin| origin.is_in_exposure) {
                (window.completions_due, window.has_lost_origin) = (window.completions_due - 1, true);
            }
            window.locks.release(peer);
            window.settle(tools);
        }
    }

    /// For a peer that has been released.
    pub fn fail<T: Transport, H: Host>(&mut self, tools: &mut Tools<'_, T, H>, peer: PeerId) {
        self.evict(tools, peer);
        for window in self.all.values_mut() {
            if let Some(target) = window.targets.swap_remove(&peer) {
                window.ungranted_locks -= usize::from(matches!(target.gate, Gate::Lock(_)));
                window.has_lost_target |= target.fail(tools.shared);
                window.busy.retain(|&other| other != peer);
            }
            window.post.announce(tools.shared);
        }
    }
}

impl Window {
    /// Hands on the lock, and serves the frames that this process has sent to itself.
    pub(super) fn settle<T: Transport, H: Host>(&mut self, tools: &mut Tools<'_, T, H>) {
        loop {
            if let Some(frame) = self.post.own_frames.pop_front() {
                self.serve(tools, PeerId::OWN, frame, Vec::new()).expect("its own frames are good");
            } else if let Some(peer) = self.locks.grant() {
                let origin = self.origins.find(peer).expect("it has asked");
                let deferred = origin.deferred.take().expect("it has waited");
                origin.answer(tools, &mut self.post, peer, &[]);
                for (frame, payload) in deferred.frames {
                    if let Err(bad) = self.serve(tools, peer, frame, payload) {
                        tools.shared.reject_later(peer, bad);
                        break;
                    }
                }
            } else {
                return;
            }
        }
    }

    fn serve<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        frame: WindowFrame,
        payload: Vec<u8>,
    ) -> Result<(), BadFrame> {
        if let Verb::Answer | Verb::Post = frame.verb {
            self.hear_from_target(tools, peer, frame);
            return Ok(());
        }
        let origin = self.origins.find_or_add(peer);
        if let Some(deferred) = &mut origin.deferred {
            deferred.cost += FRAME_COST + payload.len();
            deferred.frames.push((frame, payload));
            return (deferred.cost <= 2 * MAX_EARLY)
                .then_some(())
                .ok_or(BadFrame("too much ahead of its lock"));
        }
        match frame.verb {
            Verb::LockShared | Verb::LockExclusive if !self.locks.is_held_by(peer) => {
                origin.deferred = Some(Default::default());
                self.locks.request(peer, frame.verb == Verb::LockExclusive);
            }
            Verb::Unlock if self.locks.is_held_by(peer) => {
                self.locks.release(peer);
                origin.answer(tools, &mut self.post, peer, &[]);
            }
            Verb::Flush => origin.answer(tools, &mut self.post, peer, &[]),
            Verb::Complete if std::mem::take(&mut origin.is_in_exposure) => {
                self.completions_due -= 1;
                self.post.announce(tools.shared);
            }
            Verb::Put => {
                if let Some(buffer) = origin.judge(frame, || self.memory.at(frame.word, frame.size)) {
                    Receive { request: Request(0), buffer }.fill(&mut tools.shared.host, &payload);
                }
            }
            Verb::Get => origin.get(tools, &mut self.post, &self.memory, peer, frame),
            Verb::Piece(action) => {
                let piece = Piece::parse(frame.window, action, frame.word, frame.count, &payload)?;
                let mut fetched = tools.shared.spares.take();
                origin.judge(frame, || {
                    piece.apply(&self.memory, &mut tools.shared.host, &mut fetched).then_some(())
                });
                if action.fetches() {
                    origin.answer(tools, &mut self.post, peer, &fetched);
                }
                tools.shared.spares.give_back(fetched);
            }
            _ => return Err(BadFrame("a lock, or the end of an epoch, out of turn")),
        }
        tools.shared.spares.give_back(payload);
        Ok(())
    }

    fn hear_from_target<T: Transport, H: Host>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        peer: PeerId,
        frame: WindowFrame,
    ) {
        let is_grant = self.issuer(tools, peer, |it| {
            let is_grant = frame.verb == Verb::Answer && it.target.answered(it.tools.shared, frame);
            match (frame.verb, it.target.gate) {
                (Verb::Post, Gate::Post) => it.target.gate = Gate::Open,
                (Verb::Post, _) => it.target.posts = it.target.posts.saturating_add(1),
                _ => {}
            }
            it.advance();
            is_grant
        });
        self.ungranted_locks -= usize::from(is_grant);
        self.post.announce(tools.shared);
    }
}

impl Origin {
    /// Tries a request, unless it belongs to an operation that has been refused.
    fn judge<R>(&mut self, frame: WindowFrame, attempt: impl FnOnce() -> Option<R>) -> Option<R> {
        let outcome = if frame.flag && self.is_refusing { None } else { attempt() };
        self.is_refusing = outcome.is_none();
        self.has_refused |= self.is_refusing;
        outcome
    }

    fn next_answer(&mut self, window: u16, size: usize) -> WindowFrame {
        WindowFrame {
            flag: std::mem::take(&mut self.has_refused),
            size,
            ..WindowFrame::new(window, Verb::Answer)
        }
    }

    fn answer<T: Transport, H>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        post: &mut Post,
        peer: PeerId,
        bytes: &[u8],
    ) {
        post.send(tools, peer, self.next_answer(post.window, bytes.len()), bytes);
    }

    /// A long one is read as it leaves, so its origin does not end the epoch until it has it all.
    fn get<T: Transport, H>(
        &mut self,
        tools: &mut Tools<'_, T, H>,
        post: &mut Post,
        memory: &Exposed,
        peer: PeerId,
        frame: WindowFrame,
    ) {
        match self.judge(frame, || memory.at::<false>(frame.word, frame.count as usize)) {
            Some(data) if data.len() > MAX_PAYLOAD => {
                let answer = Frame::Window(self.next_answer(post.window, data.len()));
                tools.outbox.enqueue(tools.shared, peer, Outgoing::Lent(answer, data, Request(0)));
            }
            data => {
                self.answer(tools, post, peer, data.as_ref().and_then(|it| it.bytes()).unwrap_or_default())
            }
        }
    }
}
