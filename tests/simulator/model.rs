//! MPI's matching rules, written the slow and obvious way: two lists for each rank, searched from the front.

use ferry::engine::frame::Frame;
use ferry::engine::{ANY, Envelope, Request, Status};

use crate::stream::Mark;

/// Matching overlooks this bit of a tag, and a status keeps it.
pub const IGNORED_TAG_BIT: i32 = 1 << 20;
pub const SPARED_TAGS: [i32; 2] = [1, 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Underway,
    Unexpected,
    Probed,
    Matched,
    Cancelled,
    /// Its context was revoked.
    Dropped,
}

pub struct Message {
    pub envelope: Envelope,
    pub to: usize,
    pub payload: Vec<u8>,
    pub id: u32,
    pub fate: Fate,
}

impl Message {
    pub fn from(&self) -> usize {
        self.envelope.source as usize
    }

    pub fn status(&self) -> Status {
        Status { source: self.envelope.source, tag: self.envelope.tag, size: self.payload.len() }
    }
}

/// How a receive that has left the list must end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Matched(usize),
    Failed,
    Revoked,
}

#[derive(Default)]
pub struct Lists {
    pub posted: Vec<(Envelope, Request)>,
    pub unexpected: Vec<usize>,
    pub verdicts: Vec<(Request, Verdict)>,
    pub revoked: Vec<u16>,
}

/// The messages from one rank to another, in the order of their sends, and how many have begun to arrive.
#[derive(Clone, Default)]
struct Route {
    messages: Vec<usize>,
    begun: usize,
}

pub struct Model {
    pub messages: Vec<Message>,
    pub ranks: Vec<Lists>,
    routes: Vec<Vec<Route>>,
}

fn accepts(pattern: Envelope, message: Envelope) -> bool {
    pattern.context == message.context
        && [ANY, message.source].contains(&pattern.source)
        && [ANY, message.tag & !IGNORED_TAG_BIT].contains(&pattern.tag)
}

impl Lists {
    pub fn is_revoked(&self, envelope: Envelope) -> bool {
        self.revoked.contains(&envelope.context) && !SPARED_TAGS.contains(&(envelope.tag & !IGNORED_TAG_BIT))
    }

    pub fn withdraw(&mut self, request: Request) -> bool {
        self.posted.extract_if(.., |&mut (_, posted)| posted == request).count() > 0
    }

    pub fn condemn(&mut self, verdict: Verdict, is_doomed: impl Fn(Envelope) -> bool) {
        let doomed = self.posted.extract_if(.., |&mut (pattern, _)| is_doomed(pattern));
        self.verdicts.extend(doomed.map(|(_, request)| (request, verdict)));
    }

    pub fn take_verdict(&mut self, request: Request) -> Option<Verdict> {
        self.verdicts.extract_if(.., |&mut (it, _)| it == request).next().map(|(_, verdict)| verdict)
    }
}

impl Model {
    pub fn new(ranks: usize) -> Self {
        let routes = vec![vec![Route::default(); ranks]; ranks];
        Self { messages: Vec::new(), ranks: (0..ranks).map(|_| Lists::default()).collect(), routes }
    }

    pub fn send(&mut self, message: Message) -> usize {
        self.routes[message.from()][message.to].messages.push(self.messages.len());
        self.messages.push(message);
        self.messages.len() - 1
    }

    /// Cancels a message, unless it is among the first `begun` of its route, which are on the wire.
    pub fn cancel_unsent(&mut self, number: usize, begun: usize) {
        let message = &mut self.messages[number];
        let route = &mut self.routes[message.from()][message.to];
        if route.messages.extract_if(begun.., |it| *it == number).count() > 0 {
            message.fate = Fate::Cancelled;
        }
    }

    pub fn probe(&self, rank: usize, pattern: Envelope) -> Option<usize> {
        self.ranks[rank].unexpected.iter().copied().find(|&it| accepts(pattern, self.messages[it].envelope))
    }

    pub fn post(&mut self, rank: usize, pattern: Envelope, request: Request) {
        match self.probe(rank, pattern) {
            Some(number) => self.pair(number, request),
            None => self.ranks[rank].posted.push((pattern, request)),
        }
    }

    /// Takes a message off its list, if it is there.
    pub fn settle(&mut self, number: usize, fate: Fate) {
        self.messages[number].fate = fate;
        self.ranks[self.messages[number].to].unexpected.retain(|&other| other != number);
    }

    pub fn pair(&mut self, number: usize, request: Request) {
        self.settle(number, Fate::Matched);
        self.ranks[self.messages[number].to].verdicts.push((request, Verdict::Matched(number)));
    }

    pub fn revoke(&mut self, rank: usize, context: u16) {
        let lists = &mut self.ranks[rank];
        lists.revoked.push(context);
        lists.condemn(Verdict::Revoked, |it| it.context == context && !SPARED_TAGS.contains(&it.tag));
        for number in lists.unexpected.clone() {
            if self.ranks[rank].is_revoked(self.messages[number].envelope) {
                self.settle(number, Fate::Dropped);
            }
        }
    }

    /// A message meets the posted receives when its header comes, and again when the rest of it has.
    pub fn observe(&mut self, from: usize, to: usize, mark: Mark) {
        let route = &mut self.routes[from][to];
        route.begun += usize::from(matches!(mark, Mark::Begun(_)));
        let begun = &route.messages[..route.begun];
        let number = *begun.last().expect("a mark without a message");
        match mark {
            Mark::Begun(
                Frame::Eager { envelope, size, id, .. } | Frame::Offer { envelope, size, id, .. },
            ) => {
                let sent = &self.messages[number];
                assert_eq!(
                    (envelope, size, id),
                    (sent.envelope, sent.payload.len(), sent.id),
                    "out of order"
                );
                self.meet_receives(number);
            }
            Mark::Whole => {
                if self.messages[number].fate != Fate::Underway || self.meet_receives(number) {
                    return;
                }
                let (message, lists) = (&mut self.messages[number], &mut self.ranks[to]);
                message.fate =
                    if lists.is_revoked(message.envelope) { Fate::Dropped } else { Fate::Unexpected };
                lists.unexpected.extend((message.fate == Fate::Unexpected).then_some(number));
            }
            Mark::Cancel { id } => {
                let &number = begun.iter().rfind(|&&it| self.messages[it].id == id).expect("a stray cancel");
                if self.messages[number].fate == Fate::Unexpected {
                    self.settle(number, Fate::Cancelled);
                }
            }
            Mark::Begun(other) => unreachable!("{other:?} is not a message"),
        }
    }

    fn meet_receives(&mut self, number: usize) -> bool {
        let message = &self.messages[number];
        let mut matches = self.ranks[message.to].posted.extract_if(.., |it| accepts(it.0, message.envelope));
        let first = matches.next();
        drop(matches);
        first.map(|(_, request)| self.pair(number, request)).is_some()
    }
}
