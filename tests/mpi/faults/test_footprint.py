"""What ferry costs in memory, without the driver and the kernel. `pytest -s` shows the figures."""

import re

import pytest

from .common import LEDGER, heavy, heavy_on


def measure(mpi, *arguments, ranks=2):
    result = mpi.run("faults/footprint", *arguments, ranks=ranks, preload=LEDGER)
    return {
        name: int(value) for name, value in re.findall(r"^figure (\w+) (\d+)", result.stdout, re.MULTILINE)
    }


@pytest.mark.parametrize("ranks", [6, heavy_on("tcp", 25), heavy_on("tcp", 250), heavy_on("verbs", 60)])
def test_cost_of_a_peer(mpi, ranks):
    pair, job = measure(mpi, "peers"), measure(mpi, "peers", ranks=ranks)
    never_contacted = (job["start_memory"] - pair["start_memory"]) / (ranks - 2)
    # Rings are a fixed cost, which is paid as the first peers connect.
    rings = job["all_pinned"] - job["one_pinned"]
    connected = (job["all_memory"] - job["one_memory"] - rings) / (ranks - 2) + never_contacted
    print(
        f"\n{mpi.transport}, {ranks} ranks: {job['start_memory']} bytes after MPI_Init,"
        f" {never_contacted:.0f} for a peer never contacted, {connected:.0f} for a connected one;"
        f" {job['start_pinned']} pinned at first, {job['all_pinned']} with all connected"
    )
    assert job["start_connections"] == 0 and job["all_connections"] == ranks - 1
    assert job["start_lookups"] == pair["start_lookups"] < job["all_lookups"]
    assert pair["start_memory"] > 0 and never_contacted <= 256
    assert 0 < connected <= 8 << 10
    assert job["start_pinned"] == pair["start_pinned"]
    assert job["all_pinned"] <= 8 << 20 and job["all_pinned"] - job["start_pinned"] <= 16 * (8 << 10)
    assert (job["all_pinned"] > 0) == (mpi.transport == "verbs")


@pytest.mark.parametrize("tags", ["one tag", "a tag each"])
@pytest.mark.parametrize(
    ("count", "size"), [(10_000, 8), heavy(100_000, 8), heavy(10_000, 1001), heavy(100_000, 1001)]
)
def test_cost_of_an_unexpected_message(mpi, count, size, tags):
    growth = measure(mpi, "unexpected", count, size, 1 if tags == "one tag" else count)["growth"]
    overhead = growth / count - size
    print(f"\n{mpi.transport}, {count} messages of {size} bytes, {tags}: {overhead:.0f} bytes more for each")
    assert 0 < overhead <= 128
