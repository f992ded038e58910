"""Tests that need root run in the guest, whose network is theirs to change."""

import functools
import os

import pytest

from .fabric import Fabric
from .hosts import Cluster


@pytest.fixture
def mpi(mpi, request):
    """Gives the jobs of a heavy test longer to finish, and the others less."""
    seconds = 1800 if request.node.get_closest_marker("heavy") else 60
    mpi.start = functools.partial(mpi.start, timeout=seconds)
    return mpi


@pytest.fixture
def guest():
    assert os.environ.get("FERRY_GUEST"), "this test changes the machine: run it under ci/guest"


@pytest.fixture
def fabric(guest, mpi):
    with Fabric() as devices:
        yield devices
        # Removing a device waits for its users.
        for job in mpi.jobs:
            job.kill()


@pytest.fixture
def cluster(mpi):
    # Soft-RoCE sends from the first network namespace only.
    mpi.transport = "tcp"
    with Cluster(mpi) as hosts:
        yield hosts
