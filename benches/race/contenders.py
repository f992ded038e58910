"""Who races, and the command that starts each one."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from .cases import Case

FERRY, CONTROL, FLOOR = "ferry", "control", "floor"
PEERS = {"tcp": ["nemesis", "ucx", "libfabric", "openmpi"], "verbs": ["ucx"]}
# Ends the name of a peer that runs with its own progress thread.
THREADED = "-thread"
SETTING = "MPIR_CVAR_NEMESIS_FERRY_"

# Inherited tuning would make "default settings" untrue.
TUNING_PREFIXES = ("MPIR_CVAR_", "MPICH_", "MXM_", "UCX_", "FI_", "OMPI_")

# The variable in which ci/bench names each library's installation.
PREFIX_VARIABLES = {"ferry": "FERRY_MPICH", "mpich5": "FERRY_BENCH_MPICH5"}
# The one in which it tells Open MPI where mtl_ferry is.
COMPONENT_PATH = "OMPI_MCA_mca_base_component_path"

OPEN_MPI = (
    "mpiexec.openmpi --allow-run-as-root --host localhost:2 --oversubscribe --bind-to none "
    "--mca osc pt2pt --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)


def output_folder() -> Path:
    return Path(__file__).resolve().parents[2] / "target" / "bench"


def two_cores() -> tuple[int, int]:
    cores = sorted(os.sched_getaffinity(0))
    return cores[0], cores[:2][-1]


def on_core(core: int) -> list[str]:
    return ["taskset", "--cpu-list", str(core)]


@dataclass(frozen=True)
class Contender:
    name: str
    # What ci/bench has to provide: ferry, mpich5, openmpi, socket or perftest.
    library: str
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def is_ferry(self) -> bool:
        return SETTING + "TRANSPORT" in self.variables

    @property
    def is_installed(self) -> bool:
        return self.library not in PREFIX_VARIABLES or bool(os.environ.get(PREFIX_VARIABLES[self.library]))

    def can_run(self, case: Case) -> bool:
        if self.name.endswith(THREADED):
            return case.is_about_overlap
        return self.name != FLOOR or case.kind in ("pingpong", "stream")

    def environment(self, case: Case) -> dict[str, str]:
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(TUNING_PREFIXES)
        }
        if not case.in_shared_memory:
            return (
                inherited
                | self.variables
                | {"MPIR_CVAR_NOLOCAL": "1", "OMPI_MCA_mtl_ferry_shared_memory": "off"}
            )
        return inherited | self.variables | ({} if self.is_ferry else {"OMPI_MCA_btl": "vader,self"})

    def command(self, ranks: int, arguments: list[str]) -> list[str]:
        return self.launcher(ranks, [str(output_folder() / "bin" / self.library), *arguments])

    def launcher(self, ranks: int, program: list[str]) -> list[str]:
        """Half of the ranks go on each of two cores. taskset binds them, so that all are bound alike."""
        first, second = two_cores()
        if self.library == "socket":
            return ["taskset", "--cpu-list", f"{first},{second}", *program]
        if self.library == "openmpi":
            launcher = OPEN_MPI.split()
        else:
            launcher = [f"{os.environ[PREFIX_VARIABLES[self.library]]}/bin/mpiexec", "-hosts", "127.0.0.1"]
        halves = [
            ["-n", str(count), *on_core(core), *program]
            for count, core in ((ranks // 2, first), (ranks - ranks // 2, second))
        ]
        return [*launcher, *halves[0], ":", *halves[1]]


def ferry(name: str, host: str, transport: str, settings: dict[str, str]) -> Contender:
    # The log names the transport in use, and the counters show shared memory. Each run checks both.
    settings = settings | {"TRANSPORT": transport, "LOG": "info", "STATS": "1"}
    variables = {SETTING + key: value for key, value in settings.items()}
    if host == "openmpi":
        parameters = {"pml": "cm", "mtl": "ferry", "btl": "self", "mtl_ferry_interfaces": "lo"}
        parameters["mca_base_component_path"] = os.environ.get(COMPONENT_PATH, "")
        return Contender(
            name, "openmpi", variables | {f"OMPI_MCA_{key}": it for key, it in parameters.items()}
        )
    return Contender(name, "ferry", variables | {"MPIR_CVAR_NEMESIS_NETMOD": "ferry"})


def with_thread(peer: Contender) -> Contender:
    switch = "OMPI_MCA_btl_tcp_progress_thread" if peer.library == "openmpi" else "MPIR_CVAR_ASYNC_PROGRESS"
    return Contender(peer.name + THREADED, peer.library, peer.variables | {switch: "1"})


def rivals(transport: str) -> list[Contender]:
    plain = plain_rivals(transport)
    return [*plain, *(with_thread(it) for it in plain if it.name != FLOOR)]


def plain_rivals(transport: str) -> list[Contender]:
    ucx = {"MPIR_CVAR_CH4_NETMOD": "ucx"}
    if transport == "verbs":
        return [
            Contender("ucx", "mpich5", ucx | {"UCX_TLS": "rc_v,ud_v,self", "UCX_IB_GID_INDEX": "1"}),
            Contender("ucx-ud", "mpich5", ucx | {"UCX_TLS": "ud_v,self", "UCX_IB_GID_INDEX": "1"}),
            Contender(FLOOR, "perftest"),
        ]
    libfabric = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return [
        Contender("nemesis", "ferry", {"MPIR_CVAR_NEMESIS_NETMOD": "tcp"}),
        Contender("ucx", "mpich5", ucx | {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}),
        Contender("libfabric", "mpich5", libfabric),
        Contender("openmpi", "openmpi", {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"}),
        Contender(FLOOR, "socket"),
    ]
