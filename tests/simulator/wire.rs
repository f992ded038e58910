//! A rank's ports on the made-up devices, under the real link layer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use ferry::card::PortAddress;
use ferry::memory::BufferPool;
use ferry::transport::PeerId;
use ferry::transport::link::chunk::BUFFER_LEN;
use ferry::transport::link::packet::{Kind, Name};
use ferry::transport::link::*;
use slab::Slab;

use crate::cables::Plug;
use crate::device::{Devices, RING_KEY, Source};
use crate::plan::Plan;

/// The two ends of a link, and how much of its stream has left.
pub struct Tap {
    pub ours: Name,
    pub theirs: Name,
    next_chunk: u16,
    pub bytes: usize,
}

impl Tap {
    pub fn new(ours: Name, theirs: Name) -> Self {
        Self { ours, theirs, next_chunk: ours.first_number() as u16, bytes: 0 }
    }

    fn note(&mut self, number: u16, len: usize, is_note: bool) {
        if number == self.next_chunk {
            (self.next_chunk, self.bytes) =
                (number.wrapping_add(1), self.bytes + if is_note { 0 } else { len });
        }
    }
}

pub struct MadeUpWire {
    rank: usize,
    devices: Rc<RefCell<Devices>>,
    plan: Plan,
    routes: Vec<(Plug, Plug)>,
    /// By peer.
    pub taps: BTreeMap<u32, Tap>,
    send_buffers: BufferPool<BUFFER_LEN>,
    /// Those that the link layer has.
    parcels: Vec<(Parcel, Vec<u8>)>,
    socket_packets: Slab<()>,
    scratch: Box<u8>,
}

impl MadeUpWire {
    pub fn new(rank: usize, devices: Rc<RefCell<Devices>>, plan: &Plan) -> Self {
        let (routes, taps, parcels, socket_packets, scratch) = Default::default();
        let send_buffers = BufferPool::new(plan.buffers, false).unwrap();
        Self {
            rank,
            devices,
            plan: plan.clone(),
            routes,
            taps,
            send_buffers,
            parcels,
            socket_packets,
            scratch,
        }
    }

    fn post_one(
        &mut self,
        &(number, peer): &(usize, PeerId),
        operation: Operation,
        source: Source,
        first: Option<[u8; 8]>,
    ) {
        if let Some(word) = first.filter(|_| operation.remote.is_none_or(|to| to.key & RING_KEY != 0)) {
            let header = chunk::Header::decode(u64::from_le_bytes(word));
            self.taps.entry(peer.0).and_modify(|tap| tap.note(header.number, header.len, header.is_note));
        }
        self.devices.borrow_mut().post(number, operation, source);
    }
}

impl Wire for MadeUpWire {
    /// The number of a queue pair, and whom it is for.
    type Channel = (usize, PeerId);
    type RingMemory = Rc<[AtomicU64]>;

    fn limits(&self) -> Limits {
        Limits { depth: self.plan.queue_depth, budget: self.plan.budget, max_inline: self.plan.max_inline }
    }

    fn rails(&self) -> Vec<PortAddress> {
        self.devices.borrow().cables.card(self.rank).rails
    }

    /// A stream that takes its first number from this soon wraps.
    fn random(&mut self) -> u64 {
        let rng = &mut self.devices.borrow_mut().rng;
        rng.u64(..) << 32 | u64::from(u32::MAX - rng.u32(..40))
    }

    fn add_route(&mut self, from: RailId, to: &PortAddress) -> Result<Prospect, String> {
        self.routes.push(((self.rank, from), (usize::from(to.lid >> 8), to.lid as u8)));
        Ok(Prospect { id: RouteId(self.routes.len() as u32 - 1), mtu: to.mtu, closeness: 0 })
    }

    fn send_packet(&mut self, way: Way, header: &[u8; packet::HEADER_LEN], body: Body<'_>) -> bool {
        let (bytes, devices) =
            ([header, body.bytes(&self.send_buffers)].concat(), &mut *self.devices.borrow_mut());
        if devices.rng.u8(..100) < self.plan.mishaps {
            // As the completion that makes room would.
            devices.motion += 1;
            return false;
        }
        match way {
            Way::Route { id, .. } => {
                devices.send_datagram(self.routes[id.0 as usize].0, self.routes[id.0 as usize].1, &bytes)
            }
            Way::Socket(peer) => {
                let other = devices.sockets.other_end((self.rank, self.taps[&peer.0].ours));
                other
                    .into_iter()
                    .for_each(|(rank, _)| devices.sockets.packets[rank].push_back(bytes.clone()));
                devices.motion += 1;
            }
        }
        let header = packet::Header::decode(header).expect("the link wrote a bad header");
        if let (Kind::Stream, true) = (header.kind, header.ends_chunk) {
            let len = usize::from(header.offset) + bytes.len() - packet::HEADER_LEN;
            let tap = self.taps.values_mut().find(|it| it.theirs == header.to);
            tap.into_iter().for_each(|tap| tap.note(header.number as u16, len, header.is_note));
            devices.tally.push(if let Way::Socket(_) = way {
                "chunk through a socket"
            } else {
                "chunk by datagram"
            });
        }
        true
    }

    fn open_channel(
        &mut self,
        peer: PeerId,
        route: RouteId,
    ) -> Result<(Self::Channel, ChannelAddress), Option<String>> {
        let devices = &mut *self.devices.borrow_mut();
        if devices.rng.u8(..100) < self.plan.mishaps {
            return Err(devices.rng.bool().then(|| "there are none left".into()));
        }
        let number = devices.create(self.routes[route.0 as usize].0, peer);
        let max_message = self.plan.max_message as u32;
        Ok((
            (number, peer),
            ChannelAddress { queue_pair: number as u32, max_message, ..ChannelAddress::default() },
        ))
    }

    fn connect(
        &mut self,
        channel: &Self::Channel,
        theirs: ChannelAddress,
        mtu: u32,
    ) -> Result<(), Option<String>> {
        let devices = &mut *self.devices.borrow_mut();
        (devices.rng.u8(..100) >= self.plan.mishaps)
            .then(|| devices.connect(channel.0, theirs.queue_pair as usize, mtu))
            .ok_or(None)
    }

    fn send_buffers(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        &mut self.send_buffers
    }

    fn post(&mut self, channel: &Self::Channel, chain: &[(Operation, Payload)]) -> Result<(), Box<str>> {
        assert!((1..=MAX_CHAIN).contains(&chain.len()));
        for &(operation, payload) in chain {
            let (buffers, scratch) = (&self.send_buffers, (&raw mut *self.scratch).expose_provenance());
            let (source, slot) = match payload {
                Payload::Empty => (Source::Copied(Vec::new()), None),
                Payload::Inline(slot, len) => (Source::Copied(buffers.bytes(slot)[..len].into()), Some(slot)),
                Payload::Buffer(slot, len) => {
                    (Source::Buffer(buffers.address(slot)..buffers.address(slot) + len), Some(slot))
                }
                Payload::Pinned(from, len) => (Source::Region(from, len), None),
                Payload::Scratch => (Source::Buffer(scratch..scratch + 1), None),
            };
            self.post_one(
                channel,
                operation,
                source,
                slot.and_then(|slot| self.send_buffers.bytes(slot).first_chunk().copied()),
            );
        }
        Ok(())
    }

    fn post_inline(
        &mut self,
        channel: &Self::Channel,
        operation: Operation,
        bytes: &[u8],
    ) -> Result<(), Box<str>> {
        self.devices.borrow_mut().tally.push("short send");
        self.post_one(channel, operation, Source::Copied(bytes.into()), bytes.first_chunk().copied());
        Ok(())
    }

    fn open_ring(&mut self, _: RailId, words: usize) -> Option<(Rc<[AtomicU64]>, Spot)> {
        let ring: Rc<[_]> = (0..words).map(|_| AtomicU64::new(0)).collect();
        let rings = &mut self.devices.borrow_mut().rings;
        rings.push(Rc::downgrade(&ring));
        Some((ring, Spot { address: 0, key: RING_KEY | (rings.len() - 1) as u32 }))
    }

    fn stop(&mut self, channel: &Self::Channel) {
        self.devices.borrow_mut().stop(channel.0);
    }

    fn close(&mut self, channel: Self::Channel, outstanding: usize) {
        self.devices.borrow_mut().close(channel.0, outstanding);
    }

    fn next_completion(&mut self) -> Option<Completion> {
        let devices = &mut *self.devices.borrow_mut();
        let (completion, bytes) = devices.poll(self.rank).or_else(|| {
            let bytes = devices.sockets.packets[self.rank].pop_front()?;
            devices.motion += 1;
            Some((
                Completion::Packet(Parcel::Socket(self.socket_packets.insert(()) as u32), bytes.len()),
                bytes,
            ))
        })?;
        if let Completion::Received(_, parcel, _) | Completion::Packet(parcel, _) = completion {
            self.parcels.push((parcel, bytes));
        }
        Some(completion)
    }

    fn look_again(&mut self) {}

    fn arm(&mut self) {
        self.devices.borrow_mut().arm(self.rank);
    }

    fn received(&self, parcel: Parcel) -> &[u8] {
        &self.parcels.iter().find(|(it, _)| *it == parcel).expect("a buffer was read after it was recycled").1
    }

    fn recycle(&mut self, parcel: Parcel) {
        self.parcels.swap_remove(
            self.parcels.iter().position(|(it, _)| *it == parcel).expect("a buffer was recycled twice"),
        );
        if let Parcel::Socket(number) = parcel {
            self.socket_packets.remove(number as usize);
        }
        self.devices.borrow_mut().recycle(self.rank, parcel);
    }
}
