//! How two neighbours come to share memory.
//!
//! The caller presents the secret and its name, as over TCP. The callee answers with an [`Invitation`] and its
//! segment, and the caller returns its own. Until that answer, any trouble sends the caller to the network instead.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};

use super::memory::SharedMemory;
use super::single_copy::{Mark, Source};
use super::socket::{self, process_at, receive_file, send_file};
use crate::card::Card;
use crate::transport::handshake::{self, Hello, Reply, decode, encode, malformed};
use crate::transport::mailbox::Layout;
use crate::transport::tcp::poller::{self, Poller, READ, WatchedSocket};
use crate::transport::tcp::socket::send_all;
use crate::transport::traits::{Caller, PeerId};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub layout: Layout,
    pub slot: u16,
    /// Unless the sender allows no single copy.
    pub mark: Option<Mark>,
}

/// A handshake that has not ended. It is complete once each end has the other's invitation.
#[derive(Default)]
pub struct Call {
    /// For a call of ours, until it is answered.
    dial: Option<(Card, Caller)>,
    socket: Option<WatchedSocket>,
    /// With whether it has been sent.
    ours: Option<(Invitation, bool)>,
    theirs: Option<(SharedMemory, Invitation)>,
}

impl Call {
    pub fn placed(card: Card, caller: Caller) -> Self {
        Self { dial: Some((card, caller)), ..Self::default() }
    }

    pub fn admitted(socket: WatchedSocket) -> Self {
        Self { socket: Some(socket), ..Self::default() }
    }

    /// As over TCP, the smaller secret wins when two calls cross.
    pub fn gives_way(&self, own: &Card) -> bool {
        self.dial.as_ref().is_some_and(|(card, _)| card.secret < own.secret)
    }

    /// Whether it waits for the kernel, and not for its socket.
    pub fn needs_retry(&self) -> bool {
        self.socket.is_none() || matches!(self.ours, Some((_, false)))
    }

    /// Fails with `WouldBlock` until it is complete.
    pub fn advance(
        &mut self,
        peer: PeerId,
        poller: &Poller,
        file: &File,
        invite: impl FnOnce() -> io::Result<Invitation>,
    ) -> io::Result<()> {
        let socket = match (&mut self.socket, &self.dial) {
            (Some(socket), _) => socket,
            (None, dial) => self.socket.insert(greet(dial.as_ref().expect("it was placed"), poller)?),
        };
        socket.watch(poller::Source::Peer(peer), READ)?;
        if self.dial.is_some() {
            let (bytes, file) = receive_file(socket)?;
            let Some(file) = file else { return Err(refusal(&bytes)) };
            self.dial = None;
            self.theirs = Some(accept(socket, &bytes, &file)?);
        }
        let (invitation, is_sent) = match &mut self.ours {
            Some(ours) => ours,
            None => self.ours.insert((invite()?, false)),
        };
        if !*is_sent {
            socket::check_user(socket)?;
            send_file(socket, &encode(invitation), file)?;
            *is_sent = true;
        }
        if self.theirs.is_none() {
            let (bytes, file) = receive_file(socket)?;
            self.theirs = Some(accept(socket, &bytes, &*file.ok_or_else(malformed)?)?);
        }
        Ok(())
    }

    /// For a call that is complete: our slot, and what the neighbour gave.
    pub fn finish(self) -> (u16, SharedMemory, Invitation) {
        let ((ours, _), (mut memory, theirs)) = self.ours.zip(self.theirs).expect("it is complete");
        memory.socket = self.socket;
        (ours.slot, memory, theirs)
    }

    /// Returns what it takes to call another way, if that is still possible.
    pub fn hang_up(self) -> Option<(Card, Caller)> {
        self.socket.into_iter().for_each(WatchedSocket::close);
        self.dial
    }
}

fn greet((card, caller): &(Card, Caller), poller: &Poller) -> io::Result<WatchedSocket> {
    let socket = socket::connect(card.local_socket.expect("it is a neighbour"))?;
    let hello =
        Hello::Call { caller: caller.clone(), verbs: Err("it is a neighbour".into()), requires_verbs: false };
    send_all(&socket, &[handshake::preamble(&card.secret), encode(&hello)].concat())?;
    Ok(WatchedSocket::new(socket, poller))
}

fn refusal(message: &[u8]) -> io::Error {
    match message.get(2..).map(decode) {
        Some(Ok(Reply::Refused(why))) => io::Error::other(why.replace(char::is_control, " ")),
        _ => malformed(),
    }
}

fn accept(socket: &WatchedSocket, message: &[u8], file: &File) -> io::Result<(SharedMemory, Invitation)> {
    let invitation: Invitation = decode(message.get(2..).ok_or_else(malformed)?)?;
    if invitation.slot >= invitation.layout.slots || invitation.layout.cells == 0 {
        return Err(malformed());
    }
    let mut memory = SharedMemory::map(file, invitation.layout)?;
    memory.source = process_at(socket).zip(invitation.mark).map(|(process, mark)| Source { process, mark });
    Ok((memory, invitation))
}
