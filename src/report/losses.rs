//! Says which peers have been lost: each once on a node, and only a few when many go together.

use std::time::{SystemTime, UNIX_EPOCH};

use super::claim::Claim;
use crate::config::named;

/// How many lost peers a node's ranks name in one minute.
const MAX_NAMED: u32 = 3;

#[derive(Default)]
pub struct Losses {
    minute: u64,
    /// The first of this minute's lines that is not known to be taken.
    next_line: u32,
    claims: Vec<Claim>,
}

impl Losses {
    pub fn report(&mut self, job: &str, peer: &str, cause: &str) {
        let minute = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs() / 60);
        if minute != self.minute {
            *self = Self { minute, ..Self::default() };
        }
        let is_heard = log::log_enabled!(log::Level::Warn);
        match is_heard.then(|| self.take_line(job, peer)).flatten() {
            Some(MAX_NAMED) => {
                log::warn!("lost more peers, which {}=info names; the first is {peer}: {cause}", named("LOG"))
            }
            Some(_) => log::warn!("lost {peer}: {cause}"),
            None => log::info!("lost {peer}: {cause}"),
        }
    }

    fn take_line(&mut self, job: &str, peer: &str) -> Option<u32> {
        let for_peer = Claim::take(job, ("lost", peer))?;
        while self.next_line <= MAX_NAMED {
            let line = self.next_line;
            self.next_line += 1;
            if let Some(for_line) = Claim::take(job, ("loss", self.minute, line)) {
                self.claims.extend([for_peer, for_line]);
                return Some(line);
            }
        }
        None
    }
}
