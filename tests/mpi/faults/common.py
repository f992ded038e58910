"""What several of the fault tests need."""

import os
import re
import socket
import subprocess
import time

import pytest

from harness import SETTING_PREFIX

LEDGER = "faults/preload_ledger"


def heavy(*values):
    """The full-size member of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.heavy)


def heavy_on(transport, *values):
    return pytest.param(*values, marks=[pytest.mark.heavy, getattr(pytest.mark, transport)])


def shell(script, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", script], check=True, timeout=60)


def by_rank(setting, *values):
    """Words for `inner` that give each rank its own value of one of ferry's settings."""
    script = f'{SETTING_PREFIX}{setting}=${{@:PMI_RANK+1:1}} exec "${{@:{len(values) + 1}}}"'
    return ["bash", "-c", script, "by_rank", *values]


def with_locked_memory(kibibytes):
    """Words for `inner`. Root ignores the limit until it loses this capability."""
    return ["prlimit", f"--memlock={kibibytes << 10}", "setpriv", "--bounding-set=-ipc_lock"]


def free_ports(count):
    """Consecutive ports that nothing uses, below those that the kernel hands out. Each worker has its own."""
    run, first = [], 23000 + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for port in range(first, first + 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
                run.append(port)
            except OSError:
                run = []
        if len(run) == count:
            return run
    raise AssertionError(f"there are no {count} free ports in a row")


def endpoints(result, kind):
    """(address, port) of the sockets that faults/connections printed: "listens on" or "talks to"."""
    return [(host, int(port)) for host, port in re.findall(rf"{kind} (\S+) port (\d+)", result.stdout)]


def port_name(server):
    return server.wait_for(r"^port name: (.*)\n")[1]


def refusal(launcher, program, *arguments, **options):
    """Runs a job that must end in an error of ferry's, not in a crash. Returns the errors' text."""
    result = launcher.start(program, *arguments, **options).wait(check=False)
    errors = re.findall(r"ferry: (.*)", result.stderr)
    assert result.status != 0 and errors, result
    assert not re.search(r"Segmentation fault|panicked|Assertion failed", result.output), result
    return "\n".join(errors)


def assert_survived(result, survivor=0, lost=1):
    """A rank of faults/death got errors that name the peer it lost, and then finalized."""
    assert f"rank {survivor} finalized" in result.stdout, result
    errors = re.findall(rf"^rank {survivor} got: (.*)", result.stdout, re.MULTILINE)
    assert errors, result
    for error in errors:
        assert re.search(rf"ferry: .*\brank {lost}\b", error), result


def break_link(job, folder, cut, mend):
    """Cuts the link under the scenario broken_link. Both ranks must notice."""
    for rank in (0, 1):
        job.wait_for(f"rank {rank} is connected")
    cut()
    (folder / "broken").touch()
    # The ranks' output may need the link, so they leave files.
    deadline = time.monotonic() + 20
    while len(list(folder.glob("noticed?"))) < 2:
        assert time.monotonic() < deadline, f"not both ranks noticed: {job.so_far()}"
        time.sleep(0.1)
    mend()
    result = job.wait()
    assert_survived(result, survivor=0, lost=1)
    assert_survived(result, survivor=1, lost=0)
