"""Fixtures for tests that need root. They run in the guest, whose network is theirs to change."""

from pathlib import Path

import pytest

from .fabric import Fabric
from .hosts import Cluster


@pytest.fixture
def guest():
    assert Path("/run/guest/command").exists(), "this test changes the machine: run it under ci/guest"


@pytest.fixture
def fabric(guest):
    with Fabric() as devices:
        yield devices


@pytest.fixture
def cluster(guest, mpi):
    # Soft-RoCE sends from the first network namespace only.
    mpi.transport = "tcp"
    with Cluster(mpi) as hosts:
        yield hosts
