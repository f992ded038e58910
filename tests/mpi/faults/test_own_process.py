"""The program's process behaves as it would without ferry."""

import subprocess

import pytest

from harness import MPICH, ROOT

PROGRAM = "faults/own_process"


@pytest.mark.parametrize("when", ["early", "late"])
def test_closed_standard_streams_stay_closed(mpi, when):
    mpi.run(PROGRAM, "closed_streams", when)


def test_a_forked_child_keeps_none_of_ferrys_descriptors(mpi):
    mpi.run(PROGRAM, "child_descriptors")


@pytest.mark.tcp
def test_a_signal_handler_reads_counters_while_ferrys_thread_is_stuck(mpi):
    mpi.run(PROGRAM, "counter_in_a_signal_handler", preload="faults/preload_stuck_thread")


def test_nothing_writes_into_a_buffer_after_a_panic(mpi):
    options = {"preload": "faults/preload_panic", "mpiexec": ["-disable-auto-cleanup"]}
    result = mpi.run(PROGRAM, "panic", check=False, **options)
    assert "the buffer is intact" in result.stdout and "FAILED" not in result.stderr, result
    assert set(result.transports) == {mpi.transport}, result
    assert any("internal error" in line for line in result.log("error")), result


@pytest.mark.tcp
def test_thread_sanitizer_sees_no_race_with_ferrys_thread(mpi):
    tests, program = ROOT / "tests/mpi", mpi.folder / "bursts"
    build = [MPICH / "bin/mpicc", "-fsanitize=thread", "-D_GNU_SOURCE", "-I", tests]
    subprocess.run([*build, tests / "programs/bursts.c", "-o", program], check=True)
    # The sanitizer needs its address ranges free.
    result = mpi.run(program, "then_compute", ranks=4, inner=["setarch", "--addr-no-randomize"])
    assert result.total("merged_messages") > 0 and "ThreadSanitizer" not in result.stderr, result
