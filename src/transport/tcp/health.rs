//! Tells a host that has gone silent from a rank that is merely not reading.
//!
//! `TCP_USER_TIMEOUT` cannot: it also ends a connection whose window stays shut, as a computing rank's does.
//! So idle connections rely on keep-alive, and those with data outstanding on the kernel's own counts.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

pub fn configure(socket: &Socket, timeout: Duration) -> io::Result<()> {
    // The kernel takes whole seconds, up to 32767.
    let share = |parts: u64| Duration::from_secs((timeout.as_secs() / parts).clamp(1, 32767));
    let probes = (timeout.as_secs() / 2 / share(8).as_secs()).max(2) as u32;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(share(2)).with_interval(share(8)).with_retries(probes),
    )?;
    socket.set_tcp_nodelay(true)
}

/// Whether the other host has left data or probes unanswered for this long. `None` if nothing is outstanding.
pub fn is_silent(socket: &Socket, timeout: Duration) -> Option<bool> {
    // SAFETY: the structure is plain integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (mut len, mut queued) = (size_of_val(&info) as libc::socklen_t, 0 as libc::c_int);
    // SAFETY: each call writes at most the size of the variable that it is given.
    let failed = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        ) != 0
            || libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut queued) != 0
    };
    let is_ignored = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
    (!failed && queued > 0)
        .then(|| is_ignored && Duration::from_millis(info.tcpi_last_ack_recv.into()) > timeout)
}
