//! Receives and probes, and what happens when one meets a message.

use super::frame::Frame;
use super::matching::{Body, Key, Message, Receive};
use super::{ANY, Engine, Envelope, Event, Host, Request, Status};
use crate::transport::{PeerId, Transport};

impl Receive {
    /// Stores the next bytes of the message, and drops those that do not fit.
    #[inline]
    pub(super) fn fill(&mut self, host: &mut impl Host, bytes: &[u8]) {
        let mut part = self.buffer.split_off_front(bytes.len());
        let bytes = &bytes[..part.len()];
        match part.bytes_mut() {
            Some(into) => into.copy_from_slice(bytes),
            None if bytes.is_empty() => {}
            None => host.unpack(self.request, bytes),
        }
    }
}

impl Message {
    fn status(&self, key: Key) -> Status {
        Status { source: key.source(), tag: self.tag, size: self.body.size() }
    }
}

impl<T: Transport, H: Host> Engine<T, H> {
    pub fn attach(&mut self, context: u16) {
        self.contexts.attach(context);
    }

    pub fn detach(&mut self, context: u16) {
        self.contexts.detach(context);
    }

    /// The fast path of a receive: posts it if no message could be waiting. If not, use [`Self::post`].
    #[inline(always)]
    pub fn try_post(&mut self, pattern: Envelope, receive: Receive) -> bool {
        let key = self.key(pattern);
        let Some(queues) = self.contexts.find(pattern.context).filter(|queues| !queues.has_messages()) else {
            return false;
        };
        queues.post(key, receive);
        self.stats.count_posted();
        true
    }

    /// Posts a receive. It has finished, and gets no event, if this returns its status.
    pub fn post(&mut self, pattern: Envelope, receive: Receive) -> Option<Status> {
        let key = self.key(pattern);
        let queues = self.contexts.get(pattern.context);
        let Some(place) = queues.find_message(key) else {
            queues.post(key, receive);
            self.stats.count_posted();
            return None;
        };
        if pattern.source == ANY {
            self.host.claim(receive.request);
        }
        let (key, message) = queues.take_message(place);
        self.stats.unexpected_depth -= 1;
        self.deliver_now(key, message, receive)
    }

    /// Takes back a receive that has not been matched. It gets no event if this succeeds.
    pub fn cancel_receive(&mut self, pattern: Envelope, request: Request) -> bool {
        let key = self.key(pattern);
        let is_withdrawn = self.contexts.get(pattern.context).withdraw_receive(key, request);
        self.stats.posted_depth -= u64::from(is_withdrawn);
        is_withdrawn
    }

    pub fn posted_receives(&self) -> impl Iterator<Item = Request> {
        self.contexts.iter().flat_map(|queues| queues.receives())
    }

    pub fn probe(&mut self, pattern: Envelope) -> Option<Status> {
        let key = self.key(pattern);
        let queues = self.contexts.get(pattern.context);
        let place = queues.find_message(key)?;
        let (key, message) = queues.message(place);
        Some(message.status(key))
    }

    /// Sets a message aside for [`Self::receive_probed`]. Its sender hears nothing until then.
    pub fn probe_and_take(&mut self, pattern: Envelope) -> Option<(usize, Status)> {
        let key = self.key(pattern);
        let queues = self.contexts.get(pattern.context);
        let place = queues.find_message(key)?;
        let (key, message) = queues.take_message(place);
        self.stats.unexpected_depth -= 1;
        let status = message.status(key);
        Some((self.probed.insert((key, message)), status))
    }

    /// Returns as [`Self::post`] does.
    pub fn receive_probed(&mut self, handle: usize, receive: Receive) -> Option<Status> {
        let (key, message) = self.probed.remove(handle);
        self.deliver_now(key, message, receive)
    }

    /// Outside a round of progress, so any answer is sent at once.
    fn deliver_now(&mut self, key: Key, message: Message, receive: Receive) -> Option<Status> {
        let creditor = message.body.needs_answer().then_some(message.peer);
        let status = self.deliver(key, message, receive);
        if let Some(peer) = creditor {
            self.pump_now(peer);
            self.settle_debt(peer);
        }
        status
    }

    fn deliver(&mut self, key: Key, message: Message, mut receive: Receive) -> Option<Status> {
        let status = message.status(key);
        match message.body {
            Body::Offered { is_contiguous, .. } if status.size.min(receive.buffer.len()) > 0 => {
                self.start_transfer(message.peer, message.id, receive, status, is_contiguous);
                None
            }
            _ => {
                receive.fill(&mut self.host, message.body.payload());
                self.acknowledge(&message);
                Some(status)
            }
        }
    }

    fn acknowledge(&mut self, message: &Message) {
        if message.body.needs_answer() {
            self.reply(message.peer, Frame::Matched { id: message.id });
        }
    }

    fn settle_debt(&mut self, peer: PeerId) {
        self.peers[peer.index()].debts -= 1;
        self.remove_if_unused(peer);
    }

    /// Takes the posted receive that an envelope matches.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, envelope: Envelope) -> Option<Receive> {
        let key = self.key(envelope);
        let (pattern, receive) = self.contexts.get(envelope.context).take_receive(key)?;
        self.stats.posted_depth -= 1;
        if pattern.source() == ANY {
            self.host.claim(receive.request);
        }
        Some(receive)
    }

    /// Matches an offer, or a message that has been copied aside.
    pub(super) fn arrived(&mut self, envelope: Envelope, message: Message) {
        let Some(receive) = self.take_receive(envelope) else { return self.keep(envelope, message) };
        let request = receive.request;
        let status = self.deliver(self.key(envelope), message, receive);
        self.events.extend(status.map(|status| Event::Received { request, status }));
    }

    pub(super) fn keep(&mut self, envelope: Envelope, message: Message) {
        let key = self.key(envelope);
        let queues = self.contexts.get(envelope.context);
        if queues.spared_tags.as_ref().is_some_and(|spared| !spared.contains(&key.tag())) {
            return self.acknowledge(&message);
        }
        self.peers[message.peer.index()].debts += usize::from(message.body.needs_answer());
        queues.keep(key, message);
        self.stats.count_unexpected();
    }

    /// The receiver's half of [`Self::cancel_send`].
    pub(super) fn cancel_asked(&mut self, peer: PeerId, envelope: Envelope, id: u32) {
        let key = self.key(envelope);
        let queues = self.contexts.get(envelope.context);
        let message = queues.find_sent(key, peer, id).map(|place| queues.take_message(place).1);
        self.stats.unexpected_depth -= u64::from(message.is_some());
        self.reply(peer, Frame::CancelAnswer { id, is_cancelled: message.is_some() });
        if message.is_some_and(|message| message.body.needs_answer()) {
            self.settle_debt(peer);
        }
    }

    /// Fails a context's receives and drops its messages, now and until it is detached, but for some tags.
    pub fn revoke(&mut self, context: u16, spared_tags: impl AsRef<[i32]>) {
        let spared_tags = spared_tags.as_ref();
        let queues = self.contexts.get(context);
        queues.spared_tags = Some(spared_tags.into());
        let is_doomed = |key: Key| !spared_tags.contains(&key.tag());
        for (pattern, request) in queues.extract_receives(|pattern, _| is_doomed(pattern)) {
            if pattern.source() == ANY {
                self.host.claim(request);
            }
            self.stats.posted_depth -= 1;
            self.events.push_back(Event::Revoked { request });
        }
        for message in queues.extract_messages(is_doomed) {
            self.stats.unexpected_depth -= 1;
            self.acknowledge(&message);
            if message.body.needs_answer() {
                self.settle_debt(message.peer);
            }
        }
    }
}
