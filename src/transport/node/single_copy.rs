//! Reads and writes another process's memory, where the kernel allows that.

use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

/// The kernel moves under 2 GiB in a call.
const MAX_READ: usize = 1 << 30;
/// A process that parts waits for one write.
pub const MAX_WRITE: usize = 4 << 20;

/// A random word in a process's memory, which tells it from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub address: u64,
    pub value: u64,
}

impl Mark {
    pub fn of(word: &u64) -> Self {
        Self { address: std::ptr::from_ref(word).expose_provenance() as u64, value: *word }
    }
}

#[derive(Clone, Copy)]
pub struct Source {
    pub process: Pid,
    pub mark: Mark,
}

impl Source {
    pub fn read(self, from: u64, into: &mut [u8]) -> Result<(), Errno> {
        for (base, piece) in (from as usize..).step_by(MAX_READ).zip(into.chunks_mut(MAX_READ)) {
            let (len, mut mark) = (piece.len(), [0; 8]);
            let theirs =
                [RemoteIoVec { base, len }, RemoteIoVec { base: self.mark.address as usize, len: 8 }];
            let ours = &mut [IoSliceMut::new(piece), IoSliceMut::new(&mut mark)];
            if process_vm_readv(self.process, ours, &theirs)? != len + 8 {
                return Err(Errno::EFAULT);
            } else if u64::from_ne_bytes(mark) != self.mark.value {
                return Err(Errno::ESRCH);
            }
        }
        Ok(())
    }

    /// Takes up to [`MAX_WRITE`] bytes. No call both reads and writes, so the mark is read just before.
    pub fn write(self, to: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.read(self.mark.address, &mut [0])?;
        let theirs = RemoteIoVec { base: to as usize, len: bytes.len() };
        let written = process_vm_writev(self.process, &[IoSlice::new(bytes)], &[theirs])?;
        (written == bytes.len()).then_some(()).ok_or(Errno::EFAULT)
    }
}
