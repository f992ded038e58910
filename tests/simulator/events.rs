//! Runs a rank's round of progress, and holds each event against the model.

use ferry::engine::{Endpoint, Event, Request, Status};
use ferry::transport::Look;

use crate::actions::GOODBYE;
use crate::fabric::Phase;
use crate::model::{Fate, Verdict};
use crate::program::{BLANK, Link, Operation, Purpose, depends};
use crate::world::World;

impl World {
    /// With `meddles`, the program also acts between events, as MPICH's handlers do.
    pub fn progress(&mut self, rank: usize, meddles: bool) {
        self.ranks[rank].poll(Look::Thorough);
        let mut unchecked = Vec::new();
        loop {
            let event = self.ranks[rank].next_event();
            // In the middle of an inbox, only a packet's event tells how far the engine has parsed.
            let is_in_step = match &event {
                Some(Event::Packet { bytes, .. }) => {
                    self.ranks[rank].transport().note_parsed(bytes.end);
                    true
                }
                _ => self.ranks[rank].inbox().is_empty(),
            };
            self.observe_parsed(rank);
            if meddles && matches!(event, Some(Event::Packet { .. })) && self.rng.bool() {
                self.work_in_background(rank);
            }
            if is_in_step {
                unchecked.drain(..).for_each(|event| self.handle(rank, event));
            }
            match event {
                None => return,
                Some(event @ Event::Received { .. }) if !is_in_step => unchecked.push(event),
                Some(event) => self.handle(rank, event),
            }
            self.fabric.borrow_mut().motion += 1;
            if meddles && is_in_step && self.rng.u8(..5) == 0 {
                self.act(rank);
            }
            if meddles && is_in_step && self.rng.u8(..10) == 0 {
                self.work_in_background(rank);
            }
        }
    }

    pub fn observe_parsed(&mut self, rank: usize) {
        for (from, mark) in self.fabric.borrow_mut().parsed.drain(..) {
            self.model.observe(from, rank, mark);
        }
    }

    fn take_packet(&mut self, rank: usize, from: usize, bytes: &[u8]) {
        let expected = self.packets[from][rank].drain(..bytes.len());
        assert!(expected.eq(bytes.iter().copied()), "wrong packet bytes from rank {from}");
        if bytes.contains(&GOODBYE) {
            self.ranks[rank].host().links[from].has_heard_goodbye = true;
            self.close_if_agreed(rank, from);
        }
    }

    fn handle(&mut self, rank: usize, event: Event) {
        match event {
            Event::Sent { request, is_ok } | Event::PacketSent { request, is_ok } => {
                self.sent(rank, request, is_ok)
            }
            Event::Received { request, status } => self.received(rank, request, status),
            Event::ReceiveFailed { request, source } => self.receive_failed(rank, request, source),
            Event::Revoked { request } => {
                assert_eq!(self.end_receive(rank, request), Verdict::Revoked);
                self.tally.note("revoked receive");
            }
            Event::CancelAnswered { request, is_cancelled } => {
                self.cancel_answered(rank, request, is_cancelled)
            }
            Event::Packet { endpoint: Endpoint(from), bytes } => {
                let bytes = self.ranks[rank].inbox()[bytes].to_vec();
                self.take_packet(rank, from, &bytes);
                self.tally.note("packet");
            }
            Event::ParkedPacket { endpoint: Endpoint(from), bytes } => {
                self.take_packet(rank, from, &bytes);
                self.tally.note("parked packet");
            }
            Event::Parked(..) => panic!("a chore was left to the host"),
            Event::Opened { .. } => {}
            Event::Closed { endpoint: Endpoint(other) } => self.closed(rank, other),
            Event::Lost { endpoint: Endpoint(other), .. } => {
                assert!(
                    self.is_broken[rank][other],
                    "rank {rank} lost rank {other}, with no fault: {event:?}"
                );
                if !self.ranks[rank].host().links[other].is_lost {
                    self.note_loss(rank, other);
                }
                if self.rng.bool() {
                    self.forget(rank, other);
                }
            }
            Event::Absent { .. } => unreachable!("the fabric reports none"),
            Event::Operated { .. } | Event::WindowNews => panic!("news of no window"),
        }
    }

    pub fn end(&mut self, rank: usize, request: Request) -> &mut Operation {
        let operation = &mut self.ranks[rank].host().operations[request.0];
        assert!(std::mem::take(&mut operation.is_pending), "{request:?} of rank {rank} ended twice");
        assert!(!self.fabric.borrow().can_touch(&operation.addresses()), "{request:?} ended while in use");
        operation
    }

    pub fn sent(&mut self, rank: usize, request: Request, is_ok: bool) {
        let operation = self.end(rank, request);
        operation.memory.fill(BLANK);
        let to = match operation.purpose {
            Purpose::Send { message, is_sync } => {
                let message = &self.model.messages[message];
                let is_over = matches!(message.fate, Fate::Matched | Fate::Cancelled | Fate::Dropped);
                assert!(is_over || !is_sync || !is_ok, "a synchronous send ended while {:?}", message.fate);
                if is_ok && !is_over {
                    self.check_departure(rank, message.to, message.id);
                }
                message.to
            }
            Purpose::Packet { to } => to,
            Purpose::Receive { .. } | Purpose::Window => panic!("something else ended as a send"),
        };
        assert!(is_ok || self.is_broken[rank][to], "a send from rank {rank} to {to} failed, with no fault");
        self.tally.note(if is_ok { "send" } else { "failed send" });
    }

    fn check_departure(&self, rank: usize, to: usize, id: u32) {
        let fabric = self.fabric.borrow();
        for index in (0..fabric.ends.len()).filter(|&index| fabric.ends[index].phase == Phase::Open) {
            if (fabric.ends[index].rank, fabric.ends[index ^ 1].rank) == (rank, to) {
                let end = fabric.ends[index].output.end_of(id).unwrap_or(0);
                assert!(end <= fabric.departed(index), "a send ended before its bytes had left");
            }
        }
    }

    fn cancel_answered(&mut self, rank: usize, request: Request, is_cancelled: bool) {
        let operation = &mut self.ranks[rank].host().operations[request.0];
        assert!(std::mem::take(&mut operation.awaits_cancel), "an answer for no cancel");
        let Purpose::Send { message, .. } = operation.purpose else { unreachable!() };
        let message = &self.model.messages[message];
        // A fault may keep the good news from the sender.
        if is_cancelled || !self.is_broken[rank][message.to] {
            assert_eq!(is_cancelled, message.fate == Fate::Cancelled, "the answer to a cancel");
        }
        self.tally.add("cancelled send to self", (is_cancelled && message.to == rank).into());
        self.tally.note(if is_cancelled { "cancelled send" } else { "cancel too late" });
    }

    fn end_receive(&mut self, rank: usize, request: Request) -> Verdict {
        assert!(
            matches!(self.end(rank, request).purpose, Purpose::Receive { .. }),
            "a send ended as a receive"
        );
        self.model.ranks[rank].take_verdict(request).expect("a receive ended that the model still has posted")
    }

    pub fn received(&mut self, rank: usize, request: Request, status: Status) {
        let Verdict::Matched(number) = self.end_receive(rank, request) else {
            panic!("a doomed receive matched")
        };
        let (message, memory) =
            (&self.model.messages[number], &self.ranks[rank].host().operations[request.0].memory);
        assert_eq!(status, message.status(), "{request:?} of rank {rank} got the wrong message");
        let (filled, rest) = memory.split_at(status.size.min(memory.len()));
        assert!(*filled == message.payload[..filled.len()], "{request:?} of rank {rank} got the wrong bytes");
        assert!(
            rest.iter().take(64).all(|&byte| byte == BLANK),
            "{request:?} was written beyond its message"
        );
        self.tally.note(if status.size > memory.len() { "truncated receive" } else { "receive" });
    }

    fn receive_failed(&mut self, rank: usize, request: Request, source: i32) {
        match self.end_receive(rank, request) {
            Verdict::Failed => self.tally.note("failed posted receive"),
            Verdict::Matched(number) => {
                let from = self.model.messages[number].from();
                assert!(
                    source == from as i32 && self.is_broken[rank][from],
                    "a receive failed, with no fault"
                );
                self.tally.note("failed matched receive");
            }
            Verdict::Revoked => panic!("a revoked receive failed instead"),
        }
    }

    pub fn note_loss(&mut self, rank: usize, other: usize) {
        let link = &mut self.ranks[rank].host().links[other];
        (link.is_lost, link.is_finished) = (true, true);
        self.model.ranks[rank].condemn(Verdict::Failed, |it| depends(it, other, self.plan.fails_wildcards));
    }

    fn closed(&mut self, rank: usize, other: usize) {
        self.forget(rank, other);
        let is_finished = self.plan.keeps_connections || self.is_broken[rank][other];
        let link = &mut self.ranks[rank].host().links[other];
        assert!(link.has_said_goodbye && link.has_heard_goodbye, "a close that nobody asked for");
        *link = Link { is_finished, ..Link::default() };
        self.tally.note(if is_finished { "last close" } else { "close that allows another call" });
    }
}
