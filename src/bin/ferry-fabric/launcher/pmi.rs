//! PMI-1, as Hydra and `srun --mpi=pmi2` speak it: lines of `name=value` on an inherited socket.

use std::fs::File;
use std::io::{BufRead, BufReader, Error, Result, Write};
use std::os::fd::{FromRawFd, RawFd};

use super::{Job, Rank, Store, variable};

/// Slurm reads 1,024 bytes of a line, whatever it says of values.
const LONGEST_VALUE: usize = 720;

pub struct Pmi {
    socket: BufReader<File>,
    store: String,
    longest_value: usize,
}

struct Reply(String);

impl Reply {
    fn field(&self, name: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn require(&self, name: &str) -> Result<&str> {
        self.field(name).ok_or_else(|| Error::other(format!("its answer {:?} has no {name}", self.0)))
    }
}

fn adopt(descriptor: usize) -> Result<File> {
    let is_socket = |&it: &RawFd| {
        let mut status = std::mem::MaybeUninit::uninit();
        // SAFETY: fstat takes any number, and has filled the structure in if it succeeds.
        unsafe {
            libc::fstat(it, status.as_mut_ptr()) == 0
                && status.assume_init().st_mode & libc::S_IFMT == libc::S_IFSOCK
        }
    };
    let socket = descriptor.try_into().ok().filter(is_socket);
    let socket = socket.ok_or_else(|| Error::other(format!("PMI_FD={descriptor} is not an open socket")))?;
    // SAFETY: it is open, and the launcher has left it for this alone.
    Ok(unsafe { File::from_raw_fd(socket) })
}

impl Pmi {
    pub fn join(descriptor: usize) -> Result<(Self, Job)> {
        let number = |name| variable(name).ok_or_else(|| Error::other(format!("it has not set {name}")));
        let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
        let socket = BufReader::new(adopt(descriptor)?);
        let mut pmi = Self { socket, store: String::new(), longest_value: LONGEST_VALUE };
        pmi.ask("init pmi_version=1 pmi_subversion=1")?;
        // Its count includes a NUL.
        let room: usize = pmi.ask("get_maxes")?.require("vallen_max")?.parse().map_err(Error::other)?;
        pmi.longest_value = room.clamp(3, LONGEST_VALUE) - 1;
        pmi.store = pmi.ask("get_my_kvsname")?.require("kvsname")?.into();
        let job = Job { name: pmi.store.clone(), rank, size };
        Ok((pmi, job))
    }

    fn ask(&mut self, command: &str) -> Result<Reply> {
        self.socket.get_mut().write_all(format!("cmd={command}\n").as_bytes())?;
        let mut reply = Reply(String::new());
        if self.socket.read_line(&mut reply.0)? == 0 {
            return Err(Error::other("it has hung up"));
        }
        if reply.field("rc").is_some_and(|code| code != "0") {
            return Err(Error::other(format!("it has refused: {}", reply.0.trim())));
        }
        Ok(reply)
    }
}

impl Store for Pmi {
    fn longest_value(&self) -> usize {
        self.longest_value
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.ask(&format!("put kvsname={} key={key} value={value}", self.store)).map(drop)
    }

    fn get(&mut self, _: Rank, key: &str) -> Result<String> {
        self.ask(&format!("get kvsname={} key={key}", self.store))?.require("value").map(String::from)
    }

    fn fence(&mut self, _: bool) -> Result<()> {
        self.ask("barrier_in").map(drop)
    }

    fn leave(&mut self) -> Result<()> {
        self.ask("finalize").map(drop)
    }
}
