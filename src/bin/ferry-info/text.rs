//! The report, for people.

use std::fmt::{Display, Formatter, Result};
use std::net::IpAddr;

use ferry::card::LinkLayer;
use ferry::transport::verbs::port::Port;

use crate::Report;
use crate::check::{Finding, Level};
use crate::node::{Candidate, Setting, SiteDefaults};
use crate::sockets::Tcp;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        writeln!(out, "ferry {} on {}", self.version, self.host)?;
        self.verdict.iter().try_for_each(|verdict| writeln!(out, "{verdict}"))?;
        if !self.findings.is_empty() {
            section(out, "Check", &self.findings)?;
        }
        if let Some(rdma) = &self.rdma {
            section(out, "RDMA ports", &rdma.ports)?;
        }
        if let Some(tcp) = &self.tcp {
            section(out, "TCP interfaces", &[tcp])?;
        }
        if let Some(SiteDefaults { path, was_read }) = &self.site_defaults {
            let remark = if *was_read { "" } else { " (not read)" };
            section(out, "Site defaults", &[format!("  {}{remark}\n", path.escape_debug())])?;
        }
        self.settings.iter().try_for_each(|settings| section(out, "Settings", settings))
    }
}

fn section(out: &mut Formatter<'_>, title: &str, items: &[impl Display]) -> Result {
    writeln!(out, "\n{title}{}", if items.is_empty() { "\n  none" } else { "" })?;
    items.iter().try_for_each(|item| item.fmt(out))
}

impl Display for Setting {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let Self { name, value, default, origin, .. } = self;
        let default = if default.is_empty() { "empty" } else { default };
        let source = match origin.as_str() {
            "default" => "default".into(),
            _ if origin == name => format!("from the environment; the default is {default}"),
            _ => format!("from {origin}; the default is {default}"),
        };
        let flaw = if self.is_valid { "" } else { "NOT VALID, " };
        writeln!(out, "  {name}={} ({flaw}{source})", value.escape_debug())?;
        writeln!(out, "      {}", self.help.replace('`', ""))
    }
}

impl Display for Candidate {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let verdict = match &self.passed_over {
            None => "chosen".into(),
            Some(why) if self.is_further_rail => format!("a further rail; passed over as the first: {why}"),
            Some(why) => format!("passed over: {why}"),
        };
        writeln!(out, "  {}  {verdict}", self.port.name())?;
        // A port that could not be queried has nothing to show but its verdict.
        if self.port.mtu == 0 { Ok(()) } else { describe(out, &self.port) }
    }
}

fn describe(out: &mut Formatter<'_>, port: &Port) -> Result {
    let is_roce = port.link_layer == LinkLayer::Ethernet;
    write!(out, "      {}, {:?}, {} Gb/s, MTU {}", port.state, port.link_layer, port.rate_gbps, port.mtu)?;
    if !is_roce {
        write!(out, ", LID {}", port.lid)?;
    }
    writeln!(out, "{}", port.numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default())?;
    port.gids.iter().try_for_each(|gid| {
        let kind = match (is_roce, gid.is_roce_v2) {
            (false, _) => "",
            (true, false) => "  RoCE v1",
            (true, true) => "  RoCE v2",
        };
        writeln!(out, "      GID {}  {}{kind}", gid.index, gid.address)
    })
}

impl Display for Tcp {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        for it in &self.interfaces {
            let speed = if it.speed_mbps == 0 { String::new() } else { format!("  {} Mb/s", it.speed_mbps) };
            let verdict = match self.offered.iter().position(|&address| address == it.address) {
                Some(index) if self.offered.len() > 1 => {
                    format!("  offered to peers as choice {}", index + 1)
                }
                Some(_) => "  offered to peers".into(),
                None => String::new(),
            };
            writeln!(out, "  {}  {}/{}{speed}{verdict}", it.name, it.address, it.prefix_len)?;
        }
        let is_foreign = |address: &&IpAddr| self.interfaces.iter().all(|it| it.address != **address);
        for address in self.offered.iter().filter(is_foreign) {
            writeln!(out, "  {address}  offered to peers, though no interface here has it")?;
        }
        match (&self.error, self.ports) {
            (Some(error), _) => writeln!(out, "  a rank cannot listen: {error}"),
            (None, Some((low, high))) => writeln!(out, "  ranks listen on ports {low} to {high}"),
            (None, None) => writeln!(out, "  ranks listen on any free port"),
        }
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warning => "WARNING",
            Level::Failure => "FAILURE",
        };
        writeln!(out, "  {level:8} {}: {}", self.topic, self.text)?;
        self.remedy.iter().try_for_each(|remedy| writeln!(out, "  {:8} remedy: {remedy}", ""))
    }
}
