"""The same programs under Open MPI, and what is particular to that host."""

import os
import re
import subprocess

import pytest
from pytest import mark, param

from harness import ROOT, built
from open_mpi import FERRY, OpenMpiLauncher, component_path
from test_messages import SMALLEST

TCP, SHM, VERBS = (
    param(it, marks=mark.verbs if it == "verbs" else mark.tcp) for it in ("tcp", "shm", "verbs")
)
everywhere = mark.parametrize("ompi", [TCP, SHM, VERBS], indirect=True)
on_the_host = mark.parametrize("ompi", [TCP, SHM], indirect=True)
over_tcp = mark.parametrize("ompi", [TCP], indirect=True)
default_and_smallest = mark.parametrize("settings", [param({}, id="default"), param(SMALLEST, id="smallest")])


@pytest.fixture
def ompi(request, tmp_path):
    launcher = OpenMpiLauncher(request.param, tmp_path)
    yield launcher
    for job in launcher.jobs:
        job.kill()


@everywhere
def test_send_modes_sizes_and_truncation(ompi):
    result = ompi.run("programs/sizes", "all")
    assert (result.total("rdma_bytes") > 0) == (ompi.wire == "verbs")
    assert result.log("warn") + result.log("error") == []


@everywhere
def test_datatypes(ompi):
    ompi.run("programs/datatypes", "all")


@on_the_host
@default_and_smallest
@mark.parametrize(
    ("program", "scenarios", "ranks"),
    [
        ("layouts", "all", 2),
        ("vectors", "there_and_back", 2),
        ("wildcards", "all", 3),
        (
            "cancel",
            "unmatched_receives,null_peer,persistent_receive,matched_receives,open_sends,matched_sends",
            2,
        ),
        ("cancel", "first_contact,send_races_receive", 2),
        ("one_sided", "all", 2),
        (
            "communicators",
            "intercommunicator,messages_before_their_communicator,reused_context_ids,"
            "same_envelope_on_many_communicators,freed_while_in_use",
            4,
        ),
    ],
)
def test_messages(ompi, settings, program, scenarios, ranks):
    ompi.run(f"programs/{program}", scenarios, ranks=ranks, settings=settings)


@on_the_host
def test_the_smallest_pools(ompi):
    ompi.run("programs/sizes", "all", settings=SMALLEST)
    ompi.run("programs/outstanding", "all", 100, settings=SMALLEST)


@on_the_host
def test_100000_outstanding(ompi):
    ompi.run("programs/outstanding", "all", 100_000, settings={"REQUESTS": 64})


@on_the_host
def test_blocking_receives(ompi):
    ompi.run("programs/blocking", "all", ranks=3)


@on_the_host
def test_huge_strided_message_needs_little_memory(ompi):
    ompi.run("programs/strided_memory", "message", 64)


@over_tcp
def test_bursts_arrive_while_the_sender_computes(ompi):
    assert ompi.run("programs/bursts", "then_compute", ranks=4).total("merged_messages") > 0


@on_the_host
def test_buffered_sends_give_their_room_back(ompi):
    ompi.run("programs/buffered", "all")


@on_the_host
def test_threads(ompi):
    ompi.run("programs/concurrent", "all", 2000, ranks=3)
    # A rank also yields to the background thread, for a lock that its other threads would wait for too.
    ompi.run("programs/threads", "yield_unlocked", settings={"BACKGROUND": "off"})


@on_the_host
@mark.parametrize(
    "settings", [param({}, id="lazy"), param({"BULK_CONNECT": 1, "BULK_DISCONNECT": 1}, id="bulk")]
)
def test_spawn(ompi, settings):
    # With epoll, Open MPI's launcher now and then leaves a later child unanswered, on ob1 too.
    result = ompi.run("programs/dynamic", "spawn,three_groups", settings=settings, env={"EVENT_NOEPOLL": "1"})
    assert len(result.transports) == 6
    assert result.log("warn") + result.log("error") == []


@over_tcp
def test_connect_and_accept(ompi):
    assert ompi.run("programs/dynamic", "halves_meet", ranks=4).log("warn") == []


@over_tcp
def test_close_does_not_overtake_messages(ompi):
    ompi.run("programs/dynamic", "close_follows_messages")


@mark.parametrize("ompi", [TCP, VERBS], indirect=True)
def test_an_orderly_exit_is_no_death(ompi):
    result = ompi.run("programs/lost_peer", "orderly_exit", ranks=1)
    assert "lost" not in result.stderr


@everywhere
def test_a_death_ends_every_wait(ompi):
    mca = FERRY | {"orte_allowed_exit_without_sync": 1}
    result = ompi.run("programs/lost_peer", "death", mca=mca, prove=False)
    assert "every wait ended" in result.stdout and result.transports == [ompi.transport] * 2
    [warning] = result.log("warn")
    assert warning.startswith("lost rank 1 on ")


@over_tcp
@mark.parametrize(("is_bulk", "connections"), [(False, 0), (True, 2)])
def test_peers_are_contacted_on_first_use_or_in_bulk(ompi, is_bulk, connections):
    result = ompi.run("programs/flags", "count", ranks=3, settings={"BULK_CONNECT": is_bulk}, prove=False)
    assert re.findall(r"connections=(\d+)", result.stdout) == [str(connections)] * 3


@over_tcp
@mark.parametrize(
    ("settings", "env", "is_eager"),
    [
        ({}, {}, False),
        ({"TCP_EAGER_LIMIT": " 16 MiB"}, {}, True),
        ({}, {"MPIR_CVAR_NEMESIS_FERRY_TCP_EAGER_LIMIT": "16m"}, True),
        ({"TCP_EAGER_LIMIT": "256KiB"}, {"MPIR_CVAR_NEMESIS_FERRY_TCP_EAGER_LIMIT": "16m"}, False),
    ],
)
def test_a_parameter_outranks_mpichs_name(ompi, settings, env, is_eager):
    result = ompi.run("programs/datatypes", "lower_bounds", settings=settings, env=env)
    assert (result.total("rendezvous_messages") == 0) == is_eager


@over_tcp
def test_mxm_names_count(ompi):
    ompi.run("programs/datatypes", "all", settings={"LOG": None}, env={"MXM_LOG_LEVEL": "info"})


@over_tcp
@mark.parametrize("mca", [FERRY, {"mtl": "ferry", "btl": "self,vader"}], ids=["cm", "could-fall-back"])
@mark.parametrize(
    ("settings", "cause"),
    [
        ({"CREDITS": "plenty"}, 'mtl_ferry_credits="plenty" is not valid'),
        ({"TRANSPORT": "verbs", "DEVICES": "absent0"}, "mtl_ferry_transport is verbs, but"),
        ({"INTERFACES": "absent0"}, "mtl_ferry_interfaces=absent0 allows no interface"),
    ],
)
def test_a_failed_start_ends_the_job_with_its_cause(ompi, mca, settings, cause):
    result = ompi.run("programs/datatypes", "all", settings=settings, mca=mca, check=False)
    assert result.status == 1 and "running" not in result.stdout, result
    assert f"error: {cause}" in result.stderr, result


@over_tcp
def test_a_misspelt_parameter_gets_one_warning(ompi):
    result = ompi.run("programs/datatypes", "all", settings={"HUGEPAGES": 1})
    assert result.log("warn") == ["mtl_ferry_hugepages is not a setting. Did you mean mtl_ferry_hugepage?"]


@mark.tcp
def test_ompi_info_lists_every_setting():
    listing = subprocess.check_output(
        ["ompi_info", "--parsable", "--param", "mtl", "ferry"], env=os.environ | component_path(), text=True
    )
    table = re.findall(r'= "([A-Z_]+)", "([^"]*)",', (ROOT / "cvars/table.rs").read_text())
    assert len(table) > 20
    assert re.findall(r":param:mtl_ferry_(\w+):value:(.*)", listing) == [
        (name.lower(), it) for name, it in table
    ]


@over_tcp
@mark.parametrize("mtl", [None, "^ofi", "^ofi,ferry"])
def test_unless_named_it_does_nothing(ompi, mtl):
    mca = {"mtl": mtl, "btl": "self,vader"}
    result = ompi.run("programs/datatypes", "all", settings={"CREDITS": "plenty"}, mca=mca, prove=False)
    assert "ferry" not in result.output


@over_tcp
def test_another_version_refuses_it(ompi):
    other = ["-x", f"LD_PRELOAD={built('programs/preload_other_version.so')}"]
    result = ompi.run("programs/datatypes", "all", mpiexec=other, check=False)
    assert result.status == 1 and not result.transports, result
    assert re.search(r"built for Open MPI v4\.1\.\d+, .* but this is Open MPI v5\.0\.7", result.stderr)
    unnamed = ompi.run("programs/datatypes", "all", mpiexec=other, mca={"btl": "self,vader"}, prove=False)
    assert "ferry" not in unnamed.output


@mark.tcp
@mark.parametrize(
    ("words", "cause"),
    [
        ([], "--prefix DIR is required"),
        (["--prefix", "a:b"], "has a : or an @"),
        (["--prefix", "x", "--mpicc", "absent"], "names no program"),
        (["--prefix", "x", "--mpicc", "cc"], "is not Open MPI's"),
    ],
)
def test_the_installer_names_bad_input(tmp_path, words, cause):
    result = subprocess.run([ROOT / "ci/openmpi", *words], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and cause in result.stderr
    assert list(tmp_path.iterdir()) == []
