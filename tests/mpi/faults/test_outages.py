"""A link that goes away under connections in every state, for a while or for good."""

import subprocess
import time

import pytest

from .common import heavy

RANKS = 8
# For `ip`: a black hole, a route that is gone, and a host that does not answer ARP.
CUTS = {
    "silent": (
        "neighbour replace 198.19.0.2 lladdr 02:00:00:00:00:01 dev eth0",
        "neighbour delete 198.19.0.2 dev eth0",
    ),
    "down": ("link set eth0 down", "link set eth0 up"),
    "absent": (
        "route add 198.19.0.2 via 198.19.0.3",
        "route delete 198.19.0.2",
    ),
}


def start(cluster, timeout):
    cluster.add_hosts("alpha", "beta")
    cluster.link("eth0", "198.19.0.1", "198.19.0.2")
    cluster.link("launcher0", "198.19.1.1", "198.19.1.2")
    settings = {"LINK_TIMEOUT": timeout, "INTERFACES": "eth0"}
    job = cluster.start("faults/outage", "every_state", ranks=RANKS, settings=settings)
    await_flags(job, cluster, "ready?", RANKS, 60)
    return job


def await_flags(job, cluster, pattern, count, seconds):
    deadline = time.monotonic() + seconds
    while len(list(cluster.folder.glob(pattern))) < count:
        flags = sorted(path.name for path in cluster.folder.glob("[rsl]*[0-9]"))
        assert time.monotonic() < deadline and job.so_far().status is None, f"{flags}: {job.so_far()}"
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("cut", "timeout", "outage"),
    [
        pytest.param("silent", 4, 3.5, marks=pytest.mark.tcp),
        pytest.param("down", 4, 3, marks=pytest.mark.tcp),
        *(heavy(cut, 9, 8.5) for cut in CUTS),
    ],
)
def test_short_outage_ends_nothing(cluster, cut, timeout, outage):
    job = start(cluster, timeout)
    breaks, mends = CUTS[cut]
    # One process does both, since starting another may take seconds that would lengthen the outage.
    words = [*cluster.hosts[0].enter, "ip", "-oneline", "-batch", "-"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ip:
        for pause, command, flag in (1, breaks, "broken"), (outage, mends, "mended"):
            time.sleep(pause)
            print(command, "link show lo", sep="\n", file=ip.stdin, flush=True)
            assert ip.stdout.readline()
            (cluster.folder / flag).touch()
    await_flags(job, cluster, "[sl][uo]*[0-9]", RANKS, 40)
    assert not list(cluster.folder.glob("lost?")), job.so_far()
    (cluster.folder / "judged").touch()
    assert not job.wait().log("warn")


@pytest.mark.parametrize("cut", [pytest.param("silent", marks=pytest.mark.tcp), *map(heavy, CUTS)])
def test_lasting_cut_is_noticed(cluster, cut):
    job = start(cluster, 2)
    cluster.hosts[0].shell(f"ip {CUTS[cut][0]}; touch broken")
    # The idle pair's receiver, and the senders of the others.
    await_flags(job, cluster, "lost[1246]", 4, 40)
