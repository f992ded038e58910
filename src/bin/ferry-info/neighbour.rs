//! Whether one rank of a node may read another's memory. A child reads this process: Yama would let a parent read its
//! child, but ranks are siblings.

use std::io;
use std::process::Command;

use ferry::transport::node::single_copy::{Mark, Source};
use nix::unistd::getppid;

pub fn try_single_copy() -> io::Result<()> {
    let word = Box::new(u64::from(std::process::id()));
    let address = Mark::of(&word).address.to_string();
    let status = Command::new(std::env::current_exe()?).args(["--read-parent", &address]).status()?;
    match status.code() {
        Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        None => Err(io::Error::other(format!("a trial ended with {status}"))),
    }
}

/// The child's part. Returns its exit status.
pub fn read_parent(address: u64) -> u8 {
    let source = Source { process: getppid(), mark: Mark { address, value: getppid().as_raw() as u64 } };
    source.read(address, &mut [0; 8]).map_or_else(|errno| errno as u8, |()| 0)
}
