//! Messages to oneself. They are matched before their send returns, and no transport hears of them.

use super::frame::Frame;
use super::host::{Envelope, Event, Host, Request, Status};
use super::inbound::Consumers;
use super::matching::{Body, Message};
use crate::memory::SendBuffer;
use crate::transport::{PeerId, Transport};

/// A larger one waits for its receive, and is then copied once.
const EAGER_LIMIT: usize = 4096;

/// Returns the message's id, unless it is too large to be copied aside, or there is no memory for that.
#[inline(never)]
pub fn try_send<T, H: Host>(to: &mut Consumers<'_, T, H>, envelope: Envelope, bytes: &[u8]) -> Option<u32> {
    let id = (bytes.len() <= EAGER_LIMIT).then(|| to.outbox.take_id(PeerId::OWN))?;
    to.shared.stats.own_messages += 1;
    if let Some(mut receive) = to.receives.take_receive(to.shared, envelope) {
        receive.fill(&mut to.shared.host, bytes);
        let status = Status { source: envelope.source, tag: envelope.tag, size: bytes.len() };
        to.shared.events.push_back(Event::Received { request: receive.request, status });
    } else {
        let message = Message { peer: PeerId::OWN, id, tag: envelope.tag, body: Body::copied(bytes, false)? };
        to.receives.keep(to.shared, to.outbox, envelope, message).ok()?;
    }
    Some(id)
}

#[inline(never)]
pub fn send<T: Transport, H: Host>(
    to: &mut Consumers<'_, T, H>,
    envelope: Envelope,
    data: SendBuffer,
    request: Request,
    is_sync: bool,
) -> u32 {
    if !is_sync && let Some(packed) = [0; EAGER_LIMIT].get_mut(..data.len()) {
        if data.bytes().is_none() && !data.is_empty() {
            to.shared.host.pack(request, packed);
        }
        let id = try_send(to, envelope, data.bytes().unwrap_or(packed));
        if id.is_none() {
            to.receives.budget_mut().free_spare();
        }
        to.shared.events.push_back(Event::Sent { request, is_ok: id.is_some() });
        return id.unwrap_or_default();
    }
    let (id, body) = (to.outbox.take_id(PeerId::OWN), Body::Own { size: data.len() });
    to.shared.stats.own_messages += 1;
    to.outbox.unanswered().add(PeerId::OWN, envelope, id, request, data.len(), data);
    let message = Message { peer: PeerId::OWN, id, tag: envelope.tag, body };
    if to.receives.arrived(to.shared, to.outbox, envelope, message).is_err() {
        to.receives.budget_mut().free_spare();
        to.outbox.unanswered().take_unmatched(PeerId::OWN, id).expect("it was just added");
        to.shared.events.push_back(Event::Sent { request, is_ok: false });
    }
    id
}

pub fn cancel<T: Transport, H>(to: &mut Consumers<'_, T, H>, envelope: Envelope, id: u32, request: Request) {
    let is_cancelled = to.receives.withdraw(to.shared, to.outbox, PeerId::OWN, envelope, id);
    to.outbox.unanswered().add_cancel(PeerId::OWN, id, request);
    to.outbox
        .answered(to.shared, PeerId::OWN, Frame::CancelAnswer { id, is_cancelled })
        .expect("it was asked");
}
