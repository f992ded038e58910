//! Sends, receives and probes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::state::{RUNTIME, Runtime, start};
use super::types::{FerryBuffer, FerryEnvelope, FerryStatus};
use crate::engine::{Copied, Receive, Request, Status, Urgency};
use crate::memory::ReceiveBuffer;
use crate::transport::PeerId;

/// How much a sender minds a short wait for company.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum FerryUrgency {
    Now,
    /// The caller keeps the request open until its next poll, if the message is held.
    Nonblocking,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub enum FerryCopy {
    /// Nothing was done: take the path with a request.
    Refused,
    Sent,
    /// It has been copied, and has yet to leave: see `ferry_has_backlog`.
    Held,
}

#[repr(C)]
pub struct FerryCopied {
    pub outcome: FerryCopy,
    /// Names the message to `ferry_cancel_send`.
    pub id: u32,
}

#[repr(C)]
pub enum FerryFound {
    /// For a receive: it is posted, and ends in an event.
    No,
    /// For a receive: it has ended, and gets no event.
    Yes,
    Stopped,
}

#[inline(always)]
fn try_copy(copy: impl FnOnce(&mut Runtime) -> Option<Copied>) -> FerryCopied {
    let mut result = FerryCopied { outcome: FerryCopy::Refused, id: 0 };
    RUNTIME.with(|it| {
        if let Some(Copied { id, is_held }) = copy(it) {
            it.note_call();
            result = FerryCopied { outcome: if is_held { FerryCopy::Held } else { FerryCopy::Sent }, id };
        }
    });
    result
}

/// Whether any held message has yet to leave, or any peer has other output waiting.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_has_backlog() -> bool {
    RUNTIME.with(|it| it.engine().has_backlog()) != Some(false)
}

/// Reports `Sent` for a held message once it has left.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_await_departure(peer: u32, owner: *mut c_void) -> bool {
    start(|it| it.engine().await_departure(PeerId(peer), request(owner))).is_some()
}

#[inline(always)]
fn found(result: Option<Option<Status>>, out: &mut MaybeUninit<FerryStatus>) -> FerryFound {
    match result {
        Some(Some(status)) => {
            out.write(status.into());
            FerryFound::Yes
        }
        Some(None) => FerryFound::No,
        None => FerryFound::Stopped,
    }
}

#[inline(always)]
fn request(pointer: *mut c_void) -> Request {
    Request(pointer.expose_provenance())
}

/// The fast path of a blocking standard send. It refuses `FERRY_NO_PEER`, and data that is large or scattered.
///
/// # Safety
/// `data` must be readable during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_try_send(peer: u32, envelope: FerryEnvelope, data: FerryBuffer) -> FerryCopy {
    // SAFETY: the caller's promise.
    try_send::<false>(peer, envelope, unsafe { data.bytes() }).outcome
}

/// The same for a nonblocking one, which may be held for company.
///
/// # Safety
/// As for `ferry_try_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_try_isend(
    peer: u32,
    envelope: FerryEnvelope,
    data: FerryBuffer,
) -> FerryCopied {
    // SAFETY: the caller's promise.
    try_send::<true>(peer, envelope, unsafe { data.bytes() })
}

/// Generic, so that each caller gets a copy without the other's branches.
#[inline(always)]
fn try_send<const MAY_WAIT: bool>(peer: u32, envelope: FerryEnvelope, bytes: Option<&[u8]>) -> FerryCopied {
    let urgency = || if MAY_WAIT { Urgency::Nonblocking } else { Urgency::Now };
    try_copy(|it| it.engine().try_send(PeerId(peer), envelope.into(), bytes?, urgency()))
}

/// The fast path of a small packet.
///
/// # Safety
/// `header` and `data` must be readable during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_try_send_packet(
    peer: u32,
    header: FerryBuffer,
    data: FerryBuffer,
    urgency: FerryUrgency,
) -> FerryCopied {
    // SAFETY: the caller's promise.
    let parts = unsafe { [header.bytes(), data.bytes()] };
    let urgency = match urgency {
        FerryUrgency::Now => Urgency::Now,
        FerryUrgency::Nonblocking => Urgency::Nonblocking,
    };
    try_copy(|it| it.engine().try_send_packet(PeerId(peer), [parts[0]?, parts[1]?], urgency))
}

/// Starts any send, and gives the id that names it to `ferry_cancel_send`.
///
/// # Safety
/// `data` must stay readable and unchanged until the request's event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_send(
    peer: u32,
    envelope: FerryEnvelope,
    data: FerryBuffer,
    is_sync: bool,
    owner: *mut c_void,
    id: &mut u32,
) -> bool {
    // SAFETY: the caller's promise.
    let data = unsafe { data.lend() };
    start(|it| *id = it.engine().send(PeerId(peer), envelope.into(), data, request(owner), is_sync)).is_some()
}

/// Adds a part to the packet stream. The last part of a packet brings the request, and only it may be scattered.
///
/// # Safety
/// `data` must stay readable and unchanged until the event of the packet's request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_send_packet(peer: u32, data: FerryBuffer, owner: *mut c_void) -> bool {
    // SAFETY: the caller's promise.
    let data = unsafe { data.lend() };
    start(|it| it.engine().send_packet(PeerId(peer), data, (!owner.is_null()).then(|| request(owner))))
        .is_some()
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_cancel_send(peer: u32, envelope: FerryEnvelope, id: u32, owner: *mut c_void) -> bool {
    start(|it| it.engine().cancel_send(PeerId(peer), envelope.into(), id, request(owner))).is_some()
}

/// Waits a little for a peer's next message, and takes it if it is this receive's. False if the receive must be posted.
///
/// # Safety
/// `data` must be writable during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_receive_next(
    peer: u32,
    pattern: FerryEnvelope,
    data: FerryBuffer,
    status: &mut MaybeUninit<FerryStatus>,
) -> bool {
    // SAFETY: the caller's promise.
    let mut buffer: ReceiveBuffer = unsafe { data.lend() };
    let Some(into) = (if data.len == 0 { Some(&mut [][..]) } else { buffer.bytes_mut() }) else {
        return false;
    };
    let received = RUNTIME.with(|it| it.receive_next(PeerId(peer), pattern.into(), into));
    received.flatten().map(|found| status.write(found.into())).is_some()
}

/// The fast path of a receive. False if nothing was done, and it must go through `ferry_receive`.
///
/// # Safety
/// As for `ferry_receive`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_try_receive(
    pattern: FerryEnvelope,
    data: FerryBuffer,
    owner: *mut c_void,
) -> bool {
    // SAFETY: the caller's promise.
    let receive = Receive { request: request(owner), buffer: unsafe { data.lend() } };
    RUNTIME.with(move |it| it.engine().try_post(pattern.into(), receive)) == Some(true)
}

/// # Safety
/// `data` must be writable, and left alone, until the receive has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_receive(
    pattern: FerryEnvelope,
    data: FerryBuffer,
    owner: *mut c_void,
    status: &mut MaybeUninit<FerryStatus>,
) -> FerryFound {
    // SAFETY: the caller's promise.
    let receive = Receive { request: request(owner), buffer: unsafe { data.lend() } };
    found(start(|it| it.engine().post(pattern.into(), receive)), status)
}

/// True if the receive had not been matched. It then gets no event.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_cancel_receive(context: u16, owner: *mut c_void) -> bool {
    start(|it| it.engine().cancel_receive(context, request(owner))) == Some(true)
}

/// Shows each posted receive to a function, which may not call ferry.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_visit_receives(visit: extern "C" fn(request: *mut c_void)) {
    RUNTIME.with(|it| {
        it.engine()
            .posted_receives()
            .for_each(|request| visit(std::ptr::with_exposed_provenance_mut(request.0)))
    });
}

/// With a `handle` to fill in, it also sets the message aside for `ferry_receive_probed`.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_probe(
    pattern: FerryEnvelope,
    handle: Option<&mut usize>,
    status: &mut MaybeUninit<FerryStatus>,
) -> FerryFound {
    let probed = RUNTIME.with(|it| {
        let status = match handle {
            None => it.engine().probe(pattern.into()),
            Some(handle) => it.engine().probe_and_take(pattern.into()).map(|(taken, status)| {
                *handle = taken;
                status
            }),
        };
        it.note_probe(status.is_none().then(|| pattern.into()));
        status
    });
    found(probed, status)
}

/// # Safety
/// As for `ferry_receive`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_receive_probed(
    handle: usize,
    data: FerryBuffer,
    owner: *mut c_void,
    status: &mut MaybeUninit<FerryStatus>,
) -> FerryFound {
    // SAFETY: the caller's promise.
    let receive = Receive { request: request(owner), buffer: unsafe { data.lend() } };
    found(start(|it| it.engine().receive_probed(handle, receive)), status)
}

/// A communicator that receives on this context has come into being.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_attach(context: u16) {
    RUNTIME.with(|it| it.engine().attach(context));
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_detach(context: u16) {
    RUNTIME.with(|it| it.engine().detach(context));
}

/// Fails a context's receives and drops its messages, until it is detached, but for those with certain tags.
///
/// # Safety
/// `spared_tags` must point to `count` tags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_revoke(context: u16, spared_tags: *const i32, count: usize) {
    // SAFETY: the caller's promise.
    let spared_tags = unsafe { std::slice::from_raw_parts(spared_tags, count) };
    start(|it| it.engine().revoke(context, spared_tags));
}
