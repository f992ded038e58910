//! A piece of an operation: which bytes of a window it is for, and doing it to them.

use crate::engine::frame::{Action, BadFrame, HEADER_LEN};
use crate::engine::host::{Block, Host};
use crate::memory::{Exposed, ReceiveBuffer, SendBuffer};
use crate::transport::MAX_APPEND;

/// The most that a piece carries, or fetches.
pub const MAX_PAYLOAD: usize = MAX_APPEND - HEADER_LEN;
pub const RUN_LEN: usize = 24;

/// Equal blocks at equal distances.
#[derive(Clone, Copy)]
pub struct Run {
    first: Block,
    count: u32,
    /// It may be negative, and wraps.
    stride: u64,
}

impl Run {
    /// Adds a block to a list of runs.
    pub fn extend(runs: &mut Vec<Self>, block: Block) {
        match runs.last_mut().filter(|run| run.first.len == block.len) {
            Some(run) if run.count == 1 => {
                (run.count, run.stride) = (2, block.offset.wrapping_sub(run.first.offset))
            }
            Some(run) if run.offset(run.count) == block.offset => run.count += 1,
            _ => runs.push(Self { first: block, count: 1, stride: 0 }),
        }
    }

    fn offset(&self, index: u32) -> u64 {
        self.first.offset.wrapping_add(self.stride.wrapping_mul(index.into()))
    }

    fn blocks(self) -> impl Iterator<Item = Block> {
        (0..self.count).map(move |index| Block { offset: self.offset(index), ..self.first })
    }

    pub fn encode(self) -> [[u8; 8]; 3] {
        [self.first.offset, self.first.len as u64 | u64::from(self.count) << 32, self.stride]
            .map(u64::to_le_bytes)
    }

    fn decode(bytes: &[u8; RUN_LEN]) -> Self {
        let [offset, sizes, stride] =
            std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        Self { first: Block { offset, len: sizes as u32 as usize }, count: (sizes >> 32) as u32, stride }
    }
}

pub struct Piece<'a> {
    window: u16,
    action: Action,
    recipe: u64,
    operand: &'a [u8],
    runs: &'a [[u8; RUN_LEN]],
}

impl<'a> Piece<'a> {
    pub fn parse(
        window: u16,
        action: Action,
        recipe: u64,
        runs: u32,
        payload: &'a [u8],
    ) -> Result<Self, BadFrame> {
        const BAD: BadFrame = BadFrame("a malformed piece of an operation");
        let (operand, runs) =
            payload.split_at(payload.len().checked_sub(runs as usize * RUN_LEN).ok_or(BAD)?);
        let runs = runs.as_chunks().0;
        let len = runs.iter().map(Run::decode).try_fold(0, |len: usize, Run { first, count, .. }| {
            // A check of one block takes no time or room, however long that is.
            let bytes = if action == Action::Check && count == 1 { 0 } else { first.len * count as usize };
            len.checked_add(bytes).filter(|&len| len <= MAX_PAYLOAD && first.len > 0)
        });
        len.filter(|len| len * action.operands() == operand.len()).ok_or(BAD)?;
        Ok(Self { window, action, recipe, operand, runs })
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        self.runs.iter().flat_map(|run| Run::decode(run).blocks())
    }

    /// Adds what it fetches to an empty `fetched`. False, with nothing touched, unless all its bytes are in the window.
    pub fn apply(&self, memory: &Exposed, host: &mut impl Host, fetched: &mut Vec<u8>) -> bool {
        if !self.blocks().all(|block| memory.at::<false>(block.offset, block.len).is_some()) {
            return false;
        }
        match self.action {
            Action::Check => {}
            Action::Put => self.scatter(memory, self.operand),
            Action::Get => self.gather(memory, fetched),
            _ => {
                host.guard(self.window, true);
                self.update(memory, host, fetched);
                host.guard(self.window, false);
            }
        }
        true
    }

    fn update(&self, memory: &Exposed, host: &mut impl Host, old: &mut Vec<u8>) {
        if self.action != Action::Replace {
            self.gather(memory, old);
        }
        let len = old.len();
        match self.action {
            Action::Replace | Action::FetchAndReplace => self.scatter(memory, self.operand),
            Action::Swap if self.operand[len..] == old[..] => self.scatter(memory, &self.operand[..len]),
            Action::Reduce | Action::FetchAndReduce => {
                // The front is aligned, and is worked on. What is fetched waits behind it.
                old.extend_from_within(..if self.action.fetches() { len } else { 0 });
                host.reduce(self.recipe, self.operand, &mut old[..len]);
                self.scatter(memory, &old[..len]);
                old.drain(..len);
            }
            _ => {}
        }
    }

    fn gather(&self, memory: &Exposed, into: &mut Vec<u8>) {
        for Block { offset, len } in self.blocks() {
            into.extend_from_slice(
                memory.at(offset, len).as_ref().and_then(SendBuffer::bytes).expect("it was checked"),
            );
        }
    }

    fn scatter(&self, memory: &Exposed, mut from: &[u8]) {
        for Block { offset, len } in self.blocks() {
            let mut block = memory.at(offset, len);
            let into = block.as_mut().and_then(ReceiveBuffer::bytes_mut).expect("it was checked");
            into.copy_from_slice(from.split_off(..len).expect("it was parsed"));
        }
    }
}
