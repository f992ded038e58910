"""The MPICH under test, and how a job is put on one of its transports."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .processes import Failure, Outcome, helper, run_job

CI = Path(__file__).resolve().parent.parent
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


def shell(script: str, *arguments: str | Path) -> str:
    """Runs a script that may use ci/lib.sh, and returns its output. It reports its own failure."""
    with helper(["bash", "-c", f'source "$1" && shift; {script}', "ci", CI / "lib.sh", *arguments]) as bash:
        output = bash.communicate()[0]
    if bash.returncode != 0:
        raise SystemExit(bash.returncode)
    return output


@dataclass(frozen=True)
class Mpich:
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


@dataclass(frozen=True)
class Launcher:
    mpich: Mpich
    transport: str
    placement: str
    settings: Mapping[str, str] = field(default_factory=dict)

    def run(
        self, ranks: int, words: Sequence[str], environment: Mapping[str, str], folder: Path, limit: float
    ) -> Outcome:
        """Runs `mpiexec -n RANKS WORDS`. What the run is about outweighs the job's own environment."""
        programs = self.mpich.prefix / "bin"
        # The guest has no network to keep out of, and its own name is the address of rxe0.
        hosts = [] if self.transport == "verbs" else ["-hosts", "127.0.0.1"]
        whole_environment = {
            "HWLOC_PLUGINS_PATH": "/nonexistent",  # loading them takes longer than most tests
            **os.environ,
            "PATH": f"{programs}:{os.environ['PATH']}",
            **environment,
            **TRANSPORTS[self.transport],
            **PLACEMENTS[self.placement],
            **self.settings,
        }
        if self.transport == "mpich":
            whole_environment.setdefault("LD_PRELOAD", str(self.mpich.preload("yield")))
        command = [str(programs / "mpiexec"), *hosts, "-n", str(ranks), *words]
        return run_job(command, whole_environment, folder, limit)

    def prove_path(self, words: Sequence[str], folder: Path) -> None:
        """Runs a program in which two ranks exchange a message, and checks what carried it."""
        settings = {**self.settings, FERRY + "LOG": "info", FERRY + "STATS": "1"}
        outcome = Launcher(self.mpich, self.transport, self.placement, settings).run(
            2, words, {}, folder, 120
        )
        reported = re.findall(r"\btransport=(\w+)", outcome.output)
        ferry_sent = re.search(r"ferry_(eager|rendezvous)_messages=[1-9]", outcome.output)
        if self.transport == "mpich":
            proven = not reported and not ferry_sent
        else:
            proven = reported == [self.transport] * 2 and bool(ferry_sent)
            proven &= bool(re.search(r"ferry_shm_messages=[1-9]", outcome.output)) == (
                self.placement == "node"
            )
        if outcome.status != 0 or not proven:
            raise Failure(
                f"a trial job did not show its messages on the transport {self.transport}, "
                f"placed {self.placement}. Its status was {outcome.status}, and its output:\n{outcome.output}"
            )
