"""Background progress, waits that sleep, and the budget for unexpected messages, on each host and wire."""

import re

import pytest
from pytest import mark, param

from harness import Launcher
from open_mpi import OpenMpiLauncher

MIB = 1 << 20
MPICH = [param("mpich-tcp", marks=mark.tcp), param("mpich-shm", marks=mark.tcp)]
VERBS = [param("mpich-verbs", marks=mark.verbs)]
OPEN_MPI = [param("openmpi-tcp", marks=mark.tcp), param("openmpi-shm", marks=mark.tcp)]
everywhere = mark.parametrize("job", MPICH + VERBS + OPEN_MPI, indirect=True)
on_the_host = mark.parametrize("job", MPICH + OPEN_MPI, indirect=True)
under_mpich = mark.parametrize("job", MPICH + VERBS, indirect=True)
over_tcp = mark.parametrize("job", MPICH[:1], indirect=True)


@pytest.fixture
def job(request, transport, tmp_path):
    """Runs a job under one host, and proves its wire."""
    host, wire = request.param.split("-")
    if host == "mpich":
        launcher = Launcher(transport, tmp_path, request.config.getoption("card"))
    else:
        launcher = OpenMpiLauncher(wire, tmp_path)

    def run(program, *arguments, **options):
        placement = {"cliques": 1} if (host, wire) == ("mpich", "shm") else {}
        result = launcher.run(f"programs/{program}", *arguments, **placement, **options)
        assert (result.total("shm_messages") > 0) == (wire == "shm"), result
        return result

    run.wire = wire
    yield run
    for started in launcher.jobs:
        started.kill()


def figures(name, result):
    return [float(it) for it in re.findall(rf"\b{name}=(\S+)", result.stdout)]


@everywhere
@mark.alone
def test_messages_land_while_ranks_compute(job):
    result = job("background", "large,after_traffic,derived,idle", 2 if job.wire == "verbs" else 16)
    assert result.total("background_rounds") > 0 and result.log("warn") == []
    assert (result.total("rdma_bytes") > 0) == (job.wire == "verbs")
    assert (result.total("ring_writes") > 0) == (job.wire == "verbs")
    assert (result.total("single_copy_bytes") == 4 * 16 * MIB) == (job.wire == "shm")


@everywhere
def test_a_caller_that_only_the_thread_has_met_is_not_lost(job):
    result = job("background", "only_contact")
    assert result.total("background_rounds") > 0 and result.log("warn") == []


@on_the_host
def test_the_thread_can_be_turned_off(job):
    result = job("background", "nothing_moves", settings={"BACKGROUND": "off"})
    assert result.total("background_rounds") == result.total("merged_messages") == 0


@everywhere
@mark.parametrize("threads", [[], ["threads"]], ids=["single", "multiple"])
@mark.alone
def test_every_blocking_call_sleeps_until_there_is_news(job, threads):
    result = job("sleeping", "every_wait,woken_by_message", *threads, settings={"SPIN": "50us"})
    assert result.total("sleeps") >= 8
    # A sleep that only timed out would be late by 25 ms on average.
    assert sorted(figures("late", result))[1] < 0.015, result


@on_the_host
@mark.alone
def test_threads_wake_each_other(job):
    result = job("sleeping", "woken_by_own_send,many_sleepers", "threads", settings={"SPIN": "0"})
    assert min(figures("late", result)) < 0.005 and result.total("sleeps") > 100, result


@over_tcp
@mark.alone
def test_a_generalized_request_ends_a_sleep(job):
    result = job("sleeping", "woken_by_generalized_request", "threads", settings={"SPIN": "50us"})
    assert min(figures("late", result)) < 0.005 and result.total("sleeps") > 0, result


@on_the_host
@mark.parametrize(("size", "count"), [(8, 1_000_000), (4000, 50_000), (60_000, 4000)])
@mark.parametrize("background", ["on", "off"])
def test_a_slow_receiver_stays_within_its_budget(job, size, count, background):
    settings = {"UNEXPECTED_LIMIT": "4M", "BACKGROUND": background}
    count //= 1 if background == "on" or size > 8 else 4
    result = job("budget", "slow_receiver", size, count, settings=settings)
    assert figures("growth", result)[0] < 20 * MIB and result.log("warn") == []


@mark.heavy
@on_the_host
def test_four_gibibytes_at_a_slow_receiver(job):
    result = job("budget", "slow_receiver", 65536, 65536)
    assert figures("growth", result)[0] < 80 * MIB and result.total("held_messages") > 0


@everywhere
def test_a_message_gets_past_those_that_are_held(job):
    result = job("budget", "last_first", 4000, 1000, settings={"UNEXPECTED_LIMIT": "64k"})
    assert result.total("held_messages") > 0 and result.log("warn") == []


@everywhere
def test_a_program_that_relies_on_buffering_ends_with_one_notice(job):
    count = 600 if job.wire == "verbs" else 4000
    result = job("budget", "both_send_first", 4000, count, settings={"UNEXPECTED_LIMIT": "64k"})
    [notice] = result.log("warn")
    assert "unexpected_limit" in notice.lower() and result.total("held_messages") > 0


@under_mpich
def test_a_rank_outside_mpi_buffers_what_a_socket_would(job):
    result = job("budget", "receiver_waits_outside_mpi", 4000, 100, settings={"UNEXPECTED_LIMIT": "64k"})
    assert len(result.log("warn")) == 1


@over_tcp
@mark.parametrize(("size", "ranks"), [(100_000, 2), (100, 2), (8, 2), (4000, 1), (8, 1)])
def test_memory_that_runs_out_is_an_error(job, size, ranks):
    settings = {"UNEXPECTED_LIMIT": "1T"}
    result = job("budget", "out_of_memory", size, 100_000_000, ranks=ranks, settings=settings)
    assert re.search(r"out of memory, with \d+ unexpected|no memory to keep a message", result.stdout), result
