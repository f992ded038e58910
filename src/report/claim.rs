//! Picks one of a node's ranks to say something, with no message between them.

use std::hash::{BuildHasher, Hash};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustc_hash::FxBuildHasher;

use crate::process::descriptor::Private;

/// The right to speak on a topic, until it is dropped.
pub struct Claim {
    _socket: Option<Private<UnixDatagram>>,
}

impl Claim {
    /// The first process to bind an abstract socket wins. The name vanishes with it, so no file is left.
    /// Where none can be bound, everyone wins.
    pub fn take(job: &str, topic: impl Hash) -> Option<Self> {
        let name = format!("ferry-{:x}", FxBuildHasher.hash_one((job, topic)));
        match Private::open(|| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => None,
            bound => Some(Self { _socket: bound.ok() }),
        }
    }
}
