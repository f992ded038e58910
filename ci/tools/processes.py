"""Starting other programs so that none outlives its time, or us."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NoReturn

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KEPT_OUTPUT_BYTES = 1 << 20


class Failure(Exception):
    """Ends the command with this message."""


class Stopped(BaseException):
    """A signal asked this process to end."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def raise_stopped(number: int, _frame: FrameType | None) -> None:
    # A second signal must not cut the cleaning up short. Unlike SIG_IGN, a handler is not inherited.
    for other in STOP_SIGNALS:
        signal.signal(other, lambda *_: None)
    raise Stopped(number)


def run_main(name: str, main: Callable[[], int]) -> NoReturn:
    """Runs a command's main function, which signals and failures unwind."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, raise_stopped)
    try:
        sys.exit(main())
    except (Failure, OSError) as failure:
        sys.exit(f"{name}: {failure}")
    except Stopped as stopped:
        sys.exit(stopped.status)


def prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value)) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")


def stop_with_parent() -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


@contextlib.contextmanager
def helper(command: Sequence[str | Path]) -> Iterator[subprocess.Popen[str]]:
    """Starts a program that cleans up when told to, with its output on a pipe."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=stop_with_parent,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def children() -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)


def end_descendants() -> None:
    """Kills our children, then the orphans that this leaves us, until there are none."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG) == (0, 0):
                for child in list(children()):
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None after a time-out
    output: str
    seconds: float


def run_job(command: Sequence[str], environment: Mapping[str, str], folder: Path, limit: float) -> Outcome:
    """Runs an MPI job and ends whatever it leaves. The caller must have no other children.

    Hydra puts each rank in a session of its own, so killing a process group would miss them.
    """
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    start = time.monotonic()
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(
                command,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=limit,
                start_new_session=True,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        finally:
            end_descendants()
        output.seek(max(0, output.seek(0, os.SEEK_END) - KEPT_OUTPUT_BYTES))
        return Outcome(status, output.read().decode(errors="replace"), time.monotonic() - start)
