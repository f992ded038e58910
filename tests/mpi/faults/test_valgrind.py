"""Valgrind finds no error and no leak in a real job. Nothing is suppressed."""

import pytest

from .common import heavy_on

VALGRIND = [
    "valgrind",
    "--leak-check=full",
    "--show-leak-kinds=definite,indirect,possible",
    "--errors-for-leak-kinds=definite,indirect,possible",
    "--num-callers=30",
    "--fair-sched=yes",
    "--log-file=valgrind.%p",
]
# hwloc's plugins leak.
NO_PLUGINS = {"HWLOC_PLUGINS_PATH": "/nonexistent"}


# On an emulated processor, valgrind takes minutes.
@pytest.mark.parametrize("over", [pytest.param("tcp", marks=pytest.mark.tcp), heavy_on("verbs", "verbs")])
@pytest.mark.parametrize("traffic", ["message_rounds", "one_sided_rounds"])
def test_random_traffic_under_valgrind(mpi, over, traffic):
    result = mpi.run("faults/soak", traffic, 10, 1, inner=VALGRIND, env=NO_PLUGINS)
    assert set(result.transports) == {over}
    reports = [report.read_text() for report in mpi.folder.glob("valgrind.*")]
    assert len(reports) == 2
    for report in reports:
        assert "ERROR SUMMARY: 0 errors" in report, report
