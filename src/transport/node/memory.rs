//! A segment of shared memory. It is a file with no name, so it needs no room in `/dev/shm`, only a process that is
//! handed it can open it, and it goes with the last of those.

use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicU64;

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

use super::single_copy::Source;
use crate::memory::Mapping;
use crate::process::descriptor::Private;
use crate::transport::mailbox::{Layout, Segment};
use crate::transport::tcp::poller::WatchedSocket;

/// Every page is allocated here and the size is sealed, so that no access can raise SIGBUS.
pub fn create(layout: Layout) -> io::Result<Private<File>> {
    // The kernel would answer with a signal.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < layout.bytes() as u64 {
        return Err(io::Error::other(format!(
            "it takes {} KiB: raise ulimit -f",
            layout.bytes().div_ceil(1024)
        )));
    }
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = Private::open(|| Ok(File::from(memfd_create("ferry", flags)?)))?;
    // The kernel gives up, and starts again, at any signal.
    while let Err(error) = fallocate(&file, FallocateFlags::empty(), 0, layout.bytes() as libc::off_t) {
        (error == nix::Error::EINTR).then_some(()).ok_or(error)?;
    }
    fcntl(
        &file,
        FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL),
    )?;
    // For those who would open it through /proc.
    file.set_permissions(Permissions::from_mode(0o0))?;
    Ok(file)
}

pub struct SharedMemory {
    mapping: Mapping,
    /// To the neighbour that owns it. A byte wakes that process, and the socket's end shows its death.
    pub socket: Option<WatchedSocket>,
    /// Unless nothing can be fetched from it.
    pub source: Option<Source>,
}

impl SharedMemory {
    pub fn map(file: &File, layout: Layout) -> io::Result<Self> {
        if file.metadata()?.len() != layout.bytes() as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its shared memory has the wrong size"));
        }
        Ok(Self { mapping: Mapping::shared(file.as_fd(), layout.bytes())?, socket: None, source: None })
    }
}

impl Segment for SharedMemory {
    type Word = AtomicU64;

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.mapping.word(offset)
    }

    #[inline(always)]
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        self.mapping.bytes(range)
    }

    #[inline(always)]
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.mapping.bytes_mut(range)
    }

    /// A socket that is full wakes its reader anyway, and one that is broken is noticed when it is read.
    #[cold]
    fn wake(&self) {
        self.socket.iter().for_each(|socket| _ = socket.send_with_flags(&[0], libc::MSG_NOSIGNAL));
    }
}
