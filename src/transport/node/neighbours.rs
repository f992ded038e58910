//! This rank's shared memory, its calls to its neighbours, and their sockets.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::time::Duration;

use nix::errno::Errno;
use rustc_hash::FxHashMap;
use socket2::Socket;

use super::calls::{Call, Invitation};
use super::memory::{self, SharedMemory};
use super::single_copy::{MAX_WRITE, Mark};
use super::socket;
use crate::card::Card;
use crate::config::Settings;
use crate::process::descriptor::Private;
use crate::transport::mailbox::{Layout, Mailboxes};
use crate::transport::tcp::poller::{Poller, WatchedSocket};
use crate::transport::tcp::socket::{describe_loss, read_up_to};
use crate::transport::traits::{Caller, PeerId, Signals};

/// How a call has ended.
pub enum Outcome {
    Open,
    /// It got no answer, for this reason.
    TryNetwork(Box<(Card, Caller)>, io::Error),
    Failed(Box<str>),
}

pub struct Neighbours {
    mailboxes: Mailboxes<SharedMemory>,
    file: Private<File>,
    calls: FxHashMap<PeerId, Call>,
    poller: Poller,
    /// Unless single copies are off.
    mark: Option<Box<u64>>,
}

impl Neighbours {
    /// Also returns the socket to listen on, and its name.
    pub fn new(ranks: usize, settings: &Settings, poller: &Poller) -> io::Result<(Self, Socket, u32)> {
        let layout = Layout::for_node(ranks);
        let file = memory::create(layout)?;
        let mailboxes = Mailboxes::new(SharedMemory::map(&file, layout)?, layout);
        let mark = getrandom::u64().ok().filter(|_| settings.single_copy != Some(false)).map(Box::new);
        let (listener, name) = socket::listen()?;
        Ok((
            Self { mailboxes, file, calls: FxHashMap::default(), poller: poller.clone(), mark },
            listener,
            name,
        ))
    }

    #[inline(always)]
    pub fn mailboxes(&self) -> &Mailboxes<SharedMemory> {
        &self.mailboxes
    }

    #[inline(always)]
    pub fn mailboxes_mut(&mut self) -> &mut Mailboxes<SharedMemory> {
        &mut self.mailboxes
    }

    #[inline]
    pub fn is_calling(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn has_call(&self, peer: PeerId) -> bool {
        self.calls.contains_key(&peer)
    }

    /// Whether a call from this peer may be admitted.
    pub fn gives_way(&self, peer: PeerId, own: &Card) -> bool {
        self.calls.get(&peer).is_none_or(|call| call.gives_way(own))
    }

    /// [`Self::advance`] must follow.
    pub fn dial(&mut self, peer: PeerId, card: Card, caller: Caller) {
        self.calls.insert(peer, Call::placed(card, caller));
    }

    /// [`Self::advance`] must follow.
    pub fn admit(&mut self, peer: PeerId, socket: WatchedSocket) {
        self.calls.insert(peer, Call::admitted(socket));
    }

    /// The calls that no socket will speak for.
    pub fn calls_to_retry(&self) -> Vec<PeerId> {
        self.calls.iter().filter(|(_, call)| call.needs_retry()).map(|(&peer, _)| peer).collect()
    }

    pub fn advance(&mut self, peer: PeerId) -> Option<Outcome> {
        let invite = || {
            let slot =
                self.mailboxes.reserve().ok_or(io::Error::other("every slot for a neighbour is taken"))?;
            Ok(Invitation { layout: self.mailboxes.layout(), slot, mark: self.mark.as_deref().map(Mark::of) })
        };
        let result = self.calls.get_mut(&peer)?.advance(peer, &self.poller, &self.file, invite);
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return None;
        }
        let call = self.calls.remove(&peer)?;
        if let Err(error) = result {
            return Some(match call.hang_up() {
                Some(dial) => Outcome::TryNetwork(dial.into(), error),
                None => Outcome::Failed(describe_loss(&error)),
            });
        }
        let (slot, mut memory, theirs) = call.finish();
        memory.source.take_if(|_| self.mark.is_none());
        self.mailboxes.add(peer, slot, memory, theirs.layout, theirs.slot);
        Some(Outcome::Open)
    }

    /// For an open connection whose socket has become readable. Its bytes only served to wake this process.
    pub fn read_socket(&mut self, peer: PeerId, signals: &mut Signals) {
        let Some(socket) = self.mailboxes.segment_of(peer).and_then(|it| it.socket.as_mut()) else { return };
        if let Err(error) = read_up_to(socket, 256) {
            socket.ignore();
            self.mailboxes.hang_up(peer, describe_loss(&error), signals);
        }
    }

    pub fn fetch(&mut self, peer: PeerId, from: NonZeroU64, into: &mut [u8]) -> bool {
        let Some(memory) = self.mailboxes.segment_of(peer) else { return false };
        match memory.source.map(|source| source.read(from.get(), into)) {
            Some(Ok(())) => return self.mailboxes.is_attached(peer),
            Some(Err(why @ (Errno::EPERM | Errno::EACCES | Errno::ENOSYS))) => {
                log::info!(
                    "copying a neighbour's large messages twice, as process_vm_readv says: {}",
                    why.desc()
                );
                memory.source = None;
            }
            Some(Err(_)) | None => {}
        }
        false
    }

    pub fn push(&mut self, peer: PeerId, to: u64, bytes: &[u8]) -> bool {
        let Some(source) = self.mailboxes.segment_of(peer).and_then(|it| it.source) else { return false };
        let mut pieces = (to..).step_by(MAX_WRITE).zip(bytes.chunks(MAX_WRITE));
        pieces.all(|(to, piece)| self.mailboxes.push(peer, || source.write(to, piece).is_ok()))
    }

    pub fn release(&mut self, peer: PeerId) {
        self.calls.remove(&peer).map(Call::hang_up);
        for milliseconds in 0u64.. {
            // The buffers that a dead neighbour holds come back only if its death is known.
            self.read_socket(peer, &mut Signals::new());
            if self.mailboxes.refuse_pushes(peer) {
                break;
            }
            if milliseconds == 2000 {
                log::warn!(
                    "waiting for a neighbour that was stopped while it wrote into a buffer: continue it, or kill it"
                );
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        if let Some(socket) = self.mailboxes.release(peer).and_then(|memory| memory.socket.take()) {
            socket.close();
        }
    }

    pub fn close_all(&mut self) {
        self.calls.drain().for_each(|(_, call)| drop(call.hang_up()));
        self.mailboxes.peers().for_each(|peer| self.release(peer));
    }
}
