//! Where `ferry-info --job` asks: a socket with a thread of its own, which sleeps until somebody calls.
//!
//! A caller sends nothing, and gets one line of JSON and then the same as text. So the two need not be of one version.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::bell::EventBell;
use super::handover::Bell;
use crate::process::descriptor::Private;
use crate::process::thread;
use crate::transport::node::socket::check_user;

/// A caller that does not read must not keep the next waiting, nor the end of the job.
const PATIENCE: Duration = Duration::from_secs(1);
const BACKLOG: i32 = 16;

/// How the abstract name of a process's socket begins. The rest is random: containers share the names but not the
/// numbers of processes, and another user could take a name that is known beforehand.
pub fn name_prefix(process: u32) -> String {
    format!("ferry-job-{process}-")
}

pub struct Desk {
    closing: EventBell,
    thread: JoinHandle<()>,
}

impl Desk {
    pub fn open(answer: impl Fn() -> Option<String> + Send + 'static) -> io::Result<Self> {
        let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let name = SockAddr::unix(format!("\0{}{random:x}", name_prefix(std::process::id())))?;
        let listener = Private::open(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))?;
        listener.bind(&name)?;
        listener.listen(BACKLOG)?;
        let closing = EventBell::new()?;
        let bell = closing.clone();
        let thread = thread::spawn("ferry-desk", move || {
            // A blocking `accept` would hold a descriptor's number while it waited.
            while !bell.wait(Some(listener.as_fd()), None) {
                match Private::open(|| listener.accept4(libc::SOCK_CLOEXEC).map(|(socket, _)| socket)) {
                    Ok(caller) => _ = serve(&caller, &answer),
                    // With no descriptor to be had, the call stays in the queue.
                    Err(_) => _ = bell.wait(None, Some(PATIENCE / 10)),
                }
            }
        })?;
        Ok(Self { closing, thread })
    }

    pub fn close(self) {
        self.closing.ring();
        let _ = self.thread.join();
    }
}

fn serve(mut caller: &Socket, answer: impl Fn() -> Option<String>) -> io::Result<()> {
    check_user(caller)?;
    caller.set_write_timeout(Some(PATIENCE))?;
    // The thread blocks SIGPIPE.
    caller.write_all(answer().unwrap_or_default().as_bytes())
}
