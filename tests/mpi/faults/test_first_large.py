"""MPICH's own path for large messages within a node."""

import pytest


@pytest.mark.tcp
@pytest.mark.parametrize("keeper", [0, 1])
def test_a_queued_answer_outlives_the_buffer_that_it_names(mpi, keeper):
    mpi.run("faults/first_large", "behind_a_crowd", keeper, env={"MPIR_CVAR_NOLOCAL": None}, timeout=60)
