"""Starting, joining and ending jobs."""

import re

import pytest

from .common import LEDGER, endpoints, free_ports, heavy, port_name, refusal

TCP_STEPS = {"socket", "bind", "listen", "epoll_create1", "mmap"}
VERBS_STEPS = {"ibv_get_device_list", "ibv_open_device", "ibv_alloc_pd", "ibv_create_cq", "ibv_create_srq"}
NOTHING_LEFT = "objects=0 mapped=0 descriptors=0 threads=0"


@pytest.mark.parametrize("choice", ["forced", pytest.param("auto", marks=pytest.mark.verbs)])
def test_failure_at_each_step_of_init_leaks_nothing(mpi, choice):
    settings = {"TRANSPORT": "auto"} if choice == "auto" else {}
    result = mpi.run("faults/init_failure", ranks=1, preload=LEDGER, settings=settings, prove=False)
    attempts = re.findall(r"^attempt (\w+) (started|refused): (.*)", result.stdout, re.MULTILINE)
    assert [attempt for attempt in attempts if attempt[2] != NOTHING_LEFT] == [], result
    assert attempts[-1][:2] == ("nothing", "started") and result.transports[-1] == mpi.transport, result

    failed = {function for function, _, _ in attempts}
    refused = [function for function, outcome, _ in attempts if outcome == "refused"]
    assert failed >= TCP_STEPS, result
    assert result.output.count("ferry: ") >= len(refused) > 0, result
    if mpi.transport == "verbs":
        assert failed >= VERBS_STEPS and any("ibv_reg_mr" in function for function in failed), result
        assert re.search(r"running: objects=[1-9]", result.stdout), "the ledger saw no verbs object"
        assert VERBS_STEPS & set(refused) == (set() if choice == "auto" else VERBS_STEPS), result


@pytest.mark.parametrize("runs", [3, heavy(200)])
def test_ragged_finalize_loses_nothing(mpi, runs):
    for seed in range(runs):
        result = mpi.run("faults/connections", "ragged_finalize", seed, ranks=2 + seed % 3, timeout=60)
        assert not result.log("warn") and not result.log("error"), result


@pytest.mark.parametrize("scenario", ["cancelled_sends", "freed_receives", "freed_in_vain"])
def test_a_peer_may_finalize_before_any_contact(mpi, scenario):
    result = mpi.run("faults/early_finalize", scenario, ranks=3)
    assert not result.log("warn") and not result.log("error"), result


@pytest.mark.parametrize("rounds", [10, heavy(100)])
def test_two_jobs_connect_and_disconnect_without_growth(mpi, rounds):
    options = {"ranks": 1, "preload": LEDGER}
    server = mpi.start("faults/connections", "serve", rounds, **options)
    client = mpi.start("faults/connections", "connect_again", rounds, port_name(server), **options)
    for result in (client.wait(), server.wait()):
        assert result.total("rendezvous_messages") == rounds and not result.log("warn"), result
        assert (result.total("rdma_bytes") > 0) == (mpi.transport == "verbs"), result


@pytest.mark.parametrize("rounds", [7, heavy(100)])
def test_spawning_leaves_no_growth(mpi, rounds):
    result = mpi.run("faults/connections", "spawn", rounds, ranks=1, preload=LEDGER)
    assert len(result.transports) == 1 + rounds and not result.log("warn"), result


def within(variable, ports):
    """Words for `inner`. Only the ranks get the range, since the launcher would take ports from it too."""
    return ["env", f"{variable}={ports[0]}:{ports[-1]}"]


@pytest.mark.parametrize("variable", ["MPIR_CVAR_CH3_PORT_RANGE", "MPICH_PORT_RANGE"])
def test_port_range_is_obeyed(mpi, variable):
    ports = free_ports(2)
    result = mpi.run("faults/connections", "show_sockets", inner=within(variable, ports))
    assert sorted(port for _, port in endpoints(result, "listens on")) == ports, result


def test_a_port_is_not_given_up_when_two_ranks_collide_on_it(mpi):
    ports = free_ports(2)
    options = {"inner": within("MPICH_PORT_RANGE", ports), "preload": "faults/preload_collision"}
    result = mpi.run("faults/connections", "show_sockets", **options)
    assert sorted(port for _, port in endpoints(result, "listens on")) == ports, result


def test_too_small_a_port_range_is_named(mpi):
    ports = free_ports(1)
    error = refusal(mpi, "faults/connections", "pairs", inner=within("MPICH_PORT_RANGE", ports))
    assert f"PORT_RANGE={ports[0]}:{ports[0]}" in error


def test_port_name_of_an_ended_job_has_the_wrong_secret(mpi):
    """A new job listens where an old one did, and a client comes with the old one's name."""
    options = {"ranks": 1, "inner": within("MPICH_PORT_RANGE", free_ports(1))}
    old = mpi.start("faults/connections", "serve_once", **options)
    old_name = port_name(old)
    mpi.run("faults/connections", "connect_once", 1, old_name, ranks=1)
    old_listener = endpoints(old.wait(), "listens on")

    new = mpi.start("faults/connections", "serve_once", **options)
    new_name = port_name(new)
    assert endpoints(new.so_far(), "listens on") == old_listener
    assert "another process" in refusal(mpi, "faults/connections", "connect_once", 1, old_name, ranks=1)
    mpi.run("faults/connections", "connect_once", 1, new_name, ranks=1)
    new.wait()
