"""Counts user-space instructions in MPI_Isend and MPI_Irecv with callgrind. Unlike times, counts repeat."""

import json
import re
import tempfile
from pathlib import Path

from . import process
from .cases import Case
from .contenders import FERRY, Contender
from .report import print_table
from .rounds import check_ferry_log
from .targets import MOST_INSTRUCTIONS

CASE = Case("stream", 8)
WINDOW, WARM_UP_WINDOWS, COUNTED_WINDOWS = 64, 20, 200
# In this case rank 0 calls only the first, and rank 1 only the second.
CALLS = ["MPI_Isend", "MPI_Irecv"]


def totals(contender: Contender, windows: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        callgrind = (
            "valgrind",
            "--tool=callgrind",
            f"--callgrind-out-file={folder}/%q{{PMI_RANK}}",
            *(f"--toggle-collect=*{call}" for call in CALLS),
        )
        command = contender.command(2, [f"--iterations={windows}", CASE.argument], callgrind)
        outcome = process.run(command, 300, contender.environment(CASE))
        if outcome.status != 0:
            raise outcome.error(f"{contender.name} failed under callgrind")
        if contender.is_ferry:
            check_ferry_log(outcome, "tcp")
        profiles = [Path(folder, str(rank)).read_text() for rank in range(len(CALLS))]
    found = [re.search(r"^summary: ([1-9][0-9]*)", profile, re.MULTILINE) for profile in profiles]
    if None in found:
        raise outcome.error(f"callgrind saw no call to {' or '.join(CALLS)} in {contender.name}")
    return [int(match[1]) for match in found if match]


def per_call(contender: Contender) -> dict[str, float]:
    """The difference between a long run and a short one leaves out connecting and the growth of pools."""
    short, long = totals(contender, WARM_UP_WINDOWS), totals(contender, WARM_UP_WINDOWS + COUNTED_WINDOWS)
    return {call: (long[rank] - short[rank]) / (COUNTED_WINDOWS * WINDOW) for rank, call in enumerate(CALLS)}


def count(contenders: list[Contender], path: Path) -> None:
    counts = {contender.name: per_call(contender) for contender in contenders}
    rows = []
    for call, most in MOST_INSTRUCTIONS.items():
        verdict = (
            "not measured" if FERRY not in counts else "met" if counts[FERRY][call] <= most else "MISSED"
        )
        rows.append([call, *(f"{it[call]:,.0f}" for it in counts.values()), str(most), verdict])
    print(f"\nInstructions for each 8-byte call over TCP, in windows of {WINDOW}")
    print_table(["Call", *counts, "At most", "Verdict"], rows)
    path.write_text(json.dumps(counts, indent=1) + "\n")
    print(f"Saved {path}")
