//! What real links run over: the RDMA ports, and sockets when those fail.

use super::link::chunk::BUFFER_LEN;
use super::link::*;
use super::tcp::tunnels::Tunnels;
use super::traits::PeerId;
use super::verbs::{Channel, Rails, RingMemory};
use crate::card::PortAddress;
use crate::memory::BufferPool;

pub struct Wires {
    pub rails: Rails,
    pub tunnels: Tunnels,
}

impl Wire for Wires {
    type Channel = Channel;
    type RingMemory = RingMemory;

    fn limits(&self) -> Limits {
        self.rails.limits()
    }

    fn rails(&self) -> Vec<PortAddress> {
        self.rails.addresses()
    }

    fn random(&mut self) -> u64 {
        getrandom::u64().expect("the card's secret came from the same source")
    }

    fn add_route(&mut self, from: RailId, to: &PortAddress) -> Result<Prospect, String> {
        self.rails.add_route(from, to)
    }

    fn renew_route(&mut self, route: RouteId) {
        self.rails.renew_route(route);
    }

    #[inline]
    fn send_packet(&mut self, way: Way, header: &[u8; packet::HEADER_LEN], body: Body<'_>) -> bool {
        match way {
            Way::Route { id, queue_pair } => self.rails.send_datagram(id, queue_pair, header, body),
            Way::Socket(peer) => {
                self.tunnels.send(peer, header, body.bytes(self.rails.rail(0).pools.buffers()))
            }
        }
    }

    fn open_channel(
        &mut self,
        peer: PeerId,
        route: RouteId,
    ) -> Result<(Channel, ChannelAddress), Option<String>> {
        self.rails.open_channel(peer, route)
    }

    fn connect(&mut self, channel: &Channel, theirs: ChannelAddress, mtu: u32) -> Result<(), Option<String>> {
        self.rails.rail_of(channel).connect(channel, theirs, mtu)
    }

    #[inline]
    fn send_buffers(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        self.rails.rail_mut(0).pools.buffers_mut()
    }

    fn post(&mut self, channel: &Channel, chain: &[(Operation, Payload)]) -> Result<(), Box<str>> {
        self.rails.rail_of(channel).post(channel, chain)
    }

    #[inline(always)]
    fn post_inline(&mut self, channel: &Channel, operation: Operation, bytes: &[u8]) -> Result<(), Box<str>> {
        channel.post_inline(operation, bytes)
    }

    fn open_ring(&mut self, rail: RailId, words: usize) -> Option<(RingMemory, Spot)> {
        self.rails.rail_mut(rail).open_ring(words)
    }

    fn stop(&mut self, channel: &Channel) {
        channel.stop();
    }

    fn close(&mut self, channel: Channel, outstanding: usize) {
        self.rails.rail_of(&channel).close(channel, outstanding);
    }

    #[inline]
    fn next_completion(&mut self) -> Option<Completion> {
        let packet =
            self.tunnels.next_packet().map(|(number, len)| Completion::Packet(Parcel::Socket(number), len));
        packet.or_else(|| self.rails.next_completion())
    }

    fn look_again(&mut self) {
        self.rails.look_again();
    }

    fn arm(&mut self) {
        self.rails.look_again();
        self.rails.all().iter_mut().for_each(|rail| rail.arm());
    }

    #[inline(always)]
    fn received(&self, parcel: Parcel) -> &[u8] {
        match parcel {
            Parcel::Chunk(rail, slot) => self.rails.rail(rail).pools.buffers().bytes(slot),
            Parcel::Datagram(rail, slot) => self.rails.rail(rail).datagrams.received(slot),
            Parcel::Socket(number) => self.tunnels.packet(number),
        }
    }

    #[inline]
    fn recycle(&mut self, parcel: Parcel) {
        match parcel {
            Parcel::Chunk(rail, slot) => self.rails.rail_mut(rail).recycle(slot),
            Parcel::Datagram(rail, slot) => self.rails.rail_mut(rail).datagrams.recycle(slot),
            Parcel::Socket(number) => self.tunnels.recycle(number),
        }
    }
}
