//! What a rank's program can do, and what can befall it. Each is done to the engine and to the model alike.

use ferry::engine::frame::Frame;
use ferry::engine::{ANY, Endpoint, Envelope, Receive, Request, Urgency};
use ferry::memory::ReceiveBuffer;
use ferry::transport::PeerId;

use crate::model::{Fate, IGNORED_TAG_BIT, Message, SPARED_TAGS};
use crate::plan::pick;
use crate::program::{BLANK, Purpose, reach};
use crate::stream::Mark;
use crate::world::World;

pub const CONTEXTS: [u16; 2] = [0, 12];
/// A packet of its own. No other packet holds this byte.
pub const GOODBYE: u8 = 0;

pub type Action = fn(&mut World, usize) -> Option<()>;

/// Each with its weight. All may happen between two events of a round.
pub const USUAL: [(Action, usize); 2] = [(World::send_some, 10), (World::post_any, 16)];
pub const OPTIONAL: [(Action, usize); 13] = [
    (World::receive_in_step, 6),
    (World::probe, 4),
    (World::receive_probed, 2),
    (World::cancel_receive, 2),
    (World::cancel_send, 4),
    (World::send_to_self, 4),
    (World::cancel_send_to_self, 2),
    (World::send_packet, 4),
    (World::say_goodbye, 3),
    (World::revoke, 1),
    (World::renew_context, 1),
    (World::give_up_on_peer, 1),
    (World::forget_lost_peer, 2),
];

impl World {
    fn other_than(&mut self, rank: usize) -> usize {
        (rank + self.rng.usize(1..self.plan.ranks)) % self.plan.ranks
    }

    /// A rank that may be sent to. It may have been lost, as long as it has not been forgotten.
    fn destination(&mut self, rank: usize) -> Option<usize> {
        let to = self.other_than(rank);
        let link = &self.ranks[rank].host().links[to];
        (!link.has_said_goodbye && (link.peer.is_some() || !link.is_finished)).then_some(to)
    }

    fn size(&mut self) -> usize {
        let (limit, any) = (self.plan.eager_limit, self.rng.usize(..=self.plan.max_size));
        pick(&mut self.rng, &[0, any % 30, any % 30, any, any, any, limit, limit + 1])
    }

    fn bytes(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.size()];
        self.rng.fill(&mut bytes);
        bytes
    }

    fn envelope(&mut self, source: usize) -> Envelope {
        let context = CONTEXTS[usize::from(self.rng.u8(..4) == 0)];
        Envelope { context, source: source as i32, tag: self.rng.i32(0..self.plan.tags) }
    }

    fn pattern(&mut self, rank: usize) -> Option<Envelope> {
        let source = if self.rng.u8(..10) == 0 { rank } else { self.other_than(rank) };
        let exact = self.envelope(source);
        let [source, tag] = [exact.source, exact.tag].map(|it| pick(&mut self.rng, &[it, it, ANY]));
        Some(Envelope { source, tag, ..exact }).filter(|&it| !self.model.ranks[rank].is_revoked(it))
    }

    fn urgency(&mut self) -> Urgency {
        pick(&mut self.rng, &[Urgency::Now, Urgency::Nonblocking, Urgency::Nonblocking])
    }

    pub fn send_some(&mut self, rank: usize) -> Option<()> {
        let to = self.destination(rank)?;
        let is_burst = self.rng.u8(..12) == 0;
        (0..if is_burst { 10 } else { 1 }).for_each(|_| self.send(rank, to, is_burst));
        Some(())
    }

    fn send_to_self(&mut self, rank: usize) -> Option<()> {
        self.send(rank, rank, false);
        Some(())
    }

    fn send(&mut self, rank: usize, to: usize, is_plain: bool) {
        let (mut envelope, mut payload, urgency) = (self.envelope(rank), self.bytes(), self.urgency());
        envelope.tag |= pick(&mut self.rng, &[0, 0, IGNORED_TAG_BIT]);
        let [is_sync, is_scattered] = [4, 3].map(|odds| !is_plain && self.rng.u8(..odds) == 0);
        payload.truncate(if is_plain { 4 } else { usize::MAX });

        let engine = &mut self.ranks[rank];
        let peer = if to == rank { PeerId::OWN } else { reach(engine, to) };
        let purpose = Purpose::Send { message: self.model.messages.len(), is_sync };
        let (request, data) = engine.host().lend(purpose, payload.clone(), !is_scattered);
        let may_copy = !is_sync && !is_scattered;
        let copied = may_copy.then(|| engine.try_send(peer, envelope, &payload, urgency)).flatten();
        let id = copied.map_or_else(|| engine.send(peer, envelope, data, request, is_sync), |it| it.id);
        engine.host().links[to].cancellable.push(request);
        let frame = Frame::Eager { envelope, id, size: payload.len(), is_sync };
        self.model.send(Message { envelope, to, payload, id, fate: Fate::Underway });
        if to == rank {
            [Mark::Begun(frame), Mark::Whole]
                .into_iter()
                .for_each(|mark| self.model.observe(rank, rank, mark));
        }
        if let Some(copied) = copied {
            self.tally.note(if copied.is_held { "held send" } else { "copied send" });
            if copied.is_held {
                self.ranks[rank].transport().settle();
                self.ranks[rank].await_departure(peer, request);
            } else {
                self.sent(rank, request, true);
            }
        }
    }

    fn cancel_send(&mut self, rank: usize) -> Option<()> {
        let to = self.destination(rank)?;
        let program = self.ranks[rank].host();
        let link = &mut program.links[to];
        let recent = link.cancellable.len().checked_sub(self.rng.usize(1..4))?;
        let (request, peer) = (link.cancellable.remove(recent), link.peer?);
        let operation = &mut program.operations[request.0];
        let Purpose::Send { message, .. } = operation.purpose else { unreachable!() };
        operation.awaits_cancel = true;
        if !link.is_lost {
            self.ranks[rank].transport().settle();
            self.model.cancel_unsent(message, self.fabric.borrow().messages_begun[rank][to]);
        }
        let Message { envelope, id, .. } = self.model.messages[message];
        self.ranks[rank].cancel_send(peer, envelope, id, request);
        Some(())
    }

    fn cancel_send_to_self(&mut self, rank: usize) -> Option<()> {
        let program = self.ranks[rank].host();
        let request = program.links[rank].cancellable.pop()?;
        let operation = &mut program.operations[request.0];
        let Purpose::Send { message, .. } = operation.purpose else { unreachable!() };
        operation.awaits_cancel = true;
        let Message { envelope, id, .. } = self.model.messages[message];
        self.model.observe(rank, rank, Mark::Cancel { id });
        self.ranks[rank].cancel_send(PeerId::OWN, envelope, id, request);
        Some(())
    }

    fn post_any(&mut self, rank: usize) -> Option<()> {
        self.pattern(rank).map(|pattern| self.post(rank, pattern))
    }

    fn receive(&mut self, rank: usize, pattern: Envelope) -> Request {
        let len = if self.rng.u8(..4) == 0 { self.size() } else { self.plan.max_size + 1 };
        self.ranks[rank].host().begin(Purpose::Receive { pattern }, vec![BLANK; len], self.rng.u8(..4) > 0)
    }

    pub fn post(&mut self, rank: usize, pattern: Envelope) {
        let request = self.receive(rank, pattern);
        self.model.post(rank, pattern, request);
        if self.rng.u8(..4) > 0 && self.receive_directly(rank, pattern, request).is_some() {
            return;
        }
        let engine = &mut self.ranks[rank];
        let [first, second] = [(); 2].map(|()| Receive { request, buffer: engine.host().buffer(request) });
        if !engine.try_post(pattern, first)
            && let Some(status) = engine.post(pattern, second)
        {
            self.received(rank, request, status);
        }
    }

    /// As a program of blocking calls does: with nothing else waiting, it receives what is on its way.
    pub fn receive_in_step(&mut self, rank: usize) -> Option<()> {
        self.empty_queues(rank);
        (0..3).for_each(|_| self.stir(100));
        let underway = self.model.messages.iter().filter(|it| it.to == rank && it.fate == Fate::Underway);
        for envelope in underway.map(|it| it.envelope).take(3).collect::<Vec<_>>() {
            let pattern = Envelope { tag: envelope.tag & !IGNORED_TAG_BIT, ..envelope };
            let is_lost = self.ranks[rank].host().links[envelope.source as usize].is_lost;
            (!is_lost && !self.model.ranks[rank].is_revoked(pattern)).then(|| self.post(rank, pattern))?;
        }
        Some(())
    }

    /// Withdraws every posted receive, and receives every message that has arrived.
    pub fn empty_queues(&mut self, rank: usize) {
        while let Some(&(_, request)) = self.model.ranks[rank].posted.last() {
            self.withdraw(rank, request);
        }
        while self.receive_probed(rank).is_some() {}
        while let Some(number) = self.rng.choice(&self.model.ranks[rank].unexpected) {
            let envelope = self.model.messages[*number].envelope;
            self.post(rank, Envelope { tag: envelope.tag & !IGNORED_TAG_BIT, ..envelope });
        }
    }

    /// As a blocking receive begins.
    fn receive_directly(&mut self, rank: usize, pattern: Envelope, request: Request) -> Option<()> {
        let engine = &mut self.ranks[rank];
        let peer = engine.host().links.get(usize::try_from(pattern.source).ok()?)?.peer?;
        let mut buffer: ReceiveBuffer = engine.host().buffer(request);
        let status = engine.receive_next(peer, pattern, buffer.bytes_mut()?, self.rng.u32(1..4)).ok()?;
        engine.transport().note_message_taken();
        self.observe_parsed(rank);
        self.received(rank, request, status);
        self.tally.note("direct receive");
        Some(())
    }

    fn probe(&mut self, rank: usize) -> Option<()> {
        let pattern = self.pattern(rank)?;
        let number = self.model.probe(rank, pattern);
        let expected = number.map(|number| self.model.messages[number].status());
        assert_eq!(self.ranks[rank].probe(pattern), expected, "a probe for {pattern:?}");
        if self.rng.bool() {
            let taken = self.ranks[rank].probe_and_take(pattern);
            assert_eq!(taken.map(|(_, status)| status), expected, "a matched probe for {pattern:?}");
            self.ranks[rank].host().probed.push((taken?.0, number?));
            self.model.settle(number?, Fate::Probed);
            self.tally.note("matched probe");
        }
        Some(())
    }

    pub fn receive_probed(&mut self, rank: usize) -> Option<()> {
        let probed = &mut self.ranks[rank].host().probed;
        let (handle, number) = probed.swap_remove(self.rng.choice(0..probed.len())?);
        let request = self.receive(rank, self.model.messages[number].envelope);
        let receive = Receive { request, buffer: self.ranks[rank].host().buffer(request) };
        self.model.pair(number, request);
        if let Some(status) = self.ranks[rank].receive_probed(handle, receive) {
            self.received(rank, request, status);
        }
        Some(())
    }

    /// Tries a receive that is posted, or one that has been matched and has not ended.
    fn cancel_receive(&mut self, rank: usize) -> Option<()> {
        let lists = &self.model.ranks[rank];
        let requests = lists.posted.iter().map(|it| it.1).chain(lists.verdicts.iter().map(|it| it.0));
        self.rng.choice(requests.collect::<Vec<_>>()).map(|request| self.withdraw(rank, request))
    }

    pub fn withdraw(&mut self, rank: usize, request: Request) {
        let Purpose::Receive { pattern } = self.ranks[rank].host().operations[request.0].purpose else {
            unreachable!()
        };
        let is_cancelled = self.ranks[rank].cancel_receive(pattern.context, request);
        assert_eq!(is_cancelled, self.model.ranks[rank].withdraw(request), "cancelling {request:?}");
        if is_cancelled {
            self.end(rank, request);
        }
    }

    fn send_packet(&mut self, rank: usize) -> Option<()> {
        let to = self.destination(rank)?;
        let parts = [vec![1; self.rng.usize(..3)], self.bytes()];
        self.packet(rank, to, parts.map(|part| part.into_iter().map(|byte| byte.max(GOODBYE + 1)).collect()));
        Some(())
    }

    fn packet(&mut self, rank: usize, to: usize, [header, body]: [Vec<u8>; 2]) {
        self.packets[rank][to].extend(header.iter().chain(&body));
        let (urgency, engine) = (self.urgency(), &mut self.ranks[rank]);
        let peer = reach(engine, to);
        if self.rng.bool() || engine.try_send_packet(peer, [&header, &body], urgency).is_none() {
            let (Request(unused), header) = engine.host().lend(Purpose::Packet { to }, header, true);
            engine.host().operations[unused].is_pending = false;
            engine.send_packet(peer, header, None);
            let (request, body) = engine.host().lend(Purpose::Packet { to }, body, self.rng.bool());
            engine.send_packet(peer, body, Some(request));
        }
    }

    /// Seldom first, and readily in answer.
    fn say_goodbye(&mut self, rank: usize) -> Option<()> {
        let to = self.destination(rank)?;
        let is_due = self.ranks[rank].host().links[to].has_heard_goodbye || self.rng.u8(..3) == 0;
        is_due.then(|| self.try_goodbye(rank, to))
    }

    pub fn try_goodbye(&mut self, rank: usize, to: usize) {
        let program = self.ranks[rank].host();
        let is_waiting = program.operations.iter().any(|it| match it.purpose {
            Purpose::Send { message, is_sync } => {
                let message = &self.model.messages[message];
                let needs_answer = is_sync
                    || message.payload.len() > self.plan.eager_limit
                    || self.plan.unexpected_limit < usize::MAX;
                message.to == to && (it.awaits_cancel || (it.is_pending && needs_answer))
            }
            _ => false,
        });
        let link = &mut program.links[to];
        if !is_waiting && link.peer.is_some() && !link.is_finished && !link.has_said_goodbye {
            link.has_said_goodbye = true;
            self.packet(rank, to, [vec![], vec![GOODBYE]]);
            self.close_if_agreed(rank, to);
        }
    }

    pub fn close_if_agreed(&mut self, rank: usize, other: usize) {
        let link = &self.ranks[rank].host().links[other];
        if let Some(peer) = link.peer.filter(|_| link.has_said_goodbye && link.has_heard_goodbye) {
            self.ranks[rank].close(peer, self.plan.keeps_connections);
        }
    }

    fn revoke(&mut self, rank: usize) -> Option<()> {
        self.model.revoke(rank, CONTEXTS[1]);
        self.ranks[rank].revoke(CONTEXTS[1], SPARED_TAGS);
        Some(())
    }

    /// Frees a communicator, and makes another with the same context.
    fn renew_context(&mut self, rank: usize) -> Option<()> {
        self.model.ranks[rank].revoked.clear();
        self.ranks[rank].detach(CONTEXTS[1]);
        self.ranks[rank].attach(CONTEXTS[1]);
        Some(())
    }

    /// As when the process manager reports a death, rightly or not.
    fn give_up_on_peer(&mut self, rank: usize) -> Option<()> {
        let other = self.destination(rank).filter(|&other| self.is_dead(other) || self.rng.u8(..8) == 0)?;
        let link = &self.ranks[rank].host().links[other];
        let peer = (!link.is_finished).then_some(link.peer)?;
        self.break_pair(rank, other);
        self.note_loss(rank, other);
        self.ranks[rank].fail(Endpoint(other), peer, "it was reported dead".into());
        Some(())
    }

    fn forget_lost_peer(&mut self, rank: usize) -> Option<()> {
        let other = self.other_than(rank);
        self.ranks[rank].host().links[other].is_lost.then(|| self.forget(rank, other))
    }

    pub fn forget(&mut self, rank: usize, other: usize) {
        if let Some(peer) = self.ranks[rank].host().links[other].peer.take() {
            self.ranks[rank].forget(peer);
        }
    }
}
