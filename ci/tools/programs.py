"""Builds the programs of MPICH's test suite, for either host."""

import contextlib
import fcntl
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from .launcher import Host
from .mpich import Mpich
from .openmpi import OpenMpi
from .shell import shell

WRAPPERS = {"CC": "mpicc", "CXX": "mpicxx", "F77": "mpif77", "FC": "mpifort"}
OPEN_MPI_OPTIONS = [
    *(f"CC={OpenMpi.mpicc}", f"MPICC={OpenMpi.mpicc}", "MPIEXEC=mpiexec.openmpi"),
    *("--enable-strictmpi", "--disable-fortran", "--disable-cxx"),
    # The datatype pools call functions that MPI 3 removed, and that Open MPI only hides.
    "CPPFLAGS=-DOMPI_OMIT_MPI1_COMPAT_DECLS=0",
]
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


def mpich_options(prefix: Path) -> list[str]:
    return [
        # Only as a part of MPICH's own build does configure offer the Fortran 2008 tests.
        *("FROM_MPICH=yes", f"--prefix={prefix}", f"--with-mpi={prefix}"),
        *(f"{name}={prefix}/bin/{wrapper}" for name, wrapper in WRAPPERS.items()),
        "--enable-fortran=all" if (prefix / "bin/mpifort").exists() else "--disable-fortran",
        "--enable-cxx" if (prefix / "bin/mpicxx").exists() else "--disable-cxx",
    ]


class Programs:
    def __init__(self, mpich: Mpich, host: Host) -> None:
        self.host = host
        self.source = mpich.build / "source/test/mpi"
        self.folder = host.build / "tests"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def configure(self) -> None:
        done = self.folder / "configured"
        if done.exists():
            return
        command = [
            *("env", "nameserv_name=hydra", str(self.source / "configure")),
            *(mpich_options(self.host.prefix) if isinstance(self.host, Mpich) else OPEN_MPI_OPTIONS),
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
