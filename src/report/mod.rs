//! What ferry tells the user: log lines, and notices that a large job must not print a thousand times.

mod claim;
mod losses;

use std::hash::BuildHasher;
use std::io::Write;

use once_cell::sync::OnceCell;
use rustc_hash::{FxBuildHasher, FxHashMap};

use claim::Claim;
use losses::Losses;

const MAX_RECORD: usize = 3;

static SPEAKER: OnceCell<String> = OnceCell::new();

pub fn host_name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "unknown".into(), |name| name.to_string_lossy().into_owned())
}

/// Starts the logger. A process that initialises MPI again keeps its first one.
pub fn start_logging(filter: &str, rank: u32) {
    SPEAKER.get_or_init(|| format!("ferry[{}:{rank}]", host_name()));
    let mut builder = env_logger::Builder::new();
    builder.parse_filters(filter).format(|out, record| {
        out.write_all(line(&record.level().as_str().to_ascii_lowercase(), record.args()).as_bytes())
    });
    let _ = builder.try_init();
}

/// Prints what the user asked for by name, whatever the filter, in one write.
pub fn print(label: &str, text: impl std::fmt::Display) {
    let lines = String::from_iter(text.to_string().lines().map(|text| line(label, text)));
    let _ = std::io::stderr().write_all(lines.as_bytes());
}

fn line(label: &str, text: impl std::fmt::Display) -> String {
    format!("{} {label}: {text}\n", SPEAKER.get().map_or("ferry", String::as_str))
}

/// Warnings that one rank gives for all those on its node, or for the whole job.
#[derive(Default)]
pub struct Notices {
    job: String,
    /// Gathered during start-up, until it is known whether rank 0 has the same to say.
    early: Vec<String>,
    speaks_early: bool,
    topics: Vec<&'static str>,
    claims: Vec<Claim>,
    /// How often each subject has changed, and the claim to its last change.
    changes: FxHashMap<String, (u32, Option<Claim>)>,
    losses: Losses,
    /// What this rank has had to say, whoever has said it: the first few.
    record: Vec<String>,
    has_lost_peers: bool,
}

impl Notices {
    pub fn new(job: &str) -> Self {
        Self { job: job.into(), ..Self::default() }
    }

    /// For a setting that was mistyped, which is no fall-back.
    pub fn add_misspelling(&mut self, text: String) {
        self.early.push(text);
    }

    pub fn add_early(&mut self, text: String) {
        self.keep(&text);
        self.early.push(text);
    }

    fn keep(&mut self, text: &str) {
        if self.record.len() < MAX_RECORD && !self.record.iter().any(|it| it == text) {
            self.record.push(text.into());
        }
    }

    pub fn record(&self) -> &[String] {
        &self.record
    }

    pub fn has_lost_peers(&self) -> bool {
        self.has_lost_peers
    }

    /// Ends start-up, and returns a digest of its notices for the card: 0 if there are none.
    pub fn seal(&mut self) -> u32 {
        let digest = self.digest();
        self.speaks_early = digest != 0 && self.claim(&digest.to_string());
        digest
    }

    fn digest(&self) -> u32 {
        if self.early.is_empty() { 0 } else { FxBuildHasher.hash_one(&self.early) as u32 | 1 }
    }

    /// Whether this rank has start-up notices, and is the first on its node to have them.
    pub fn speaks_for_node(&self) -> bool {
        self.speaks_early
    }

    /// Prints the start-up notices, unless rank 0 prints the same or another rank speaks for this node.
    pub fn announce(&mut self, is_first_rank: bool, first_digest: Option<u32>) {
        if is_first_rank || (self.speaks_early && first_digest != Some(self.digest())) {
            self.early.iter().for_each(|text| log::warn!("{text}"));
        }
        self.early = Vec::new();
    }

    /// Warns once for this topic on this node.
    pub fn once(&mut self, topic: &'static str, text: impl FnOnce() -> String) {
        if self.cover(topic) {
            let text = text();
            self.keep(&text);
            if self.claim(topic) {
                log::warn!("{text}");
            }
        }
    }

    /// Warns of a change in something that this node's ranks share, unless another of them has.
    pub fn change(&mut self, subject: &str, text: String) {
        self.keep(&text);
        let (count, claim) = self.changes.entry(subject.into()).or_default();
        *count += 1;
        if let Some(taken) = Claim::take(&self.job, (subject, *count)) {
            *claim = Some(taken);
            log::warn!("{text}");
        }
    }

    /// Keeps this rank from warning of a topic. False if it was covered already.
    pub fn cover(&mut self, topic: &'static str) -> bool {
        let is_new = !self.topics.contains(&topic);
        self.topics.extend(is_new.then_some(topic));
        is_new
    }

    pub fn peer_lost(&mut self, peer: &str, cause: &str) {
        self.has_lost_peers = true;
        self.losses.report(&self.job, peer, cause);
    }

    fn claim(&mut self, topic: &str) -> bool {
        Claim::take(&self.job, topic).map(|claim| self.claims.push(claim)).is_some()
    }
}
