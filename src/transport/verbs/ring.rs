//! Rings that busy peers write their small chunks into, and that this rank polls.
//!
//! Chunk `n` goes into cell `n % cells`. There are at least as many cells as credits, so none is overwritten
//! before it has been read.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::chunk::{CELL_LEN, HEADER_LEN, Header, checksum};
use super::sys::{Domain, Registration};
use crate::memory::{Access, Mapping, page_size};
use crate::transport::Remote;

pub fn cells(credits: u32) -> u64 {
    credits.next_power_of_two().into()
}

/// Each is registered alone, so that its key opens nothing else.
pub struct Ring {
    start: usize,
    _registration: Registration,
    pub remote: Remote,
}

pub struct Rings {
    memory: Mapping,
    cells: u64,
    ring_len: usize,
    count: usize,
    free: Vec<usize>,
    /// The cell last read, copied out so that the peer cannot change it after the check.
    copy: Box<[[u8; 8]; (CELL_LEN - HEADER_LEN) / 8]>,
}

impl Rings {
    pub fn new(count: usize, credits: u32) -> io::Result<Self> {
        let cells = cells(credits);
        let ring_len = (cells as usize * CELL_LEN).next_multiple_of(page_size());
        let memory = Mapping::new(count.max(1) * ring_len, false)?;
        let free = (0..count).map(|index| index * ring_len).collect();
        Ok(Self { memory, cells, ring_len, count, free, copy: Box::new([[0; 8]; _]) })
    }

    pub fn pinned_bytes(&self) -> usize {
        (self.count - self.free.len()) * self.ring_len
    }

    pub fn max_bytes(&self) -> usize {
        self.count * self.ring_len
    }

    pub fn take(&mut self, domain: &Arc<Domain>) -> Option<Ring> {
        let start = *self.free.last()?;
        let bytes = self.memory.bytes_mut(start..start + self.ring_len);
        bytes.fill(0);
        let Range { start: first, end } = bytes.as_ptr_range();
        let registration =
            domain.register(first.expose_provenance()..end.addr(), Access::RemoteWrite).ok()?;
        self.free.pop();
        let remote = Remote { address: first.addr() as u64, key: registration.remote_key() };
        Some(Ring { start, _registration: registration, remote })
    }

    pub fn give_back(&mut self, ring: Ring) {
        self.free.push(ring.start);
    }

    #[inline]
    fn word(&self, ring: &Ring, number: u64, index: usize) -> u64 {
        let start = ring.start + (number & (self.cells - 1)) as usize * CELL_LEN + index * 8;
        // SAFETY: the word is aligned and inside the mapping. The device may write it at any time, which is why
        // the read is volatile and no reference is made.
        u64::from_le(unsafe { self.memory.pointer(&(start..start + 8)).cast::<u64>().read_volatile() })
    }

    /// Whether this chunk has begun to arrive.
    #[inline]
    pub fn has_begun(&self, ring: &Ring, number: u64) -> bool {
        let header = Header::decode(self.word(ring, number, 0));
        header.number == number as u16 && header.len > 0
    }

    /// Copies a chunk out for [`Self::body`], if all of it is there.
    #[inline]
    pub fn read(&mut self, ring: &Ring, number: u64) -> Option<Header> {
        let word = self.word(ring, number, 0);
        let header = Header::decode(word);
        let words = header.len.div_ceil(8);
        if header.number != number as u16 || words > self.copy.len() {
            return None;
        }
        fence(Ordering::Acquire);
        for index in 0..words {
            self.copy[index] = self.word(ring, number, HEADER_LEN / 8 + index).to_le_bytes();
        }
        (self.word(ring, number, 1) == checksum(number, word, &self.copy[..words])).then_some(header)
    }

    #[inline]
    pub fn body(&self, len: usize) -> &[u8] {
        &self.copy.as_flattened()[..len]
    }
}
