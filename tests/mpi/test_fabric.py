"""Paths and ports that a real fabric has and Soft-RoCE lacks, staged with the stand-in for cards."""

import pytest

from faults.common import heavy, refusal

pytestmark = pytest.mark.verbs

CALL_EACH = ("faults/in_turn", "call_each")
AUTO = {"TRANSPORT": "auto"}
# A lost packet is given up after 30 ms.
IMPATIENT = {"ACK_TIMEOUT": 10}
SHARED_PORT = "lid=50 address=50"


def run(mpi, staging, card="mlx5-ib", settings=None, ranks=2):
    return mpi.run(*CALL_EACH, card=card, staging=staging, settings=settings, ranks=ranks)


def each(result, name):
    return [card[name] for card in result.cards]


def assert_all_over_verbs(result):
    assert result.total("tcp_connections_total") == 0 and result.total("rdma_bytes") > 0, result


def assert_over_tcp(result, reason):
    assert result.total("rdma_bytes") == 0, result
    assert [reason in notice for notice in result.log("warn")] == [True], result


@pytest.mark.parametrize(
    ("staging", "mtu"),
    [({"INBOUND_MTU_0": 1024}, 1024), heavy({"INBOUND_MTU_1": 2048}, 2048), heavy({"PATH_MTU": 256}, 256)],
)
def test_narrow_path_is_used_at_what_fits(mpi, staging, mtu):
    result = run(mpi, staging, "mlx5-roce", AUTO | IMPATIENT)
    assert_all_over_verbs(result)
    assert each(result, "path_mtu") == [mtu, mtu] and each(result, "retries_exceeded") == [0, 0]
    assert [f"MTU of {mtu}" in notice for notice in result.log("warn")] == [True], result


@pytest.mark.heavy
def test_peers_on_one_port_share_an_address_handle(mpi):
    result = run(mpi, {"PORTS_1": SHARED_PORT, "PORTS_2": SHARED_PORT}, ranks=3)
    assert each(result, "address_handles")[0] == 1


def test_address_handles_take_turns_on_a_card_that_has_few(mpi):
    assert_all_over_verbs(run(mpi, {"ADDRESS_HANDLES_0": 1}, ranks=3))


@pytest.mark.heavy
def test_mtu_setting_spares_the_search(mpi):
    result = run(mpi, {"PATH_MTU": 1024}, "mlx5-roce", {"MTU": 1024})
    assert each(result, "lost_datagrams") == [0, 0] and not result.log("warn"), result


@pytest.mark.parametrize(
    ("card", "fabric", "second"),
    [("mlx5-ib", 1, "a:1"), heavy("mlx5-ib", 0, "b:1"), heavy("bnxt", 1, "a:1"), heavy("bnxt", 0, "b:1")],
)
def test_ranks_spread_only_over_ports_that_reach_each_other(mpi, card, fabric, second):
    result = run(mpi, {"PORTS": f"a; b fabric={fabric}"}, card, {"RAILS": 1})
    assert each(result, "port") == ["a:1", second] and not result.log("warn"), result


def test_ports_are_paired_by_what_reaches_what(mpi):
    staging = {"PORTS_0": "a; b fabric=1", "PORTS_1": "a fabric=1; b"}
    result = mpi.run("faults/in_turn", "call_each_and_go_on", card="mlx5-ib", staging=staging)
    assert_all_over_verbs(result)
    # Beside a trial on each port.
    assert min(each(result, "queue_pairs")) >= 4 and each(result, "retries_exceeded") == [0, 0], result


@pytest.mark.heavy
def test_only_allowed_devices_are_opened_and_only_once(mpi):
    result = run(mpi, {"PORTS": "a; b; c"}, settings={"DEVICES": "b"})
    assert each(result, "opens") == [1, 1]


def test_unreachable_port_is_remembered(mpi):
    staging = {f"PORTS_{rank}": f"{SHARED_PORT} fabric=1" for rank in (1, 2)}
    result = run(mpi, staging, settings=AUTO | IMPATIENT, ranks=3)
    assert_over_tcp(result, "no datagram")
    assert each(result, "datagrams")[2] == 0 and result.total("verbs_connections_total") == 0, result


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ports", "reason"),
    [("prefix=0xfec0000000000001", "different InfiniBand subnets"), ("pkeys=0x8001", "partition 0x8001")],
)
def test_ports_that_cannot_talk_are_refused_without_a_probe(mpi, ports, reason):
    result = run(mpi, {"PORTS_1": ports}, settings=AUTO)
    assert_over_tcp(result, reason)
    assert each(result, "sends") == [0, 0]
    assert reason in refusal(mpi, *CALL_EACH, card="mlx5-ib", staging={"PORTS_1": ports})


@pytest.mark.heavy
def test_first_full_partition_is_used(mpi):
    result = run(mpi, {"PORTS_0": "pkeys=0x7fff,0x8001", "PORTS_1": "pkeys=0x7fff,0,0x8001"})
    assert each(result, "pkey") == [0x8001, 0x8001]


def assert_told_of_a_flap(result):
    assert ["in use again" in notice for notice in result.log("warn")] == [False, True], result


def test_flap_under_an_open_connection_ends_nothing(mpi):
    staging = {"CHANGES_0": "down_ms=700 when=connected"}
    result = mpi.run("faults/in_turn", "call_each_and_go_on", card="mlx5-ib", staging=staging)
    assert each(result, "changes") == [2, 0] and result.total("tcp_connections_total") == 0, result
    assert_told_of_a_flap(result)


@pytest.mark.parametrize(("rank", "down_ms"), [(1, 700), heavy(0, 700), heavy(0, 5000), heavy(1, 5000)])
def test_new_connection_waits_for_a_flap_to_end(mpi, rank, down_ms):
    result = run(mpi, {f"CHANGES_{rank}": f"down_ms={down_ms} when=started"})
    assert each(result, "changes")[rank] == 2
    assert_told_of_a_flap(result)


@pytest.mark.heavy
@pytest.mark.parametrize("rank", [0, 1])
def test_port_that_stays_down_leaves_new_peers_to_tcp(mpi, rank):
    result = run(mpi, {f"CHANGES_{rank}": "state=down when=started"}, settings=AUTO)
    assert result.total("rdma_bytes") == 0 and result.total("tcp_connections_total") == 2, result
    assert any("mlx5_0:1 is out of use (its state is down)" in notice for notice in result.log("warn")), (
        result
    )


@pytest.mark.parametrize(
    ("card", "changes"),
    [
        ("mlx5-ib", ["lid=98", "pkeys=0x7ffe,0xffff"]),
        heavy("mlx5-ib", ["pkeys=0x7ffe,0xffff", "lid=99"]),
        heavy("mlx5-roce", ["address=98", "address=99"]),
        ("e810", ["address=98", "address=99"]),
    ],
)
def test_changed_port_is_read_again(mpi, card, changes):
    staging = {f"CHANGES_{rank}": f"{change} when=started" for rank, change in enumerate(changes)}
    result = run(mpi, staging, card, IMPATIENT)
    assert each(result, "changes") == [1, 1] and each(result, "retries_exceeded") == [0, 0]


@pytest.mark.heavy
def test_unanswered_arp_between_rails_holds_up_no_new_peer(mpi):
    """There are more peers than threads that make address handles."""
    staging = {"PORTS": "a; b subnet=1 fabric=1", "ARP_MS": 20_000}
    result = run(mpi, staging, "mlx5-roce", AUTO, ranks=11)
    assert_all_over_verbs(result)
    assert not result.log("warn"), result


def test_slow_arp_reply_is_waited_for_at_either_end(mpi):
    result = mpi.run("faults/paths", "shifting", card="mlx5-roce", staging={"RTR_TIMEOUTS": 2}, settings=AUTO)
    assert_all_over_verbs(result)
    assert each(result, "rtr_timeouts") == [2, 2]


@pytest.mark.heavy
def test_queue_pair_that_never_connects_leaves_its_peer_to_datagrams(mpi):
    result = run(mpi, {"RTR_TIMEOUTS_0": 1000}, "mlx5-roce", AUTO)
    assert result.total("rdma_bytes") == result.total("tcp_connections_total") == 0, result


@pytest.mark.heavy
def test_roce_follows_the_sites_traffic_class(mpi):
    """Rank 1 cannot see sysfs, and must still find its RoCE v2 GID."""
    result = run(mpi, {"PORTS_0": "class=160", "HIDE_SYSFS_1": 1}, "mlx5-roce")
    assert each(result, "traffic_class") == [160, 106] and each(result, "gid_index") == [3, 3]
