//! Receives and probes, and what happens when one meets a message.

use slab::Slab;

use super::budget::Budget;
use super::frame::Frame;
use super::host::{Endpoint, Envelope, Event, Host, Request, Status};
use super::matching::{Body, Contexts, Key, Message, Queues, Receive};
use super::outbox::Outbox;
use super::shared::Shared;
use super::transfers::{Transfer, Transfers};
use crate::config::Settings;
use crate::per_peer::PerPeer;
use crate::transport::{PeerId, Transport};

pub struct Receives {
    contexts: Contexts,
    ignored_tag_bits: i32,
    /// Messages that a matched probe has taken out of the queues.
    probed: Slab<(Key, Message)>,
    /// How many unmatched messages owe each peer an answer.
    debts: PerPeer<usize>,
    transfers: Transfers,
    budget: Budget,
}

/// A message could not be kept.
pub struct NoMemory;

fn acknowledge<T, H>(shared: &mut Shared<T, H>, outbox: &mut Outbox, message: &Message) {
    if let Body::Own { .. } = message.body {
        outbox.unanswered().matched(shared, PeerId::OWN, message.id).expect("its send waits");
    } else if message.body.needs_answer() && !matches!(message.body, Body::Held { .. }) {
        outbox.reply(message.peer, Frame::Matched { id: message.id });
    }
}

impl Receives {
    pub fn new(ignored_tag_bits: i32, settings: &Settings) -> Self {
        let (contexts, probed, debts) = Default::default();
        let (transfers, budget) = (Transfers::new(settings), Budget::new(settings.unexpected_limit));
        Self { contexts, ignored_tag_bits, probed, debts, transfers, budget }
    }

    pub fn add_peer(&mut self, peer: PeerId) {
        self.debts.set(peer, 0);
        self.transfers.add_peer(peer);
    }

    pub fn owes(&self, peer: PeerId) -> bool {
        self.debts[peer] > 0
    }

    pub fn contexts(&mut self) -> &mut Contexts {
        &mut self.contexts
    }

    pub fn queues(&self) -> impl Iterator<Item = (u16, &Queues)> {
        self.contexts.numbered()
    }

    pub fn transfers(&self) -> &Transfers {
        &self.transfers
    }

    pub fn transfers_mut(&mut self) -> &mut Transfers {
        &mut self.transfers
    }

    #[inline]
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn budget_mut(&mut self) -> &mut Budget {
        &mut self.budget
    }

    /// Whether a payload has been asked of this peer, and has yet to come.
    pub fn expects_any(&self, peer: PeerId) -> bool {
        self.transfers.has_any(peer) || self.budget.expects_any(peer)
    }

    #[inline(always)]
    fn key(&self, envelope: Envelope) -> Key {
        Key::new(envelope, self.ignored_tag_bits)
    }

    /// Whether nothing waits in a context.
    #[inline(always)]
    pub fn are_empty(&mut self, context: u16) -> bool {
        self.contexts.find(context).is_some_and(|queues| queues.is_empty())
    }

    #[inline(always)]
    pub fn accepts(&self, pattern: Envelope, message: Envelope) -> bool {
        pattern == message
            || (pattern.context == message.context && self.key(pattern).accepts(self.key(message)))
    }

    #[inline(always)]
    pub fn try_post<T, H>(&mut self, shared: &mut Shared<T, H>, pattern: Envelope, receive: Receive) -> bool {
        let key = self.key(pattern);
        let Some(queues) = self.contexts.find(pattern.context).filter(|queues| !queues.has_messages()) else {
            return false;
        };
        queues.post(key, receive);
        shared.stats.count_posted();
        true
    }

    pub fn post<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        pattern: Envelope,
        receive: Receive,
    ) -> Option<Status> {
        let Some((key, message)) = self.take_message(shared, pattern) else {
            let key = self.key(pattern);
            self.contexts.get(pattern.context).post(key, receive);
            shared.stats.count_posted();
            return None;
        };
        self.deliver_now(shared, outbox, key, message, receive)
    }

    fn take_message<T, H>(&mut self, shared: &mut Shared<T, H>, pattern: Envelope) -> Option<(Key, Message)> {
        let (key, queues) = (self.key(pattern), self.contexts.get(pattern.context));
        let position = queues.find_message(key)?;
        shared.stats.unexpected_depth -= 1;
        Some(queues.take_message(position))
    }

    pub fn cancel<T, H>(&mut self, shared: &mut Shared<T, H>, context: u16, request: Request) -> bool {
        let is_withdrawn = self.contexts.get(context).withdraw_receive(request);
        shared.stats.posted_depth -= u64::from(is_withdrawn);
        is_withdrawn
    }

    pub fn probe(&mut self, pattern: Envelope) -> Option<Status> {
        let (key, queues) = (self.key(pattern), self.contexts.get(pattern.context));
        let position = queues.find_message(key)?;
        let (key, message) = queues.message(position);
        Some(message.status(*key))
    }

    pub fn probe_and_take<T, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        pattern: Envelope,
    ) -> Option<(usize, Status)> {
        let (key, message) = self.take_message(shared, pattern)?;
        let status = message.status(key);
        Some((self.probed.insert((key, message)), status))
    }

    pub fn receive_probed<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        handle: usize,
        receive: Receive,
    ) -> Option<Status> {
        let (key, message) = self.probed.remove(handle);
        self.deliver_now(shared, outbox, key, message, receive)
    }

    /// For a message that has waited. This is outside a round of progress, so any answer is sent at once.
    fn deliver_now<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        key: Key,
        mut message: Message,
        receive: Receive,
    ) -> Option<Status> {
        self.discharge(shared, outbox, &mut message);
        let status = self.deliver(shared, outbox, key, &message, receive, false);
        if message.body.needs_answer() {
            outbox.pump_now(shared, message.peer);
        }
        status
    }

    /// Undoes what keeping a message has counted.
    #[inline]
    fn discharge<T, H>(&mut self, shared: &mut Shared<T, H>, outbox: &mut Outbox, message: &mut Message) {
        if message.body.needs_answer() {
            self.debts[message.peer] -= 1;
        }
        self.budget.release(&mut shared.stats, outbox, message);
    }

    fn deliver<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        key: Key,
        message: &Message,
        mut receive: Receive,
        is_in_round: bool,
    ) -> Option<Status> {
        let status = message.status(key);
        match message.body {
            Body::Held { ticket, .. } => {
                self.budget.want(ticket, receive, status);
                return None;
            }
            Body::Offered(offer) => {
                let transfer = Transfer::new(message.peer, message.id, offer, receive, status);
                if !self.transfers.begin(shared, outbox, transfer, is_in_round) {
                    return None;
                }
            }
            Body::Own { .. } => {
                let (send, data) = outbox.unanswered().unmatched(PeerId::OWN, message.id);
                receive.copy_from(&mut shared.host, send, data);
            }
            Body::Inline { .. } | Body::Heap { .. } => receive.fill(&mut shared.host, message.body.payload()),
        }
        acknowledge(shared, outbox, message);
        Some(status)
    }

    /// Takes the posted receive that an envelope matches.
    #[inline(always)]
    pub fn take_receive<T, H>(&mut self, shared: &mut Shared<T, H>, envelope: Envelope) -> Option<Receive> {
        let key = self.key(envelope);
        let receive = self.contexts.find(envelope.context)?.take_receive(key)?;
        shared.stats.posted_depth -= 1;
        Some(receive)
    }

    /// Matches an offer, or a message that has been copied aside.
    pub fn arrived<T: Transport, H: Host>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        envelope: Envelope,
        message: Message,
    ) -> Result<(), NoMemory> {
        let Some(receive) = self.take_receive(shared, envelope) else {
            return self.keep(shared, outbox, envelope, message);
        };
        let request = receive.request;
        let status = self.deliver(shared, outbox, self.key(envelope), &message, receive, true);
        shared.events.extend(status.map(|status| Event::Received { request, status }));
        Ok(())
    }

    /// For a message that no posted receive matches.
    pub fn keep<T, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        envelope: Envelope,
        mut message: Message,
    ) -> Result<(), NoMemory> {
        let (key, queues) = (self.key(envelope), self.contexts.get(envelope.context));
        if queues.is_revoked(key) {
            acknowledge(shared, outbox, &message);
            return Ok(());
        } else if !queues.has_room() {
            return Err(NoMemory);
        }
        self.budget.admit(&mut shared.stats, outbox, &mut message);
        self.debts[message.peer] += usize::from(message.body.needs_answer());
        queues.keep(key, message);
        shared.stats.count_unexpected();
        Ok(())
    }

    /// The receiver's half of a cancelled send. False if the message has been matched.
    pub fn withdraw<T, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        peer: PeerId,
        envelope: Envelope,
        id: u32,
    ) -> bool {
        let (key, queues) = (self.key(envelope), self.contexts.get(envelope.context));
        let Some(position) = queues.find_sent(key, peer, id) else { return false };
        shared.stats.unexpected_depth -= 1;
        let (_, mut message) = queues.take_message(position);
        self.discharge(shared, outbox, &mut message);
        true
    }

    pub fn revoke<T, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        outbox: &mut Outbox,
        context: u16,
        spared_tags: &[i32],
    ) {
        let queues = self.contexts.get(context);
        queues.revoke(spared_tags);
        let is_doomed = |key: Key| !spared_tags.contains(&key.tag());
        for (_, request) in queues.extract_receives(|pattern, _| is_doomed(pattern)) {
            shared.stats.posted_depth -= 1;
            shared.events.push_back(Event::Revoked { request });
        }
        for mut message in queues.extract_messages(is_doomed) {
            shared.stats.unexpected_depth -= 1;
            self.discharge(shared, outbox, &mut message);
            acknowledge(shared, outbox, &message);
        }
    }

    /// Fails the posted receives that wait on a process.
    pub fn fail_posted<T, H: Host>(&mut self, shared: &mut Shared<T, H>, endpoint: Endpoint) {
        for queues in self.contexts.iter_mut() {
            for (pattern, request) in
                queues.extract_receives(|_, request| shared.host.depends_on(request, endpoint))
            {
                shared.stats.posted_depth -= 1;
                shared.events.push_back(Event::ReceiveFailed { request, source: pattern.source() });
            }
        }
    }
}
