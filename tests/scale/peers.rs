//! A wire with any number of scripted peers behind it, 128 to a node. Each echoes every message at once.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

use ferry::card::{Card, PortAddress, Secret};
use ferry::memory::BufferPool;
use ferry::transport::PeerId;
use ferry::transport::link::chunk::BUFFER_LEN;
use ferry::transport::link::packet::{Header, Kind, Name};
use ferry::transport::link::*;
use slab::Slab;

const RANKS_ON_A_NODE: u32 = 128;

pub fn card(rank: u32) -> Card {
    let node = rank / RANKS_ON_A_NODE;
    Card {
        secret: Secret(u128::from(rank).to_le_bytes()),
        host: node.into(),
        port: 1,
        addresses: vec![std::net::IpAddr::from(node.to_be_bytes()).into()],
        rails: vec![PortAddress { queue_pair: rank, lid: node as u16, mtu: 4096, ..PortAddress::default() }],
        ..Card::default()
    }
}

pub struct ScriptedPeers {
    /// By rank: the real rank's name for the link, and how many messages the peer has echoed.
    peers: Vec<(Name, u32)>,
    pub dead: Option<u32>,
    pub routes: u32,
    pub packets: u64,
    tokens: u64,
    send_buffers: BufferPool<BUFFER_LEN>,
    answers: Slab<Vec<u8>>,
    arrived: VecDeque<u32>,
    spares: Vec<Vec<u8>>,
}

impl ScriptedPeers {
    pub fn new(count: u32) -> Self {
        let (dead, routes, packets, tokens, answers, arrived, spares) = Default::default();
        let (peers, send_buffers) =
            (vec![Default::default(); count as usize + 1], BufferPool::new(128, false).unwrap());
        Self { peers, dead, routes, packets, tokens, send_buffers, answers, arrived, spares }
    }
}

impl Wire for ScriptedPeers {
    type Channel = ();
    type RingMemory = Vec<AtomicU64>;

    fn limits(&self) -> Limits {
        Limits { depth: 64, budget: 4096, max_inline: 256 }
    }

    fn rails(&self) -> Vec<PortAddress> {
        card(0).rails
    }

    /// Its streams, and the peers', start at the same number.
    fn random(&mut self) -> u64 {
        self.tokens += 1;
        self.tokens << 32
    }

    fn add_route(&mut self, _: RailId, to: &PortAddress) -> Result<Prospect, String> {
        self.routes += 1;
        Ok(Prospect { id: RouteId(self.routes), mtu: to.mtu, closeness: 0 })
    }

    fn send_packet(&mut self, way: Way, header: &[u8; packet::HEADER_LEN], body: Body<'_>) -> bool {
        let (Way::Route { queue_pair: rank, .. }, Some(header)) = (way, Header::decode(header)) else {
            unreachable!()
        };
        let ((name, echoed), mut body) = (&mut self.peers[rank as usize], body.bytes(&self.send_buffers));
        let welcome;
        self.packets += 1;
        let answer = match header.kind {
            _ if self.dead == Some(rank) => return true,
            Kind::Hello => {
                type Hello = ((u16, Secret, Option<u64>), ferry::transport::Caller, Greeting);
                *name = postcard::from_bytes::<Hello>(body).unwrap().2.name;
                let ours = Greeting {
                    name: Name { token: 0, index: rank },
                    card: card(rank),
                    credits: 32,
                    ..Greeting::default()
                };
                welcome = postcard::to_stdvec(&ours).unwrap();
                body = &welcome;
                Header { kind: Kind::Welcome, ..Header::default() }
            }
            Kind::Ping => Header { kind: Kind::Pong, asks: false, ..header },
            Kind::Stream if header.asks || !body.is_empty() => {
                *echoed += u32::from(!body.is_empty() && header.number == *echoed);
                Header { consumed: *echoed, arrived: (0, 0), asks: false, ..header }
            }
            _ => return true,
        };
        let mut bytes = self.spares.pop().unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(&Header { to: *name, rails_up: 1, ..answer }.encode());
        bytes.extend_from_slice(body);
        self.arrived.push_back(self.answers.insert(bytes) as u32);
        true
    }

    fn open_channel(&mut self, _: PeerId, _: RouteId) -> Result<((), ChannelAddress), Option<String>> {
        unreachable!("there are datagrams alone")
    }

    fn connect(&mut self, (): &(), _: ChannelAddress, _: u32) -> Result<(), Option<String>> {
        unreachable!("there is no channel")
    }

    fn send_buffers(&mut self) -> &mut BufferPool<BUFFER_LEN> {
        &mut self.send_buffers
    }

    fn post(&mut self, (): &(), _: &[(Operation, Payload)]) -> Result<(), Box<str>> {
        unreachable!("there is no channel")
    }

    fn post_inline(&mut self, (): &(), _: Operation, _: &[u8]) -> Result<(), Box<str>> {
        unreachable!("there is no channel")
    }

    fn open_ring(&mut self, _: RailId, _: usize) -> Option<(Self::RingMemory, Spot)> {
        None
    }

    fn stop(&mut self, (): &()) {}

    fn close(&mut self, (): (), _: usize) {}

    fn next_completion(&mut self) -> Option<Completion> {
        let number = self.arrived.pop_front()?;
        let slot = ferry::memory::Slot(number.try_into().expect("few packets wait"));
        Some(Completion::Packet(Parcel::Datagram(0, slot), self.answers[number as usize].len()))
    }

    fn look_again(&mut self) {}

    fn arm(&mut self) {}

    fn received(&self, parcel: Parcel) -> &[u8] {
        let Parcel::Datagram(_, slot) = parcel else { unreachable!() };
        &self.answers[slot.0.into()]
    }

    fn recycle(&mut self, parcel: Parcel) {
        let Parcel::Datagram(_, slot) = parcel else { unreachable!() };
        self.spares.push(self.answers.remove(slot.0.into()));
    }
}
