"""Draws latency and bandwidth against message size, with gnuplot."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import RaceError
from .cases import Case, size_text
from .contenders import CONTROL, FERRY, FLOOR
from .results import Results

FEWEST_SIZES = 4
WIRES = {"tcp": "TCP on loopback", "verbs": "verbs on emulated Soft-RoCE"}

# Okabe and Ito's colours, which stay distinct under colour blindness.
STYLES = {
    FERRY: "lc '#0072b2' lw 3 pt 7",
    CONTROL: "lc '#56b4e9' lw 1.5 pt 6",
    "nemesis": "lc '#e69f00' lw 1.5 pt 5",
    "ucx": "lc '#d55e00' lw 1.5 pt 9",
    "libfabric": "lc '#009e73' lw 1.5 pt 11",
    "openmpi": "lc '#cc79a7' lw 1.5 pt 13",
    FLOOR: "lc '#000000' lw 1.5 pt 2 dt 2",
}
LABELS = {
    CONTROL: "ferry again (control)",
    "nemesis": "MPICH's TCP netmod",
    "ucx": "MPICH 5, UCX",
    "libfabric": "MPICH 5, libfabric",
    "openmpi": "Open MPI",
}
FLOORS = {"tcp": "raw socket", "verbs": "perftest"}


@dataclass(frozen=True)
class Chart:
    name: str
    kind: str
    axis: str

    def height(self, case: Case, seconds: float) -> float:
        return seconds * 1e6 if self.kind == "pingpong" else case.number / seconds / 1e6


CHARTS = [
    Chart("latency", "pingpong", "µs one way (lower is better)"),
    Chart("bandwidth", "stream", "MB/s (higher is better)"),
]


def script(results: Results, chart: Chart, cases: list[Case]) -> str:
    labels = LABELS | {FLOOR: FLOORS[results.transport]}
    curves, data = [], []
    for name in results.contenders:
        points = [
            f"{case.number} {chart.height(case, time)}"
            for case in cases
            if (time := results.time(name, case))
        ]
        if points:
            style = STYLES.get(name, "lw 1.5")
            curves.append(f"'-' with linespoints {style} ps 0.6 title \"{labels.get(name, name)}\"")
            data += [*points, "e"]
    ticks = ", ".join(f"'{size_text(case.number)}' {case.number}" for case in cases)
    return "\n".join([
        "set encoding utf8",
        "set terminal svg size 800,480 font 'sans-serif,13' background 'white' noenhanced",
        f"set title '{chart.name.capitalize()} over {WIRES[results.transport]}'",
        f"set xlabel 'Message size'; set ylabel '{chart.axis}'",
        f"set logscale xy; set xtics nomirror ({ticks}); set ytics nomirror",
        f"set xrange [{cases[0].number / 1.3}:{cases[-1].number * 1.3}]",
        "set border 3; set grid lc '#dddddd' lt 1",
        f"set key {'top left' if chart.kind == 'pingpong' else 'bottom right'} Left reverse",
        f"plot {', '.join(curves)}",
        *data,
        "",
    ])  # fmt: skip


def draw(results: Results, stem: Path) -> None:
    """Writes STEM-latency.svg and STEM-bandwidth.svg, each if the race had enough sizes for it."""
    for chart in CHARTS:
        cases = sorted(
            (case for case in results.cases() if case.kind == chart.kind), key=lambda it: it.number
        )
        if len(cases) < FEWEST_SIZES:
            continue
        gnuplot = subprocess.run(
            ["gnuplot"], input=script(results, chart, cases).encode(), capture_output=True
        )
        if gnuplot.returncode != 0:
            raise RaceError(f"gnuplot failed: {gnuplot.stderr.decode(errors='replace')}")
        path = stem.with_name(f"{stem.name}-{chart.name}.svg")
        path.write_bytes(gnuplot.stdout)
        print(f"Drew {path}")
