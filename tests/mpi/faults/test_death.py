"""A peer's death gives the survivors an error that names it. death.c checks its class and its delay."""

import pytest

from .common import assert_survived


def run_with_death(mpi, *arguments, **placement):
    job = mpi.start("faults/death", *arguments, mpiexec=["-disable-auto-cleanup"], timeout=40, **placement)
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
    ],
)
def test_ferry_notices_a_killed_peer_by_itself(mpi, scenario):
    assert_survived(run_with_death(mpi, scenario, "unnoticed"))


@pytest.mark.parametrize("scenario", ["receive_before_connecting", "idle"])
def test_the_launcher_reports_a_peer_that_exits(mpi, scenario):
    assert_survived(run_with_death(mpi, scenario))


def test_survivors_go_on_with_each_other(mpi):
    result = run_with_death(mpi, "bystander", ranks=3)
    for survivor in (0, 2):
        assert_survived(result, survivor)


# In two cliques, rank 3 shares memory with the victim, and ranks 0 and 2 with each other.
@pytest.mark.parametrize("cliques", [None, 2], ids=["all-remote", "shared-memory"])
def test_survivors_finalize_when_the_notice_comes_late(mpi, cliques):
    result = run_with_death(mpi, "notice_in_finalize", ranks=4, cliques=cliques)
    for survivor in (0, 2, 3):
        assert f"rank {survivor} finalized" in result.stdout, result
