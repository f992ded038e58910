"""Chooses what to do from the command line, and keeps the results."""

import json
import os
import platform
import re
import shlex
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from . import RaceError, instructions, plot, process, report
from .contenders import FERRY, Contender, output_folder
from .options import Plan, chosen_contenders, parse, plan_for
from .results import Results, Sample
from .rounds import take_samples

BENCHES = Path(__file__).resolve().parents[1]
SAMPLE_PREFIX = "sample "


def counted_contenders(options: Namespace) -> dict[str, list[Contender]]:
    """For each transport that has any. Only ferry runs on the stand-in for libibverbs."""
    options.contenders = options.contenders or [FERRY, "nemesis"]
    if any(it.library not in ("ferry", "mpich5") for it in chosen_contenders(options, "tcp")):
        raise RaceError("instructions are counted only for builds of MPICH")
    entrants = {
        transport: [it for it in chosen_contenders(options, transport) if transport == "tcp" or it.is_ferry]
        for transport in options.transports
    }
    if not any(entrants.values()):
        raise RaceError("over verbs, instructions are counted only for ferry")
    return {transport: contenders for transport, contenders in entrants.items() if contenders}


def needs(options: Namespace) -> set[str]:
    if options.report:
        return {"gnuplot"}
    if options.instructions:
        entrants = counted_contenders(options)
        libraries = {it.library for contenders in entrants.values() for it in contenders}
        return {"valgrind", *libraries} | ({"null-verbs"} if "verbs" in entrants else set())
    plans = [plan_for(options, transport) for transport in options.transports]
    libraries = {contender.library for plan in plans for contender in plan.contenders}
    libraries |= {"mtl"} if options.host == "openmpi" else set()
    return libraries if options.smoke else libraries | {"gnuplot"}


def installed(contenders: list[Contender], options: Namespace) -> list[Contender]:
    missing = [it.name for it in contenders if not it.is_installed]
    if missing and options.contenders:
        raise RaceError(f"cannot race {' or '.join(missing)}: the library is not installed")
    return [it for it in contenders if it.is_installed]


def samples_from_guest() -> Iterator[Sample]:
    """Runs this same command inside the guest, in one boot."""
    command = [str(BENCHES.parent / "ci/guest"), sys.executable, "-m", "race", "--in-guest"]
    with process.started(command + sys.argv[1:]) as guest:
        for line in guest.stdout or ():
            if line.startswith(SAMPLE_PREFIX):
                yield Sample(**json.loads(line.removeprefix(SAMPLE_PREFIX)))
            else:
                print(line, end="", file=sys.stderr)
        if guest.wait() != 0:
            raise RaceError("the race in the guest failed")


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, Linux {platform.release()}, {time.strftime('%F %R')}"


def present(results: Results, path: Path) -> None:
    report.print_figures(results)
    report.print_ratios(results)
    report.print_targets(results)
    plot.draw(results, path.with_suffix(""))


def race(plan: Plan, options: Namespace, folder: Path) -> None:
    samples = samples_from_guest() if plan.transport == "verbs" else take_samples(plan)
    command = shlex.join(["ci/bench", *sys.argv[1:]])
    names = [contender.name for contender in plan.contenders]
    results = Results(plan.transport, command, machine(), plan.pace.limit_seconds, names, [], options.host)
    if options.smoke:
        results.samples.extend(samples)
        if unfinished := [sample.case for sample in results.samples if sample.seconds is None]:
            raise RaceError(f"did not finish over {plan.transport}: {', '.join(unfinished)}")
        print(
            f"The benchmark ran {len(results.cases())} cases over {plan.transport}; every payload was intact."
        )
        return
    path = folder / f"{plan.transport}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    results.record(samples, path)
    present(results, path)


def main(options: Namespace) -> None:
    if options.list_needs:
        print(*sorted(needs(options)))
        return
    if options.output and not options.in_guest:
        options.output.mkdir(parents=True, exist_ok=True)
    if options.report:
        present(Results.load(options.report), (options.output or options.report.parent) / options.report.name)
        return
    folder = options.output or output_folder()
    if options.instructions:
        entrants = {wire: installed(them, options) for wire, them in counted_contenders(options).items()}
        instructions.count(entrants, folder, options.keep_profiles)
        return
    for transport in options.transports:
        plan = plan_for(options, transport)
        plan = replace(plan, contenders=installed(plan.contenders, options))
        if options.in_guest:
            for sample in take_samples(plan):
                print(SAMPLE_PREFIX + json.dumps(asdict(sample)), flush=True)
        else:
            race(plan, options, folder)


if __name__ == "__main__":
    # Unwind on a signal, so that the job under way is ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main(parse(sys.argv[1:]))
    except (RaceError, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
