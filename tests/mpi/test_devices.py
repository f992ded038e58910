"""A device's queues and memory, mostly under the stand-in for real cards."""

import pytest

from faults.common import LEDGER, by_rank, heavy, port_name, with_locked_memory
from harness import built

pytestmark = pytest.mark.verbs

PAIRS = ("faults/connections", "pairs")
AUTO = {"TRANSPORT": "auto"}
# As in faults/reuse.c.
ROUNDS, MIDDLE = 24, 32 << 10


def assert_all_on_verbs(result):
    assert result.total("rdma_bytes") > 0 and result.total("tcp_connections_total") == 0, result
    assert not result.log("warn"), result


def test_peers_with_and_without_a_shared_receive_queue_talk(mpi):
    inner = by_rank("SHARED_RECEIVES", "on", "off", "off")
    assert_all_on_verbs(mpi.run(*PAIRS, ranks=3, inner=inner))


def test_one_buffer_a_peer_serves_chunks_credit_and_writes(mpi):
    settings = {"PEER_BUFFERS": 1, "VERBS_EAGER_LIMIT": 64}
    assert_all_on_verbs(mpi.run("programs/outstanding", "all", 30, card="e810", settings=settings))


def test_peers_beyond_the_last_receive_queue_get_datagrams(mpi):
    result = mpi.run(*PAIRS, ranks=3, card="e810", settings=AUTO | {"PEER_QUEUES": 1})
    assert result.total("rdma_bytes") > 0 and result.total("streamed_bytes") > 0, result
    assert result.total("tcp_connections_total") == 0 and not result.log("warn"), result


def connect_repeatedly(mpi, rounds, **options):
    """Two jobs meet and part, always over verbs. Returns their results."""
    options |= {"ranks": 1, "preload": LEDGER}
    server = mpi.start("faults/connections", "serve", rounds, **options)
    client = mpi.start("faults/connections", "connect_again", rounds, port_name(server), **options)
    results = client.wait(), server.wait()
    for result in results:
        assert_all_on_verbs(result)
    return results


def test_closed_queue_pairs_give_back_their_receive_queues(mpi):
    connect_repeatedly(mpi, 5, card="e810", settings={"PEER_QUEUES": 4})


@pytest.mark.parametrize("rounds", [4, heavy(40)])
def test_closed_queue_pair_is_kept_until_the_device_has_flushed_it(mpi, rounds):
    staging = {"FLUSH_RECEIVES": 1, "FLUSH_MS": 200}
    for result in connect_repeatedly(mpi, rounds, card="mlx5-ib", staging=staging, settings={"LOG": "debug"}):
        assert result.cards[0]["lost_receives"] == 0 and "never reported" not in result.stderr, result


def test_broadcom_on_a_vlan_loses_no_datagram_and_no_receive_buffer(mpi):
    for result in connect_repeatedly(mpi, 4, card="bnxt", staging={"FLUSH_RECEIVES": 1, "VLAN": 100}):
        assert result.cards[0]["lost_receives"] == 0, result


def test_a_refused_receive_buffer_leaves_its_peer_to_datagrams(mpi):
    result = mpi.run("programs/outstanding", "all", 30, card="e810", staging={"RECEIVES_1": 13})
    assert result.total("demotions") >= 2 and result.total("tcp_connections_total") == 0, result


@pytest.mark.parametrize(
    ("card", "staging", "cause"), [("efa", {}, "EFA"), ("e810", {"PORTS": "link=iwarp"}, "iWARP")]
)
def test_other_kinds_of_device_get_tcp_and_one_notice(mpi, card, staging, cause):
    mpi.transport = "tcp"
    (notice,) = mpi.run(*PAIRS, card=card, staging=staging, settings=AUTO).log("warn")
    assert "TCP" in notice and cause in notice


def test_without_a_cache_middle_sizes_are_copied_and_the_job_is_told_once(mpi):
    result = mpi.run("faults/reuse", "private,large", inner=[built("faults/without_userfaultfd")])
    assert result.total("streamed_bytes") == ROUNDS * MIDDLE and result.total("rdma_bytes") == 256 << 10
    assert result.total("cache_misses") == 2
    (notice,) = result.log("warn")
    assert "registration cache is off" in notice and "userfaultfd" in notice


@pytest.mark.parametrize("settings", [{}, {"CACHE_ENTRIES": 0, "COPY_LIMIT": MIDDLE}])
def test_middle_sizes_are_not_copied_if_cached_or_at_the_limit(mpi, settings):
    result = mpi.run("faults/reuse", "private", settings=settings)
    assert result.total("rdma_bytes") == ROUNDS * MIDDLE and not result.log("warn"), result


@pytest.mark.parametrize("memory", ["shared", "read_only"])
def test_buffer_that_the_cache_cannot_keep_is_registered_ever_more_rarely(mpi, memory):
    result = mpi.run("faults/reuse", memory)
    assert 0 < result.total("rdma_bytes") <= 5 * MIDDLE and result.total("cache_misses") <= 12, result


@pytest.mark.parametrize(("card", "setting"), [("mlx5-ib", None), ("e810", None), ("mlx5-ib", "off")])
def test_everything_but_rings_has_relaxed_ordering(mpi, card, setting):
    result = mpi.run("faults/reuse", "private", card=card, settings={"RELAXED_ORDERING": setting})
    assert result.total("ring_writes") > 0 and len(result.cards) == 2, result
    for rank in result.cards:
        assert rank["registrations"] >= 3
        assert rank["relaxed_registrations"] == (0 if setting else rank["registrations"] - 1)


# The default pools and their queues pin this much on mlx5, before any queue pair.
POOLS_KIB = 3604


def test_short_memory_costs_buffers_and_not_inline_data(mpi):
    staging = {"PIN_LIMIT": (POOLS_KIB + 20) << 10}
    result = mpi.run(*PAIRS, ranks=1, card="mlx5-ib", staging=staging, settings={"LOG": "debug"})
    assert any("256 bytes inline" in line and "send_buffers: 64," in line for line in result.log("debug"))


def test_pools_leave_locked_memory_for_peers(mpi):
    result = mpi.run(*PAIRS, ranks=3, card="mlx5-ib", inner=with_locked_memory(POOLS_KIB + 40))
    assert result.total("verbs_connections_total") == 6 and result.total("streamed_bytes") == 0, result
    (notice,) = result.log("warn")
    assert "smaller pools" in notice and "ulimit -l" in notice


@pytest.mark.parametrize(("inner", "evicted"), [([], 0), (with_locked_memory(8 << 10), 8)])
def test_lack_of_queue_pairs_does_not_empty_the_cache(mpi, inner, evicted):
    options = {"card": "hfi1", "staging": {"QUEUE_PAIRS_0": 1}, "settings": AUTO, "inner": inner}
    result = mpi.run("faults/reuse", "third_peer", 16, ranks=3, **options)
    assert result.total("cache_hits") == 2 * 16 - evicted, result
    (notice,) = result.log("warn")
    assert "no queue pairs left" in notice


def test_idle_registrations_give_way_to_a_new_peer(mpi):
    result = mpi.run("faults/reuse", "third_peer", 32, ranks=3, card="e810", inner=with_locked_memory(2560))
    assert result.total("promotions") >= 4 and result.total("tcp_connections_total") == 0, result
    (notice,) = result.log("warn")
    assert "smaller pools" in notice


def test_job_is_told_when_nothing_protects_it_from_fork(mpi):
    result = mpi.run(*PAIRS, preload="faults/preload_late_fork_init", settings={"CACHE_ENTRIES": 0})
    (notice,) = result.log("warn")
    assert "ibv_fork_init" in notice and "RDMAV_FORK_SAFE" in notice
