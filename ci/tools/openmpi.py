"""Debian's Open MPI with ferry's component, and how a job is put on one of its transports."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from .processes import Failure
from .shell import shell

# Everything stays on this machine, whatever its size and whoever runs it.
LOCAL = {
    "plm": "isolated",
    "rmaps_base_oversubscribe": "1",
    "hwloc_base_binding_policy": "none",
    "mpi_yield_when_idle": "1",
    "oob_tcp_if_include": "lo",
    "btl_tcp_if_include": "lo",
    "mtl_ferry_interfaces": "lo",
    "osc": "pt2pt,sm",
}


@dataclass(frozen=True)
class OpenMpi:
    baseline: ClassVar[str] = "ob1"
    mpicc: ClassVar[Path] = Path("/usr/bin/mpicc.openmpi")
    component_path: str
    # In the cache: for what is built against it.
    build: Path

    @staticmethod
    def find() -> "OpenMpi":
        script = 'need_openmpi; source "$OPENMPI/env.sh"; printenv OMPI_MCA_mca_base_component_path CACHE'
        component_path, cache = shell(script).splitlines()
        return OpenMpi(component_path, Path(cache, "openmpi"))

    def mpiexec(self, transport: str) -> list[str]:
        return ["mpiexec.openmpi", "--allow-run-as-root"]

    def variables(self, transport: str, placement: str) -> dict[str, str]:
        if placement == "cliques":
            raise Failure("Open MPI has no cliques: use --placement nolocal or node")
        if transport == self.baseline:
            chosen = {"pml": "ob1", "btl": "self,vader,tcp" if placement == "node" else "self,tcp"}
        else:
            chosen = {"pml": "cm", "mtl": "ferry", "btl": "self", "mtl_ferry_transport": transport}
            chosen["mtl_ferry_shared_memory"] = "on" if placement == "node" else "off"
        parameters = LOCAL | chosen | {"mca_base_component_path": self.component_path}
        return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}
