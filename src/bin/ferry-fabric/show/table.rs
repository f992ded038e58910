//! The verdict, for people. Its length does not depend on the number of nodes.

use std::collections::BTreeSet;
use std::io::{Result, Write};

use super::words::{self, Bandwidth, Latency, Size, counted, visible};
use crate::launcher::Rank;
use crate::options::Options;
use crate::survey::{End, Pair, Path, latency, transport};
use crate::verdict::{Finding, Level, Spread, Trouble, Verdict};

pub fn write(out: &mut dyn Write, verdict: &Verdict<'_>, options: &Options) -> Result<()> {
    let (nodes, paths) = (verdict.names.len(), counted(verdict.survey.paths.len(), "path"));
    writeln!(out, "ferry-fabric {}: {nodes} nodes, {paths}", ferry::VERSION)?;
    let title = format!(
        "Latency of {}, and bandwidth of {}",
        Size(crate::measure::ORDER_LEN),
        Size(options.plan.size)
    );
    let columns = ["transport", "paths", "median latency", "worst", "median bandwidth", "worst"];
    grid(out, &title, columns, norm_rows(verdict))?;

    let title = |what, all| match options.rows {
        rows if rows < all => format!("{what}: the worst {rows} of {all}"),
        _ => String::from(what),
    };
    let columns = ["node", "ports", "paths", "flawed", "median latency", "sends", "receives"];
    grid(out, &title("Nodes", nodes), columns, node_rows(verdict, options.rows))?;
    let columns = ["from", "to", "transport", "latency", "there", "back", "state"];
    grid(out, &title("Paths", verdict.survey.paths.len()), columns, path_rows(verdict, options.rows))?;
    // Last, where a long report leaves the eye.
    findings(out, verdict, options.rows)
}

fn grid<const N: usize>(
    out: &mut dyn Write,
    title: &str,
    head: [&str; N],
    rows: Vec<[String; N]>,
) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let rows = Vec::from_iter(
        [head.map(String::from)].into_iter().chain(rows).map(|row| row.map(|it| visible(&it))),
    );
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [_; N] = std::array::from_fn(width);
    writeln!(out, "\n{title}")?;
    rows.iter().try_for_each(|row| {
        let line = String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")));
        writeln!(out, "{}", line.trim_end())
    })
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

fn norm_rows(verdict: &Verdict<'_>) -> Vec<[String; 6]> {
    let rows = verdict.norms.all.iter().map(|norm| {
        [
            words::name(norm.class.transport)
                + if norm.class.is_within_host { ", within a host" } else { "" },
            norm.paths.to_string(),
            Latency(norm.latency.median).to_string(),
            Latency(norm.latency.worst).to_string(),
            Bandwidth(norm.bandwidth.median).to_string(),
            Bandwidth(norm.bandwidth.worst).to_string(),
        ]
    });
    rows.collect()
}

/// Keeps the rows that sort first: by their count of flaws or their trouble, and then by a shortfall.
fn worst<T, K: Ord>(mut all: Vec<(K, f64, T)>, rows: usize) -> impl Iterator<Item = T> {
    // Few enough to be shown all are easier to find in their own order.
    if all.len() > rows {
        all.sort_by(|one, other| one.0.cmp(&other.0).then(other.1.total_cmp(&one.1)));
    }
    all.into_iter().take(rows).map(|(.., row)| row)
}

#[derive(Default)]
struct Tally<'a> {
    ports: std::collections::BTreeSet<&'a str>,
    paths: usize,
    flawed: usize,
    latencies: Vec<f64>,
    sent: Vec<f64>,
    received: Vec<f64>,
}

fn node_rows(verdict: &Verdict<'_>, rows: usize) -> Vec<[String; 7]> {
    let mut tallies = Vec::from_iter(verdict.names.iter().map(|_| Tally::default()));
    for (&pair, path) in &verdict.survey.paths {
        for (side, rank) in pair.into_iter().enumerate() {
            let tally = &mut tallies[rank];
            tally.paths += 1;
            tally.flawed += usize::from(!verdict.flaws(pair).is_empty());
            let Some(ends) = path.ends() else { continue };
            tally.ports.extend(ends[side].route.ports.iter().map(String::as_str));
            tally.latencies.push(latency(ends));
            tally.sent.push(ends[side].figures.bandwidth.into());
            tally.received.push(ends[1 - side].figures.bandwidth.into());
        }
    }
    let row = |(tally, name): (Tally<'_>, &String)| {
        let [sent, received] = [tally.sent, tally.received].map(|it| Some(Spread::of_bandwidths(it)?.median));
        let row = [
            name.clone(),
            or_dash((!tally.ports.is_empty()).then(|| words::list(&tally.ports))),
            tally.paths.to_string(),
            tally.flawed.to_string(),
            or_dash(Spread::of_latencies(tally.latencies).map(|it| Latency(it.median))),
            or_dash(sent.map(Bandwidth)),
            or_dash(received.map(Bandwidth)),
        ];
        (std::cmp::Reverse(tally.flawed), -sent.zip(received).map_or(0.0, |(one, other)| one.min(other)), row)
    };
    worst(tallies.into_iter().zip(&verdict.names).map(row).collect(), rows).collect()
}

fn path_rows(verdict: &Verdict<'_>, rows: usize) -> Vec<[String; 7]> {
    let ranked = verdict.survey.paths.iter().map(|(&pair, path)| {
        let trouble = verdict.flaws(pair).first().map(|it| it.trouble);
        let standing = path.ends().map(|ends| verdict.norms.compare(verdict.survey, pair, ends));
        ((trouble.is_none(), trouble), standing.map_or(0.0, |it| it.bandwidth_shortfall), (pair, path))
    });
    worst(ranked.collect(), rows).map(|(pair, path)| path_row(verdict, pair, path)).collect()
}

fn path_row(verdict: &Verdict<'_>, pair: Pair, path: &Path) -> [String; 7] {
    let ends = path.ends();
    let place = |side: usize, rank: Rank| {
        words::place(&verdict.names[rank], ends.map_or(&[], |it| &it[side].route.ports))
    };
    let sent = |side: usize| or_dash(ends.map(|it: &[End; 2]| Bandwidth(it[side].figures.bandwidth.into())));
    let troubles = words::list(verdict.flaws(pair).iter().map(|it| words::name(it.trouble).to_uppercase()));
    [
        place(0, pair[0]),
        place(1, pair[1]),
        or_dash(ends.map(transport).map(words::name)),
        or_dash(ends.map(latency).map(Latency)),
        sent(0),
        sent(1),
        if troubles.is_empty() { "ok".into() } else { troubles },
    ]
}

fn findings(out: &mut dyn Write, verdict: &Verdict<'_>, rows: usize) -> Result<()> {
    writeln!(out, "\nFindings")?;
    if verdict.findings.is_empty() {
        let paths = if verdict.survey.is_complete() { "every path" } else { "every path that was tried" };
        writeln!(out, "  {:8} {paths} carries its data intact, and none stands out", label(Level::Ok))?;
    }
    for trouble in Trouble::ALL {
        let alike = Vec::from_iter(verdict.findings.iter().filter(|it| it.trouble == trouble));
        let (shown, others) = alike.split_at(rows.min(alike.len()));
        for Finding { level, summary, detail, paths, .. } in shown {
            let lead = if *paths > 1 && trouble != Trouble::Untried { "for example: " } else { "" };
            writeln!(
                out,
                "  {:8} {}\n  {:8} {lead}{}",
                label(*level),
                visible(summary),
                "",
                visible(detail)
            )?;
        }
        if !others.is_empty() {
            let (level, paths) = (label(trouble.level()), others.iter().map(|it| it.paths).sum());
            let (count, predicate) = (counted(paths, "more path"), words::predicate(trouble, paths));
            writeln!(out, "  {level:8} {count} {predicate}: see --json, or raise --rows")?;
        }
    }
    if verdict.survey.is_complete() { Ok(()) } else { omissions(out, verdict) }
}

fn omissions(out: &mut dyn Write, Verdict { survey, names, .. }: &Verdict<'_>) -> Result<()> {
    let (left_out, all) = (survey.pairs() - survey.paths.len(), survey.pairs());
    write!(out, "  {:8} --rounds left out {left_out} of the {all} paths", "note")?;
    let tried = BTreeSet::from_iter(survey.paths.keys().flatten());
    match (0..names.len()).find(|rank| !tried.contains(rank)) {
        Some(rank) => writeln!(out, ", and all those of {}", visible(&names[rank])),
        None => writeln!(out),
    }
}

fn label(level: Level) -> &'static str {
    match level {
        Level::Ok => "ok",
        Level::Warning => "WARNING",
        Level::Failure => "FAILURE",
    }
}
