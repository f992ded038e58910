//! How large a port's queues and pools are: what the settings ask for, cut down to what the device allows.

use rdma_sys::ibv_device_attr;

use crate::config::Settings;
use crate::transport::link::chunk::BUFFER_LEN;

const SEND_QUEUE_DEPTH: usize = 64;
const DATAGRAM_RECEIVES: usize = 256;
/// With fewer, the pings that measure a path would not all get through.
const FEWEST_DATAGRAMS: usize = 5;
/// The largest, and the 40 bytes before it, in whole cache lines.
pub const DATAGRAM_LEN: usize = 4096 + 64;
/// Its driver loses the shared buffer that a stopped queue pair was filling, and before rdma-core 64 can crash there.
const BROADCOM: u32 = 0x14e4;
const SEND_BUDGET: usize = 4096;
/// The locked memory that the pools leave for the completion queue and for peers, or half of a smaller limit.
const QUEUE_ROOM: usize = 2 << 20;
/// More than any card pins for one queue pair, even in pages of 64 KiB.
const QUEUE_PAIR_BYTES: usize = 256 << 10;

/// With this much for each port, nothing is made smaller.
pub fn locked_memory_wanted(settings: &Settings) -> usize {
    pool_bytes(settings) + QUEUE_ROOM
}

/// Of one port.
pub fn pool_bytes(settings: &Settings) -> usize {
    let datagrams = (DATAGRAM_RECEIVES + SEND_QUEUE_DEPTH) * DATAGRAM_LEN;
    (settings.send_buffers + settings.receive_buffers) * BUFFER_LEN + datagrams
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub send_buffers: usize,
    /// Of each send queue.
    pub depth: usize,
    /// The requests that all send queues may hold together.
    pub budget: usize,
    /// Of each receive queue.
    pub receive_depth: usize,
    /// The most peers that have a receive queue each, or `None` if all share one.
    pub peer_queues: Option<usize>,
    pub datagram_receives: usize,
    pub datagram_sends: usize,
}

impl Sizes {
    pub fn new(device: &ibv_device_attr, settings: &Settings) -> Self {
        let depth = SEND_QUEUE_DEPTH.min(device.max_qp_wr as usize);
        let datagram_receives =
            DATAGRAM_RECEIVES.min(device.max_qp_wr as usize).min(device.max_cqe as usize / 8);
        let entries = (device.max_cqe as usize).saturating_sub(2 * (datagram_receives + depth));
        let can_share = device.max_srq > 0 && device.vendor_id != BROADCOM;
        let (receive_depth, peer_queues) = if settings.shared_receives && can_share {
            (settings.receive_buffers.min(device.max_srq_wr as usize).min(entries / 2), None)
        } else {
            let depth = settings.peer_buffers.min(device.max_qp_wr as usize).max(1);
            // Every buffer needs a place in the completion queue, and a slot of 16 bits.
            let buffers = (entries / 2).min(usize::from(u16::MAX) - settings.send_buffers);
            (depth, Some(settings.peer_queues.min(settings.queue_pairs.max(1)).min(buffers / depth)))
        };
        let (send_buffers, datagram_sends) = (settings.send_buffers, depth);
        let sizes = Self {
            send_buffers,
            depth,
            budget: 0,
            receive_depth,
            peer_queues,
            datagram_receives,
            datagram_sends,
        };
        Self { budget: SEND_BUDGET.min(entries - sizes.receive_buffers()), ..sizes }
    }

    pub fn receive_buffers(&self) -> usize {
        self.receive_depth * self.peer_queues.unwrap_or(1)
    }

    /// A datagram queue pair that is restarted may still have the completions of all that it had before.
    pub fn completions(&self) -> usize {
        self.receive_buffers() + self.budget + 2 * (self.datagram_receives + self.datagram_sends)
    }

    /// The most that one more peer pins.
    pub fn peer_bytes(&self) -> usize {
        QUEUE_PAIR_BYTES + self.peer_queues.map_or(0, |_| self.receive_depth * BUFFER_LEN)
    }

    /// Cut down to leave room for peers under a limit on locked memory.
    pub fn within(self, limit: usize) -> Self {
        let pools = (self.send_buffers + self.peer_queues.map_or(self.receive_depth, |_| 0)) * BUFFER_LEN
            + (self.datagram_receives + self.datagram_sends) * DATAGRAM_LEN;
        let smaller = self.halved().filter(|_| pools > limit - QUEUE_ROOM.min(limit / 2));
        smaller.map_or(self, |sizes| sizes.within(limit))
    }

    /// `None` if the pools can be no smaller.
    pub fn halved(self) -> Option<Self> {
        let halve = |count: usize| count.div_ceil(2).max(FEWEST_DATAGRAMS).min(count);
        let smaller = Self {
            send_buffers: self.send_buffers.div_ceil(2),
            depth: self.depth,
            budget: (self.budget / 2).max(self.depth).min(self.budget),
            receive_depth: self.receive_depth.div_ceil(2),
            peer_queues: self.peer_queues.map(|most| most.div_ceil(2)),
            datagram_receives: halve(self.datagram_receives),
            datagram_sends: halve(self.datagram_sends),
        };
        (smaller != self).then_some(smaller)
    }
}
