"""A collective that lacks data fails, on every rank that lacks it. collectives.c checks each call."""

import re

from pytest import mark, param

from .common import heavy, refusal

pytestmark = mark.tcp

# Some algorithms need a power of two, and others do more without one. Cliques bring in the node-aware ones.
APART = param({"ranks": 4}, id="4-apart")
NODES = param({"ranks": 6, "cliques": 3}, id="6-in-3-nodes")
HEAVY_NODES = param(*NODES.values, id=NODES.id, marks=mark.heavy)


def failures(mpi, placement, *arguments):
    """How many calls failed on each rank that came to the end."""
    mpi.run("faults/collectives", "record", **placement)
    options = {"mpiexec": ["-disable-auto-cleanup"], "settings": {"TCP_EAGER_LIMIT": "16k"}}
    result = mpi.run("faults/collectives", *arguments, check=False, **options, **placement)
    assert set(result.transports) == {mpi.transport}, result
    assert "FAILED" not in result.stderr, result
    counts = {
        int(rank): int(count) for rank, count in re.findall(r"rank (\d+) had (\d+) fail", result.stdout)
    }
    assert len(counts) == placement["ranks"] - (arguments[0] in ("dead", "fence")), result
    return counts


@mark.heavy
@mark.parametrize("placement", [APART, NODES])
def test_nothing_fails_in_a_healthy_job(mpi, placement):
    assert not any(failures(mpi, placement, "healthy").values())


@mark.parametrize("victim", [heavy(0), 1, 2, heavy(3)])
@mark.parametrize("placement", [APART, NODES])
def test_a_dead_peer(mpi, placement, victim):
    assert all(failures(mpi, placement, "dead", victim).values())


def test_a_fence_with_a_dead_peer(mpi):
    assert all(failures(mpi, {"ranks": 4}, "fence", 2).values())


@mark.parametrize("ends", [heavy((0, 1)), (0, 2), heavy((1, 2)), heavy((2, 3))], ids=str)
@mark.parametrize("placement", [APART, HEAVY_NODES])
def test_a_cut_link(mpi, placement, ends):
    counts = failures(mpi, placement, "cut", *ends)
    assert all(counts[rank] for rank in ends)


@mark.parametrize("placement", [APART, HEAVY_NODES])
def test_no_rank_can_reach_another(mpi, placement):
    assert all(failures(mpi, placement, "unreachable", -1).values())


# Which of its peers call it first is a race, so any number of calls may fail.
@mark.parametrize("placement", [APART, HEAVY_NODES])
def test_nobody_waits_for_a_rank_that_cannot_call(mpi, placement):
    failures(mpi, placement, "unreachable", 0)


@mark.parametrize("form", [0, 1, 2], ids=["blocking", "nonblocking", "persistent"])
@mark.parametrize("collective", ["BCAST", "ALLREDUCE", "ALLTOALL"])
def test_the_default_handler_ends_the_job_with_the_cause(mpi, collective, form):
    assert "unreachable" in refusal(mpi, "faults/collectives", "fatal", collective, form, ranks=4)
