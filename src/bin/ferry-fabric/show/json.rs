//! The verdict, for programs: all of it, in seconds and bytes.

use std::io::{Result, Write};
use std::net::IpAddr;

use serde::Serialize;

use crate::launcher::Rank;
use crate::survey::{self, Pair, Transport};
use crate::verdict::{Finding, Level, Norm, Trouble, Verdict};

#[derive(Serialize)]
struct Report<'a> {
    version: &'static str,
    status: Level,
    findings: &'a [Finding],
    transports: &'a [Norm],
    nodes: Vec<Node<'a>>,
    paths: Vec<Path<'a>>,
}

#[derive(Serialize)]
struct Node<'a> {
    rank: Rank,
    name: &'a str,
    host: &'a str,
    addresses: Vec<IpAddr>,
    rdma_ports: &'a [String],
    /// Why it has none.
    why_tcp: Option<&'a String>,
    /// Why ferry cannot start there.
    error: Option<&'a String>,
}

/// Each pair of values is in the order of `ranks`. A path that does not work has none.
#[derive(Serialize)]
struct Path<'a> {
    ranks: Pair,
    transport: Option<Transport>,
    ports: Option<[&'a [String]; 2]>,
    latency: Option<f32>,
    /// What each end has sent, and in messages of what size.
    bandwidth: Option<[f32; 2]>,
    size: Option<[usize; 2]>,
    flaws: Vec<Flaw<'a>>,
}

#[derive(Serialize)]
struct Flaw<'a> {
    trouble: Trouble,
    detail: &'a str,
}

pub fn write(out: &mut dyn Write, verdict: &Verdict<'_>) -> Result<()> {
    let nodes = verdict.survey.nodes.iter().enumerate().map(|(rank, node)| Node {
        rank,
        name: &verdict.names[rank],
        host: &node.host,
        addresses: node.card.iter().flat_map(|card| &card.addresses).map(|it| it.ip).collect(),
        rdma_ports: node.rdma_ports.as_deref().unwrap_or_default(),
        why_tcp: node.rdma_ports.as_ref().err().filter(|_| node.card.is_ok()),
        error: node.card.as_ref().err(),
    });
    let paths = verdict.survey.paths.iter().map(|(&ranks, path)| {
        let ends = path.ends();
        Path {
            ranks,
            transport: ends.map(survey::transport),
            ports: ends.map(|ends| ends.each_ref().map(|it| &it.route.ports[..])),
            latency: ends.map(|ends| survey::latency(ends) as f32),
            bandwidth: ends.map(|ends| ends.each_ref().map(|it| it.figures.bandwidth)),
            size: ends.map(|ends| ends.each_ref().map(|it| it.figures.size)),
            flaws: verdict
                .flaws(ranks)
                .iter()
                .map(|it| Flaw { trouble: it.trouble, detail: &it.detail })
                .collect(),
        }
    });
    let report = Report {
        version: ferry::VERSION,
        status: verdict.level(),
        findings: &verdict.findings,
        transports: &verdict.norms.all,
        nodes: nodes.collect(),
        paths: paths.collect(),
    };
    serde_json::to_writer(&mut *out, &report)?;
    writeln!(out)
}
