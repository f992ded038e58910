"""Traffic that exhausts buffers, credits, descriptors or cores."""

import os
import re

import pytest

from .common import LEDGER, heavy, heavy_on, refusal

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize("scenario", ["sleep_before_connecting", "sleep_when_connected"])
@pytest.mark.parametrize("seconds", [3, heavy(30)])
def test_sleeping_receiver_is_not_dead(mpi, scenario, seconds):
    # The sleep outlasts the time after which a silent host counts as dead.
    result = mpi.run("faults/pressure", scenario, seconds, settings={"LINK_TIMEOUT": 2})
    assert not result.log("warn"), result


def test_starved_match_and_many_pending_sends(mpi):
    mpi.run("faults/pressure", "starved_match,many_pending")


@pytest.mark.parametrize(("ranks", "messages", "rounds"), [(4, 500, 4), heavy(12, 2000, 20)])
def test_flood_leaves_memory_flat(mpi, ranks, messages, rounds):
    mpi.run("faults/pressure", "flood", messages, rounds, ranks=ranks, preload=LEDGER)


# The smallest is just above Soft-RoCE's largest message. For the largest, give ci/guest --memory 12.
@pytest.mark.parametrize("size", [8 * MIB + 1, heavy(2 * GIB + 1), heavy(4 * GIB + 1)])
def test_large_messages(mpi, size):
    result = mpi.run("faults/pressure", "large_contiguous,large_strided", size)
    assert result.total("rdma_bytes") + result.total("streamed_bytes") == 2 * size


def test_threads_all_advance(mpi):
    mpi.run("faults/pressure", "threads")


@pytest.mark.parametrize("count", [100, heavy(1000)])
@pytest.mark.alone
def test_waiting_ranks_give_way(mpi, count):
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))

    def cost(count, yielding):
        options = {"ranks": 8, "outer": ["taskset", "-c", two_cores], "settings": {"YIELD": yielding}}
        result = mpi.run("faults/pressure", "allreduces", count, **options)
        return sum(map(int, re.findall(r"per allreduce: (\d+) us", result.stdout)))

    # A rank that does not give way spends whole time slices waiting.
    assert 2 * cost(count, "on") < cost(10, "off")


@pytest.mark.parametrize("ranks", [8, heavy_on("verbs", 32), heavy_on("tcp", 128), heavy_on("tcp", 256)])
def test_everyone_to_everyone(mpi, ranks):
    result = mpi.run("faults/connections", "storm", ranks=ranks)
    assert result.total("eager_messages") >= ranks * (ranks - 1) and not result.log("warn"), result


@pytest.mark.tcp
def test_soft_descriptor_limit_is_raised(mpi):
    mpi.run("faults/connections", "storm_with_two_descriptors", 0, ranks=5)


@pytest.mark.verbs
def test_peers_over_verbs_need_no_descriptor(mpi):
    mpi.run("faults/connections", "storm_with_two_descriptors", 1, ranks=5)


@pytest.mark.tcp
def test_hard_descriptor_limit_is_named(mpi):
    assert "ulimit -n" in refusal(mpi, "faults/connections", "storm_with_two_descriptors", 1, ranks=5)


@pytest.mark.heavy
def test_64_ranks_with_48_descriptors(mpi):
    storm = ("faults/connections", "storm")
    mpi.run(*storm, ranks=64, inner=["prlimit", "--nofile=48:"])
    assert "ulimit -n" in refusal(mpi, *storm, ranks=64, inner=["prlimit", "--nofile=48:48"])
