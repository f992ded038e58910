//! Asks a live rank on this node what it waits for.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ferry::runtime::desk;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_LISTED: usize = 16;

pub struct Answer {
    pub json: serde_json::Value,
    pub text: String,
}

/// What `/proc` says of a process.
struct Process {
    id: u32,
    /// As it knows itself, which differs in a container.
    own_id: u32,
    parent: u32,
    user: u32,
    is_stopped: bool,
}

impl Process {
    fn find(id: u32) -> Option<Self> {
        let status = String::from_utf8_lossy(&fs::read(format!("/proc/{id}/status")).ok()?).into_owned();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::split_whitespace);
        Some(Self {
            // It may have been given a thread's.
            id: field("Tgid:")?.next()?.parse().ok()?,
            own_id: field("NStgid:").or(field("Tgid:"))?.last()?.parse().ok()?,
            parent: field("PPid:")?.next()?.parse().ok()?,
            user: field("Uid:")?.nth(1)?.parse().ok()?,
            is_stopped: field("State:")?.next()?.eq_ignore_ascii_case("t"),
        })
    }

    /// The names that its socket may have.
    fn desks(&self) -> Vec<String> {
        let sockets = fs::read(format!("/proc/{}/net/unix", self.id)).unwrap_or_default();
        let prefix = desk::name_prefix(self.own_id);
        let text = String::from_utf8_lossy(&sockets);
        let names = text.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        names.filter(|name| name.starts_with(&prefix)).map(String::from).collect()
    }

    /// `None` if the socket is another process's.
    fn call(&self, name: &str) -> Option<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None).ok()?;
        // This also bounds the wait for a place in its queue.
        socket.set_write_timeout(Some(PATIENCE)).ok()?;
        socket.connect(&SockAddr::unix(format!("\0{name}")).ok()?).ok()?;
        let owner = getsockopt(&socket, sockopt::PeerCredentials).ok()?;
        (owner.pid() as u32 == self.id).then(|| OwnedFd::from(socket).into())
    }

    fn ranks_below(&self) -> Vec<String> {
        let ids = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = Vec::from_iter(ids.filter_map(|it| Process::find(it.file_name().to_str()?.parse().ok()?)));
        let mut family = vec![self];
        for index in 0..all.len() {
            let Some(parent) = family.get(index).map(|it| it.id) else { break };
            family.extend(all.iter().filter(|it| it.parent == parent));
        }
        family
            .iter()
            .filter(|it| !it.desks().is_empty())
            .take(MAX_LISTED)
            .map(|it| it.id.to_string())
            .collect()
    }
}

pub fn ask(id: u32) -> Result<Answer, String> {
    let process = Process::find(id).ok_or(format!("there is no process {id} on this node"))?;
    let (user, names) = (process.user, process.desks());
    if user != geteuid().as_raw() {
        return Err(format!(
            "process {id} is another user's, and only its own may ask: try sudo -u '#{user}'"
        ));
    } else if names.is_empty() {
        return Err(match process.ranks_below().join(" ").as_str() {
            "" => format!(
                "process {id} is no rank on ferry, is not between MPI_Init and MPI_Finalize, or has INSPECTION off"
            ),
            ranks => format!("process {id} is no rank, but these below it are: {ranks}"),
        });
    } else if process.is_stopped {
        return Err(format!("process {id} is stopped, by a signal or a debugger, and cannot answer"));
    }
    let mut stream = names.iter().find_map(|name| process.call(name)).ok_or(format!(
        "cannot reach process {id}: if it has a network namespace of its own, ask under nsenter --net --target {id}"
    ))?;
    let mut words = String::new();
    stream
        .set_read_timeout(Some(PATIENCE))
        .and_then(|()| stream.read_to_string(&mut words))
        .map_err(silence(id))?;
    let answer =
        words.split_once('\n').and_then(|(json, text)| Some((serde_json::from_str(json).ok()?, text)));
    let (json, text) = answer.ok_or(format!(
        "process {id} gave no answer: it is finalizing, its output is blocked, or ferry has failed"
    ))?;
    Ok(Answer { json, text: text.into() })
}

fn silence(id: u32) -> impl Fn(io::Error) -> String {
    move |error| match error.kind() {
        ErrorKind::WouldBlock => format!("process {id} has not answered in {} s", PATIENCE.as_secs()),
        _ => format!("cannot read the answer of process {id}: {error}"),
    }
}
