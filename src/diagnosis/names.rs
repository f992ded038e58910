//! Turns the numbers on the wire into what the program calls them.

use serde::Serialize;

use crate::engine::{ANY, Envelope};

/// What the MPI library knows of its communicators. Any thread that holds the engine may ask.
pub trait Names {
    /// That of the program's communicator, or window, which a context belongs to.
    fn communicator(&self, context: u16) -> Option<String>;
    /// Of a member of a context's communicator. `None` for a process of another job.
    fn world_rank(&self, context: u16, rank: i32) -> Option<u32>;
    /// The kind of collective step that uses a tag, such as `barrier`.
    fn collective_step(&self, tag: i32) -> Option<&'static str>;
}

/// Both hosts give collectives the odd context of each pair.
pub fn is_collective(context: u16) -> bool {
    context % 2 == 1
}

/// The process at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Party {
    /// As the program names it in the communicator: -1 for any. Unknown for a send, and in a collective.
    pub source: Option<i32>,
    pub world_rank: Option<u32>,
}

impl Party {
    pub fn source_of(Envelope { context, source, .. }: Envelope, names: &impl Names) -> Self {
        let world_rank = (source != ANY).then(|| names.world_rank(context, source)).flatten();
        Self { source: (!is_collective(context) || world_rank.is_none()).then_some(source), world_rank }
    }

    pub fn in_world(world_rank: Option<u32>) -> Self {
        Self { source: None, world_rank }
    }
}

impl std::fmt::Display for Party {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.source, self.world_rank) {
            (Some(ANY), _) => write!(out, "any source"),
            (Some(rank), Some(world)) if rank as u32 != world => {
                write!(out, "rank {rank} (world rank {world})")
            }
            (Some(rank), _) => write!(out, "rank {rank}"),
            (None, Some(world)) => write!(out, "rank {world}"),
            (None, None) => write!(out, "a process of another job"),
        }
    }
}

pub fn communicator(context: u16, names: &impl Names) -> String {
    names
        .communicator(context)
        .unwrap_or_else(|| format!("context {context}, which has no communicator here"))
}

/// As in `tag 7`.
pub fn subject(Envelope { context, tag, .. }: Envelope, names: &impl Names) -> String {
    match (is_collective(context), tag) {
        (true, _) => step(names.collective_step(tag)),
        (false, ANY) => "any tag".into(),
        (false, tag) => format!("tag {tag}"),
    }
}

pub fn step(kind: Option<&str>) -> String {
    kind.map_or("a step of a collective".into(), |kind| format!("a collective's {kind} step"))
}
