"""Counts the user-space instructions that an 8-byte message takes. Unlike times, counts repeat."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import RaceError, callgrind, process
from .callgrind import Block
from .cases import Case
from .contenders import FERRY, SETTING, Contender, output_folder
from .report import print_table
from .rounds import check_ferry_log
from .targets import MOST_INSTRUCTIONS

PLACEMENT = Case("pingpong", 8)
WIRES = {"tcp": "TCP", "verbs": "verbs, on a wire that does nothing"}


@dataclass(frozen=True)
class Figure:
    """What one rank spends on each message of a pattern."""

    pattern: str
    rank: int
    calls: tuple[str, ...]

    @property
    def name(self) -> str:
        return "+".join(self.calls)


FIGURES = [
    Figure("window", 0, ("MPI_Isend",)),
    Figure("window", 1, ("MPI_Irecv",)),
    Figure("pingpong", 0, ("MPI_Send", "MPI_Recv")),
]


# The ranks take turns outside MPI, where the thread would receive for them. Only merging needs it.
THREAD_BY_PATTERN = {"window": "on", "pingpong": "off"}


def run_counted(contender: Contender, transport: str, pattern: str, folder: Path) -> None:
    programs = output_folder() / "bin"
    wrapper = ["env", f"COUNTED_TURNS={folder}/turns", f"{SETTING}BACKGROUND={THREAD_BY_PATTERN[pattern]}"]
    if transport == "verbs":
        wrapper += [f"LD_PRELOAD={programs}/null_verbs.so", f"NULL_VERBS_FABRIC={folder}/fabric"]
    wrapper += callgrind.wrapper([call for figure in FIGURES for call in figure.calls], folder)
    command = contender.launcher(2, [*wrapper, f"{programs}/{contender.library}-counted"])
    outcome = process.run(command, 300, contender.environment(PLACEMENT))
    if outcome.status != 0:
        raise outcome.error(f"{contender.name} failed under callgrind")
    if contender.is_ferry:
        check_ferry_log(outcome, transport)


def cheapest(blocks: list[Block], what: str) -> Block:
    """A rank that loses its core can only spend more: its burst breaks up, or a packet comes late."""
    best = min(blocks, key=lambda block: block.instructions, default=None)
    if best is None or best.instructions == 0:
        raise RaceError(f"callgrind saw no call to {what}")
    if sum(block.instructions == best.instructions for block in blocks) < 2:
        print(f"Only one of {len(blocks)} blocks had the count for {what}: it may vary.", file=sys.stderr)
    return best


def per_message(contender: Contender, transport: str, profiles: Path | None) -> dict[str, float]:
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        for pattern in THREAD_BY_PATTERN:
            Path(folder, pattern).mkdir()
            run_counted(contender, transport, pattern, Path(folder, pattern))
        for figure in FIGURES:
            blocks = callgrind.blocks(Path(folder, figure.pattern), figure.rank, figure.pattern)
            block = cheapest(blocks, f"{figure.name} in {contender.name} over {transport}")
            counts[figure.name] = block.instructions / block.messages
            if profiles:
                name = f"{contender.name}-{transport}-{figure.name}.callgrind".replace("/", "_")
                block.save(profiles / name)
                print(f"Saved {profiles / name}, of {block.messages} messages")
    return counts


def print_counts(transport: str, counts: dict[str, dict[str, float]]) -> None:
    rows = []
    for name, most in MOST_INSTRUCTIONS[transport].items():
        verdict = (
            "not measured" if FERRY not in counts else "met" if counts[FERRY][name] <= most else "MISSED"
        )
        rows.append([name, *(f"{it[name]:,.1f}" for it in counts.values()), f"{most:,}", verdict])
    print(f"\nInstructions for each 8-byte message over {WIRES[transport]}")
    print_table(["Call", *counts, "At most", "Verdict"], rows)


def count(entrants: dict[str, list[Contender]], folder: Path, keeps_profiles: bool) -> None:
    """Takes the contenders for each transport."""
    saved: dict[str, dict[str, float]] = {}
    for transport, contenders in entrants.items():
        counts = {
            it.name: per_message(it, transport, folder if keeps_profiles else None) for it in contenders
        }
        print_counts(transport, counts)
        suffix = "" if transport == "tcp" else f" over {transport}"
        for contender, figures in counts.items():
            saved.setdefault(contender, {}).update({name + suffix: it for name, it in figures.items()})
    path = folder / "instructions.json"
    path.write_text(json.dumps(saved, indent=1) + "\n")
    print(f"Saved {path}")
