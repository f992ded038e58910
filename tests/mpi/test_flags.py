"""The effects of BULK_CONNECT, BULK_DISCONNECT and HUGEPAGE, under each of their names."""

import os
import re
from pathlib import Path

import pytest
from pytest import mark, param

FLAGS = ["BULK_CONNECT", "BULK_DISCONNECT", "HUGEPAGE"]
RANKS = 3


def observe(mpi, flags, spelling="FERRY", **options):
    """Runs a job with some flags on, checks the two that concern connections, and returns its figures."""
    env = {f"MPIR_CVAR_NEMESIS_{spelling}_{flag}": "1" for flag in flags} | options.pop("env", {})
    # A close that must come gets all the time it needs; one that must not is watched for a while.
    # Soft-RoCE's closed queue pairs are kept for 2 s.
    seconds = {"verbs": 3}.get(mpi.transport, 0.7) if "BULK_DISCONNECT" in flags else 20
    result = mpi.run("programs/flags", "observe", seconds, ranks=RANKS, env=env, **options)
    seen = {}
    for name, value in re.findall(r"(\w+)=(-?\d+)", result.stdout):
        seen.setdefault(name, []).append(int(value))
    assert seen["connections"] == [RANKS - 1 if "BULK_CONNECT" in flags else 0] * RANKS
    assert seen["closed_early"] == [0 if "BULK_DISCONNECT" in flags else 1]
    # The kernel counts a page only once it has been touched.
    for touched, mapped in zip(seen["huge_by_kernel"], seen["huge_by_ferry"], strict=True):
        assert 0 < touched <= mapped or touched == mapped == 0
    return result, seen["huge_by_kernel"]


def free_huge_pages():
    return int(re.search(r"HugePages_Free: *(\d+)", Path("/proc/meminfo").read_text())[1])


@pytest.fixture
def huge_pages():
    """Free huge pages. Only the guest's kernel is asked for more: a real machine's is not ours to change."""
    wanted = 32
    if free_huge_pages() >= wanted:
        yield
        return
    in_guest = os.environ.get("FERRY_GUEST") == "1"
    assert in_guest, f"run this under ci/guest, or on a machine with {wanted} free huge pages"
    reserved = Path("/proc/sys/vm/nr_hugepages")
    before = reserved.read_text()
    reserved.write_text(str(int(before) + wanted))
    yield
    reserved.write_text(before)


def test_flags_are_off_by_default(mpi):
    result, huge = observe(mpi, [])
    assert huge == [0] * RANKS
    assert result.log("warn") == []


@mark.tcp
@mark.parametrize("spelling", ["FERRY", "MXM"])
@mark.parametrize("flag", ["BULK_CONNECT", "BULK_DISCONNECT"])
def test_each_bulk_flag_alone(mpi, flag, spelling):
    result, _ = observe(mpi, [flag], spelling)
    assert result.log("warn") == []


@mark.parametrize("spelling", ["FERRY", param("MXM", marks=mark.tcp)])
def test_hugepage_without_huge_pages_says_so_once(mpi, spelling):
    # The preload makes this hold on a machine that has some, too.
    result, huge = observe(mpi, ["HUGEPAGE"], spelling, preload="programs/preload_no_huge_pages")
    assert huge == [0] * RANKS
    [warning] = result.log("warn")
    assert "huge page" in warning.lower()


# Marked verbs because they need the guest, whichever transport they use there.
@mark.verbs
@mark.usefixtures("huge_pages")
@mark.parametrize(
    ("carrier", "flags", "spelling", "env"),
    [
        param("verbs", FLAGS, "FERRY", {}, id="verbs"),
        param("verbs", FLAGS, "MXM", {}, id="verbs-mxm"),
        param("tcp", ["HUGEPAGE"], "FERRY", {}, id="tcp"),
        param("tcp", [], "FERRY", {"MXM_MEM_ALLOC": "hugetlb"}, id="tcp-mem-alloc"),
    ],
)
def test_pools_are_on_huge_pages(mpi, carrier, flags, spelling, env):
    mpi.transport = carrier
    free_before = free_huge_pages()
    result, huge = observe(mpi, flags, spelling, env=env)
    assert min(huge) > 0
    assert result.log("warn") == []
    assert free_huge_pages() == free_before
