//! What one rank adds to the job's summary.

use std::cmp::Reverse;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::names::{Names, Party};
use crate::engine::{Engine, Envelope};
use crate::stats::Stats;

/// With these, a digest fits a handshake's message.
const MAX_AWAITED: usize = 8;
const MAX_TEXT_BYTES: usize = 240;
/// How many reasons one wait is shared among.
const MAX_REASONS: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Digest {
    pub rank: u32,
    pub host: String,
    pub ran: Duration,
    pub waited: Duration,
    /// The ranks that it waited for longest.
    pub awaited: Vec<(u32, Duration)>,
    pub stats: Stats,
    pub why_tcp: Option<String>,
    pub fall_backs: Vec<String>,
}

impl Digest {
    pub fn encode(mut self) -> Vec<u8> {
        for text in self.fall_backs.iter_mut().chain(&mut self.why_tcp) {
            if let Some((end, _)) = text.char_indices().find(|&(start, _)| start > MAX_TEXT_BYTES) {
                text.replace_range(end.., "...");
            }
        }
        postcard::to_stdvec(&self).expect("these types always encode")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// How long a rank has waited, and for whom.
pub struct WaitingTimes {
    pub total: Duration,
    by_rank: FxHashMap<u32, Duration>,
}

impl Default for WaitingTimes {
    fn default() -> Self {
        let by_rank = FxHashMap::with_capacity_and_hasher(MAX_REASONS, Default::default());
        Self { total: Duration::ZERO, by_rank }
    }
}

impl WaitingTimes {
    /// Shares some time among the ranks that have something outstanding now. A wildcard names nobody.
    pub fn add<T, H: Names>(&mut self, time: Duration, engine: &Engine<T, H>, probe: Option<Envelope>) {
        let patterns = probe.into_iter().chain(engine.posted(MAX_REASONS / 4).map(|it| it.envelope));
        let sources = patterns.map(|it| Party::source_of(it, engine.names()).world_rank);
        let reasons = sources.chain(engine.awaited_peers().map(|peer| engine.rank_of_peer(peer)));
        let (mut ranks, mut count) = ([0; MAX_REASONS], 0);
        for rank in reasons.take(MAX_REASONS).flatten() {
            if !ranks[..count].contains(&rank) {
                (ranks[count], count) = (rank, count + 1);
            }
        }
        self.total += time;
        ranks[..count].iter().for_each(|&rank| *self.by_rank.entry(rank).or_default() += time / count as u32);
    }

    pub fn longest(&self) -> Vec<(u32, Duration)> {
        let mut all = Vec::from_iter(self.by_rank.iter().map(|(&rank, &time)| (rank, time)));
        all.sort_unstable_by_key(|&(rank, time)| (Reverse(time), rank));
        all.truncate(MAX_AWAITED);
        all
    }
}
