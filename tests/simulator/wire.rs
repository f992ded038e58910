//! A rank's port on the made-up devices, under the real link layer.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use ferry::memory::{BufferPool, Slot};
use ferry::transport::Remote;
use ferry::transport::link::chunk::BUFFER_LEN;
use ferry::transport::link::{Completion, Limits, MAX_CHAIN, Operation, Payload, Wire};

use crate::device::{Devices, RING_KEY, Source};
use crate::plan::Plan;

pub struct MadeUpWire {
    rank: usize,
    devices: Rc<RefCell<Devices>>,
    limits: Limits,
    send_buffers: BufferPool<BUFFER_LEN>,
    /// Empty unless the link layer has the buffer.
    receive_buffers: Vec<Vec<u8>>,
}

impl MadeUpWire {
    pub fn new(rank: usize, devices: Rc<RefCell<Devices>>, plan: &Plan) -> Self {
        Self {
            rank,
            devices,
            limits: Limits { depth: plan.queue_depth, budget: plan.budget, max_inline: plan.max_inline },
            send_buffers: BufferPool::new(plan.buffers, false).unwrap(),
            receive_buffers: vec![Vec::new(); plan.receive_buffers],
        }
    }
}

impl Wire for MadeUpWire {
    /// The index of an end.
    type Channel = usize;
    type RingMemory = Rc<[AtomicU64]>;

    fn limits(&self) -> Limits {
        self.limits
    }

    fn send_buffers(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        &mut self.send_buffers
    }

    fn post(&mut self, &channel: &usize, chain: &[(Operation, Payload)]) -> Result<(), Box<str>> {
        assert!((1..=MAX_CHAIN).contains(&chain.len()));
        for &(operation, payload) in chain {
            let source = match payload {
                Payload::Empty => Source::Copied(Vec::new()),
                Payload::Inline(slot, len) => Source::Copied(self.send_buffers.bytes(slot)[..len].into()),
                Payload::Buffer(slot, len) => {
                    Source::Buffer(self.send_buffers.address(slot)..self.send_buffers.address(slot) + len)
                }
                Payload::Pinned(from, len) => Source::Region(from, len),
            };
            self.devices.borrow_mut().post(channel, operation, source);
        }
        Ok(())
    }

    fn post_inline(&mut self, &channel: &usize, operation: Operation, bytes: &[u8]) -> Result<(), Box<str>> {
        let mut devices = self.devices.borrow_mut();
        devices.tally.push("short send");
        devices.post(channel, operation, Source::Copied(bytes.into()));
        Ok(())
    }

    fn next_completion(&mut self) -> Option<Completion> {
        let (completion, bytes) = self.devices.borrow_mut().poll(self.rank)?;
        if let Completion::Received(_, slot, _) = completion {
            self.receive_buffers[usize::from(slot.0)] = bytes;
        }
        Some(completion)
    }

    fn arm(&mut self) {
        self.devices.borrow_mut().arm(self.rank);
    }

    fn received(&self, slot: Slot) -> &[u8] {
        &self.receive_buffers[usize::from(slot.0)]
    }

    fn recycle(&mut self, slot: Slot) {
        self.receive_buffers[usize::from(slot.0)].clear();
        self.devices.borrow_mut().recycle(self.rank, slot);
    }

    fn open_ring(&mut self, words: usize) -> Option<(Rc<[AtomicU64]>, Remote)> {
        let ring: Rc<[_]> = (0..words).map(|_| AtomicU64::new(0)).collect();
        let rings = &mut self.devices.borrow_mut().rings;
        rings.push(Rc::downgrade(&ring));
        Some((ring, Remote { address: 0, key: RING_KEY | (rings.len() - 1) as u32 }))
    }

    fn close(&mut self, channel: usize, outstanding: usize) {
        self.devices.borrow_mut().close(channel, outstanding);
    }
}
