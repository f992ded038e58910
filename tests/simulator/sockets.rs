//! The sockets that links ask for. They lose nothing until they are closed.

use std::collections::VecDeque;

use ferry::transport::link::packet::Name;

/// An end of a link: its rank, and its name there.
pub type Party = (usize, Name);

pub enum SocketEvent {
    /// From the first party to the second, which is here.
    Call(Party, Party),
    /// These three are for the link of this name.
    Answered(Name),
    Refused(Name),
    Closed(Name),
}

pub struct Sockets {
    /// With the party that made each first.
    pub open: Vec<(Party, Party)>,
    /// Those that have been asked for, and not given up.
    pub wanted: Vec<(Party, Party)>,
    pub events: Vec<VecDeque<SocketEvent>>,
    pub packets: Vec<VecDeque<Vec<u8>>>,
}

impl Sockets {
    pub fn new(ranks: usize) -> Self {
        let events = (0..ranks).map(|_| VecDeque::new()).collect();
        Self { open: Vec::new(), wanted: Vec::new(), events, packets: vec![VecDeque::new(); ranks] }
    }

    pub fn other_end(&self, party: Party) -> Option<Party> {
        self.open
            .iter()
            .find_map(|&(one, other)| (one == party).then_some(other).or((other == party).then_some(one)))
    }

    /// Closes those that this picks, given their maker and its callee.
    pub fn close(&mut self, is_closed: impl Fn(Party, Party) -> bool) {
        self.wanted.retain(|&(maker, callee)| !is_closed(maker, callee));
        for (maker, callee) in self.open.extract_if(.., |&mut (maker, callee)| is_closed(maker, callee)) {
            [maker, callee]
                .into_iter()
                .for_each(|(rank, name)| self.events[rank].push_back(SocketEvent::Closed(name)));
        }
    }

    pub fn bury(&mut self, rank: usize) {
        for &((caller, name), _) in self.wanted.iter().filter(|(_, callee)| callee.0 == rank) {
            self.events[caller].push_back(SocketEvent::Refused(name));
        }
        self.close(|maker, callee| maker.0 == rank || callee.0 == rank);
    }

    pub fn has_news(&self, rank: usize) -> bool {
        !self.events[rank].is_empty() || !self.packets[rank].is_empty()
    }
}
