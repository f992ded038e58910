//! `ferry-fabric`: checks and times the paths between the nodes of a job.
//!
//! Every rank [`measure`]s, in step through its [`launcher`]. Rank 0 alone reads the command line, gathers
//! the [`survey`], reaches a [`verdict`] and [`show`]s it. Its status is the job's.

mod launcher;
mod measure;
mod options;
mod show;
mod survey;
#[cfg(test)]
mod tests;
mod verdict;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use launcher::Launcher;
use measure::{Progress, Tour};
use options::{Options, Plan};
use show::Outputs;
use survey::Survey;
use verdict::{Level, Verdict};

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;
const MISUSE: u8 = 2;
const WARNING: u8 = 3;

/// How many more times a doubtful path is measured before its flaw counts.
const RETRIES: usize = 2;
const HOW_TO_START: &str = "Start one rank on each node, with mpiexec -ppn 1, srun --mpi=pmi2 \
    --ntasks-per-node=1 or mpirun --map-by ppr:1:node. For this node alone, use ferry-info --check";

/// In one write, so that the lines of several ranks do not interleave.
fn say(text: &str) {
    let _ = io::stderr().write_all(format!("ferry-fabric: {}\n", show::words::visible(text)).as_bytes());
}

fn main() -> ExitCode {
    let options = Options::try_parse();
    // Help needs no launcher.
    if let Err(help) = &options
        && !help.use_stderr()
    {
        help.exit();
    }
    let status = run(options).unwrap_or_else(|error| {
        say(&format!("cannot talk to the launcher: {error}"));
        MISUSE
    });
    status.into()
}

fn run(options: Result<Options, clap::Error>) -> io::Result<u8> {
    let Some(mut launcher) = Launcher::join()? else {
        options.unwrap_or_else(|error| error.exit());
        say(&format!(
            "no launcher that it knows has started it, so there is no path to check. {HOW_TO_START}"
        ));
        return Ok(MISUSE);
    };
    let status = match options {
        _ if launcher.job.rank != 0 => follow(&mut launcher)?,
        Ok(options) => lead(&mut launcher, &options)?,
        Err(error) => {
            let _ = error.print();
            call_off(&mut launcher)?
        }
    };
    launcher.leave()?;
    Ok(status)
}

fn call_off(launcher: &mut Launcher) -> io::Result<u8> {
    launcher.broadcast(Some(&None::<Plan>)).map(|_| MISUSE)
}

fn lead(launcher: &mut Launcher, options: &Options) -> io::Result<u8> {
    let outputs = match launcher.job.size {
        1 => Err(format!("there is only one rank, and so no path to check. {HOW_TO_START}")),
        _ => Outputs::check(options),
    };
    let Ok(outputs) = outputs.inspect_err(|why| say(why)) else { return call_off(launcher) };
    launcher.broadcast(Some(&Some(options.plan)))?;

    let mut tour = Tour::begin(launcher, options.plan, Progress::new(!options.quiet))?;
    let mut survey = Survey { nodes: tour.nodes.clone(), paths: Default::default() };
    survey.enter(tour.try_all()?);
    for _ in 0..RETRIES {
        let doubtful = Verdict::new(&survey, options.tolerance).doubtful();
        survey.enter(tour.try_again(Some(&doubtful))?);
    }

    let verdict = Verdict::new(&survey, options.tolerance);
    let complaints = outputs.write(&verdict, options);
    complaints.iter().for_each(|it| say(it));
    Ok(match verdict.level() {
        _ if !complaints.is_empty() => MISUSE,
        Level::Ok => SUCCESS,
        Level::Warning => WARNING,
        Level::Failure => FAILURE,
    })
}

/// Launchers combine the ranks' statuses each in their own way, but all pass on one among zeros.
fn follow(launcher: &mut Launcher) -> io::Result<u8> {
    if let Some(plan) = launcher.broadcast::<Option<Plan>>(None)? {
        let mut tour = Tour::begin(launcher, plan, Progress::new(false))?;
        tour.try_all()?;
        for _ in 0..RETRIES {
            tour.try_again(None)?;
        }
    }
    Ok(SUCCESS)
}
