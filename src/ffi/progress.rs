//! Polling, and the events that come of it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut, with_exposed_provenance_mut as pointer};

use super::FerryStatus;
use super::idle::Rest;
use super::runtime::{self, Runtime};
use crate::engine::Event;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FerryEventKind {
    /// The round is over.
    None,
    /// A request's send has ended; `flag` says whether well.
    Sent,
    PacketSent,
    /// A request's receive has ended, with `status`.
    Received,
    /// Its sender, `status.source`, has gone.
    ReceiveFailed,
    Revoked,
    /// Comes besides the send's own event. `flag` says whether it was cancelled.
    CancelAnswered,
    /// `status.size` more bytes of an endpoint's packets are at `data`. Do not poll before they are handled.
    Packet,
    Opened,
    /// After this event or the next, the host must forget the endpoint's peer.
    Closed,
    /// `data` is the cause. It comes before the events of the requests that it fails.
    Lost,
    /// A first call has found its process gone, for the cause at `data`. What is queued for it waits, and can be
    /// cancelled, until the host fails or forgets the peer.
    Absent,
    /// No process can connect to this one any more, for the cause at `data`.
    Deaf,
    /// The round found nothing, and the host should yield the core: see [`FerryWait::HostYields`].
    Yield,
    /// Ferry has stopped for good.
    Stopped,
}

#[repr(C)]
pub struct FerryEvent {
    /// The request or the endpoint.
    pub subject: *mut c_void,
    /// Good until the next event is taken.
    pub data: *const c_void,
    pub status: FerryStatus,
    pub flag: bool,
}

/// What ferry may do with the processor if a round finds nothing.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FerryWait {
    /// The host has made progress of its own.
    Busy,
    MayYield,
    /// The host is blocked, and has no work or thread that a few milliseconds would hold up.
    MayNap,
    /// The host is blocked, and holds a lock that its other threads need. It yields when it is told to.
    HostYields,
}

/// Starts a round of progress, and takes its first event.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_poll(wait: FerryWait, event: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    let polled = runtime::with(|it| {
        it.engine.poll();
        let kind = take_event(it, event);
        if it.engine.was_busy() || wait == FerryWait::Busy {
            it.idle.end_wait();
        } else if it.idle.should_rest() {
            return rest(it, wait);
        }
        kind
    });
    polled.unwrap_or(FerryEventKind::Stopped)
}

#[inline(never)]
fn rest(runtime: &mut Runtime, wait: FerryWait) -> FerryEventKind {
    runtime.serve_readers();
    match runtime.idle.choose_rest(wait == FerryWait::MayNap) {
        Rest::Yield if wait == FerryWait::HostYields => {
            runtime.idle.count_yield();
            return FerryEventKind::Yield;
        }
        Rest::Yield => {
            std::thread::yield_now();
            runtime.idle.count_yield();
        }
        Rest::Nap(_) if (runtime.engine.host().has_mail)() => {}
        Rest::Nap(length) => runtime.engine.transport().nap(length),
    }
    FerryEventKind::None
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_next_event(event: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    runtime::with(|it| take_event(it, event)).unwrap_or(FerryEventKind::Stopped)
}

fn take_event(runtime: &mut Runtime, out: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    use FerryEventKind as Kind;
    let Some(event) = runtime.engine.next_event() else {
        runtime.mind_backlog();
        return Kind::None;
    };
    let out = out.write(FerryEvent {
        subject: null_mut(),
        data: null(),
        status: FerryStatus::default(),
        flag: false,
    });
    let (kind, subject);
    (kind, subject, out.flag) = match event {
        Event::Sent { request, is_ok } => (Kind::Sent, request.0, is_ok),
        Event::PacketSent { request, is_ok } => (Kind::PacketSent, request.0, is_ok),
        Event::CancelAnswered { request, is_cancelled } => (Kind::CancelAnswered, request.0, is_cancelled),
        Event::Revoked { request } => (Kind::Revoked, request.0, false),
        Event::Opened { endpoint } => (Kind::Opened, endpoint.0, false),
        Event::Closed { endpoint } => (Kind::Closed, endpoint.0, false),
        Event::Received { request, status } => {
            out.status = status.into();
            (Kind::Received, request.0, false)
        }
        Event::ReceiveFailed { request, source } => {
            out.status.source = source;
            (Kind::ReceiveFailed, request.0, false)
        }
        Event::Packet { endpoint, bytes } => {
            (out.status.size, out.data) = (bytes.len(), runtime.engine.inbox()[bytes].as_ptr().cast());
            (Kind::Packet, endpoint.0, false)
        }
        Event::Lost { endpoint, cause } => {
            out.data = runtime::set_message(&cause).cast();
            (Kind::Lost, endpoint.0, false)
        }
        Event::Absent { endpoint, cause } => {
            out.data = runtime::set_message(&cause).cast();
            (Kind::Absent, endpoint.0, false)
        }
        Event::Deaf(cause) => {
            out.data = runtime::set_message(&cause).cast();
            (Kind::Deaf, 0, false)
        }
    };
    out.subject = pointer(subject);
    kind
}
