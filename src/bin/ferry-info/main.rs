//! `ferry-info`: what ferry would do on this node, and whether it can.

mod check;
mod job;
mod loopback;
mod neighbour;
mod node;
mod reference;
mod sockets;
mod text;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use ferry::config::{Config, Origin};
use serde::Serialize;

use check::{Finding, Level};
use node::{Node, Rdma, Setting, SiteDefaults};
use sockets::Tcp;

const STATUSES: &str = "\
Exit status:
  0  a job would run, with or without an RDMA device
  1  a job would fail, or a setting is not valid; with --job: the rank cannot be asked
  2  the command line is wrong, or the output cannot be written
  3  only with --check: a job would run, but slower than it could or not as its settings ask";
const MISUSE: u8 = 2;

/// Shows the network and the settings that an MPI job would get from ferry on this node, and checks them.
///
/// Run it with the job's environment and limits, as in `mpiexec -ppn 1 ferry-info --check`. With none of
/// --devices, --settings and --check, it does all three. With --job, it asks a running rank why it waits.
#[derive(Parser)]
#[command(name = "ferry-info", version, after_help = STATUSES)]
struct Options {
    /// List the RDMA ports and TCP interfaces, and say which ferry takes
    #[arg(short, long)]
    devices: bool,
    /// List every setting with its value, default, origin and help
    #[arg(short, long)]
    settings: bool,
    /// Check the node's limits, and send messages through the chosen port and back
    #[arg(short, long)]
    check: bool,
    /// Choose as this rank of the node would: ranks spread over equally good ports
    #[arg(long, value_name = "N", default_value_t = 0)]
    local_rank: usize,
    /// Ask the rank with this process id what it waits for, and list its queues, locks and peers
    #[arg(long, value_name = "PID", conflicts_with_all = ["devices", "settings", "check", "local_rank"])]
    job: Option<u32>,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
    /// Print the reference of settings and performance variables, and nothing else
    #[arg(long, exclusive = true)]
    markdown: bool,
    #[arg(long, exclusive = true, hide = true)]
    read_parent: Option<u64>,
}

/// All that is printed, as text or as JSON. A part that was not asked for is left out.
#[derive(Serialize)]
struct Report {
    version: &'static str,
    host: String,
    /// Only after a check.
    #[serde(skip_serializing_if = "Option::is_none")]
    verdict: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    site_defaults: Option<SiteDefaults>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rdma: Option<Rdma>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tcp: Option<Tcp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    settings: Option<Vec<Setting>>,
    /// Faults in the settings are here even without `--check`, since they bear on every other part.
    findings: Vec<Finding>,
    status: Level,
}

impl Report {
    fn new(options: &Options) -> Self {
        let wants_all = !(options.devices || options.settings || options.check);
        let config = Config::for_tool();
        let node = Node::survey(&config, options.local_rank);
        // The findings repeat ferry's warnings, so its log is only for those who ask.
        if config.entries.iter().any(|it| it.spec.name.ends_with("_LOG") && it.origin != Origin::Default) {
            ferry::report::start_logging(&node.settings.log, options.local_rank as u32);
        }

        let mut findings = check::settings(&config);
        let is_checked = wants_all || options.check;
        if is_checked {
            findings.extend(check::node(&node));
        }
        let (shows_devices, shows_settings) = (wants_all || options.devices, wants_all || options.settings);
        Self {
            version: ferry::VERSION,
            host: ferry::report::host_name(),
            verdict: is_checked.then(|| check::verdict(&findings)),
            site_defaults: SiteDefaults::new(&config.file).filter(|_| shows_settings),
            rdma: shows_devices.then_some(node.rdma),
            tcp: shows_devices.then_some(node.tcp),
            settings: shows_settings.then(|| config.entries.iter().map(Setting::from).collect()),
            status: findings.iter().map(|finding| finding.level).max().unwrap_or(Level::Ok),
            findings,
        }
    }
}

/// In one write, so that the reports of several nodes do not interleave.
fn print(text: &str, status: u8) -> ExitCode {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            let _ = writeln!(io::stderr(), "ferry-info: cannot write its output: {error}");
            MISUSE.into()
        }
        _ => status.into(),
    }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("every key is a string") + "\n"
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.markdown {
        return print(&reference::markdown(), 0);
    } else if let Some(address) = options.read_parent {
        return neighbour::read_parent(address).into();
    } else if let Some(process) = options.job {
        return match job::ask(process) {
            Ok(answer) => print(&if options.json { json(&answer.json) } else { answer.text }, 0),
            Err(why) => {
                let _ = writeln!(io::stderr(), "ferry-info: {why}");
                ExitCode::FAILURE
            }
        };
    }
    let report = Report::new(&options);
    let text = if options.json { json(&report) } else { report.to_string() };
    let status = match report.status {
        Level::Failure => 1,
        Level::Warning if options.check => 3,
        Level::Warning | Level::Ok => 0,
    };
    print(&text, status)
}
