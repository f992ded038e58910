"""Starts jobs under Debian's Open MPI with mtl_ferry, and checks that ferry carried them."""

import os
import shlex
from pathlib import Path

from harness import ROOT, Job, built

PREFIX = Path(os.environ.get("FERRY_OPENMPI") or ROOT / "target/openmpi")
FERRY = {"pml": "cm", "mtl": "ferry"}
# With no transport but `self` of Open MPI's own, nothing can bypass ferry.
LOCAL = {
    "btl": "self",
    "osc": "pt2pt,sm",
    "plm": "isolated",
    "rmaps_base_oversubscribe": 1,
    "hwloc_base_binding_policy": "none",
    "oob_tcp_if_include": "lo",
}


def component_path():
    """The variable that the installation's own script sets."""
    name, _, value = shlex.split((PREFIX / "env.sh").read_text())[1].partition("=")
    return {name: value}


class OpenMpiLauncher:
    """Its wire is tcp, verbs or shm."""

    def __init__(self, wire, folder):
        self.wire = wire
        self.transport = "tcp" if wire == "shm" else wire
        self.folder = folder
        self.jobs = []

    def run(self, program, *arguments, check=True, **options):
        return self.start(program, *arguments, **options).wait(check)

    def start(
        self,
        program,
        *arguments,
        ranks=2,
        settings=None,
        mca=FERRY,
        env=None,
        outer=(),
        mpiexec=(),
        timeout=60,
        prove=True,
    ):
        """`settings` are ferry's, without their prefix, and `mca` is Open MPI's. None unsets one."""
        chosen = {"TRANSPORT": self.transport, "INTERFACES": "lo", "LOG": "info", "STATS": 1}
        chosen |= {"SHARED_MEMORY": self.wire == "shm"} | (settings or {})
        parameters = LOCAL | mca | {f"mtl_ferry_{name.lower()}": value for name, value in chosen.items()}
        words = [*outer, "mpiexec.openmpi", "--allow-run-as-root", *mpiexec]
        for name, value in parameters.items():
            words += ["--mca", name, value] if value is not None else []
        words += ["-n", ranks, built(f"openmpi/{program}"), *arguments]

        def prove_path(result):
            if prove:
                named = result.transports
                assert len(named) >= ranks and set(named) == {self.transport}, f"wrong path: {result}"
                assert (result.total("shm_messages") > 0) == (self.wire == "shm"), f"wrong path: {result}"
                assert result.total("eager_messages") + result.total("rendezvous_messages") > 0

        variables = component_path() | {"HWLOC_PLUGINS_PATH": "/nonexistent"} | (env or {})
        stem = self.folder / f"job{len(self.jobs)}"
        self.jobs.append(Job([str(word) for word in words], variables, stem, timeout, prove_path))
        return self.jobs[-1]
