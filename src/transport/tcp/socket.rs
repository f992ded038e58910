//! Small reads and writes on a non-blocking socket, and what its errors say about the peer.

use std::io::{self, ErrorKind, Read};

use socket2::Socket;

use crate::config::named;

pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

pub fn hung_up() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")
}

/// A new socket always has room for a handshake, so a short write is a failure.
pub fn send_all(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    let sent = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
}

/// `None` if nothing has arrived.
pub fn read_up_to(mut socket: &Socket, most: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; most];
    match socket.read(&mut bytes) {
        Ok(0) => Err(hung_up()),
        Ok(len) => Ok(Some(bytes[..len].into())),
        Err(error) if is_transient(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

/// For a socket on which the other end should be saying nothing.
pub fn expect_silence(socket: &Socket) -> io::Result<()> {
    read_up_to(socket, 1)?
        .map_or(Ok(()), |_| Err(io::Error::new(ErrorKind::InvalidData, "it spoke out of turn")))
}

pub fn describe_loss(error: &io::Error) -> Box<str> {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
            format!("its host has stopped answering ({error}; see {})", named("LINK_TIMEOUT"))
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            format!("{error}; it has probably died")
        }
        _ if error.raw_os_error() == Some(libc::EFAULT) => {
            format!("{error}: check the message's buffer and count")
        }
        _ => format!("the connection failed: {error}"),
    }
    .into()
}
