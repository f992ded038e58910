"""Valgrind finds no error and no leak in a real job."""

from pathlib import Path

import pytest

VALGRIND = [
    "valgrind",
    "--leak-check=full",
    "--show-leak-kinds=definite,indirect,possible",
    "--errors-for-leak-kinds=definite,indirect,possible",
    "--num-callers=30",
    "--fair-sched=yes",
    f"--suppressions={Path(__file__).with_name('valgrind.supp')}",
    "--log-file=valgrind.%p",
]


# Valgrind on an emulated processor takes minutes.
@pytest.mark.parametrize(
    "_",
    [
        pytest.param(None, id="tcp", marks=pytest.mark.tcp),
        pytest.param(None, id="verbs", marks=[pytest.mark.verbs, pytest.mark.heavy]),
    ],
)
def test_random_traffic_under_valgrind(mpi, _):
    mpi.run("faults/soak", "rounds", 12, 1, inner=VALGRIND, env={"HWLOC_COMPONENTS": "-x86"}, timeout=1200)
    reports = [report.read_text() for report in mpi.folder.glob("valgrind.*")]
    assert len(reports) == 2
    for report in reports:
        assert "ERROR SUMMARY: 0 errors" in report, report
