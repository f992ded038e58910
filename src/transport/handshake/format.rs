//! The handshake's messages.
//!
//! The caller sends a preamble (magic, version, the callee's secret) and a [`Hello`]; the callee answers with a
//! [`Reply`]. Each is a 16-bit length and that many bytes of postcard.

use std::io;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::card::Secret;
use crate::transport::link::Greeting;
use crate::transport::link::packet::Name;
use crate::transport::traits::{Caller, WIRE_VERSION};

const MAGIC: &[u8; 6] = b"ferry\n";
pub const PREAMBLE_LEN: usize = 24;
const MAX_MESSAGE_LEN: usize = 2048;

pub const FINALIZED: &str = "it has finalized, or has given this process up for dead";
/// The refusal that says nothing about the process that was meant.
pub const WRONG_SECRET: &str = "another process listens there";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hello {
    Call {
        caller: Caller,
        /// The caller's end of a link, or why it offers none.
        verbs: Result<Box<Greeting>, String>,
        requires_verbs: bool,
    },
    /// The socket is for the link that has this name.
    Rejoin(Name),
    /// The caller has finished, and leaves this for the job's summary. It waits for no reply.
    Digest(Vec<u8>),
}

/// `Refused` must stay first, and as it is: it is how two versions tell each other that they differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Refused(String),
    /// With the callee's end of the link, or why the socket itself is the stream.
    Welcome(Result<Box<Greeting>, String>),
    Rejoined,
}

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

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the handshake is malformed")
}

/// Collects one message.
#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    /// The most bytes that can belong to it.
    pub fn wanted(&self) -> usize {
        2 + self.0.first_chunk().map_or(0, |len| usize::from(u16::from_le_bytes(*len))) - self.0.len()
    }

    pub fn receive<T: DeserializeOwned>(&mut self, bytes: &[u8]) -> io::Result<Option<T>> {
        self.0.extend_from_slice(bytes);
        match self.wanted() {
            0 => decode(&std::mem::take(&mut self.0)[2..]).map(Some),
            1..=MAX_MESSAGE_LEN => Ok(None),
            _ => Err(malformed()),
        }
    }
}
