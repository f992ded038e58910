//! What a seed fixes for a whole run. Each seed leaves some features out, so that others get to go deep.

use std::time::Duration;

use fastrand::Rng;
use ferry::transport::mailbox::Layout;

#[derive(Clone, Debug)]
pub struct Plan {
    pub ranks: usize,
    pub steps: usize,
    pub requests: usize,
    pub merges: bool,
    pub unexpected_limit: usize,
    /// Whether the ranks are of one job, and so may be admitted in the background.
    pub is_one_job: bool,
    pub keeps_connections: bool,
    /// Whether a lost peer fails the receives from any source.
    pub fails_wildcards: bool,
    pub tags: i32,
    pub max_size: usize,

    pub eager_limit: usize,
    /// For sockets.
    pub checkpoint_interval: u32,
    /// Send buffers, which a rank's connections share, and the most bytes in one of a socket's.
    pub buffers: usize,
    pub max_chunk: usize,
    /// How many chunks of one connection may be unread, and how many of those in flight.
    pub credits: usize,
    pub queue_depth: usize,
    pub max_read: usize,
    pub max_region: usize,

    /// The devices' limits, and the links' tuning.
    pub receive_buffers: usize,
    pub budget: usize,
    pub max_inline: usize,
    pub max_message: usize,
    pub rings: usize,
    pub busy_chunks: u32,
    pub bundles: usize,
    pub stripe: usize,
    pub allows_sockets: bool,
    pub timeout: Duration,

    /// Each rank's ports, whether only some pairs of them meet, and the largest packet that they and the paths take.
    pub rails: u8,
    pub has_separate_fabrics: bool,
    pub mtu: u32,
    pub path_mtu: u32,
    /// In percent, for each of: a packet is lost, repeated, overtaken or refused; a channel cannot be made.
    pub mishaps: u8,
    /// In thousandths: the steps at which a port or a channel fails, or all are mended.
    pub upsets: u16,
    /// The steps for which a channel tries with no path, and the most time that one takes.
    pub retries: u32,
    pub tick: Duration,
    pub layout: Layout,
    /// In percent: connections that go through mailboxes; of the rest, those that go over a link and not a socket;
    /// and registrations and fetches that are refused.
    pub mailbox_share: u8,
    pub verbs_share: u8,
    pub refusal_share: u8,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let max_size = pick(rng, &[8, 40, 40, 200, 200, 20_000]);
        // Large messages in tiny pieces would take long, and show nothing new.
        let mut piece = || pick(rng, &[3, 17, 60, 60, 300, 9000]) * (1 + max_size / 200);
        let (max_chunk, max_read, max_region, max_message) = (piece(), piece(), piece(), piece());
        Self {
            ranks: rng.usize(2..=4),
            steps: rng.usize(50..400),
            requests: pick(rng, &[1, 1, 2, 4, 64]),
            merges: rng.bool(),
            unexpected_limit: pick(rng, &[0, 300, 8 * (max_size + 100), usize::MAX]),
            is_one_job: rng.u8(..4) > 0,
            keeps_connections: rng.u8(..4) == 0,
            fails_wildcards: rng.bool(),
            tags: pick(rng, &[1, 2, 4]),
            max_size,
            eager_limit: pick(rng, &[0, max_size / 4, max_size / 2, max_size]),
            buffers: pick(rng, &[1, 2, 16]),
            max_chunk,
            credits: pick(rng, &[1, 2, 3, 8, 32]),
            queue_depth: pick(rng, &[1, 4, 32]),
            max_read,
            max_region,
            receive_buffers: pick(rng, &[1, 4, 64]),
            budget: pick(rng, &[2, 16, 256]),
            max_inline: pick(rng, &[0, 64, 256]),
            max_message,
            rings: pick(rng, &[0, 1, 4, 4]),
            busy_chunks: pick(rng, &[1, 3, 16]),
            bundles: pick(rng, &[0, 1, 1, 2, 64, 64]),
            stripe: 1 + max_size / pick(rng, &[4, 16]),
            allows_sockets: rng.bool(),
            timeout: Duration::from_secs(1_000_000),
            rails: pick(rng, &[1, 2, 2, 3]),
            has_separate_fabrics: rng.bool(),
            mtu: pick(rng, &[256, 1024, 4096]).max(if max_size > 1000 { 1024 } else { 0 }),
            path_mtu: pick(rng, &[512, 4096, 4096]),
            mishaps: pick(rng, &[0, 0, 2, 10]),
            upsets: pick(rng, &[0, 10, 40]),
            retries: pick(rng, &[0, 10, 200]),
            tick: Duration::from_millis(pick(rng, &[4, 20, 100])),
            layout: Layout {
                slots: pick(rng, &[4, 40]),
                cells: pick(rng, &[1, 2, 12]),
                buffers: pick(rng, &[1, 2, 8]),
            },
            mailbox_share: pick(rng, &[0, 0, 50, 100]),
            verbs_share: pick(rng, &[0, 50, 100, 100]),
            refusal_share: pick(rng, &[0, 30]),
            // From a copy, which leaves the rest of each seed's run as it is.
            checkpoint_interval: pick(&mut rng.clone(), &[1, 300, 1 << 20]),
        }
    }
}
