//! Tells a burst of small sends, which gains from sharing a packet, from a lone one, which must leave at once.

/// How much a sender minds a short wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Never held: the caller may never poll again.
    Now,
    /// The caller waits on a request, and that sends what is held.
    Nonblocking,
}

/// How many sends of a burst leave one by one.
const LEADERS: u64 = 3;

/// A burst is a run of sends to one peer, with no poll between them, that come faster than they can leave
/// one by one. That test needs no constant, so it suits any clock, processor and network.
#[derive(Default)]
pub struct Burst {
    poll: u64,
    length: u64,
    last_send: u64,
    /// The quickest flush in this burst. While none has been timed, nothing is held.
    flush_cost: u64,
}

impl Burst {
    /// Counts a send, and says whether to hold it. If not, flush it and call [`Self::flushed`].
    #[inline]
    pub fn holds(&mut self, poll: u64, now: u64) -> bool {
        let continues = poll == self.poll && now.wrapping_sub(self.last_send) / 2 < self.flush_cost;
        self.length = if continues { self.length + 1 } else { 1 };
        (self.poll, self.last_send) = (poll, now);
        self.length > LEADERS
    }

    /// The time until now went on a held send, and is no gap.
    pub fn resume(&mut self, now: u64) {
        self.last_send = now;
    }

    #[inline]
    pub fn flushed(&mut self, now: u64) {
        let cost = now.wrapping_sub(self.last_send);
        self.flush_cost = if self.length == 1 { cost } else { cost.min(self.flush_cost) };
        self.last_send = now;
    }
}
