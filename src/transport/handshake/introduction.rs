//! The callee's reading of a caller's first words.

use super::format::{Hello, PREAMBLE_LEN, Reader, check_preamble};
use crate::card::Secret;

#[derive(Default)]
pub struct Introduction {
    preamble: Vec<u8>,
    hello: Reader,
}

impl Introduction {
    /// The most bytes to give it next. Nothing past the preamble is taken from a stranger.
    pub fn wanted(&self) -> usize {
        match PREAMBLE_LEN - self.preamble.len() {
            0 => self.hello.wanted(),
            missing => missing,
        }
    }

    /// Fails with what to tell the caller, if anything.
    pub fn receive(&mut self, bytes: &[u8], secret: &Secret) -> Result<Option<Hello>, Option<String>> {
        if self.preamble.len() == PREAMBLE_LEN {
            return self.hello.receive(bytes).map_err(|_| None);
        }
        self.preamble.extend_from_slice(bytes);
        self.preamble.first_chunk().map_or(Ok(()), |preamble| check_preamble(preamble, secret)).map(|()| None)
    }
}
