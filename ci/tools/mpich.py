"""The MPICH under test, and how a job is put on one of its transports."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from .processes import Failure
from .shell import CI, shell

FERRY = "MPIR_CVAR_NEMESIS_FERRY_"
TRANSPORTS = {
    "tcp": {"MPIR_CVAR_NEMESIS_NETMOD": "ferry", FERRY + "TRANSPORT": "tcp"},
    "verbs": {"MPIR_CVAR_NEMESIS_NETMOD": "ferry", FERRY + "TRANSPORT": "verbs"},
    "mpich": {"MPIR_CVAR_NEMESIS_NETMOD": "tcp"},
}
PLACEMENTS = {
    "nolocal": {"MPIR_CVAR_NOLOCAL": "1"},
    "cliques": {"MPIR_CVAR_NOLOCAL": "0", "MPIR_CVAR_NUM_CLIQUES": "2"},
    "node": {"MPIR_CVAR_NOLOCAL": "0", "MPIR_CVAR_NUM_CLIQUES": "1"},
}


@dataclass(frozen=True)
class Mpich:
    baseline: ClassVar[str] = "mpich"
    prefix: Path
    build: Path

    @staticmethod
    def find() -> "Mpich":
        prefix, build = shell('need_mpich >&2; realpath -m "$MPICH" "$MPICH_BUILD"').splitlines()
        if not Path(build).is_dir():
            raise Failure(f"{build}, where {prefix} was built, is gone: run ci/install again")
        return Mpich(Path(prefix), Path(build))

    def preload(self, name: str) -> Path:
        source, library = CI / f"tools/{name}.c", self.build / f"{name}.so"
        if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
            shell(
                'cc -Wall -Wextra -Werror -O2 -shared -fPIC "$1" -o "$2.$$" && mv "$2.$$" "$2"',
                source,
                library,
            )
        return library

    @property
    def mpicc(self) -> Path:
        return self.prefix / "bin/mpicc"

    def mpiexec(self, transport: str) -> list[str]:
        # The guest has no network to keep out of, and its own name is the address of rxe0.
        hosts = [] if transport == "verbs" else ["-hosts", "127.0.0.1"]
        return [str(self.prefix / "bin/mpiexec"), *hosts]

    def variables(self, transport: str, placement: str) -> dict[str, str]:
        variables = TRANSPORTS[transport] | PLACEMENTS[placement]
        if transport == self.baseline and "LD_PRELOAD" not in os.environ:
            variables["LD_PRELOAD"] = str(self.preload("yield"))
        return variables | {"PATH": f"{self.prefix}/bin:{os.environ['PATH']}"}
