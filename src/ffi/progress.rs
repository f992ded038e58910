//! Polling, and the events that come of it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{null, with_exposed_provenance_mut as pointer};

use super::state::{self, RUNTIME, Runtime};
use super::types::{FerryOutcome, FerryStatus};
use crate::engine::Event;
use crate::runtime::{Round, Wait};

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
    /// An operation on a window has finished with its buffers. `status.tag` is a `FerryOutcome`.
    Operated,
    /// A wait on a window may be over.
    WindowNews,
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
    /// The round found nothing, and the host should call `ferry_rest`.
    Rest,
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
    /// Whether the round is known to end with this event.
    pub is_last: bool,
}

/// What ferry may do with the processor if a round finds nothing.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FerryWait {
    /// The host has made progress of its own.
    Busy,
    /// The host holds a lock that its other threads need, and cannot let go.
    MustReturn,
    MayYield,
    /// The host is blocked.
    MaySleep,
}

/// Starts a round of progress, and takes its first event.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_poll(wait: FerryWait, event: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    let wait = match wait {
        FerryWait::Busy => Wait::Busy,
        FerryWait::MustReturn => Wait::MustReturn,
        FerryWait::MayYield => Wait::MayYield,
        FerryWait::MaySleep => Wait::MaySleep,
    };
    let polled = RUNTIME.with(|it| match it.poll(wait) {
        Round::HasEvent => take_event(it, event),
        Round::Empty => FerryEventKind::None,
        Round::Rest => FerryEventKind::Rest,
    });
    polled.unwrap_or(FerryEventKind::Stopped)
}

/// Yields the core, or sleeps until there is news. The host's own lock is let go meanwhile, by a call with false, and
/// taken again. It must have been held since the poll, and since the host last found its wait unfinished.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_rest(may_sleep: bool, hold_lock: extern "C" fn(is_held: bool)) {
    Runtime::rest(&RUNTIME, may_sleep, |rest| {
        hold_lock(false);
        rest();
        hold_lock(true);
    });
}

/// The host has completed something by itself, for which one of its threads may be sleeping.
#[unsafe(no_mangle)]
pub extern "C" fn ferry_rouse() {
    RUNTIME.with(Runtime::note_call);
}

#[unsafe(no_mangle)]
pub extern "C" fn ferry_next_event(event: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    let taken = RUNTIME.with(|it| if it.has_event() { take_event(it, event) } else { FerryEventKind::None });
    taken.unwrap_or(FerryEventKind::Stopped)
}

#[inline(always)]
fn take_event(runtime: &mut Runtime, out: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    let Some((request, status)) = runtime.engine().next_received() else {
        return translate_next(runtime, out);
    };
    let event = out.write(FerryEvent {
        subject: pointer(request.0),
        data: null(),
        status: status.into(),
        flag: false,
        is_last: false,
    });
    // The round may go on past a completed receive, which no later event can outdate.
    event.is_last = !runtime.has_event();
    FerryEventKind::Received
}

#[inline(never)]
fn translate_next(runtime: &mut Runtime, out: &mut MaybeUninit<FerryEvent>) -> FerryEventKind {
    use FerryEventKind as Kind;
    let Some(event) = runtime.engine().next_event() else { return Kind::None };
    let (mut status, mut data) = (FerryStatus::default(), null());
    let (kind, subject, flag) = match event {
        Event::Sent { request, is_ok } => (Kind::Sent, request.0, is_ok),
        Event::PacketSent { request, is_ok } => (Kind::PacketSent, request.0, is_ok),
        Event::CancelAnswered { request, is_cancelled } => (Kind::CancelAnswered, request.0, is_cancelled),
        Event::WindowNews => (Kind::WindowNews, 0, false),
        Event::Operated { request, fault } => {
            status.tag = FerryOutcome::from(fault) as i32;
            (Kind::Operated, request.0, false)
        }
        Event::Revoked { request } => (Kind::Revoked, request.0, false),
        Event::Opened { endpoint } => (Kind::Opened, endpoint.0, false),
        Event::Closed { endpoint } => (Kind::Closed, endpoint.0, false),
        Event::Received { request, status: found } => {
            status = found.into();
            (Kind::Received, request.0, false)
        }
        Event::ReceiveFailed { request, source } => {
            status.source = source;
            (Kind::ReceiveFailed, request.0, false)
        }
        Event::Packet { endpoint, bytes } => {
            (status.size, data) = (bytes.len(), runtime.engine().inbox()[bytes].as_ptr().cast());
            (Kind::Packet, endpoint.0, false)
        }
        Event::ParkedPacket { endpoint, bytes } => {
            (status.size, data) = (bytes.len(), runtime.keep_packet(bytes).as_ptr().cast());
            (Kind::Packet, endpoint.0, false)
        }
        Event::Parked(..) => unreachable!("the engine does its own chores"),
        Event::Lost { endpoint, cause } => {
            data = state::set_message(&cause).cast();
            (Kind::Lost, endpoint.0, false)
        }
        Event::Absent { endpoint, cause } => {
            data = state::set_message(&cause).cast();
            (Kind::Absent, endpoint.0, false)
        }
    };
    out.write(FerryEvent { subject: pointer(subject), data, status, flag, is_last: false });
    kind
}
