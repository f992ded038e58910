"""Jobs under Debian's Slurm, on the cluster of one node that slurm/cluster runs."""

import subprocess
from pathlib import Path

import pytest
from pytest import mark

from commands import from_ci_library
from harness import MPICH, SETTING_PREFIX, Job, built, descendants
from open_mpi import FERRY, component_path

pytestmark = mark.tcp

TASKS = 3
TRAFFIC = "programs/traffic", "exchange"
ON_FERRY = {"MPIR_CVAR_NOLOCAL": "1"} | {
    SETTING_PREFIX + name: value
    for name, value in {"TRANSPORT": "tcp", "SHARED_MEMORY": "0", "LOG": "info", "STATS": "1"}.items()
}


@pytest.fixture(scope="module")
def enter_cluster(tmp_path_factory):
    """The words that run a command on the node."""
    packages = "slurmctld", "slurmd", "slurm-client", "munge"
    slurm = from_ci_library("unpacked_packages", *packages, timeout=900).strip()
    folder = tmp_path_factory.mktemp("slurm")
    command = [Path(__file__).parent / "slurm/cluster", slurm, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        assert cluster.stdout.readline() == b"ready\n", f"Slurm did not start: see the logs in {folder}"
        first = descendants(cluster.pid)[0]
        # The first of these is in the namespaces but for that of the user, which is the second's.
        yield [
            *["nsenter", f"--target={cluster.pid}", "--user", "--preserve-credentials"],
            *[
                "nsenter",
                f"--target={first}",
                "--net",
                "--uts",
                "--ipc",
                "--mount",
                "--pid",
                f"--wd={folder}",
            ],
            *["nsenter", "--target=1", "--user", "--preserve-credentials"],
            *["env", f"SLURM_CONF={folder}/slurm.conf"],
        ]


@pytest.fixture
def slurm(enter_cluster, tmp_path):
    def run(*words, env=None):
        words = [str(word) for word in [*enter_cluster, *words]]
        return Job(words, ON_FERRY | (env or {}), tmp_path / "job", 60, lambda _: None).wait()

    return run


@pytest.fixture
def sbatch(slurm, tmp_path):
    def run(*words, env=None):
        script, errors = tmp_path / "script", tmp_path / "errors"
        script.write_text('#!/bin/sh\nexec "$@"\n')
        result = slurm("sbatch", "--wait", "-n", TASKS, "--error", errors, script, *words, env=env)
        result.stderr += errors.read_text()
        return result

    return run


def assert_one_job_on_ferry(result):
    assert result.transports == ["tcp"] * TASKS and result.log("warn") == [], result
    assert result.total("rendezvous_messages") > 0 and result.total("shm_messages") == 0


@mark.parametrize("inner", [[], [MPICH / "bin/ferry-run"]], ids=["plain", "ferry-run"])
def test_srun_with_pmi2(slurm, inner):
    assert_one_job_on_ferry(slurm("srun", "--mpi=pmi2", "-n", TASKS, *inner, built(TRAFFIC[0]), TRAFFIC[1]))


def test_mpiexec_takes_its_size_from_sbatch(sbatch):
    assert_one_job_on_ferry(sbatch(MPICH / "bin/mpiexec", built(TRAFFIC[0]), TRAFFIC[1]))


def test_plain_srun_warns_once(slurm):
    result = slurm("srun", "-n", TASKS, built("programs/settings"), "show")
    [warning] = result.log("warn")
    assert f"srun started {TASKS} tasks" in warning and "--mpi=pmi2" in warning
    assert result.transports == ["tcp"] * TASKS


def test_open_mpis_mpirun_takes_its_size_from_sbatch(sbatch):
    parameters = FERRY | {"btl": "self", "hwloc_base_binding_policy": "none"}
    env = component_path() | {f"OMPI_MCA_{name}": value for name, value in parameters.items()}
    program = built("openmpi/programs/wildcards")
    assert_one_job_on_ferry(sbatch("mpirun.openmpi", program, "all", env=env))
