//! A whole job, in a few lines.

use std::collections::BTreeMap;
use std::time::Duration;

use super::advice::advise;
use super::digest::Digest;
use super::words::{counted, printable, size, time};
use crate::stats::Stats;

const MAX_NAMED: usize = 3;
/// A rank stands out if it has cost the others this share of the run, and some ticks of the clock that measures it.
const NOTABLE_SHARE: f64 = 0.1;
const NOTABLE_TIME: Duration = Duration::from_millis(50);

/// `ranks` is the job's size. Some of them may have left no digest.
pub fn summarise(digests: &[Digest], ranks: u32) -> String {
    let mut all = Stats::default();
    digests.iter().for_each(|it| all.add(&it.stats));
    let stragglers = stragglers(digests);
    let mut advice = advise(&all, digests.len() as u64);
    if !stragglers.is_empty() {
        advice.push(
            "no setting makes up for a late rank: look at its share of the work, and at its node".into(),
        );
    }
    let section = |title: &str, lines: Vec<String>, otherwise: &str| match lines.is_empty() {
        true => format!("{title}: {otherwise}\n"),
        false => lines.iter().take(MAX_NAMED).map(|line| format!("{title}: {}\n", printable(line))).collect(),
    };
    [
        heading(digests, ranks),
        format!("traffic: {}\n", traffic(&all)),
        section("paths", paths(digests, &all), "none, as no rank talked to another"),
        section("fall-backs", commonest(digests.iter().flat_map(|it| &it.fall_backs)), "none"),
        section("waited for most", stragglers, "no rank stands out"),
        section("look at", advice, "no counter points to a setting"),
    ]
    .concat()
}

fn longest_run(digests: &[Digest]) -> Duration {
    digests.iter().map(|it| it.ran).max().unwrap_or_default()
}

fn heading(digests: &[Digest], ranks: u32) -> String {
    let seconds = |of: fn(&Digest) -> Duration| digests.iter().map(|it| of(it).as_secs_f64()).sum::<f64>();
    let share = (100.0 * seconds(|it| it.waited) / seconds(|it| it.ran).max(1e-3)).min(100.0);
    let (who, rest) = match (ranks as usize).saturating_sub(digests.len()) {
        0 => (counted(ranks.into(), "rank"), ""),
        _ => (
            format!("{} of {ranks} ranks", digests.len()),
            "; the others ended later, died, or have STATS off",
        ),
    };
    format!("{who} ran for {}, and waited in MPI for {share:.0}% of that{rest}\n", time(longest_run(digests)))
}

fn traffic(all: &Stats) -> String {
    let messages = counted(all.eager_messages + all.rendezvous_messages, "message");
    let bytes = all.eager_bytes + all.streamed_bytes + all.rdma_bytes + all.single_copy_bytes;
    match all.window_operations {
        0 => format!("{messages}, {}", size(bytes)),
        count => {
            let operations = counted(count, "one-sided operation");
            format!("{messages}, {}; {operations}, {}", size(bytes), size(all.window_bytes))
        }
    }
}

fn paths(digests: &[Digest], all: &Stats) -> Vec<String> {
    let why_tcp = commonest(digests.iter().flat_map(|it| &it.why_tcp)).into_iter().next();
    let paths = [
        ("shared memory", all.shm_connections_total, None),
        ("verbs", all.verbs_connections_total, None),
        ("TCP", all.tcp_connections_total, why_tcp),
    ];
    // Both ends count a connection.
    let describe = |(name, ends, why): (&str, u64, Option<String>)| {
        let why = why.map(|why| format!(", as {why}")).unwrap_or_default();
        (ends > 0).then(|| format!("{name}, {}{why}", counted(ends.div_ceil(2), "connection")))
    };
    paths.into_iter().filter_map(describe).collect()
}

/// Each text once, with how many ranks gave it.
fn commonest<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut counts = BTreeMap::<_, u64>::new();
    texts.for_each(|text| *counts.entry(text).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts.into_iter().map(|(text, count)| format!("{text} ({})", counted(count, "rank"))).collect()
}

/// A rank that waits as long as any only passes a delay on. So the time for which each was awaited counts as far as it
/// did not wait itself.
fn stragglers(digests: &[Digest]) -> Vec<String> {
    let mut awaited = BTreeMap::<u32, Duration>::new();
    for &(rank, time) in digests.iter().flat_map(|it| &it.awaited) {
        let total = awaited.entry(rank).or_default();
        *total = total.saturating_add(time);
    }
    let by_rank = BTreeMap::from_iter(digests.iter().map(|it| (it.rank, it)));
    let longest = digests.iter().map(|it| it.waited).max().unwrap_or_default().as_secs_f64().max(1e-3);
    let notable = (longest_run(digests).as_secs_f64() * NOTABLE_SHARE).max(NOTABLE_TIME.as_secs_f64());
    let mut blamed = Vec::from_iter(awaited.into_iter().filter_map(|(rank, time)| {
        let own = by_rank.get(&rank).map_or(0.0, |it| it.waited.as_secs_f64());
        let blame = time.as_secs_f64() * (1.0 - own / longest);
        (own < longest / 2.0 && blame >= notable).then_some((blame, rank, time))
    }));
    blamed.sort_by(|a, b| b.0.total_cmp(&a.0));
    let describe = |(_, rank, awaited)| {
        let (place, own) = by_rank.get(&rank).map_or_else(Default::default, |it| {
            (format!(" on {}", it.host), format!(", and waited {} itself", time(it.waited)))
        });
        format!("rank {rank}{place} kept others waiting for {} in all{own}", time(awaited))
    };
    blamed.into_iter().take(MAX_NAMED).map(describe).collect()
}
