"""Datagrams, the bounded set of queue pairs, several ports, and ports that fail.

With `--heavy -s -k figures`, it prints the figures of docs/performance.md.
"""

import re
import time

import pytest

from .common import by_rank, heavy, shell
from .fabric import packets_sent, shape

pytestmark = pytest.mark.verbs

PATHS = "faults/paths"
ONE_CABLE = by_rank("DEVICES", "left", "right")
TWO_CABLES = by_rank("DEVICES", "left,left2", "right,right2")
# How to break a cable, and how to mend it.
FAULTS = {
    "down": (lambda end: shell(f"ip link set {end} down"), lambda end: shell(f"ip link set {end} up")),
    "silent": (lambda end: shape("loss 100%", end), lambda end: shape("", end)),
}


def lay_two_cables(fabric):
    fabric.cable()
    fabric.cable(["198.19.1.1"], ["198.19.1.2"], suffix="2")


def figure(result, name):
    return float(re.search(rf"\b{name}=([\d.]+)", result.stdout)[1])


class Traffic:
    """The scenario `mixed`, which checks every byte and every accumulate."""

    def __init__(self, mpi, **options):
        self.folder = mpi.folder
        self.job = mpi.start(PATHS, "mixed", **options)
        self.job.wait_for("rank 0 is connected")
        self.await_motion()

    def await_motion(self):
        """Waits for five whole rounds at least."""
        for _ in range(2):
            (self.folder / "moved").unlink(missing_ok=True)
            deadline = time.monotonic() + 30
            while not (self.folder / "moved").exists():
                assert time.monotonic() < deadline and self.job.so_far().status is None, self.job.so_far()
                time.sleep(0.01)

    def await_use_of(self, device):
        """Waits until it carries more than pings."""
        deadline = time.monotonic() + 40
        while True:
            before = packets_sent(device)
            self.await_motion()
            if packets_sent(device) > before + 60:
                return
            assert time.monotonic() < deadline, f"{device} stays idle: {self.job.so_far()}"

    def end(self):
        (self.folder / "enough").touch()
        result = self.job.wait()
        (self.folder / "enough").unlink()
        return result


@pytest.mark.parametrize(("ranks", "queue_pairs"), [(4, 0), (4, 1), heavy(32, 4)])
def test_everyone_is_reached_within_the_bound_and_keeps_no_socket(mpi, ranks, queue_pairs):
    # The card refuses one more than the bound. Its first is ferry's trial.
    options = {"card": "mlx5-ib", "staging": {"QUEUE_PAIRS": max(queue_pairs, 1)}} if ranks < 32 else {}
    result = mpi.run(PATHS, "everyone", 40_000, ranks=ranks, settings={"QUEUE_PAIRS": queue_pairs}, **options)
    assert result.total("datagrams") > 0 and result.total("tcp_connections_total") == 0, result
    assert (result.total("promotions") > 0) == (queue_pairs > 0) and not result.log("warn"), result
    assert all(card["refused_queue_pairs"] == 0 for card in result.cards)


def test_mxm_datagrams_alone(mpi):
    result = mpi.run(PATHS, "everyone", 40_000, env={"MXM_TLS": "self,shm,ud"})
    assert result.total("promotions") == result.total("rdma_bytes") == 0 < result.total("datagrams")


def test_the_only_queue_pair_follows_the_traffic(mpi):
    result = mpi.run(PATHS, "shifting", ranks=3, settings={"QUEUE_PAIRS": 1}, card="mlx5-ib")
    assert result.total("demotions") >= 2 * 3 and not result.log("warn"), result


@pytest.mark.parametrize("queue_pairs", [0, heavy(64)])
def test_stopped_rank_is_not_dead(mpi, queue_pairs):
    result = mpi.run(PATHS, "stopped", 5, settings={"QUEUE_PAIRS": queue_pairs, "LINK_TIMEOUT": 2})
    assert not result.log("warn"), result


def test_datagrams_cross_a_bad_cable(mpi, fabric):
    fabric.cable(mtus=(1500, 1500))
    shape("delay 1ms loss 5% duplicate 5% reorder 5%", "left", "right")
    result = Traffic(mpi, inner=ONE_CABLE, settings={"QUEUE_PAIRS": 0}).end()
    assert result.total("resent_packets") > 50 and result.total("tcp_connections_total") == 0, result


@pytest.mark.parametrize("fault", ["down", heavy("silent")])
def test_traffic_is_striped_and_outlives_either_cable(mpi, fabric, fault):
    lay_two_cables(fabric)
    traffic = Traffic(mpi, inner=TWO_CABLES)
    breaks, mends = FAULTS[fault]
    for suffix in ("", "2"):
        traffic.await_use_of(f"left{suffix}")
    for suffix in ("", "2"):
        breaks(f"right{suffix}")
        traffic.await_motion()
        mends(f"right{suffix}")
        traffic.await_use_of(f"left{suffix}")
    result = traffic.end()
    assert result.total("tcp_connections_total") == 0, result
    for port in ("left:1", "left2:1", "right:1", "right2:1"):
        notices = [notice for notice in result.log("warn") if f" {port} " in notice]
        assert ["again" in notice for notice in notices] == [False, True], result


@pytest.mark.parametrize("fault", [heavy("down"), "silent"])
def test_traffic_takes_tcp_while_its_only_port_is_out(mpi, fabric, fault):
    fabric.cable()
    traffic = Traffic(mpi, inner=ONE_CABLE, settings={"TRANSPORT": "auto"})
    breaks, mends = FAULTS[fault]
    breaks("right")
    traffic.await_motion()
    mends("right")
    traffic.await_use_of("left")
    result = traffic.end()
    assert result.total("tcp_connections_total") == 2, result
    assert sorted("over TCP" in notice for notice in result.log("warn")) == [False, False, True, True], result


@pytest.mark.parametrize(("card", "restarts"), [heavy("mlx5-roce", True), ("e810", False)])
def test_traffic_outlives_an_error_of_the_datagram_queue_pair(mpi, card, restarts):
    staging = {"CHANGES_0": "datagrams=stop when=fault", "FLUSH_MS": 0}
    settings = {"TRANSPORT": "auto", "QUEUE_PAIRS": 0 if restarts else 64}
    traffic = Traffic(mpi, card=card, staging=staging, settings=settings)
    (mpi.folder / "fault").touch()
    if not restarts:
        traffic.job.wait_for("cannot be restarted")
    for _ in range(3):
        traffic.await_motion()
    result = traffic.end()
    assert result.cards[0]["changes"] == 1 and (result.log("warn") == []) == restarts, result
    assert (result.total("tcp_connections_total") == 0) == restarts, result


@pytest.mark.heavy
def test_a_hundred_flaps(mpi, fabric):
    lay_two_cables(fabric)
    traffic = Traffic(mpi, inner=TWO_CABLES)
    for flap in range(100):
        breaks, mends = FAULTS["silent" if flap % 10 == 9 else "down"]
        end = "right2" if flap % 2 else "right"
        breaks(end)
        traffic.await_motion()
        mends(end)
    result = traffic.end()
    print(f"\n100 flaps: {result.stdout.splitlines()[-1]}, {result.total('demotions')} demotions")
    assert result.total("demotions") >= 100, result


@pytest.mark.heavy
def test_figures_of_fail_over(mpi, fabric):
    lay_two_cables(fabric)
    for fault, (breaks, mends) in FAULTS.items():
        for way, options in {"port": {"inner": TWO_CABLES}, "TCP": {"inner": ONE_CABLE}}.items():
            traffic = Traffic(mpi, settings={"TRANSPORT": "auto"}, **options)
            traffic.await_use_of("left2" if way == "port" else "left")
            breaks("right")
            traffic.await_motion()
            result = traffic.end()
            mends("right")
            time.sleep(1.5)
            assert result.total("demotions") > 0, result
            print(f"\n{fault}, to {way}: the longest round took {figure(result, 'longest')} s")


@pytest.mark.heavy
def test_figures_of_throughput(mpi, fabric):
    lay_two_cables(fabric)
    cases = [(f"datagrams, {it}", it, ONE_CABLE, 0) for it in ("loss 0%", "loss 1%")]
    cases += [("one cable", "rate 80mbit", ONE_CABLE, 64), ("two cables", "rate 80mbit", TWO_CABLES, 64)]
    for name, netem, inner, queue_pairs in cases:
        shape(netem, "left", "right", "left2", "right2")
        result = mpi.run(PATHS, "stream", 3, inner=inner, settings={"QUEUE_PAIRS": queue_pairs})
        assert (result.total("rdma_bytes") > 0) == (queue_pairs > 0), result
        print(f"\n{name}: {figure(result, 'megabytes_a_second')} MB/s")
