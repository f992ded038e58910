"""A node's own traffic. It needs no device, so it is tested beside TCP only."""

import pytest
from pytest import mark, param

from harness import built

pytestmark = mark.tcp
PROGRAM = "programs/node"
SMALLEST = {"SHM_EAGER_LIMIT": 0, "SINGLE_COPY": "off", "REQUESTS": 1}


def on_one_node(mpi, program, *arguments, **options):
    result = mpi.run(program, *arguments, cliques=1, **options)
    assert result.total("shm_messages") > 0 and result.total("tcp_connections_total") == 0, result
    return result


def over_the_network(mpi, **options):
    result = mpi.run("programs/traffic", "exchange", cliques=1, **options)
    assert result.total("shm_messages") == 0 and result.total("tcp_connections_total") == 2, result
    return result


@mark.parametrize("settings", [param({}, id="default"), param(SMALLEST, id="smallest")])
@mark.parametrize("program", ["sizes", "layouts", "vectors", "cancel", "one_sided"])
def test_messages(mpi, program, settings):
    on_one_node(mpi, f"programs/{program}", "all", settings=settings)


def test_wildcards(mpi):
    on_one_node(mpi, "programs/wildcards", "all", ranks=3)


def test_100000_outstanding(mpi):
    on_one_node(mpi, "programs/outstanding", "all", 100_000)


def test_large_messages_are_copied_once(mpi):
    result = on_one_node(mpi, PROGRAM, "crossing_offers")
    assert (result.total("single_copy_bytes"), result.total("streamed_bytes")) == (2 * (300 * 1024 + 1), 0)


@mark.parametrize("setting,ways", [("auto", (True, True)), ("on", (True, False)), ("off", (False, True))])
def test_only_auto_tries_both_ways(mpi, setting, ways):
    result = on_one_node(mpi, PROGRAM, "many_crossing_offers", settings={"SINGLE_COPY": setting})
    fetched, streamed = result.total("single_copy_bytes"), result.total("streamed_bytes")
    assert (fetched > 0, streamed > 0) == ways and fetched + streamed == 80 * (300 * 1024 + 1)


def test_they_are_streamed_where_that_is_forbidden(mpi):
    result = on_one_node(mpi, PROGRAM, "crossing_offers", inner=[built("faults/without_single_copy")])
    assert (result.total("single_copy_bytes"), result.total("streamed_bytes")) == (0, 2 * (300 * 1024 + 1))


def test_a_sleeping_neighbour_holds_up_no_other(mpi):
    result = on_one_node(mpi, PROGRAM, "past_a_sleeper", ranks=3, settings={"BACKGROUND": "off"})
    assert result.total("buffer_stalls") > 0


@mark.parametrize("ranks", [24, param(128, marks=mark.heavy), param(256, marks=mark.heavy)])
def test_everyone_sends_to_everyone_in_2_mib_each(mpi, ranks):
    result = on_one_node(mpi, PROGRAM, "everyone", ranks=ranks, timeout=600)
    assert result.total("shm_connections_total") == ranks * (ranks - 1)
    assert result.total("shm_bytes") <= ranks * (2 << 20)


def test_the_memory_has_no_name_and_no_holes(mpi):
    on_one_node(mpi, PROGRAM, "nothing_can_be_opened")


def test_mpich_still_knows_the_node(mpi):
    on_one_node(mpi, PROGRAM, "shared_window", ranks=3)


@pytest.fixture
def full_dev_shm():
    script = 'mount -t tmpfs -o size=4k full /dev/shm && head -c 4096 /dev/zero >/dev/shm/filler && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def test_messages_need_no_room_in_dev_shm(mpi, full_dev_shm):
    assert "/dev/shm" not in on_one_node(mpi, PROGRAM, "everyone", ranks=3, outer=full_dev_shm).output


def test_a_window_that_does_not_fit_dev_shm_says_so(mpi, full_dev_shm):
    assert "/dev/shm has no room" in on_one_node(mpi, PROGRAM, "shared_window", outer=full_dev_shm).stderr


def test_shared_memory_can_be_turned_off(mpi):
    assert not over_the_network(mpi, settings={"SHARED_MEMORY": "off"}).log("warn")


def test_ranks_that_get_no_shared_memory_use_the_network(mpi):
    [warning] = over_the_network(mpi, inner=["prlimit", "--fsize=100000"]).log("warn")
    assert "for want of shared memory" in warning and "ulimit -f" in warning


def test_a_rank_with_it_reaches_one_without(mpi):
    script = 'MPIR_CVAR_NEMESIS_FERRY_SHARED_MEMORY=$PMI_RANK exec "$@"'
    over_the_network(mpi, inner=["sh", "-c", script, "sh"])


@mark.parametrize("ranks", [1, 2])
def test_a_rank_reaches_itself_with_no_connection(mpi, ranks):
    result = mpi.run(PROGRAM, "to_oneself", ranks=ranks, cliques=1)
    assert result.total("own_messages") == 5 * ranks
    assert result.total("tcp_connections_total") == result.total("shm_messages") == 0
