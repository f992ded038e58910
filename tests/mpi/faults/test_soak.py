"""Random traffic with every byte checked. FERRY_SOAK_SEED and FERRY_SOAK_SECONDS vary the long run."""

import os

import pytest

from .common import LEDGER

SEED = int(os.environ.get("FERRY_SOAK_SEED", "1"))
LONG = int(os.environ.get("FERRY_SOAK_SECONDS", "600"))


@pytest.mark.parametrize(
    "seconds", [pytest.param(3, id="short"), pytest.param(LONG, id="long", marks=pytest.mark.heavy)]
)
def test_soak(mpi, seconds):
    result = mpi.run("faults/soak", "soak", seconds, SEED, ranks=3, preload=LEDGER, timeout=seconds + 120)
    print("", result.stdout, *result.log("stats"), sep="\n")
    assert not result.log("warn"), result
    for path in ("eager_messages", "streamed_bytes", "window_operations"):
        assert result.total(path) > 0, result
    assert (result.total("rdma_bytes") > 0) == (mpi.transport == "verbs"), result
