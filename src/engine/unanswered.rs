//! Sends that wait to hear from their receiver: synchronous ones, cancels, and the sender's side of a rendezvous.
//!
//! Until its message is matched, such a send holds nothing that is limited.

use std::collections::hash_map::Entry::Occupied;

use rustc_hash::FxHashMap;

use super::frame::BadFrame;
use super::host::{Envelope, Event, Request};
use super::outgoing::Piece;
use super::shared::Shared;
use crate::memory::SendBuffer;
use crate::transport::{Keys, PeerId, Region, Remote, RemoteMemory};

#[derive(Clone, Copy)]
pub struct Grant {
    pub transfer: u16,
    pub len: usize,
    pub is_last: bool,
    pub remote: Option<Remote>,
}

/// What the outbox must do for a rendezvous.
pub enum Task {
    Nothing,
    Stream(Piece),
    /// Its last bytes are in the stream.
    AwaitDeparture(Request),
}

struct Entry {
    envelope: Envelope,
    request: Request,
    size: usize,
    /// What has not been granted yet.
    rest: SendBuffer,
    step: Step,
}

/// A piece that is being written remotely.
struct Writing {
    region: Region,
    piece: Piece,
}

enum Step {
    Unmatched,
    /// A piece is on its way, perhaps by a remote write. The grant of the next can overtake the news that
    /// it has arrived.
    Moving {
        writing: Option<Writing>,
        is_last: bool,
        next: Option<Grant>,
    },
    BetweenPieces,
}

#[derive(Default)]
pub struct Unanswered {
    sends: FxHashMap<(PeerId, u32), Entry>,
    cancels: FxHashMap<(PeerId, u32), Request>,
    /// Those for a peer's next grant.
    keys: FxHashMap<PeerId, Keys>,
}

impl Unanswered {
    pub fn len(&self) -> usize {
        self.sends.len() + self.cancels.len()
    }

    pub fn contains(&self, to: PeerId, id: u32) -> bool {
        self.sends.contains_key(&(to, id))
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerId> {
        self.sends.keys().map(|&(peer, _)| peer)
    }

    pub fn sends(&self) -> impl Iterator<Item = (PeerId, Envelope, usize)> {
        self.sends.iter().map(|(&(peer, _), send)| (peer, send.envelope, send.size))
    }

    pub fn add(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        id: u32,
        request: Request,
        size: usize,
        rest: SendBuffer,
    ) {
        self.sends.insert((to, id), Entry { envelope, request, size, rest, step: Step::Unmatched });
    }

    /// The request and the bytes of a send that nothing has been granted for.
    pub fn unmatched(&self, to: PeerId, id: u32) -> (Request, &SendBuffer) {
        let send = &self.sends[&(to, id)];
        (send.request, &send.rest)
    }

    pub fn add_cancel(&mut self, to: PeerId, id: u32, request: Request) {
        self.cancels.insert((to, id), request);
    }

    pub fn take_keys(&mut self, to: PeerId, id: u32, keys: Keys) -> Result<(), BadFrame> {
        self.keys.insert(to, keys);
        self.contains(to, id).then_some(()).ok_or(BadFrame("keys for no message"))
    }

    pub fn granted<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        id: u32,
        mut grant: Grant,
    ) -> Result<Task, BadFrame> {
        grant.remote.iter_mut().zip(self.keys.remove(&to)).for_each(|(remote, keys)| remote.keys = keys);
        let send = self.sends.get_mut(&(to, id)).ok_or(BadFrame("a grant for no message"))?;
        if grant.len == 0 || grant.len > send.rest.len() {
            return Err(BadFrame("a grant that does not fit its message"));
        }
        match &mut send.step {
            Step::Moving { is_last: false, next: next @ None, .. } => *next = Some(grant),
            Step::Moving { .. } => return Err(BadFrame("a grant too many")),
            Step::Unmatched | Step::BetweenPieces => return Ok(send.start_piece(shared, to, id, grant)),
        }
        Ok(Task::Nothing)
    }

    /// A piece has been written into the receiver's buffer, or is wholly in the stream.
    pub fn piece_moved<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        id: u32,
    ) -> Task {
        let Some(send) = self.sends.get_mut(&(to, id)) else { return Task::Nothing };
        let Step::Moving { writing, is_last, next } = std::mem::replace(&mut send.step, Step::BetweenPieces)
        else {
            return Task::Nothing;
        };
        let is_written = writing.map(|it| shared.transport.unpin(it.region)).is_some();
        if !is_last {
            return next.map_or(Task::Nothing, |grant| send.start_piece(shared, to, id, grant));
        }
        let request = send.request;
        self.sends.remove(&(to, id));
        if !is_written {
            return Task::AwaitDeparture(request);
        }
        shared.events.push_back(Event::Sent { request, is_ok: true });
        Task::Nothing
    }

    /// A remote write has come to nothing.
    pub fn piece_unwritten<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        id: u32,
    ) -> Task {
        let Some(Entry { step: Step::Moving { writing, .. }, .. }) = self.sends.get_mut(&(to, id)) else {
            return Task::Nothing;
        };
        let Some(Writing { region, piece }) = writing.take() else { return Task::Nothing };
        shared.transport.unpin(region);
        shared.stats.streamed_bytes += piece.data.len() as u64;
        Task::Stream(piece)
    }

    /// Ends a send of which the receiver wants nothing more.
    pub fn matched<T, H>(&mut self, shared: &mut Shared<T, H>, to: PeerId, id: u32) -> Result<(), BadFrame> {
        let (request, _) = self.take_unmatched(to, id)?;
        shared.events.push_back(Event::Sent { request, is_ok: true });
        Ok(())
    }

    /// Forgets a send that nothing has been granted for, and returns its request and its bytes.
    pub fn take_unmatched(&mut self, to: PeerId, id: u32) -> Result<(Request, SendBuffer), BadFrame> {
        match self.sends.entry((to, id)) {
            Occupied(send) if matches!(send.get().step, Step::Unmatched) => {
                let Entry { request, rest, .. } = send.remove();
                Ok((request, rest))
            }
            _ => Err(BadFrame("an answer for no message")),
        }
    }

    pub fn cancel_answered<T, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        id: u32,
        is_cancelled: bool,
    ) -> Result<(), BadFrame> {
        let &request = self.cancels.get(&(to, id)).ok_or(BadFrame("an answer for no cancel"))?;
        if is_cancelled && self.contains(to, id) {
            self.matched(shared, to, id)?;
        }
        self.cancels.remove(&(to, id));
        shared.events.push_back(Event::CancelAnswered { request, is_cancelled });
        Ok(())
    }

    /// The peer must have been released, or have no write under way.
    pub fn fail<T: RemoteMemory, H>(&mut self, shared: &mut Shared<T, H>, peer: PeerId) {
        for (_, Entry { request, step, .. }) in self.sends.extract_if(|&(to, _), _| to == peer) {
            if let Step::Moving { writing: Some(writing), .. } = step {
                shared.transport.unpin(writing.region);
            }
            shared.events.push_back(Event::Sent { request, is_ok: false });
        }
        self.keys.remove(&peer);
        let cancels = self.cancels.extract_if(|&(to, _), _| to == peer);
        shared
            .events
            .extend(cancels.map(|(_, request)| Event::CancelAnswered { request, is_cancelled: false }));
    }
}

impl Entry {
    fn start_piece<T: RemoteMemory, H>(
        &mut self,
        shared: &mut Shared<T, H>,
        to: PeerId,
        id: u32,
        grant: Grant,
    ) -> Task {
        let Grant { transfer, len, is_last, remote } = grant;
        let data = self.rest.split_off_front(len);
        let region = remote.and_then(|remote| {
            shared
                .transport
                .pin(to, &data)
                .inspect(|from| shared.transport.write_remote(to, from, remote, id, transfer))
        });
        let mut writing = None;
        let task = if let Some(region) = region {
            shared.stats.rdma_bytes += len as u64;
            writing = Some(Writing { region, piece: Piece { id, transfer, data, request: self.request } });
            Task::Nothing
        } else if remote
            .zip(data.bytes())
            .is_some_and(|(at, bytes)| shared.transport.push(to, at.address, bytes))
        {
            Task::Stream(Piece { id, transfer, data: SendBuffer::scattered(0), request: self.request })
        } else {
            shared.stats.streamed_bytes += len as u64;
            Task::Stream(Piece { id, transfer, data, request: self.request })
        };
        self.step = Step::Moving { writing, is_last, next: None };
        task
    }
}
