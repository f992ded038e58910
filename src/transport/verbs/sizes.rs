//! How large a port's queues and pools are: what the settings ask for, cut down to what the device allows.

use rdma_sys::ibv_device_attr;

use crate::config::Settings;

const SEND_QUEUE_DEPTH: usize = 64;
const SEND_BUDGET: usize = 4096;

#[derive(Clone, Copy)]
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
}

impl Sizes {
    pub fn new(device: &ibv_device_attr, settings: &Settings) -> Self {
        let entries = device.max_cqe as usize;
        let (receive_depth, peer_queues) = if settings.shared_receives && device.max_srq > 0 {
            (settings.receive_buffers.min(device.max_srq_wr as usize).min(entries / 2), None)
        } else {
            let depth = settings.peer_buffers.min(device.max_qp_wr as usize).max(1);
            // Every buffer needs a place in the completion queue, and a slot of 16 bits.
            let buffers = (entries / 2).min(usize::from(u16::MAX) - settings.send_buffers);
            (depth, Some(settings.peer_queues.min(buffers / depth)))
        };
        let depth = SEND_QUEUE_DEPTH.min(device.max_qp_wr as usize);
        let sizes =
            Self { send_buffers: settings.send_buffers, depth, budget: 0, receive_depth, peer_queues };
        Self { budget: SEND_BUDGET.min(entries - sizes.receive_buffers()), ..sizes }
    }

    pub fn receive_buffers(&self) -> usize {
        self.receive_depth * self.peer_queues.unwrap_or(1)
    }

    /// `None` if the pools can be no smaller.
    pub fn halved(self) -> Option<Self> {
        (self.send_buffers + self.receive_buffers() > 2).then(|| Self {
            send_buffers: self.send_buffers.div_ceil(2),
            depth: self.depth,
            budget: (self.budget / 2).max(self.depth).min(self.budget),
            receive_depth: self.receive_depth.div_ceil(2),
            peer_queues: self.peer_queues.map(|most| most.div_ceil(2)),
        })
    }
}
