//! MPI's matching rules: a pair of queues for each context id on the wire.

use std::num::NonZeroU64;

use super::host::{ANY, Envelope, Host, Request, Status};
use super::queue::{Keyed, Position, Queue, View};
use crate::memory::{ReceiveBuffer, SendBuffer, copy_small};
use crate::transport::PeerId;

/// A source and a tag in one word. A wildcard is all ones, which no message can carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

const ANY_SOURCE: u64 = 0xffff_ffff << 32;
const ANY_TAG: u64 = 0xffff_ffff;

impl Key {
    #[inline]
    pub fn new(envelope: Envelope, ignored_tag_bits: i32) -> Self {
        // The shift gives all ones for a wildcard, and none for a tag.
        let tag = envelope.tag & !ignored_tag_bits | envelope.tag >> 31;
        Self(u64::from(envelope.source as u32) << 32 | u64::from(tag as u32))
    }

    pub fn source(self) -> i32 {
        (self.0 >> 32) as i32
    }

    pub fn tag(self) -> i32 {
        self.0 as i32
    }

    #[inline]
    fn has_wildcard(self) -> bool {
        self.0 & (1 << 63 | 1 << 31) != 0
    }

    #[inline]
    fn wildcards(self) -> u64 {
        (if self.source() == ANY { ANY_SOURCE } else { 0 }) | (if self.tag() == ANY { ANY_TAG } else { 0 })
    }

    #[inline]
    pub fn accepts(self, Self(message): Self) -> bool {
        self.0 == message || self.0 == message | self.wildcards()
    }
}

pub struct Receive {
    pub request: Request,
    pub buffer: ReceiveBuffer,
}

impl Receive {
    /// Copies as much as fits of a send of this process's own.
    pub fn copy_from(&mut self, host: &mut impl Host, send: Request, data: &SendBuffer) {
        self.buffer.truncate(data.len());
        match (data.bytes(), self.buffer.bytes_mut()) {
            (Some(bytes), _) => self.fill(host, bytes),
            (None, Some([])) => {}
            (None, Some(into)) => host.pack(send, into),
            (None, None) => {
                let mut piece = [0; 16 << 10];
                while let len @ 1.. = self.buffer.len().min(piece.len()) {
                    host.pack(send, &mut piece[..len]);
                    self.fill(host, &piece[..len]);
                }
            }
        }
    }

    /// Stores the next bytes of the message, and drops those that do not fit.
    #[inline(always)]
    pub fn fill(&mut self, host: &mut impl Host, bytes: &[u8]) {
        let mut part = self.buffer.split_off_front(bytes.len());
        let bytes = &bytes[..part.len()];
        match part.bytes_mut() {
            Some(into) => copy_small(into, bytes),
            None if bytes.is_empty() => {}
            None => host.unpack(self.request, bytes),
        }
    }
}

/// A message that came before its receive.
pub struct Message {
    pub peer: PeerId,
    pub id: u32,
    /// As sent, with the bits that matching ignores.
    pub tag: i32,
    pub body: Body,
}

impl Message {
    pub fn status(&self, key: Key) -> Status {
        Status { source: key.source(), tag: self.tag, size: self.body.size() }
    }
}

const INLINE: usize = 21;

/// Packed, so that a body has room for its own tag.
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
pub struct Offer {
    pub size: usize,
    /// Where it lies in its sender's memory, if it may be fetched from there.
    pub address: Option<NonZeroU64>,
    pub is_contiguous: bool,
    pub is_held: bool,
}

/// `None` if there is no memory.
pub fn try_allocate(len: usize, fill: impl FnOnce(&mut Vec<u8>)) -> Option<Box<[u8]>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok()?;
    fill(&mut bytes);
    Some(bytes.into())
}

pub enum Body {
    Inline {
        bytes: [u8; INLINE],
        len: u8,
        is_sync: bool,
    },
    Heap {
        bytes: Box<[u8]>,
        is_sync: bool,
    },
    Offered(Offer),
    /// The budget has the rest.
    Held {
        size: usize,
        ticket: u64,
    },
    /// This process's own, which is still in its send's buffer.
    Own {
        size: usize,
    },
}

impl Body {
    /// `None` if there is no memory.
    pub fn copied(payload: &[u8], is_sync: bool) -> Option<Self> {
        let mut bytes = [0; INLINE];
        match bytes.get_mut(..payload.len()) {
            Some(front) => front.copy_from_slice(payload),
            None => {
                let bytes = try_allocate(payload.len(), |bytes| bytes.extend_from_slice(payload))?;
                return Some(Self::Heap { bytes, is_sync });
            }
        }
        Some(Self::Inline { bytes, len: payload.len() as u8, is_sync })
    }

    pub fn payload(&self) -> &[u8] {
        match self {
            Self::Inline { bytes, len, .. } => &bytes[..usize::from(*len)],
            Self::Heap { bytes, .. } => bytes,
            Self::Offered(_) | Self::Held { .. } | Self::Own { .. } => &[],
        }
    }

    pub fn size(&self) -> usize {
        match *self {
            Self::Offered(Offer { size, .. }) | Self::Held { size, .. } | Self::Own { size } => size,
            Self::Inline { .. } | Self::Heap { .. } => self.payload().len(),
        }
    }

    /// Whether the sender waits to hear of the match.
    pub fn needs_answer(&self) -> bool {
        !matches!(self, Self::Inline { is_sync: false, .. } | Self::Heap { is_sync: false, .. })
    }
}

/// Both queues are searched by a whole key, and for a cancel by what names one operation.
const BY_KEY: View = View(0);
const BY_NAME: View = View(1);
/// Messages are also searched by half a key.
const BY_SOURCE: View = View(2);
const BY_TAG: View = View(3);

struct Posted {
    pattern: Key,
    /// Decides between an exact receive and a wildcard.
    number: u64,
    receive: Receive,
}

impl Keyed for Posted {
    #[inline]
    fn key(&self, view: View) -> u64 {
        if view == BY_KEY { self.pattern.0 } else { self.receive.request.0 as u64 }
    }
}

fn message_name(peer: PeerId, id: u32) -> u64 {
    u64::from(peer.0) << 32 | u64::from(id)
}

impl Keyed for (Key, Message) {
    #[inline]
    fn key(&self, view: View) -> u64 {
        let (Key(key), message) = self;
        match view {
            BY_KEY => *key,
            BY_SOURCE => key | ANY_TAG,
            BY_TAG => key | ANY_SOURCE,
            _ => message_name(message.peer, message.id),
        }
    }
}

#[derive(Default)]
pub struct Queues {
    posted: Queue<Posted>,
    unexpected: Queue<(Key, Message)>,
    postings: u64,
    /// The kinds of wildcard ever posted here, which are all that a search must try.
    wildcards: u64,
    communicators: u32,
    /// Set once the context is revoked: the tags that may still pass.
    spared_tags: Option<Box<[i32]>>,
}

impl Queues {
    #[inline(always)]
    pub fn post(&mut self, pattern: Key, receive: Receive) {
        if pattern.has_wildcard() {
            self.note_wildcard(pattern);
        }
        self.postings += 1;
        self.posted.push(Posted { pattern, number: self.postings, receive });
    }

    #[cold]
    fn note_wildcard(&mut self, pattern: Key) {
        self.wildcards |= pattern.wildcards();
    }

    /// Takes the receive that a message matches.
    #[inline(always)]
    pub fn take_receive(&mut self, message: Key) -> Option<Receive> {
        let mut position = self.posted.oldest()?;
        if !self.posted.get(position).pattern.accepts(message) {
            position = self.search_receives(message)?;
        }
        Some(self.posted.remove(position).receive)
    }

    fn search_receives(&mut self, message: Key) -> Option<Position> {
        let mut best: Option<(u64, Position)> = None;
        for wild in [0, ANY_SOURCE, ANY_TAG, ANY_SOURCE | ANY_TAG] {
            if wild & !self.wildcards == 0
                && let Some(position) = self.posted.find(BY_KEY, message.0 | wild, |_| true)
            {
                let number = self.posted.get(position).number;
                best = best.filter(|&(earliest, _)| earliest < number).or(Some((number, position)));
            }
        }
        best.map(|(_, position)| position)
    }

    pub fn withdraw_receive(&mut self, request: Request) -> bool {
        let position = self.posted.find(BY_NAME, request.0 as u64, |_| true);
        position.map(|position| self.posted.remove(position)).is_some()
    }

    pub fn extract_receives(
        &mut self,
        mut is_doomed: impl FnMut(Key, Request) -> bool,
    ) -> Vec<(Key, Request)> {
        let doomed = self.posted.extract(|it| is_doomed(it.pattern, it.receive.request));
        doomed.into_iter().map(|it| (it.pattern, it.receive.request)).collect()
    }

    pub fn revoke(&mut self, spared_tags: &[i32]) {
        self.spared_tags = Some(spared_tags.into());
    }

    pub fn is_revoked(&self, key: Key) -> bool {
        self.spared_tags.as_ref().is_some_and(|spared| !spared.contains(&key.tag()))
    }

    /// False if there is no memory for one more message.
    pub fn has_room(&self) -> bool {
        self.unexpected.has_room()
    }

    pub fn keep(&mut self, key: Key, message: Message) {
        self.unexpected.push((key, message));
    }

    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        self.unexpected.oldest().is_some()
    }

    /// The oldest message that a pattern accepts.
    pub fn find_message(&mut self, pattern: Key) -> Option<Position> {
        let view = match pattern.wildcards() {
            0 => BY_KEY,
            ANY_TAG => BY_SOURCE,
            ANY_SOURCE => BY_TAG,
            _ => return self.unexpected.oldest(),
        };
        self.unexpected.find(view, pattern.0, |_| true)
    }

    pub fn find_sent(&mut self, key: Key, peer: PeerId, id: u32) -> Option<Position> {
        self.unexpected.find(BY_NAME, message_name(peer, id), |it| it.0 == key)
    }

    pub fn message(&self, position: Position) -> &(Key, Message) {
        self.unexpected.get(position)
    }

    pub fn take_message(&mut self, position: Position) -> (Key, Message) {
        self.unexpected.remove(position)
    }

    pub fn extract_messages(&mut self, is_doomed: impl Fn(Key) -> bool) -> Vec<Message> {
        self.unexpected.extract(|it| is_doomed(it.0)).into_iter().map(|(_, message)| message).collect()
    }

    /// Oldest first, as is the next, with each one's size.
    pub fn patterns(&self) -> impl Iterator<Item = (Key, usize)> {
        self.posted.positions().map(|it| self.posted.get(it)).map(|it| (it.pattern, it.receive.buffer.len()))
    }

    pub fn messages(&self) -> impl Iterator<Item = (Key, usize)> {
        self.unexpected.positions().map(|it| self.unexpected.get(it)).map(|(key, it)| (*key, it.body.size()))
    }

    pub fn receives(&self) -> impl Iterator<Item = Request> {
        self.posted.positions().map(|position| self.posted.get(position).receive.request)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.posted.oldest().is_none() && !self.has_messages()
    }
}

/// Queues are made on demand and hooks only attach to them, because a message can come before its communicator
/// exists, and can be meant for the next one to get the same id.
#[derive(Default)]
pub struct Contexts(Vec<Option<Box<Queues>>>);

impl Contexts {
    #[inline(always)]
    pub fn get(&mut self, context: u16) -> &mut Queues {
        if self.find(context).is_none() {
            self.create(context.into());
        }
        self.find(context).expect("just created")
    }

    #[inline(always)]
    pub fn find(&mut self, context: u16) -> Option<&mut Queues> {
        self.0.get_mut(usize::from(context))?.as_deref_mut()
    }

    #[cold]
    fn create(&mut self, index: usize) {
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(Box::default());
    }

    pub fn attach(&mut self, context: u16) {
        self.get(context).communicators += 1;
    }

    pub fn detach(&mut self, context: u16) {
        let queues = self.get(context);
        queues.communicators = queues.communicators.saturating_sub(1);
        if queues.communicators == 0 {
            queues.spared_tags = None;
            if queues.is_empty() {
                self.0[usize::from(context)] = None;
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Queues> {
        self.0.iter().flatten().map(Box::as_ref)
    }

    pub fn numbered(&self) -> impl Iterator<Item = (u16, &Queues)> {
        (0..=u16::MAX).zip(&self.0).filter_map(|(context, queues)| Some((context, queues.as_deref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queues> {
        self.0.iter_mut().flatten().map(Box::as_mut)
    }
}
