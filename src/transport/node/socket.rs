//! Unix sockets between a node's ranks. Their names are abstract, so they leave no file.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use nix::unistd::{Pid, geteuid};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::process::descriptor::{Private, sparing_standard_streams};
use crate::transport::tcp::socket::hung_up;

fn open() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

/// The kernel names it with five hexadecimal digits, which this returns.
pub fn listen() -> io::Result<(Socket, u32)> {
    let socket = open()?;
    socket.bind(&SockAddr::unix("")?)?;
    socket.listen(i32::MAX)?;
    let address = socket.local_addr()?;
    let digits = String::from_utf8_lossy(address.as_abstract_namespace().unwrap_or_default());
    Ok((socket, u32::from_str_radix(&digits, 16).map_err(io::Error::other)?))
}

/// Fails with `WouldBlock` while the listener's queue is full.
pub fn connect(name: u32) -> io::Result<Private<Socket>> {
    let socket = Private::open(open)?;
    socket.connect(&SockAddr::unix(format!("\0{name:05x}"))?)?;
    check_user(&socket).map(|()| socket)
}

pub fn check_user(socket: &Socket) -> io::Result<()> {
    let is_same = getsockopt(socket, sockopt::PeerCredentials)?.uid() == geteuid().as_raw();
    is_same.then_some(()).ok_or(io::Error::other("it runs as another user"))
}

/// `None` for one in a namespace that hides it.
pub fn process_at(socket: &Socket) -> Option<Pid> {
    getsockopt(socket, sockopt::PeerCredentials)
        .ok()
        .map(|it| it.pid())
        .filter(|&id| id > 0)
        .map(Pid::from_raw)
}

/// Fails with `WouldBlock` while this user has too many files on their way.
pub fn send_file(socket: &Socket, bytes: &[u8], file: &File) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(&[file.as_raw_fd()])];
    match sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None) {
        Ok(len) if len == bytes.len() => Ok(()),
        Ok(_) => Err(io::ErrorKind::WriteZero.into()),
        Err(nix::Error::ETOOMANYREFS) => Err(io::ErrorKind::WouldBlock.into()),
        Err(error) => Err(error.into()),
    }
}

/// Takes what one call has sent. The kernel ends a read with the bytes that brought a file.
pub fn receive_file(socket: &Socket) -> io::Result<(Vec<u8>, Option<Private<File>>)> {
    // The kernel would drop a file for which there is no descriptor.
    drop(Private::open(|| File::open("/dev/null"))?);
    let (mut bytes, mut control) = (vec![0; 2048], nix::cmsg_space!(RawFd));
    let (len, mut files) = sparing_standard_streams(|| -> io::Result<_> {
        let into = &mut [IoSliceMut::new(&mut bytes)];
        let message =
            recvmsg::<()>(socket.as_raw_fd(), into, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
        let numbers = message.cmsgs()?.flat_map(|it| match it {
            ControlMessageOwned::ScmRights(numbers) => numbers,
            _ => Vec::new(),
        });
        // SAFETY: the kernel has just made these descriptors, and nothing else knows them.
        Ok((message.bytes, Vec::from_iter(numbers.map(|it| Private::new(unsafe { File::from_raw_fd(it) })))))
    })?;
    bytes.truncate(len);
    if len == 0 { Err(hung_up()) } else { Ok((bytes, files.pop())) }
}
