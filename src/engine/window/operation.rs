//! An operation at its origin, and cutting it into pieces.

use super::pieces::{MAX_PAYLOAD, RUN_LEN, Run};
use crate::engine::frame::{Action, Verb, WindowFrame};
use crate::engine::host::{Block, Host, Request};
use crate::engine::matching::Receive;
use crate::memory::{SendBuffer, Span};
use crate::transport::Keys;

/// In a piece of a scattered target. The last few are kept for the rest of an element, which may have gaps.
const MAX_RUNS: usize = 96;
const SPARE_RUNS: usize = 4;
const MAX_CHECK: usize = 1 << 30;

/// Where in its target an operation's bytes are.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Offset(u64),
    /// See [`Host::locate`].
    Scattered(Request),
}

/// What an origin knows of the target's memory.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// Nothing: only the target knows what is in a dynamic window.
    Frames,
    /// It is this process's own, or is mapped here.
    Mapped(Span),
    /// It starts at this address, and the target's devices open it with these keys.
    Direct { base: u64, keys: Keys },
}

pub struct Operation {
    pub action: Action,
    /// The host's name for a reduction and its type, and the size of that type. No element is cut in two.
    pub recipe: u64,
    pub element: usize,
    /// How many of the target's bytes are left. It is not 0.
    pub len: usize,
    pub place: Place,
    /// The same place again, if it must first be checked so that a refusal touches nothing; and how much of it is left.
    pub rehearsal: Option<(Place, usize)>,
    pub route: Route,
    /// The request is for packing.
    pub operand: (Request, SendBuffer),
    pub expected: SendBuffer,
    pub result: Receive,
    /// Gets [`crate::engine::Event::Operated`].
    pub owner: Option<Request>,
}

impl Operation {
    /// The offset of a put or a get whose target is contiguous.
    pub fn plain_offset(&self) -> Option<u64> {
        let is_plain = matches!(self.action, Action::Put | Action::Get) && self.rehearsal.is_none();
        if let (Place::Offset(offset), true) = (self.place, is_plain) { Some(offset) } else { None }
    }

    pub fn advance(&mut self, len: usize) {
        self.len -= len;
        if let Place::Offset(offset) = &mut self.place {
            *offset = offset.wrapping_add(len as u64);
        }
    }

    /// Adds the next bytes of the operand to `into`.
    pub fn take_operand(&mut self, host: &mut impl Host, len: usize, into: &mut Vec<u8>) {
        let (request, data) = &mut self.operand;
        if let Some(bytes) = data.split_off_front(len).bytes() {
            return into.extend_from_slice(bytes);
        }
        into.resize(len, 0);
        host.pack(*request, into);
    }

    /// Puts the next piece in an empty `payload`. Returns its frame, and how many bytes it fetches.
    pub fn cut(
        &mut self,
        host: &mut impl Host,
        window: u16,
        runs: &mut Vec<Run>,
        payload: &mut Vec<u8>,
    ) -> (WindowFrame, usize) {
        runs.clear();
        let (action, len) = match &mut self.rehearsal {
            Some((place, left)) => {
                let most = if let Place::Offset(_) = place { MAX_CHECK } else { MAX_PAYLOAD };
                *left -= list(host, place, most.min(*left), 1, runs);
                self.rehearsal.take_if(|(_, left)| *left == 0);
                (Action::Check, 0)
            }
            None => {
                let room =
                    MAX_PAYLOAD - RUN_LEN * if let Place::Offset(_) = self.place { 1 } else { MAX_RUNS };
                let len =
                    list(host, &mut self.place, self.len.min(room - room % self.element), self.element, runs);
                self.len -= len;
                (self.action, len)
            }
        };
        if action.operands() > 0 {
            self.take_operand(host, len, payload);
            payload.extend_from_slice(self.expected.bytes().unwrap_or_default());
        }
        runs.iter().for_each(|run| payload.extend_from_slice(run.encode().as_flattened()));
        let frame = WindowFrame::new(window, Verb::Piece(action));
        let frame = WindowFrame { count: runs.len() as u32, word: self.recipe, size: payload.len(), ..frame };
        (frame, if action.fetches() { len } else { 0 })
    }
}

/// Lists the runs of whole elements among a place's next `most` bytes, and returns how many bytes those have.
fn list(host: &mut impl Host, place: &mut Place, most: usize, element: usize, runs: &mut Vec<Run>) -> usize {
    let request = match place {
        Place::Scattered(request) => *request,
        Place::Offset(offset) => {
            Run::extend(
                runs,
                Block { offset: std::mem::replace(offset, offset.wrapping_add(most as u64)), len: most },
            );
            return most;
        }
    };
    let (mut blocks, mut len) = ([Block::default(); MAX_RUNS], 0usize);
    loop {
        let (wanted, room) = match (MAX_RUNS - SPARE_RUNS).saturating_sub(runs.len()) {
            0 => (len.next_multiple_of(element) - len, MAX_RUNS - runs.len()),
            room => (most - len, room),
        };
        let count =
            if wanted > 0 && room > 0 { host.locate(request, wanted, &mut blocks[..room]) } else { 0 };
        if count == 0 {
            assert!(
                len > 0 && len % element == 0,
                "a target's datatype ends before its size, or inside an element"
            );
            return len;
        }
        for &block in blocks[..count].iter().filter(|block| block.len > 0) {
            Run::extend(runs, block);
            len += block.len;
        }
    }
}
