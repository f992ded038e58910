"""Choosing among RDMA ports, and losing them."""

import pytest

from .common import LEDGER, break_link, by_rank, refusal, shell
from .fabric import packets_sent, port_file

pytestmark = pytest.mark.verbs

PAIRS = ("faults/connections", "pairs")
AUTO = {"TRANSPORT": "auto"}
ACROSS_THE_CABLE = by_rank("DEVICES", "left", "right")
IMPATIENT = {"LINK_TIMEOUT": 2}


def assert_fell_back_to_tcp(result):
    """The large messages were streamed, and one notice says so. Returns it."""
    assert result.total("rdma_bytes") == 0 and result.total("streamed_bytes") > 0, result
    notices = result.log("warn")
    assert len(notices) == 1 and "TCP" in notices[0], result
    return notices[0]


def test_bad_gid_index_names_device_port_and_index(mpi):
    error = refusal(mpi, *PAIRS, settings={"GID_INDEX": 77})
    assert "rxe0:1" in error and "77" in error


def test_gid_in_the_peers_network_is_chosen_wherever_it_is_listed(mpi, fabric):
    fabric.cable(left=["198.19.1.1", "198.19.0.1"], right=["198.19.0.2", "198.19.2.2"])
    result = mpi.run(*PAIRS, inner=ACROSS_THE_CABLE)
    assert result.total("rdma_bytes") > 0 and packets_sent("left") > 0 and packets_sent("right") > 0


@pytest.mark.parametrize("live", ["first", "second"])
def test_down_port_is_passed_over(mpi, fabric, live):
    fabric.island("first", "198.19.1.1", up=live == "first")
    fabric.island("second", "198.19.2.1", up=live == "second")
    result = mpi.run(*PAIRS, settings=AUTO | {"DEVICES": "^rxe0"})
    assert packets_sent(live) > 0 and not result.log("warn"), result


def test_no_port_is_up(mpi, fabric):
    fabric.island("dark", "198.19.1.1", up=False)
    error = refusal(mpi, *PAIRS, settings={"DEVICES": "^rxe0"})
    assert "dark" in error and "down" in error
    mpi.transport = "tcp"
    assert "dark" in assert_fell_back_to_tcp(mpi.run(*PAIRS, settings=AUTO | {"DEVICES": "^rxe0"}))


def test_rank_without_a_device_uses_tcp_for_itself_only(mpi):
    result = mpi.run(*PAIRS, ranks=3, settings=AUTO, inner=by_rank("DEVICES", "", "^rxe0", ""), prove=False)
    assert sorted(result.transports) == ["tcp", "verbs", "verbs"], result
    # Of the three pairs, one has a device at both ends.
    assert result.total("streamed_bytes") == 2 * result.total("rdma_bytes") > 0, result


def test_unequal_mtus_use_the_smaller_both_ways(mpi, fabric):
    fabric.cable(mtus=(1500, 9000))
    result = mpi.run(*PAIRS, inner=ACROSS_THE_CABLE)
    for device in ("left", "right"):
        assert packets_sent(device) >= result.total("rdma_bytes") / 2 / 1024 > 0


def test_peer_out_of_reach_over_verbs(mpi, fabric):
    fabric.island("left", "198.19.0.1")
    fabric.island("right", "198.19.0.2")
    assert "rank " in refusal(mpi, *PAIRS, inner=ACROSS_THE_CABLE, settings=IMPATIENT)
    assert_fell_back_to_tcp(mpi.run(*PAIRS, inner=ACROSS_THE_CABLE, settings=AUTO | IMPATIENT))


@pytest.mark.parametrize("function", ["ibv_create_qp", "ibv_modify_qp"])
def test_queue_pair_cannot_be_set_up(mpi, function):
    result = mpi.run(*PAIRS, preload=LEDGER, env={"LEDGER_FAIL": function}, settings=AUTO, prove=False)
    assert function in assert_fell_back_to_tcp(result)


def test_port_goes_down_in_mid_job(mpi, fabric):
    fabric.cable()

    def take_down():
        shell("ip link set right down")
        assert "DOWN" in port_file("right", "state")

    job = mpi.start("faults/death", "broken_link", inner=ACROSS_THE_CABLE, settings=IMPATIENT)
    break_link(job, mpi.folder, cut=take_down, mend=lambda: shell("ip link set right up"))


def test_fabric_drops_everything_while_the_ports_stay_up(mpi, fabric):
    fabric.cable()
    job = mpi.start("faults/death", "broken_link", inner=ACROSS_THE_CABLE, settings=IMPATIENT)
    break_link(
        job,
        mpi.folder,
        cut=lambda: shell("tc qdisc add dev left root netem loss 100%"),
        mend=lambda: shell("tc qdisc delete dev left root"),
    )
