"""Child processes that never outlive their time, or this program."""

import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import RaceError


@dataclass(frozen=True)
class Outcome:
    command: list[str]
    output: str
    # None if the time ran out.
    status: int | None

    def error(self, problem: str) -> RaceError:
        tail = "\n".join(self.output.splitlines()[-20:])
        return RaceError(f"{problem}\n$ {shlex.join(self.command)}\n{tail}")


def stop(child: "subprocess.Popen[str]") -> None:
    """Asks first, because a launcher needs a moment to end its ranks."""
    child.terminate()
    try:
        child.wait(10)
    except subprocess.TimeoutExpired:
        child.kill()


@contextmanager
def started(
    command: list[str], environment: dict[str, str] | None = None
) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        try:
            yield child
        finally:
            stop(child)


def run(command: list[str], seconds: float, environment: dict[str, str] | None = None) -> Outcome:
    with started(command, environment) as child:
        try:
            return Outcome(command, child.communicate(timeout=seconds)[0], child.returncode)
        except subprocess.TimeoutExpired as expiry:
            return Outcome(command, (expiry.output or b"").decode(errors="replace"), None)
