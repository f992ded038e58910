"""Pinned memory: pages that change, buffers that cannot be pinned, and limits on pinning."""

import re
from pathlib import Path

import pytest

from harness import built

from .common import LEDGER, refusal, with_locked_memory

# Nothing reports a change to a file, so ferry need not cache these. It must cache the others.
FILE_BACKED = {
    "truncate_shared_file",
    "truncate_shared_memory",
    "truncate_private_file",
    "punch_hole",
    "advise_remove",
}
HUGE_PAGES = Path("/proc/sys/vm/nr_hugepages")


def cache_use(result):
    """For each change and side, whether the buffer came from the cache just before."""
    found = re.findall(r"^(\w+) on rank (\d): (cached|uncached)$", result.stdout, re.MULTILINE)
    assert len(found) == 2 * result.stdout.count("running ") > 0, result
    return {(change, int(rank)): use == "cached" for change, rank, use in found}


def test_changed_pages_never_give_old_data(mpi):
    result = mpi.run("faults/stale", "all")
    uncached = {change for (change, _), cached in cache_use(result).items() if not cached}
    if mpi.transport == "verbs":
        assert uncached <= FILE_BACKED, result
        assert result.total("rdma_bytes") > 0, result


@pytest.mark.verbs
def test_cache_is_off_where_changes_cannot_be_watched(mpi):
    result = mpi.run("faults/stale", "all", inner=[built("faults/without_userfaultfd")])
    assert not any(cache_use(result).values()), result
    assert result.total("rdma_bytes") > 0, result
    assert any("registration cache is off" in line for line in result.log("info")), result


@pytest.mark.verbs
def test_cache_leaves_mappings_whole_and_freed_memory_unpinned(mpi):
    mpi.run("faults/address_space", "all")


def test_awkward_buffers_and_forks(mpi):
    mpi.run("faults/buffers", "read_only,file_mappings,mixed_mappings,fork_in_mid_transfer")


@pytest.mark.verbs
def test_refused_buffer_is_copied(mpi):
    result = mpi.run("faults/buffers", "one_side_refused", preload=LEDGER)
    assert result.total("rdma_bytes") == 512 << 10, result
    assert result.total("streamed_bytes") == 2 * 512 << 10, result


@pytest.fixture
def two_huge_pages_a_rank(guest):
    before = HUGE_PAGES.read_text()
    HUGE_PAGES.write_text("4")
    yield
    HUGE_PAGES.write_text(before)


@pytest.mark.verbs
@pytest.mark.parametrize("over", ["tcp", "verbs"])
def test_odd_offsets_in_huge_pages(mpi, over, two_huge_pages_a_rank):
    mpi.transport = over
    mpi.run("faults/buffers", "huge_pages")


@pytest.mark.verbs
@pytest.mark.parametrize("over", ["tcp", "verbs"])
def test_no_free_huge_pages(mpi, over, guest):
    assert int(HUGE_PAGES.read_text()) == 0
    mpi.transport = over
    result = mpi.run("faults/buffers", "small_and_large", settings={"HUGEPAGE": 1})
    (notice,) = result.log("warn")
    assert "huge page" in notice


def test_tcp_needs_no_locked_memory(mpi):
    inner = with_locked_memory(64) if mpi.transport == "verbs" else ["prlimit", "--memlock=65536"]
    mpi.transport = "tcp"
    result = mpi.run("faults/buffers", "small_and_large", inner=inner)
    assert result.total("pinned_bytes") == 0 and not result.log("warn"), result


@pytest.mark.verbs
def test_default_pools_fit_8_mib_and_leave_room_for_larger_messages(mpi):
    result = mpi.run("faults/buffers", "small_and_large", inner=with_locked_memory(8 << 10))
    assert result.total("rdma_bytes") > 2 * 9 << 20 and not result.log("warn"), result


@pytest.mark.verbs
@pytest.mark.parametrize(("limit", "outcome"), [(64, "verbs"), (4, "tcp")])
def test_little_locked_memory_gives_smaller_pools_or_tcp_with_one_notice(mpi, limit, outcome):
    mpi.transport = outcome
    result = mpi.run(
        "faults/buffers",
        "small_and_large",
        inner=with_locked_memory(limit),
        settings={"TRANSPORT": "auto"},
    )
    (notice,) = result.log("warn")
    assert "ulimit -l" in notice
    amounts = re.findall(r"[\d.]+ ?[KM]iB", notice)
    assert f"{limit} KiB" in amounts and len(set(amounts)) > 1, "both the limit and the amount wanted"


@pytest.mark.verbs
def test_forced_verbs_is_refused_when_no_pool_fits(mpi):
    error = refusal(mpi, "faults/buffers", "small_and_large", inner=with_locked_memory(4))
    assert "ulimit -l" in error and " 4 KiB" in error


@pytest.mark.verbs
def test_root_in_a_user_namespace_is_told_of_its_limit(mpi):
    inner = ["prlimit", "--memlock=4096", "unshare", "--user", "--map-root-user"]
    error = refusal(mpi, "faults/buffers", "small_and_large", inner=inner)
    assert "ulimit -l" in error and " 4 KiB" in error


@pytest.mark.verbs
def test_locked_memory_runs_out_in_mid_job(mpi):
    result = mpi.run("faults/buffers", "locked_memory_runs_out", inner=with_locked_memory(8 << 10))
    assert result.total("rdma_bytes") == 512 << 10, result
    notices = [line for line in result.log("warn") if "ulimit -l" in line]
    assert 1 <= len(notices) <= 2, f"each rank that runs out says so once: {result}"
