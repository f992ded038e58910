//! Which settings a job's counters point to.

use super::words::counted;
use crate::config::named;
use crate::stats::Stats;

/// Fewer stalls or misses than this cost no time worth tuning for.
const FEW: u64 = 100;

/// `all` is the sum over the ranks. The weightiest comes first.
pub fn advise(all: &Stats, ranks: u64) -> Vec<String> {
    let (messages, has_verbs) =
        (all.eager_messages + all.rendezvous_messages, all.verbs_connections_total > 0);
    let is_often = |count: u64, of: u64| count >= FEW && count >= of / 10;
    let times = |count| counted(count, "time");
    let rules = [
        (
            all.held_messages > 0,
            "UNEXPECTED_LIMIT",
            format!(
                "{} found no room before their receives were posted",
                counted(all.held_messages, "message")
            ),
        ),
        (
            all.demotions > ranks.max(FEW / 10) && all.demotions > all.promotions / 2,
            "QUEUE_PAIRS",
            format!("peers lost their queue pairs {}", times(all.demotions)),
        ),
        (
            is_often(all.resent_packets, all.datagrams / 10),
            "TRAFFIC_CLASS",
            format!(
                "{} went twice. Check the fabric with ferry-fabric",
                counted(all.resent_packets, "packet")
            ),
        ),
        (
            is_often(all.cache_misses, 5 * all.cache_hits),
            "CACHE_ENTRIES",
            format!(
                "buffers were registered {}, and found {}",
                times(all.cache_misses),
                times(all.cache_hits)
            ),
        ),
        (
            is_often(all.request_stalls, all.rendezvous_messages),
            "REQUESTS",
            format!("large receives waited their turn {}", times(all.request_stalls)),
        ),
        (
            has_verbs && is_often(all.credit_stalls, messages),
            "CREDITS",
            format!("senders waited for credit {}", times(all.credit_stalls)),
        ),
        (
            has_verbs && is_often(all.buffer_stalls, messages),
            "SEND_BUFFERS",
            format!("senders waited for a buffer {}", times(all.buffer_stalls)),
        ),
        (
            !has_verbs && all.tcp_connections_total > 0 && is_often(all.credit_stalls, messages),
            "INTERFACES",
            format!("sockets were full {}, so a faster network would help", times(all.credit_stalls)),
        ),
    ];
    let found = rules.into_iter().filter(|(applies, ..)| *applies);
    found.map(|(_, setting, reason)| format!("{}: {reason}", named(setting))).collect()
}
