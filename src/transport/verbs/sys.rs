//! Owning wrappers around libibverbs. Each object keeps its parents alive, so teardown follows ownership.
//!
//! Use none of rdma-sys's own `_ex` wrappers: on 64-bit machines they never find the extended context, and say that
//! the call is unsupported. Its `___ibv_query_port` then takes the older call, which has every field that is used.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rdma_sys::*;

use crate::config::Settings;
use crate::memory::{Access, page_size};
use crate::process::descriptor::ParentOnly;
use crate::transport::link::MAX_CHAIN;

/// A failed call, by name.
#[derive(Debug, thiserror::Error)]
#[error("{verb} failed: {source}")]
pub struct VerbsError {
    pub verb: &'static str,
    pub source: io::Error,
}

impl VerbsError {
    pub fn is_out_of_memory(&self) -> bool {
        self.source.kind() == io::ErrorKind::OutOfMemory
    }
}

pub type Result<T> = std::result::Result<T, VerbsError>;

pub fn created<T>(verb: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| VerbsError { verb, source: io::Error::last_os_error() })
}

/// Most verbs return the error number; some return -1 and set `errno`.
#[inline]
pub fn succeeded(verb: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(VerbsError { verb, source: io::Error::last_os_error() }),
        _ => Err(VerbsError { verb, source: io::Error::from_raw_os_error(status.abs()) }),
    }
}

fn stop_blocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    let result = fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK));
    result.map(drop).map_err(|errno| VerbsError { verb: "fcntl", source: errno.into() })
}

/// What keeps a parent's pinned pages its own across `fork`.
#[derive(PartialEq, Eq)]
pub enum ForkGuard {
    Kernel,
    /// libibverbs hides them from children.
    Library,
    /// It was too late to ask libibverbs, as another library had registered memory.
    Nothing,
}

pub fn prepare_for_fork() -> ForkGuard {
    // SAFETY: neither call has preconditions.
    unsafe {
        if ibv_is_fork_initialized() == IBV_FORK_UNNEEDED {
            ForkGuard::Kernel
        } else if ibv_fork_init() == 0 {
            ForkGuard::Library
        } else {
            ForkGuard::Nothing
        }
    }
}

pub fn describe_status(status: ibv_wc_status::Type) -> String {
    // SAFETY: the call returns a static string for any value.
    unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy().into_owned()
}

fn defect_of(transport: ibv_transport_type::Type) -> Option<&'static str> {
    match transport {
        ibv_transport_type::IBV_TRANSPORT_IB => None,
        ibv_transport_type::IBV_TRANSPORT_IWARP => {
            Some("it is in iWARP mode, and ferry connects only InfiniBand and RoCE queue pairs")
        }
        _ => Some("like EFA and usNIC, it has no reliable connected queue pairs"),
    }
}

/// An open device.
pub struct Context(NonNull<ibv_context>, Vec<ParentOnly>);

// SAFETY: libibverbs objects are not tied to a thread, and lock what they share.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

pub struct Device {
    pub name: String,
    pub sysfs: PathBuf,
    /// Why ferry cannot use a device of this kind.
    pub defect: Option<&'static str>,
    /// `None` unless it was wanted.
    pub context: Option<Result<Context>>,
}

/// Lists every device, and opens those whose names are wanted. A kernel with no RDMA support has none.
pub fn devices(is_wanted: impl Fn(&str) -> bool) -> Vec<Device> {
    let mut count = 0;
    // SAFETY: the list holds `count` valid devices until it is freed, and contexts outlive it by design.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let text = |chars: &[std::ffi::c_char]| CStr::from_ptr(chars.as_ptr()).to_string_lossy().into_owned();
        let devices = std::slice::from_raw_parts(list, count as usize).iter().map(|&device| Device {
            name: text(&(*device).name),
            sysfs: text(&(*device).ibdev_path).into(),
            defect: defect_of((*device).transport_type),
            context: is_wanted(&text(&(*device).name))
                .then(|| created("ibv_open_device", ibv_open_device(device)).map(|raw| Context::own(raw))),
        });
        let devices = devices.collect();
        ibv_free_device_list(list);
        devices
    }
}

/// Opens one device, among those that have been listed or else afresh.
pub fn take_context(listed: &mut [Device], name: &str) -> Result<Context> {
    let take = |devices: &mut [Device]| devices.iter_mut().find(|it| it.name == name)?.context.take();
    let vanished = VerbsError { verb: "ibv_get_device_list", source: io::ErrorKind::NotFound.into() };
    take(listed).or_else(|| take(&mut devices(|it| it == name))).unwrap_or(Err(vanished))
}

/// What an asynchronous event means for ferry.
pub enum Alarm {
    /// In its state, LID, GIDs or partitions.
    PortChanged(u8),
    QueuePair {
        number: u32,
        what: &'static str,
    },
    /// A queue pair that has stopped or failed has completed the last of its shared receives.
    Flushed(u32),
    Device(&'static str),
    Harmless,
}

impl Context {
    /// # Safety
    /// The context must be open, and nothing else may close it.
    unsafe fn own(raw: NonNull<ibv_context>) -> Self {
        // SAFETY: an open context has both descriptors. A child that kept them would keep its parent's memory pinned.
        let marks = unsafe {
            [raw.as_ref().cmd_fd, raw.as_ref().async_fd].map(|it| ParentOnly::new(BorrowedFd::borrow_raw(it)))
        };
        Self(raw, marks.into())
    }

    pub fn attributes(&self) -> Result<ibv_device_attr> {
        // SAFETY: the structure is plain data, and the call only fills it in.
        unsafe {
            let mut attributes = zeroed();
            succeeded("ibv_query_device", ibv_query_device(self.0.as_ptr(), &mut attributes))
                .map(|()| attributes)
        }
    }

    pub fn port(&self, port: u8) -> Result<ibv_port_attr> {
        // SAFETY: as in `attributes`. It starts zeroed, since an old library fills in only the front.
        unsafe {
            let mut attributes = zeroed();
            succeeded("ibv_query_port", ___ibv_query_port(self.0.as_ptr(), port, &mut attributes))
                .map(|()| attributes)
        }
    }

    /// The GID, and whether it is for RoCE v2. `None` for an empty entry.
    pub fn gid(&self, port: u8, index: u8) -> Option<([u8; 16], bool)> {
        const ROCE_V2: u32 = 2;
        unsafe extern "C" {
            /// What the header's `ibv_query_gid_ex` calls, which rdma-sys leaves out.
            fn _ibv_query_gid_ex(
                context: *mut ibv_context,
                port: u32,
                index: u32,
                entry: *mut c_void,
                flags: u32,
                entry_size: usize,
            ) -> c_int;
        }
        // SAFETY: the entry is plain data, which the call fills in, and every view of a GID is plain bytes.
        unsafe {
            let mut entry: ibv_gid_entry = zeroed();
            let (size, room) = (size_of_val(&entry), (&raw mut entry).cast());
            let status = _ibv_query_gid_ex(self.0.as_ptr(), port.into(), index.into(), room, 0, size);
            (status == 0 && entry.gid.raw[8..] != [0; 8])
                .then_some((entry.gid.raw, entry.gid_type == ROCE_V2))
        }
    }

    pub fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the call fills in one key.
        (unsafe { ibv_query_pkey(self.0.as_ptr(), port, index.into(), &mut key) } == 0)
            .then(|| u16::from_be(key))
    }

    /// The descriptor that becomes readable when there is an alarm, made non-blocking.
    pub fn alarms(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the context.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.0.as_ref().async_fd) };
        stop_blocking(descriptor).map(|()| descriptor)
    }

    pub fn next_alarm(&self) -> Option<Alarm> {
        /// `ibv_async_event`, with an integer where rdma-sys has an enum that a newer library would overflow.
        #[repr(C)]
        struct RawEvent {
            element: ibv_async_event_element_t,
            kind: u32,
        }
        use ibv_event_type::*;
        let mut event = RawEvent { element: ibv_async_event_element_t { qp: null_mut() }, kind: 0 };
        // SAFETY: the layouts match. The kind says which member of the union is set, and the object that it
        // names cannot be destroyed before the event is acknowledged.
        unsafe {
            if ibv_get_async_event(self.0.as_ptr(), (&raw mut event).cast()) != 0 {
                return None;
            }
            let is = |kind: ibv_event_type| event.kind == kind as u32;
            let queue_pair = |what| Alarm::QueuePair { number: (*event.element.qp).qp_num, what };
            let port = || Alarm::PortChanged(event.element.port_num as u8);
            let alarm = match () {
                () if is(IBV_EVENT_PORT_ERR) || is(IBV_EVENT_PORT_ACTIVE) => port(),
                () if is(IBV_EVENT_LID_CHANGE) || is(IBV_EVENT_GID_CHANGE) || is(IBV_EVENT_PKEY_CHANGE) => {
                    port()
                }
                () if is(IBV_EVENT_QP_FATAL) => queue_pair("a fatal error"),
                () if is(IBV_EVENT_QP_REQ_ERR) => queue_pair("an invalid request"),
                () if is(IBV_EVENT_QP_ACCESS_ERR) => queue_pair("an access violation"),
                () if is(IBV_EVENT_QP_LAST_WQE_REACHED) => Alarm::Flushed((*event.element.qp).qp_num),
                () if is(IBV_EVENT_CQ_ERR) => Alarm::Device("its completion queue overran"),
                () if is(IBV_EVENT_SRQ_ERR) => Alarm::Device("its shared receive queue failed"),
                () if is(IBV_EVENT_DEVICE_FATAL) => Alarm::Device("it had a fatal error"),
                () => Alarm::Harmless,
            };
            ibv_ack_async_event((&raw mut event).cast());
            Some(alarm)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.1.clear();
        // SAFETY: everything made from the context has been destroyed, as it kept the context alive.
        unsafe { ibv_close_device(self.0.as_ptr()) };
    }
}

/// Declares the owner of one verbs object.
macro_rules! owner {
    ($(#[$doc:meta])* $name:ident($raw:ty, $destroy:ident) { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        pub struct $name {
            raw: std::ptr::NonNull<$raw>,
            $($field: $type,)*
        }

        impl $name {
            #[inline]
            pub(super) fn as_ptr(&self) -> *mut $raw {
                self.raw.as_ptr()
            }
        }

        // SAFETY: libibverbs objects are not tied to a thread, and lock what they share.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the object is ours alone. Its children kept it alive, and its parents drop after this.
                let status = unsafe { $destroy(self.raw.as_ptr()) };
                if let Err(error) = $crate::transport::verbs::sys::succeeded(stringify!($destroy), status) {
                    log::debug!("{error}");
                }
            }
        }
    };
}
pub(super) use owner;

owner!(Domain(ibv_pd, ibv_dealloc_pd) { context: Context, pinned: AtomicUsize, pinned_peak: AtomicUsize });
owner!(Registration(ibv_mr, ibv_dereg_mr) { _pinned: PinnedBytes });
owner!(CompletionChannel(ibv_comp_channel, ibv_destroy_comp_channel) { _domain: Arc<Domain> });
owner!(CompletionQueue(ibv_cq, ibv_destroy_cq) { _parent_only: ParentOnly, channel: CompletionChannel, domain: Arc<Domain> });
owner!(ReceiveQueue(ibv_srq, ibv_destroy_srq) { _domain: Arc<Domain> });

/// Whether the device's writes to some memory may overtake each other on the bus. None overtakes a completion, and
/// no completion overtakes them; so relaxing is safe for memory that is read only after one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteOrder {
    Strict,
    Relaxed,
}

impl WriteOrder {
    /// For memory that is read only after a completion.
    pub fn for_buffers(settings: &Settings) -> Self {
        if settings.relaxed_ordering { Self::Relaxed } else { Self::Strict }
    }
}

impl Domain {
    pub fn new(context: Context) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created("ibv_alloc_pd", unsafe { ibv_alloc_pd(context.0.as_ptr()) })?;
        Ok(Arc::new(Self { raw, context, pinned: 0.into(), pinned_peak: 0.into() }))
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The bytes of all pages that are registered, for pools, rings and the user alike: now, and at the most.
    pub fn pinned(&self) -> (usize, usize) {
        (self.pinned.load(Relaxed), self.pinned_peak.load(Relaxed))
    }

    /// Registering alone lets nothing touch the memory: that takes a posted request, or a key given to a peer.
    pub fn register(
        self: &Arc<Self>,
        bytes: Range<usize>,
        access: Access,
        order: WriteOrder,
    ) -> Result<Registration> {
        let flags = match access {
            Access::ReadOnly => ibv_access_flags(0),
            Access::Local => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteWrite => {
                ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
            }
            Access::RemoteReadWrite => {
                ibv_access_flags::IBV_ACCESS_LOCAL_WRITE
                    | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
                    | ibv_access_flags::IBV_ACCESS_REMOTE_READ
            }
        };
        // Through this call, the flag is dropped where the kernel or the device does not know it.
        let is_relaxed = order == WriteOrder::Relaxed;
        let flags = flags.0 | if is_relaxed { ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 };
        // SAFETY: the kernel checks the range.
        let raw = unsafe {
            ibv_reg_mr_iova2(
                self.raw.as_ptr(),
                bytes.start as *mut c_void,
                bytes.len(),
                bytes.start as u64,
                flags,
            )
        };
        let raw = created("ibv_reg_mr", raw)?;
        let len = bytes.end.next_multiple_of(page_size()) - bytes.start / page_size() * page_size();
        self.pinned_peak.fetch_max(self.pinned.fetch_add(len, Relaxed) + len, Relaxed);
        Ok(Registration { raw, _pinned: PinnedBytes(Arc::clone(self), len) })
    }
}

/// A registration's share of its domain's count.
struct PinnedBytes(Arc<Domain>, usize);

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        self.0.pinned.fetch_sub(self.1, Relaxed);
    }
}

impl Registration {
    #[inline]
    pub fn local_key(&self) -> u32 {
        // SAFETY: the registration is alive, and its keys never change.
        unsafe { (*self.as_ptr()).lkey }
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: as in `local_key`.
        unsafe { self.raw.as_ref() }.rkey
    }
}

/// A finished work request. After a failure only `id`, `status` and `queue_pair` mean anything.
#[derive(Clone, Copy)]
pub struct WorkCompletion {
    pub id: u64,
    pub status: ibv_wc_status::Type,
    pub queue_pair: u32,
    pub len: usize,
    pub immediate: Option<u32>,
}

const POLL_BATCH: usize = 32;

impl CompletionChannel {
    fn new(domain: &Arc<Domain>) -> Result<Self> {
        // SAFETY: the context is open, and the channel keeps it so.
        let raw = created("ibv_create_comp_channel", unsafe {
            ibv_create_comp_channel(domain.context.0.as_ptr())
        })?;
        let channel = Self { raw, _domain: Arc::clone(domain) };
        stop_blocking(channel.descriptor())?;
        Ok(channel)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl CompletionQueue {
    pub fn new(domain: &Arc<Domain>, entries: usize) -> Result<Arc<Self>> {
        let (context, channel) = (domain.context.0.as_ptr(), CompletionChannel::new(domain)?);
        // SAFETY: the context is open, and the channel is its own and outlives the queue.
        let raw = unsafe { ibv_create_cq(context, entries as c_int, null_mut(), channel.as_ptr(), 0) };
        let (raw, _parent_only) = (created("ibv_create_cq", raw)?, ParentOnly::new(channel.descriptor()));
        Ok(Arc::new(Self { raw, _parent_only, channel, domain: Arc::clone(domain) }))
    }

    /// Has the next completion make [`Self::wakeups`] readable.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the queue is alive.
        succeeded("ibv_req_notify_cq", unsafe { ibv_req_notify_cq(self.as_ptr(), 0) })
    }

    pub fn wakeups(&self) -> BorrowedFd<'_> {
        self.channel.descriptor()
    }

    /// False if there was none.
    pub fn take_wakeup(&self) -> bool {
        // SAFETY: the channel is alive and does not block, and only this queue uses it. An event that was not
        // acknowledged would hang the queue's destruction.
        unsafe {
            let is_taken = ibv_get_cq_event(self.channel.as_ptr(), &mut null_mut(), &mut null_mut()) == 0;
            ibv_ack_cq_events(self.as_ptr(), is_taken.into());
            is_taken
        }
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }
}

/// Takes a queue's completions from the device many at a time, and hands them out one by one.
pub struct Batch {
    entries: Box<[MaybeUninit<ibv_wc>; POLL_BATCH]>,
    unread: Range<usize>,
    /// Whether the device had no more when these were taken.
    is_last: bool,
}

impl Default for Batch {
    fn default() -> Self {
        Self { entries: Box::new([const { MaybeUninit::uninit() }; _]), unread: 0..0, is_last: false }
    }
}

impl Batch {
    /// Has [`Self::next`] ask the device before it says that there is no more.
    pub fn look_again(&mut self) {
        self.is_last = false;
    }

    /// `None` once after each time that the queue has been found empty.
    #[inline(always)]
    pub fn next(&mut self, queue: &CompletionQueue) -> Result<Option<WorkCompletion>> {
        if self.unread.is_empty() && !std::mem::take(&mut self.is_last) {
            // SAFETY: there is room for that many entries.
            let count =
                unsafe { ibv_poll_cq(queue.as_ptr(), POLL_BATCH as c_int, self.entries.as_mut_ptr().cast()) };
            let failed =
                |_| VerbsError { verb: "ibv_poll_cq", source: io::Error::from_raw_os_error(libc::EIO) };
            self.unread = 0..usize::try_from(count).map_err(failed)?;
            self.is_last = (1..POLL_BATCH).contains(&self.unread.end);
        }
        let Some(entry) = self.unread.next().map(|index| self.entries[index].as_ptr()) else {
            return Ok(None);
        };
        // SAFETY: a provider fills in these three always, and the others only as the manual says.
        Ok(Some(unsafe {
            let (id, status, queue_pair) = ((*entry).wr_id, (*entry).status, (*entry).qp_num);
            let is_receive =
                status == ibv_wc_status::IBV_WC_SUCCESS && (*entry).opcode & ibv_wc_opcode::IBV_WC_RECV != 0;
            let has_immediate = is_receive && (*entry).wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            WorkCompletion {
                id,
                status,
                queue_pair,
                len: if is_receive { (*entry).byte_len as usize } else { 0 },
                immediate: has_immediate
                    .then(|| u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data)),
            }
        }))
    }
}

impl ReceiveQueue {
    pub fn new(domain: &Arc<Domain>, entries: usize) -> Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr: entries as u32, max_sge: 1, srq_limit: 0 };
        // SAFETY: the domain is alive, and the attributes outlive the call.
        let raw = unsafe {
            ibv_create_srq(domain.raw.as_ptr(), &mut ibv_srq_init_attr { srq_context: null_mut(), attr })
        };
        Ok(Arc::new(Self { raw: created("ibv_create_srq", raw)?, _domain: Arc::clone(domain) }))
    }

    /// Posts up to [`MAX_CHAIN`] buffers, each with its id.
    ///
    /// # Safety
    /// Each buffer is the device's, and must be neither used nor freed, until its completion has been polled
    /// or every queue pair has been destroyed.
    pub unsafe fn post(&self, buffers: impl Iterator<Item = (u64, ibv_sge)>) -> Result<()> {
        // SAFETY: both are plain data. The chain points only into these arrays, which outlive the call.
        unsafe {
            let (mut requests, mut entries): ([ibv_recv_wr; MAX_CHAIN], [ibv_sge; MAX_CHAIN]) = zeroed();
            let (mut first, mut refused) = (null_mut(), null_mut());
            for ((request, entry), (wr_id, buffer)) in requests.iter_mut().zip(&mut entries).zip(buffers) {
                *entry = buffer;
                *request = ibv_recv_wr { wr_id, next: first, sg_list: entry, num_sge: 1 };
                first = request;
            }
            succeeded("ibv_post_srq_recv", ibv_post_srq_recv(self.raw.as_ptr(), first, &mut refused))
        }
    }
}
