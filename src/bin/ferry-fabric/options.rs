//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
use ferry::config::{Kind, Value};
use serde::{Deserialize, Serialize};

const EPILOGUE: &str = "\
Examples:
  mpiexec -ppn 1 ferry-fabric --svg fabric.svg
  srun --mpi=pmi2 --ntasks-per-node=1 ferry-fabric --json fabric.json
  mpirun --map-by ppr:1:node ferry-fabric --size 4MiB --timeout 30s

Exit status:
  0  every path works, and none stands out
  1  a path is dead or damages data, ferry cannot start on a node, or a node hangs
  2  the command line is wrong, there is no usable launcher or one rank, or the output cannot be written
  3  every path works, but one is slow, or does not take the transport or the ports that it should";

/// Checks the paths between the nodes of a job: reach, transport, data, latency and bandwidth.
///
/// Start it as you would an MPI program, with one rank on each node and the job's settings. Every node calls
/// every other through ferry. The pairs are then timed in rounds, one round for each node. The report names
/// the paths that are dead or stand out, and the node or port that they share.
#[derive(Parser)]
#[command(name = "ferry-fabric", version, after_help = EPILOGUE)]
pub struct Options {
    #[command(flatten)]
    pub plan: Plan,
    /// Call a path slow if the median bandwidth is over this many times its own, and late if its latency is
    /// over twice this many times the median
    #[arg(long, value_name = "FACTOR", default_value = "1.5", value_parser = factor)]
    pub tolerance: f64,
    /// Write every node, path and finding as JSON: to this file, or else in place of the table
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    pub json: Option<PathBuf>,
    /// Write a heat map as SVG: to this file, or with - in place of the table
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Show at most this many nodes, paths, and findings of each kind in the table, the worst first
    #[arg(long, value_name = "N", default_value = "16", value_parser = count)]
    pub rows: usize,
    /// Show no progress on standard error
    #[arg(short, long)]
    pub quiet: bool,
}

/// What every rank must agree on. All take rank 0's.
#[derive(Args, Clone, Copy, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
pub struct Plan {
    /// Measure bandwidth with messages of this size, as in 64k or 4MiB. A slow path gets smaller ones
    #[arg(short, long, default_value = "1MiB", value_parser = size)]
    pub size: usize,
    /// Measure each pair for about this long, as in 500ms or 2s
    #[arg(short, long, default_value = "200ms", value_parser = time)]
    pub time: Duration,
    /// Call a path dead if it needs this much longer, as in 30s or 2min
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    pub timeout: Duration,
    /// Check only the pairs of the first N rounds, which gives each node up to N partners
    #[arg(long, value_name = "N", value_parser = count)]
    pub rounds: Option<usize>,
}

fn size(text: &str) -> Result<usize, String> {
    let kind = Kind::Size(1..=1 << 30);
    match kind.parse(text) {
        Some(Value::Size(size)) => Ok(size as usize),
        _ => Err(format!("expected {kind}")),
    }
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 60 * 60);
    let time = humantime::parse_duration(&text.to_lowercase()).ok().filter(|it| allowed.contains(it));
    time.ok_or("expected a time from 1ms to 24h with its unit, as in 500ms, 30s or 2min")
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 1.0);
    factor.ok_or("expected a number above 1, as in 1.2")
}

fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&it| it > 0).ok_or("expected a whole number above 0")
}
