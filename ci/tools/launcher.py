"""Runs jobs under either host, on one transport and placement."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .mpich import FERRY, Mpich
from .openmpi import OpenMpi
from .processes import Failure, Outcome, run_job

Host = Mpich | OpenMpi
HOSTS: dict[str, type[Host]] = {"mpich": Mpich, "openmpi": OpenMpi}


@dataclass(frozen=True)
class Launcher:
    host: Host
    transport: str
    placement: str
    settings: Mapping[str, str] = field(default_factory=dict)

    def run(
        self, ranks: int, words: Sequence[str], environment: Mapping[str, str], folder: Path, limit: float
    ) -> Outcome:
        """Runs `mpiexec -n RANKS WORDS`. What the run is about outweighs the job's own environment."""
        whole_environment = {
            "HWLOC_PLUGINS_PATH": "/nonexistent",  # loading them takes longer than most tests
            **os.environ,
            **environment,
            **self.host.variables(self.transport, self.placement),
            **self.settings,
        }
        command = [*self.host.mpiexec(self.transport), "-n", str(ranks), *words]
        return run_job(command, whole_environment, folder, limit)

    def prove_path(self, words: Sequence[str], folder: Path) -> None:
        """Runs a program in which two ranks exchange a message, and checks what carried it."""
        settings = {**self.settings, FERRY + "LOG": "info", FERRY + "STATS": "1"}
        outcome = Launcher(self.host, self.transport, self.placement, settings).run(2, words, {}, folder, 120)
        reported = re.findall(r"\btransport=(\w+)", outcome.output)
        ferry_sent = re.search(r"ferry_(eager|rendezvous)_messages=[1-9]", outcome.output)
        if self.transport == self.host.baseline:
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
