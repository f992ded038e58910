//! A queue pair, reliable or for datagrams: its states, and posting to it. And the address handles that datagrams need.

use std::ffi::c_int;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;
use std::sync::Arc;

use nix::errno::Errno;
use rdma_sys::*;

use super::address::Path;
use super::sys::{CompletionQueue, Domain, ReceiveQueue, Result, created, owner, succeeded};
use crate::config::Settings;
use crate::transport::link::{ChannelAddress, MAX_CHAIN, Operation, Spot};

/// The retry count that means "for ever". A receiver that computes for an hour is not dead.
const ALWAYS_RETRY: u8 = 7;
/// A datagram with any other is dropped by the device. Only the kernel may set the top bit.
const QKEY: u32 = u32::from_be_bytes(*b"fery");

owner!(QueuePair(ibv_qp, ibv_destroy_qp) {
    _completions: Arc<CompletionQueue>,
    _receives: Receives
});

owner!(AddressHandle(ibv_ah, ibv_destroy_ah) { _domain: Arc<Domain> });

fn address_vector(path: &Path) -> ibv_ah_attr {
    // SAFETY: the structure is plain data.
    let mut it: ibv_ah_attr = unsafe { zeroed() };
    (it.dlid, it.sl, it.port_num) = (path.lid, path.service_level, path.port);
    if let Some((sgid_index, raw)) = path.global {
        let (dgid, traffic_class) = (ibv_gid { raw }, path.traffic_class);
        it.is_global = 1;
        it.grh = ibv_global_route { dgid, flow_label: 0, sgid_index, hop_limit: 64, traffic_class };
    }
    it
}

impl AddressHandle {
    /// On RoCE the kernel waits for ARP here, for up to a second.
    pub fn new(domain: &Arc<Domain>, path: &Path) -> Result<Self> {
        // SAFETY: the domain is alive and the handle keeps it so, and the attributes outlive the call.
        let raw = unsafe { ibv_create_ah(domain.as_ptr(), &mut address_vector(path)) };
        Ok(Self { raw: created("ibv_create_ah", raw)?, _domain: Arc::clone(domain) })
    }
}

#[derive(Clone, Copy)]
pub enum Service {
    Reliable,
    Datagram,
}

/// Where a queue pair finds its receive buffers.
#[derive(Clone)]
pub enum Receives {
    Shared(Arc<ReceiveQueue>),
    /// In a queue of its own, this deep.
    Own(usize),
}

/// One request for the send queue.
#[derive(Clone, Copy)]
pub struct Request {
    pub operation: Operation,
    pub entry: ibv_sge,
    pub is_inline: bool,
}

impl Request {
    /// Builds the request in `room`, ahead of `next`, and returns where it is.
    #[inline(always)]
    fn build(
        self,
        room: &mut MaybeUninit<(ibv_send_wr, ibv_sge)>,
        next: *mut ibv_send_wr,
    ) -> *mut ibv_send_wr {
        let Operation { id, remote, is_read, immediate, is_signalled } = self.operation;
        // SAFETY: the structure is plain data.
        let (request, entry) = room.write((unsafe { zeroed() }, self.entry));
        (request.wr_id, request.next, request.sg_list) = (id.into(), next, entry);
        // Some devices read a length of 0 as 2 GiB.
        request.num_sge = (self.entry.length > 0).into();
        request.opcode = match (remote, immediate) {
            (None, None) => ibv_wr_opcode::IBV_WR_SEND,
            (None, Some(_)) => ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
            (Some(_), None) if is_read => ibv_wr_opcode::IBV_WR_RDMA_READ,
            (Some(_), None) => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            (Some(_), Some(_)) => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
        };
        request.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
        if let Some(Spot { address, key }) = remote {
            request.wr.rdma = rdma_t { remote_addr: address, rkey: key };
        }
        request.send_flags = if self.is_inline { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 }
            | if is_signalled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
        request
    }
}

impl QueuePair {
    pub fn new(
        service: Service,
        completions: &Arc<CompletionQueue>,
        receives: &Receives,
        depth: usize,
        inline: usize,
    ) -> Result<Self> {
        Self::create(service, completions, receives, depth, inline).map(|(queue_pair, _)| queue_pair)
    }

    /// No call says how much may be inline, so this asks for less and less until the device agrees. Drivers refuse
    /// with various errors, so it must come before the pools, while none can mean that memory is short.
    pub fn max_inline(service: Service, domain: &Arc<Domain>, depth: usize, most: usize) -> Result<usize> {
        let completions = CompletionQueue::new(domain, depth + 1)?;
        let mut asked = most;
        loop {
            match Self::create(service, &completions, &Receives::Own(1), depth, asked) {
                Ok((_, granted)) => return Ok(granted.min(asked)),
                Err(_) if asked > 0 => asked = asked.saturating_sub(32),
                Err(error) => return Err(error),
            }
        }
    }

    /// Also returns how much may be inline.
    fn create(
        service: Service,
        completions: &Arc<CompletionQueue>,
        receives: &Receives,
        depth: usize,
        inline: usize,
    ) -> Result<(Self, usize)> {
        let (srq, max_recv_wr, max_recv_sge) = match receives {
            Receives::Shared(queue) => (queue.as_ptr(), 0, 0),
            Receives::Own(depth) => (null_mut(), *depth as u32, 1),
        };
        let mut wanted = ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            srq,
            cap: ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr,
                max_send_sge: 1,
                max_recv_sge,
                max_inline_data: inline as u32,
            },
            qp_type: match service {
                Service::Reliable => ibv_qp_type::IBV_QPT_RC,
                Service::Datagram => ibv_qp_type::IBV_QPT_UD,
            },
            sq_sig_all: 0,
        };
        // bnxt_re refuses without setting it, and an old ENOMEM would pass for a shortage.
        Errno::EINVAL.set();
        // SAFETY: the queues are alive, and the new object keeps them so.
        let raw =
            created("ibv_create_qp", unsafe { ibv_create_qp(completions.domain().as_ptr(), &mut wanted) })?;
        let queue_pair = Self { raw, _completions: Arc::clone(completions), _receives: receives.clone() };
        Ok((queue_pair, wanted.cap.max_inline_data as usize))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    fn enter(
        &self,
        verb: &'static str,
        state: u32,
        mask: ibv_qp_attr_mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<()> {
        // SAFETY: the structure is plain data.
        let mut attributes: ibv_qp_attr = unsafe { zeroed() };
        attributes.qp_state = state;
        set(&mut attributes);
        let mask = (mask | ibv_qp_attr_mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is alive, and the attributes outlive the call.
        succeeded(verb, unsafe { ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask) })
    }

    /// Takes a new queue pair all the way to ready-to-send. Each key says what a peer may do with it.
    pub fn connect(
        &self,
        path: &Path,
        [ours, theirs]: [ChannelAddress; 2],
        settings: &Settings,
    ) -> Result<()> {
        use ibv_qp_attr_mask as Mask;
        let read_depth = ours.read_depth.min(theirs.read_depth).max(1);
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.enter("ibv_modify_qp to INIT", ibv_qp_state::IBV_QPS_INIT, mask, |it| {
            (it.pkey_index, it.port_num) = (path.pkey_index, path.port);
            it.qp_access_flags =
                (ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ).0;
        })?;

        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mask = mask | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter("ibv_modify_qp to RTR", ibv_qp_state::IBV_QPS_RTR, mask, |it| {
            (it.path_mtu, it.ah_attr) = ((path.mtu / 128).ilog2(), address_vector(path));
            (it.dest_qp_num, it.rq_psn) = (theirs.queue_pair & 0xff_ffff, theirs.psn & 0xff_ffff);
            (it.max_dest_rd_atomic, it.min_rnr_timer) = (read_depth, settings.rnr_timer);
        })?;

        let mask =
            Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.enter(
            "ibv_modify_qp to RTS",
            ibv_qp_state::IBV_QPS_RTS,
            mask | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            |it| {
                (it.sq_psn, it.timeout, it.retry_cnt) =
                    (ours.psn, settings.ack_timeout, settings.retry_count);
                (it.rnr_retry, it.max_rd_atomic) = (ALWAYS_RETRY, read_depth);
            },
        )
    }

    /// It keeps its number, and forgets all that was posted. On irdma it cannot be started afterwards, even if it is new.
    pub fn reset(&self) -> Result<()> {
        self.enter("ibv_modify_qp to RESET", ibv_qp_state::IBV_QPS_RESET, ibv_qp_attr_mask(0), |_| {})
    }

    /// Takes a datagram queue pair that is new, or reset, to ready-to-send.
    pub fn start(&self, port: u8, pkey_index: u16) -> Result<()> {
        use {ibv_qp_attr_mask as Mask, ibv_qp_state::*};
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        self.enter("ibv_modify_qp to INIT", IBV_QPS_INIT, mask, |it| {
            (it.pkey_index, it.port_num, it.qkey) = (pkey_index, port, QKEY);
        })?;
        self.enter("ibv_modify_qp to RTR", IBV_QPS_RTR, Mask(0), |_| {})?;
        self.enter("ibv_modify_qp to RTS", IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |_| {})
    }

    /// # Safety
    /// Inline bytes must be readable during the call. The handle must live until the request is known to be done, or
    /// the queue pair is reset or destroyed.
    #[inline]
    pub unsafe fn post_datagram(
        &self,
        request: Request,
        id: u64,
        handle: &AddressHandle,
        queue_pair: u32,
    ) -> Result<()> {
        let mut room = MaybeUninit::uninit();
        let request = request.build(&mut room, null_mut());
        // SAFETY: the request lies in `room`, which outlives the call. The caller answers for the rest.
        unsafe {
            (*request).wr_id = id;
            (*request).wr.ud =
                ud_t { ah: handle.as_ptr(), remote_qpn: queue_pair & 0xff_ffff, remote_qkey: QKEY };
            succeeded("ibv_post_send", ibv_post_send(self.as_ptr(), request, &mut null_mut()))
        }
    }

    /// Stops all traffic, and has every outstanding request complete with an error.
    pub fn stop(&self) -> Result<()> {
        self.enter("ibv_modify_qp to ERR", ibv_qp_state::IBV_QPS_ERR, ibv_qp_attr_mask(0), |_| {})
    }

    /// Posts a buffer to the queue pair's own receive queue.
    ///
    /// # Safety
    /// The buffer is the device's until its completion has been polled, or the queue pair reset or destroyed.
    pub unsafe fn post_receive(&self, id: u64, mut entry: ibv_sge) -> Result<()> {
        let mut request = ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the request outlives the call, and the caller answers for the buffer.
        succeeded("ibv_post_recv", unsafe { ibv_post_recv(self.as_ptr(), &mut request, &mut null_mut()) })
    }

    /// Posts one to [`MAX_CHAIN`] requests with one call. The device checks those that are not inline against
    /// their keys, and only reads their bytes.
    ///
    /// # Safety
    /// Inline bytes must be readable during the call.
    #[inline]
    pub unsafe fn post(&self, chain: impl DoubleEndedIterator<Item = Request>) -> Result<()> {
        let mut rooms = [const { MaybeUninit::uninit() }; MAX_CHAIN];
        let first =
            chain.rev().zip(&mut rooms).fold(null_mut(), |next, (request, room)| request.build(room, next));
        // SAFETY: the chain points only into `rooms`, which outlives the call. The caller answers for the data.
        succeeded("ibv_post_send", unsafe { ibv_post_send(self.as_ptr(), first, &mut null_mut()) })
    }

    #[inline(always)]
    pub fn post_inline(&self, operation: Operation, bytes: &[u8]) -> Result<()> {
        let entry =
            ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey: 0 };
        let mut room = MaybeUninit::uninit();
        let request = Request { operation, entry, is_inline: true }.build(&mut room, null_mut());
        // SAFETY: the request and its bytes outlive the call, which copies them.
        succeeded("ibv_post_send", unsafe { ibv_post_send(self.as_ptr(), request, &mut null_mut()) })
    }
}
