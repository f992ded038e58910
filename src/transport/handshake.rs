//! What two processes say over TCP before any message flows.
//!
//! The caller sends a preamble (magic, version, the callee's secret) and a [`Hello`]; the callee answers with a
//! [`Reply`]; the caller ends with [`Ready`]. Each is a 16-bit length and that many bytes of postcard.

use std::io::{self, Read};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::Socket;

use super::Caller;
use super::verbs::Address;
use crate::card::Secret;

/// Covers the handshake, the frames and the chunks.
pub const WIRE_VERSION: u16 = 1;

const MAGIC: &[u8; 6] = b"ferry\n";
pub const PREAMBLE_LEN: usize = 24;
const MAX_MESSAGE_LEN: usize = 2048;

pub const FINALIZED: &str = "it has finalized, or has given this process up for dead";
/// The refusal that says nothing about the process that was meant.
pub const WRONG_SECRET: &str = "another process listens there";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub caller: Caller,
    /// The caller's queue pair, or why it offers none.
    pub verbs: Result<Address, String>,
}

/// `Refused` must stay first, and as it is: it is how two versions tell each other that they differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Refused(String),
    /// With the callee's queue pair and which of the caller's GIDs it chose, or why it offers none.
    Welcome(Result<(Address, u8), String>),
}

/// Whether the caller could reach the callee's queue pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready(pub Result<(), String>);

pub fn preamble(secret: &Secret) -> Vec<u8> {
    [MAGIC.as_slice(), &WIRE_VERSION.to_le_bytes(), &secret.0].concat()
}

/// Fails with what to tell the caller, if it speaks this protocol at all.
pub fn check_preamble(bytes: &[u8; PREAMBLE_LEN], secret: &Secret) -> Result<(), Option<String>> {
    let version = u16::from_le_bytes([bytes[6], bytes[7]]);
    if !bytes.starts_with(MAGIC) {
        Err(None)
    } else if version != WIRE_VERSION {
        Err(Some(format!(
            "it speaks version {WIRE_VERSION} of the protocol, not {version}: use one build everywhere"
        )))
    } else if !bytes.last_chunk().is_some_and(|presented| secret.matches(presented)) {
        Err(Some(WRONG_SECRET.into()))
    } else {
        Ok(())
    }
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(message).expect("these types always encode");
    [&(body.len() as u16).to_le_bytes(), body.as_slice()].concat()
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    match postcard::take_from_bytes(body) {
        Ok((message, [])) => Ok(message),
        _ => Err(malformed()),
    }
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the handshake is malformed")
}

/// A new socket always has room for a handshake, so a short write is a failure.
pub fn send(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    let sent = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

pub fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}

/// For a socket on which the other end should be saying nothing.
pub fn expect_silence(mut socket: &Socket) -> io::Result<()> {
    match socket.read(&mut [0]) {
        Ok(0) => Err(hung_up()),
        Ok(_) => Err(malformed()),
        Err(error) if is_transient(&error) => Ok(()),
        Err(error) => Err(error),
    }
}

pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Collects one part of the handshake. It never reads past that part: what follows is the engine's.
#[derive(Default)]
pub struct Mailbox(Vec<u8>);

impl Mailbox {
    fn fill(&mut self, socket: &Socket, len: usize) -> io::Result<bool> {
        let missing = len.saturating_sub(self.0.len());
        match socket.take(missing as u64).read_to_end(&mut self.0) {
            Ok(_) if self.0.len() < len => Err(hung_up()),
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(self.0.len() >= len),
        }
    }

    pub fn preamble(&mut self, socket: &Socket) -> io::Result<Option<[u8; PREAMBLE_LEN]>> {
        Ok(if self.fill(socket, PREAMBLE_LEN)? { std::mem::take(&mut self.0).try_into().ok() } else { None })
    }

    pub fn message<T: DeserializeOwned>(&mut self, socket: &Socket) -> io::Result<Option<T>> {
        if !self.fill(socket, 2)? {
            return Ok(None);
        }
        let len = usize::from(u16::from_le_bytes([self.0[0], self.0[1]]));
        if len > MAX_MESSAGE_LEN {
            return Err(malformed());
        }
        self.fill(socket, 2 + len)?.then(|| decode(&std::mem::take(&mut self.0)[2..])).transpose()
    }
}
