"""Builds MPICH's own test suite, and runs it on one transport and placement.

SIGTERM or Ctrl-C ends the running jobs and prints the totals so far. With --results, a later run
continues from there. docs/suite.md has examples, and the rules for leaving a test out.
"""

import argparse
import pickle
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from . import options, selection
from .batch import TRIAL_PROGRAM, Plan
from .launcher import HOSTS, Launcher
from .mpich import PLACEMENTS, TRANSPORTS, Mpich
from .openmpi import OpenMpi
from .processes import Failure, helper, run_main
from .programs import Programs
from .results import FAILED, LEFT_OUT, NOT_RUN, PASSED, XFAIL, Result, Results, print_report, read_file
from .selection import LISTS, NameList
from .shell import CI
from .testlist import Entry, TestLists

GUEST_TIME_LIMIT = 300
# With one port each, ranks take turns at the two ends.
CABLE_SETTINGS = {"MPIR_CVAR_NEMESIS_FERRY_DEVICES": "left,right", "MPIR_CVAR_NEMESIS_FERRY_RAILS": "1"}
# Those of ci/guest that can carry verbs.
CARDS = ("mlx5-ib", "mlx5-roce", "hfi1", "bnxt", "e810")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ci/suite", description=__doc__, allow_abbrev=False)
    add = parser.add_argument_group("which tests").add_argument
    add("names", nargs="*", metavar="NAME", help="a directory, program or entry; c means all the C tests")
    add("--filter", type=options.pattern, metavar="REGEX", help="only entries whose name matches")
    add("--slice", action="store_true", help="only a few quick entries from every directory")
    add("--pools", choices=("all", "sample"), help="of the datatype-pool lists (default: sample on verbs)")
    add("--algorithms", action="store_true", help="also each collective algorithm (coll/testlist.cvar)")
    add("--large", action="store_true", help="also upstream's optional tests that need 4 to 20 GB")
    add("--everything", action="store_true", help="also upstream's xfails and the left-out tests")
    add("--failed-in", type=Path, metavar="FILE", help="only entries that failed in this results file")

    add = parser.add_argument_group("how they run").add_argument
    add("--host", choices=HOSTS, default="mpich", help="openmpi runs the programs that compile there")
    transports = [*TRANSPORTS, OpenMpi.baseline]
    add(
        "--transport",
        choices=transports,
        default="tcp",
        help="verbs is in the guest; mpich and ob1 are not ferry",
    )
    add("--card", choices=CARDS, help="with verbs, run under the stand-in for this card")
    add("--placement", choices=PLACEMENTS, default="nolocal", help="one node, two cliques, or each alone")
    add("--env", type=options.setting, action="append", default=[], metavar="NAME=VALUE", help="for each job")
    add("--jobs", type=options.positive, default=1, metavar="N", help="entries that run side by side")
    add("--time-limit", type=options.positive, metavar="SECONDS", help="for each entry, instead of its own")
    add("--guest-cable", metavar="NETEM", help="deal the ranks to the two ends of a cable, as in 'loss 5%%'")
    add("--guest-memory", type=options.positive, default=12, metavar="GIB", help="default: 12")
    add("--guest-cpus", type=options.positive, default=2, metavar="N", help="default: 2")
    add("--guest-take-turns", action="store_true", help="emulate those processors on one core")

    add = parser.add_argument_group("results").add_argument
    add("--results", type=Path, metavar="FILE", help="record each entry's verdict and time as it ends")
    add("--resume", action="store_true", help="run only what the results file has no verdict for")
    add("--rerun-failed", action="store_true", help="like --resume, but run its failures again too")
    add("--verbose", action="store_true", help="print every verdict as it comes, not only failures")
    add("--list", action="store_true", help="print the entries that would run, and stop")
    add("--build-only", action="store_true", help="build their programs, and stop")

    arguments = parser.parse_intermixed_args()
    continuing = arguments.resume or arguments.rerun_failed
    if continuing and not arguments.results:
        parser.error("--resume and --rerun-failed need --results FILE")
    if arguments.results and arguments.results.exists() and not continuing:
        parser.error(f"{arguments.results} exists: add --resume or --rerun-failed, or remove it")
    if arguments.transport not in ("tcp", "verbs", HOSTS[arguments.host].baseline):
        parser.error(f"--transport {arguments.transport} is not one of --host {arguments.host}")
    if arguments.card and arguments.transport != "verbs":
        parser.error("--card needs --transport verbs")
    if arguments.transport != "verbs" and any(word.startswith("--guest-") for word in sys.argv):
        print("suite: the --guest options have no effect without --transport verbs", file=sys.stderr)
    return arguments


def choose(arguments: argparse.Namespace, programs: Programs) -> tuple[list[Entry], dict[str, str]]:
    """The entries that the run is about, and the verdicts of those among them that it does not run."""
    in_guest = arguments.transport == "verbs"
    known = TestLists(programs.source, programs.folder, algorithms=True, large=True).entries()
    if "[4.0.2]" not in (programs.source / "../../maint/version.m4").read_text():
        # The lists have that release's names, and only there is a name without a test a mistake.
        known = []

    def read_list(name: str) -> NameList:
        return NameList.read(
            LISTS / name, ("all", "guest" if in_guest else "host", arguments.placement), known
        )

    entries = TestLists(programs.source, programs.folder, arguments.algorithms, arguments.large).entries()
    if arguments.slice:
        entries = selection.sliced(entries, read_list("slice.txt"))
    elif arguments.pools == "sample" or (in_guest and not arguments.pools and not arguments.failed_in):
        entries = selection.sampled(entries)
    entries = selection.named(entries, arguments.names)
    if arguments.filter:
        entries = [entry for entry in entries if arguments.filter.search(entry.name)]
    if arguments.failed_in:
        failed = {
            name for name, result in read_file(arguments.failed_in)[1].items() if result.verdict == FAILED
        }
        entries = [entry for entry in entries if entry.name in failed]

    left_out, required = read_list("left-out.txt"), read_list("required.txt")
    set_aside = {entry.name: XFAIL for entry in entries if entry.xfail and entry not in required}
    set_aside |= {entry.name: LEFT_OUT for entry in entries if entry in left_out}
    if arguments.everything:
        set_aside = {}
    if len(entries) == len(set_aside):
        raise Failure("these options leave no test to run")
    return entries, set_aside


def guest_command(arguments: argparse.Namespace, mpich: Mpich) -> list[str | Path]:
    guest: list[str | Path] = [CI / "guest", *([] if arguments.guest_cable else ["--expect-packets"])]
    guest += [f"--memory={arguments.guest_memory}", f"--cpus={arguments.guest_cpus}"]
    if arguments.card:
        guest += [f"--card={arguments.card}"]
    if arguments.guest_take_turns:
        guest += ["--take-turns", "sh", "-c", 'LD_PRELOAD="$0 $LD_PRELOAD" exec "$@"', mpich.preload("pause")]
    # At fixed addresses QEMU need not translate the libraries anew, which halves a rank's start-up.
    if arguments.guest_cable:
        guest += [CI / "guest.d/cable", arguments.guest_cable]
    return [*guest, "setarch", "--addr-no-randomize"]


def run_plan(plan: Plan, arguments: argparse.Namespace, mpich: Mpich, results: Results) -> int:
    with tempfile.NamedTemporaryFile(prefix="ferry-plan-") as file:
        pickle.dump(plan, file)
        file.flush()
        command: list[str | Path] = [sys.executable, "-m", "tools.batch", file.name]
        if plan.launcher.transport == "verbs":
            command = [*guest_command(arguments, mpich), *command]
        print(
            f"==> Running {len(plan.entries)} entries: {arguments.transport}, {arguments.placement}",
            flush=True,
        )
        with helper(command) as batch:
            for number, result in enumerate(map(Result.from_line, batch.stdout or ()), 1):
                results.add(result)
                if arguments.verbose or result.verdict == FAILED or number % 100 == 0:
                    progress = f"{number}/{len(plan.entries)} {result.verdict} in {result.seconds:.1f} s"
                    print(f"    {progress}: {result.name}", flush=True)
            return batch.wait()


def report(entries: Sequence[Entry], set_aside: dict[str, str], results: Results) -> None:
    by_directory = defaultdict[str, list[Result]](list)
    for entry in entries:
        verdict = set_aside.get(entry.name)
        by_directory[entry.directory].append(Result(entry.name, verdict) if verdict else results.of(entry))
    print_report(by_directory)


def main() -> int:
    arguments = parse_arguments()
    mpich = Mpich.find()
    host = OpenMpi.find() if arguments.host == "openmpi" else mpich
    programs = Programs(mpich, host)
    programs.configure()
    entries, set_aside = choose(arguments, programs)
    wanted = [entry for entry in entries if entry.name not in set_aside]
    if arguments.list:
        print("\n".join(entry.name for entry in wanted))
        return 0
    programs.build([TRIAL_PROGRAM, *(entry.program for entry in wanted)])
    if arguments.build_only:
        return 0

    if host is not mpich:
        set_aside |= {entry.name: LEFT_OUT for entry in wanted if not programs.path(entry.program).exists()}
        wanted = [entry for entry in wanted if entry.name not in set_aside]

    settings = (CABLE_SETTINGS if arguments.guest_cable else {}) | dict(arguments.env)
    launcher = Launcher(host, arguments.transport, arguments.placement, settings)
    conditions = {"transport": launcher.transport, "placement": launcher.placement, "env": launcher.settings}
    conditions |= {"card": arguments.card} if arguments.card else {}
    conditions |= {"cable": arguments.guest_cable} if arguments.guest_cable else {}
    conditions |= {"host": arguments.host} if host is not mpich else {}
    results = Results(arguments.results, conditions)
    open_verdicts = (NOT_RUN, FAILED) if arguments.rerun_failed else (NOT_RUN,)
    to_run = [entry for entry in wanted if results.of(entry).verdict in open_verdicts]
    time_limit = arguments.time_limit or (GUEST_TIME_LIMIT if launcher.transport == "verbs" else None)
    for entry in to_run:
        entry.time_limit = time_limit or entry.time_limit

    plan = Plan(launcher, programs.folder, to_run, arguments.jobs)
    try:
        status = run_plan(plan, arguments, mpich, results) if to_run else 0
    finally:
        report(entries, set_aside, results)
    return int(status != 0 or any(results.of(entry).verdict != PASSED for entry in wanted))


if __name__ == "__main__":
    run_main("suite", main)
