//! The MPI library's part: a rank's requests, their memory, and what it knows of the other ranks.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use fastrand::Rng;
use ferry::card::Card;
use ferry::config::Settings;
use ferry::engine::{ANY, Block, Endpoint, Engine, Envelope, Host, Identity, Request};
use ferry::memory::Buffer;
use ferry::transport::{Caller, PeerId};

use crate::adapter::Adapter;
use crate::fabric::Fabric;
use crate::model::IGNORED_TAG_BIT;
use crate::window_model;

pub type Rank = Engine<Adapter, Program>;

/// What a receive's buffer holds at first, and a send's once it has ended.
pub const BLANK: u8 = 0xee;

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Send { message: usize, is_sync: bool },
    Packet { to: usize },
    Receive { pattern: Envelope },
    Window,
}

pub struct Operation {
    pub purpose: Purpose,
    pub memory: Vec<u8>,
    is_contiguous: bool,
    /// How far packing or unpacking has got.
    cursor: usize,
    pub is_pending: bool,
    pub awaits_cancel: bool,
}

impl Operation {
    pub fn addresses(&self) -> Range<usize> {
        self.memory.as_ptr().addr()..self.memory.as_ptr().addr() + self.memory.len()
    }

    fn next_bytes(&mut self, len: usize) -> &mut [u8] {
        assert!(self.is_pending, "a buffer was used after its request had ended");
        self.cursor += len;
        &mut self.memory[self.cursor - len..self.cursor]
    }
}

/// As in CH3, each side says goodbye once its own sends have ended, and closes when both have said it.
#[derive(Clone, Default)]
pub struct Link {
    pub peer: Option<PeerId>,
    pub has_said_goodbye: bool,
    pub has_heard_goodbye: bool,
    /// There will be no further connection.
    pub is_finished: bool,
    pub is_lost: bool,
    /// The sends on this connection that have not been cancelled yet.
    pub cancellable: Vec<Request>,
}

pub struct Program {
    pub operations: Vec<Operation>,
    pub links: Vec<Link>,
    /// The engine's handle and the model's number for each message that a matched probe has taken.
    pub probed: Vec<(usize, usize)>,
    /// What is left of each scattered target.
    pub layouts: Vec<VecDeque<Block>>,
    /// Then only its datatypes may be used.
    pub is_computing: bool,
    fails_wildcards: bool,
    is_one_job: bool,
    rng: Rng,
}

impl Program {
    pub fn start(rank: usize, fabric: &Rc<RefCell<Fabric>>) -> Rank {
        static DEFAULTS: LazyLock<Settings> = LazyLock::new(Settings::default);
        let adapter = Adapter::new(rank, Rc::clone(fabric));
        let Fabric { plan, rng, .. } = &mut *fabric.borrow_mut();
        let program = Self {
            operations: Vec::new(),
            links: vec![Link::default(); plan.ranks],
            probed: Vec::new(),
            layouts: Vec::new(),
            is_computing: false,
            fails_wildcards: plan.fails_wildcards,
            is_one_job: plan.is_one_job,
            rng: rng.fork(),
        };
        let settings =
            Settings { requests: plan.requests, unexpected_limit: plan.unexpected_limit, ..DEFAULTS.clone() };
        let group = if plan.is_one_job { "" } else { "a job of its own" };
        let mut engine = Engine::new(adapter, program, &settings, group, IGNORED_TAG_BIT);
        engine.set_background(rng.u8(..4) > 0, plan.merges);
        engine
    }

    pub fn begin(&mut self, purpose: Purpose, memory: Vec<u8>, is_contiguous: bool) -> Request {
        self.operations.push(Operation {
            purpose,
            memory,
            is_contiguous,
            cursor: 0,
            is_pending: true,
            awaits_cancel: false,
        });
        Request(self.operations.len() - 1)
    }

    pub fn buffer<const IS_WRITABLE: bool>(&mut self, request: Request) -> Buffer<IS_WRITABLE> {
        let Operation { memory, is_contiguous, .. } = &mut self.operations[request.0];
        if !*is_contiguous {
            return Buffer::scattered(memory.len());
        }
        // SAFETY: the memory lasts as long as the engine, and is left alone until its request has ended.
        unsafe { Buffer::contiguous(memory.as_mut_ptr(), memory.len()) }
    }

    pub fn lend<const IS_WRITABLE: bool>(
        &mut self,
        purpose: Purpose,
        memory: Vec<u8>,
        is_contiguous: bool,
    ) -> (Request, Buffer<IS_WRITABLE>) {
        let request = self.begin(purpose, memory, is_contiguous);
        (request, self.buffer(request))
    }
}

/// The peer for a rank, which is called if it has none.
pub fn reach(engine: &mut Rank, to: usize) -> PeerId {
    let peer = engine.host().links[to].peer.unwrap_or_else(|| {
        let card = Card { port: to as u16, ..Card::default() };
        let rank = engine.host().is_one_job.then_some(to as u32);
        engine.connect(Endpoint(to), rank, card, Caller::Port { tag: 0 })
    });
    *engine.host().links[to].peer.insert(peer)
}

pub fn depends(pattern: Envelope, rank: usize, fails_wildcards: bool) -> bool {
    pattern.source == rank as i32 || (pattern.source == ANY && fails_wildcards)
}

impl Host for Program {
    fn pack(&mut self, request: Request, into: &mut [u8]) {
        into.copy_from_slice(self.operations[request.0].next_bytes(into.len()));
    }

    fn unpack(&mut self, request: Request, from: &[u8]) {
        self.operations[request.0].next_bytes(from.len()).copy_from_slice(from);
    }

    fn locate(&mut self, request: Request, mut most: usize, blocks: &mut [Block]) -> usize {
        let (layout, mut count) = (&mut self.layouts[request.0], 0);
        while let Some(next) = layout.front_mut().filter(|_| most > 0 && count < blocks.len()) {
            let len = next.len.min(most);
            blocks[count] = Block { len, ..*next };
            (next.offset, next.len) = (next.offset + len as u64, next.len - len);
            (count, most) = (count + 1, most - len);
            if next.len == 0 {
                layout.pop_front();
            }
        }
        count
    }

    fn reduce(&mut self, recipe: u64, from: &[u8], into: &mut [u8]) {
        window_model::reduce(recipe, from, into);
    }

    fn depends_on(&mut self, request: Request, endpoint: Endpoint) -> bool {
        assert!(!self.is_computing);
        let Purpose::Receive { pattern } = self.operations[request.0].purpose else {
            panic!("not a receive")
        };
        depends(pattern, endpoint.0, self.fails_wildcards)
    }

    fn identify(&mut self, caller: &Caller) -> Identity {
        assert!(!self.is_computing);
        let &Caller::Rank { rank, .. } = caller else { panic!("the fabric names ranks") };
        match &self.links[rank as usize] {
            Link { is_finished: true, .. } => Identity::Finished,
            Link { peer: None, .. } if !self.is_one_job && self.rng.u8(..4) == 0 => Identity::Unknown,
            link => Identity::Known(Endpoint(rank as usize), link.peer),
        }
    }

    fn bind(&mut self, endpoint: Endpoint, peer: PeerId) {
        assert!(!self.is_computing);
        assert_eq!(self.links[endpoint.0].peer.replace(peer), None);
    }
}
