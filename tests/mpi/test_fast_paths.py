"""The fast paths are really taken, and cost neither memory nor delivery."""

import re

from pytest import mark, param


def test_performance_variables_follow_the_traffic(mpi):
    result = mpi.run("programs/counters", "all")
    # What has drained by the end still shows.
    assert result.total(f"{mpi.transport}_connections") == result.total("unexpected_depth") == 0
    assert result.total(f"{mpi.transport}_connections_total") == 2
    assert result.total("unexpected_total") >= result.total("unexpected_peak") >= 14
    assert (result.total("pinned_peak") > 34 << 20) == (mpi.transport == "verbs")


@mark.verbs
def test_every_short_message_takes_a_ring_whose_reader_stays_awake(mpi):
    mpi.run("programs/counters", "rings", settings={"BACKGROUND": "off", "YIELD": "off"})


@mark.alone
def test_blocking_receives_skip_the_queues(mpi):
    mpi.run("programs/blocking", "all", ranks=3)
    # The thread would queue what arrives while the receiver is away.
    result = mpi.run("programs/blocking", "all", ranks=3, settings={"BACKGROUND": "off"})
    queued = int(re.search(r"queued (\d+) of 40", result.stdout)[1])
    # Over verbs, only a rank that has its core to itself looks beyond a ring.
    assert mpi.transport == "verbs" or queued < 10


def test_merging_and_rings_can_be_turned_off(mpi):
    result = mpi.run("programs/outstanding", "standard", 500, settings={"MERGE": "off", "RINGS": 0})
    assert result.total("eager_messages") >= 1500
    assert result.total("merged_messages") == result.total("ring_writes") == 0


@mark.alone
def test_sends_arrive_while_the_sender_computes(mpi):
    """Every job proves arrival. The time limit need hold in only one of a few, as the machine may be busy."""
    best = {}
    for _ in range(4):
        result = mpi.run("programs/bursts", "then_compute", ranks=4)
        assert result.total("merged_messages") > 0
        for case, delay in re.findall(r"^(\S+) delay=(\S+)$", result.stdout, re.MULTILINE):
            best[case] = min(float(delay), best.get(case, float("inf")))
        if max(best.values()) < 0.25:
            break
    assert len(best) == 7
    assert max(best.values()) < 0.25, best


@mark.tcp
def test_nothing_is_held_where_no_thread_can_send_it(mpi):
    result = mpi.run("programs/bursts", "connected_then_compute", preload="programs/preload_no_threads")
    [warning] = result.log("warn")
    assert "no sends are merged" in warning


def test_a_thread_that_yields_lets_the_others_into_mpi(mpi):
    # A rank also yields to the background thread, for a lock that its other threads would wait for too.
    mpi.run("programs/threads", "yield_unlocked", settings={"BACKGROUND": "off"})


def test_expected_messages_allocate_nothing(mpi):
    mpi.run("programs/allocations", "steady_state")


@mark.parametrize(
    "mebibytes",
    [
        param(128, marks=[mark.tcp]),
        param(16, marks=[mark.verbs]),
        param(1024, marks=[mark.heavy]),
    ],
)
def test_huge_strided_message_needs_little_memory(mpi, mebibytes):
    mpi.run("programs/strided_memory", "all", mebibytes, timeout=600)
