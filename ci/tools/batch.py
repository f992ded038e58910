"""Runs a plan's entries on this machine, which may be the guest, and prints a result a line."""

import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from .launcher import Launcher
from .processes import Failure, run_main, stop_with_parent
from .results import FAILED, PASSED, Result
from .testlist import Entry
from .verdict import complaint

TRIAL_PROGRAM = "pt2pt/bottom"
SHOWN_LINES = 20
SHOWN_CHARACTERS = 4000
MEMORY_GIGABYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9


@dataclass(frozen=True)
class Plan:
    launcher: Launcher
    programs: Path
    entries: list[Entry]
    jobs: int


def run_entry(plan: Plan, entry: Entry, folder: Path) -> Result:
    if entry.gigabytes > MEMORY_GIGABYTES:
        return Result(entry.name, FAILED, 0, f"needs {entry.gigabytes} GB of memory, and there is less")
    program = plan.programs / entry.program
    if not program.exists():
        return Result(entry.name, FAILED, 0, f"did not build: see make -C {program.parent} {program.name}")
    # Tests write files where they run, and spawn themselves from there.
    (folder / program.name).symlink_to(program)
    for data in program.parent.glob("*.txt"):
        (folder / data.name).symlink_to(data)
    words = [*entry.mpiexec_arguments, f"./{program.name}", *entry.arguments]
    # Upstream sets this for every test, which lets one that must fail pass by hanging.
    own_limit = {"MPIEXEC_TIMEOUT": "3"} if entry.program == "init/timeout" else {}
    outcome = plan.launcher.run(
        entry.ranks, words, {**entry.environment, **own_limit}, folder, entry.time_limit
    )
    seconds = round(outcome.seconds, 2)
    if fault := complaint(entry, outcome):
        end = "\n".join(outcome.output[-SHOWN_CHARACTERS:].splitlines()[-SHOWN_LINES:])
        return Result(entry.name, FAILED, seconds, fault, end)
    return Result(entry.name, PASSED, seconds)


def supervise(plan: Plan, entry: Entry, folder: Path) -> None:
    """A process for each entry, so that every orphan that it adopts is that entry's."""
    stop_with_parent()

    def main() -> int:
        (folder / "result").write_text(run_entry(plan, entry, folder / "job").to_line())
        return 0

    run_main("suite", main)


def run_entries(plan: Plan, scratch: Path) -> Iterator[Result]:
    waiting = plan.entries[::-1]
    running: dict[BaseProcess, tuple[Entry, Path]] = {}

    def has_room_for(entry: Entry) -> bool:
        gigabytes = entry.gigabytes + sum(other.gigabytes for other, _ in running.values())
        return not running or (len(running) < plan.jobs and gigabytes <= MEMORY_GIGABYTES / 2)

    try:
        while waiting or running:
            while waiting and has_room_for(waiting[-1]):
                entry, folder = waiting.pop(), Path(tempfile.mkdtemp(dir=scratch))
                (folder / "job").mkdir()
                started = multiprocessing.get_context("fork").Process(
                    target=supervise, args=(plan, entry, folder)
                )
                started.start()
                running[started] = entry, folder
            ended = wait([process.sentinel for process in running])
            for process in [process for process in running if process.sentinel in ended]:
                process.join()
                entry, folder = running.pop(process)
                if process.exitcode != 0:
                    raise Failure(f"the process that watched {entry.name} ended with {process.exitcode}")
                yield Result.from_line((folder / "result").read_text())
                shutil.rmtree(folder)
    finally:
        for process in running:
            process.terminate()
            process.join()


def main() -> int:
    plan: Plan = pickle.loads(Path(sys.argv[1]).read_bytes())
    with tempfile.TemporaryDirectory(prefix="ferry-suite-") as scratch:
        plan.launcher.prove_path([str(plan.programs / TRIAL_PROGRAM)], Path(scratch))
        for result in run_entries(plan, Path(scratch)):
            print(result.to_line(), flush=True)
    return 0


if __name__ == "__main__":
    run_main("suite", main)
