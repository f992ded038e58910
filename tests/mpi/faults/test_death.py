"""A peer's death gives the survivors an error that names it. death.c checks its class and its delay."""

import re
import socket

import pytest

from .common import assert_survived


def run_with_death(mpi, *arguments, program="faults/death", **placement):
    job = mpi.start(program, *arguments, mpiexec=["-disable-auto-cleanup"], timeout=40, **placement)
    result = job.wait(check=False)
    assert set(result.transports) == {mpi.transport}, result
    assert "FAILED" not in result.stderr, result
    return result


@pytest.mark.parametrize(
    "scenario",
    [
        "send_before_connecting",
        "send_while_connecting",
        "idle",
        "wildcard_receive",
        "probe",
        "wildcard_probe",
        "receiver_in_mid_transfer",
        "sender_in_mid_transfer",
        "streaming",
        "one_sided",
        "forked_child",
        "last_sends",
        "last_isends",
        "last_sends_to_a_full_connection",
        "isend_before_connecting",
    ],
)
@pytest.mark.parametrize(
    "cliques", [None, pytest.param(1, marks=pytest.mark.tcp)], ids=["remote", "neighbour"]
)
def test_ferry_notices_a_killed_peer_by_itself(mpi, scenario, cliques):
    assert_survived(run_with_death(mpi, scenario, "unnoticed", cliques=cliques))


@pytest.mark.heavy
@pytest.mark.verbs
@pytest.mark.parametrize("queue_pairs", [0, 64])
@pytest.mark.parametrize("scenario", ["probe", "streaming"])
def test_figures_of_a_death(mpi, scenario, queue_pairs):
    result = run_with_death(mpi, scenario, "unnoticed", settings={"QUEUE_PAIRS": queue_pairs})
    assert_survived(result)
    print(f"\n{scenario}, QUEUE_PAIRS={queue_pairs}:", re.search("it took .*", result.stdout)[0])


@pytest.mark.tcp
@pytest.mark.parametrize("size", [16, 6000], ids=["cell", "buffer"])
def test_a_neighbour_that_dies_in_mid_write(mpi, size):
    assert_survived(run_with_death(mpi, "in_mid_write", "unnoticed", size, cliques=1))


@pytest.mark.parametrize("scenario", ["receive_before_connecting", "idle"])
def test_the_launcher_reports_a_peer_that_exits(mpi, scenario):
    assert_survived(run_with_death(mpi, scenario))


def test_survivors_go_on_with_each_other(mpi):
    result = run_with_death(mpi, "bystander", ranks=3)
    for survivor in (0, 2):
        assert_survived(result, survivor)
    [warning] = result.log("warn")
    assert warning.startswith(f"lost rank 1 on {socket.gethostname()}: "), result


@pytest.mark.tcp
def test_many_losses_take_a_few_lines(mpi):
    result = run_with_death(mpi, "many", ranks=14)
    assert_survived(result)
    # Four lines a minute, and the job may straddle two.
    assert 4 <= len(result.log("warn")) <= 8 and "lost more peers" in result.stderr, result


@pytest.mark.parametrize(
    "scenario", ["unrelated_calls", "pending_operations", "held_lock", "queued_lock", "exposure"]
)
@pytest.mark.parametrize("windows", ["on", pytest.param("off", marks=pytest.mark.tcp)])
def test_a_window_fails_only_what_needs_the_dead(mpi, scenario, windows):
    # Its thread or its device would answer for a rank that is away.
    silence = {"BACKGROUND": "off", "PIN_LIMIT": 0} if scenario == "pending_operations" else {}
    settings = {"WINDOWS": windows} | silence
    options = {"program": "faults/window_death", "ranks": 3, "settings": settings}
    assert_survived(run_with_death(mpi, scenario, "unnoticed", **options))


# In two cliques, rank 3 shares memory with the victim, and ranks 0 and 2 with each other.
@pytest.mark.parametrize("cliques", [None, 2], ids=["all-remote", "shared-memory"])
def test_survivors_finalize_when_the_notice_comes_late(mpi, cliques):
    result = run_with_death(mpi, "notice_in_finalize", ranks=4, cliques=cliques)
    for survivor in (0, 2, 3):
        assert f"rank {survivor} finalized" in result.stdout, result
