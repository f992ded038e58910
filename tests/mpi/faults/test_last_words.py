"""A job that ends fatally says why, however slow its launcher is to read."""

import os
import subprocess
import time

import pytest

from harness import SETTING_PREFIX, built

from .common import by_rank

pytestmark = pytest.mark.tcp

PROGRAM = "faults/last_words"


def run_with_slow_proxy(mpi, *arguments, **options):
    env = {"LD_PRELOAD": built("faults/preload_slow_proxy.so")}
    quiet = {"LOG": None, "STATS": None}
    return mpi.run(PROGRAM, *arguments, env=env, settings=quiet, check=False, timeout=60, **options)


@pytest.mark.parametrize("who", [1, "all"])
def test_an_abort_is_seen_with_what_the_program_printed(mpi, who):
    result = run_with_slow_proxy(mpi, "call_abort", who)
    assert result.status == 7 and "called MPI_Abort" in result.stderr, result
    assert "the input is missing" in result.stdout, result


@pytest.mark.parametrize("who", [1, "all"])
def test_a_fatal_error_is_seen(mpi, who):
    result = run_with_slow_proxy(mpi, "send_to_nobody", who, hosts="127.0.0.1,localhost")
    assert result.status != 0 and "Invalid rank" in result.stderr, result


@pytest.mark.parametrize("credits", [(8, "banana"), ("banana", "banana")], ids=["one", "all"])
def test_a_failure_of_init_is_seen(mpi, credits):
    result = run_with_slow_proxy(mpi, "call_abort", "all", inner=by_rank("CREDITS", *credits))
    assert result.status != 0 and f'{SETTING_PREFIX}CREDITS="banana"' in result.stderr, result


def abort_into(pipe):
    """Aborts a lone rank whose errors go to a pipe, and returns the seconds that it took."""
    start = time.monotonic()
    command = [built(PROGRAM), "call_abort", "all"]
    # The rank inherits Python's deafness to SIGPIPE, and so lives to abort.
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=pipe, timeout=60, restore_signals=False)
    assert done.returncode == 7
    return time.monotonic() - start


def test_an_abort_waits_a_while_for_a_stalled_reader_but_not_for_one_that_has_gone():
    reader, writer = os.pipe()
    stalled = abort_into(writer)
    os.close(reader)
    gone = abort_into(writer)
    os.close(writer)
    assert gone < 5 <= stalled
