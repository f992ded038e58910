"""Builds the programs of MPICH's test suite, beside the MPICH that they test."""

import contextlib
import fcntl
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from .mpich import Mpich, shell

WRAPPERS = {"CC": "mpicc", "CXX": "mpicxx", "F77": "mpif77", "FC": "mpifort"}
CONFIGURE = 'cd "$1" && step "Configuring MPICH\'s tests (about a minute)" "${@:2}"'

# The common libraries come first, or the Makefiles of several folders would race to build them.
# A program that does not compile fails its own entries later, and no others.
MAKE = """
build() {
    make -j"$JOBS" -C dtpools CFLAGS=-O2
    make -j"$JOBS" -C util
    printf '%s\\n' "$@" | xargs -P "$JOBS" -L 1 make --keep-going -j"$JOBS" -C || true
}
cd "$1" && step "Building $2 of MPICH's test programs" build "${@:3}"
"""


class Programs:
    def __init__(self, mpich: Mpich) -> None:
        self.prefix = mpich.prefix
        self.source = mpich.build / "source/test/mpi"
        self.folder = mpich.build / "tests"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def configure(self) -> None:
        done = self.folder / "configured"
        if done.exists():
            return
        command = [
            *("env", "nameserv_name=hydra", str(self.source / "configure")),
            # Only as a part of MPICH's own build does configure offer the Fortran 2008 tests.
            *("FROM_MPICH=yes", f"--prefix={self.prefix}", f"--with-mpi={self.prefix}"),
            *(f"{name}={self.prefix}/bin/{wrapper}" for name, wrapper in WRAPPERS.items()),
            "--enable-fortran=all" if (self.prefix / "bin/mpifort").exists() else "--disable-fortran",
            "--enable-cxx" if (self.prefix / "bin/mpicxx").exists() else "--disable-cxx",
            *("--enable-threads=multiple", "--disable-part", "--disable-shared"),
            *("--disable-maintainer-mode", "--disable-dependency-tracking"),
        ]
        with self.locked():
            if not done.exists():
                shell(CONFIGURE, self.folder, *command)
                done.touch()

    def path(self, program: str) -> Path:
        return self.folder / program

    def build(self, programs: Iterable[str]) -> None:
        """They load libmpi.so when they start, so a change to ferry makes none of them stale."""
        missing = sorted({program for program in programs if not self.path(program).exists()})
        targets = defaultdict[str, list[str]](list)
        for folder, _, name in (program.rpartition("/") for program in missing):
            targets[folder].append(name)
        if missing:
            with self.locked():
                lines = [" ".join([folder, *names]) for folder, names in targets.items()]
                shell(MAKE, self.folder, str(len(missing)), *lines)
