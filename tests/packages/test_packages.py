"""The packages of ci/deb as their users meet them, in an overlay of this machine. Run: ci/test packages"""

import re
import subprocess
from pathlib import Path

import pytest
from pytest import approx, mark

from commands import from_ci_library, output_of
from harness import ROOT, SETTING_PREFIX, Job, descendants

PACKAGES = "ferry-mpich ferry-openmpi"
INSTALL = "apt-get install --yes --no-install-recommends"
ENVIRONMENT = [
    "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME=/root",
    "DEBIAN_FRONTEND=noninteractive",
    "OMP_NUM_THREADS=1",
    f"{SETTING_PREFIX}LOG=info",
    f"{SETTING_PREFIX}STATS=1",
]
MPIEXEC = "/usr/lib/ferry/mpich/bin/mpiexec -hosts 127.0.0.1 -n 2"
OPEN_MPIRUN = (
    "mpirun.openmpi --allow-run-as-root --oversubscribe --mca plm isolated --mca oob_tcp_if_include lo "
    "--mca btl self --mca mtl_ferry_shared_memory off --mca mtl_ferry_interfaces lo -n 2"
)
ON_MPICH = f"MPIR_CVAR_NOLOCAL=1 {MPIEXEC} ./hello.mpich"
ON_OPEN_MPI = f"{OPEN_MPIRUN} --mca pml cm --mca mtl ferry ./hello.openmpi"
MODULES = ". /usr/share/modules/init/bash"
FILES = "find /etc /opt /usr /var/lib/dpkg/alternatives -printf '%p %l\n'"


class Machine:
    def __init__(self, holder, folder):
        self.folder = folder
        self.pid = descendants(holder.pid)[0]
        self.home = Path(f"/proc/{self.pid}/root/root/trial")
        self.home.mkdir()

    def run(self, script, timeout=300, keep_environment=False):
        """Runs a script, which must succeed. Only apt needs this machine's variables, to find its mirror."""
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid"]
        env = ["env", *([] if keep_environment else ["-i"]), "--chdir=/root/trial", *ENVIRONMENT]
        words = [*enter, *env, "bash", "-eo", "pipefail", "-c", script]
        return Job(words, {}, self.folder / "job", timeout, lambda _: None).wait()

    def apt(self, script):
        self.run(script, timeout=1200, keep_environment=True)

    def files(self):
        return set(self.run(FILES).stdout.splitlines())


@pytest.fixture(scope="module")
def archives():
    version = from_ci_library("ferry_version").strip()
    architecture = output_of("dpkg", "--print-architecture").strip()
    return [ROOT / f"target/dist/{name}_{version}_{architecture}.deb" for name in PACKAGES.split()]


@pytest.fixture(scope="module")
def machine(tmp_path_factory, archives):
    """Has Debian's MPICH, Open MPI and NWChem, and then ferry's packages."""
    here = Path(__file__).parent
    command = [
        "unshare",
        "--mount",
        "--pid",
        "--kill-child",
        here / "overlay",
        tmp_path_factory.mktemp("root"),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        machine = Machine(holder, tmp_path_factory.mktemp("jobs"))
        for file in [*archives, here / "water.nw", ROOT / "examples/hello.c"]:
            (machine.home / file.name).write_bytes(file.read_bytes())
        machine.apt(f"apt-get update; dpkg --purge {PACKAGES}; {INSTALL} nwchem-mpich; rm -rf /etc/ferry")
        machine.files_before = machine.files()
        machine.apt(f"{INSTALL} ./*.deb")
        machine.run("mpicc.openmpi hello.c -o hello.openmpi")
        machine.run(f"{MODULES}; module load ferry/mpich; mpicc hello.c -o hello.mpich")
        yield machine


def test_the_build_is_out_of_reach_and_nothing_leads_to_it(machine):
    cache = from_ci_library("printenv", "CACHE").strip()
    assert machine.run(f"find '{ROOT}' '{cache}' -mindepth 1").stdout == ""
    # Text, and what the loader reads.
    found = machine.run("""
        find /usr/lib/ferry -type l -printf '%l\n'
        grep -rIh / /usr/lib/ferry
        find /usr/lib/ferry -type f -exec readelf --dynamic {} + 2>/dev/null || true
    """).stdout
    assert "RUNPATH" in found and str(ROOT) not in found and cache not in found


def test_debians_own_files_stay_as_they_were(machine):
    assert machine.files_before - machine.files() == set()
    assert machine.run(f"dpkg --verify {PACKAGES} | grep -v ' /usr/share/doc/' || true").stdout == ""


@mark.parametrize(
    ("package", "needs"),
    [("ferry-mpich", {"libgfortran5", "libhwloc15"}), ("ferry-openmpi", {"libopenmpi3", "openmpi-bin"})],
)
def test_dependencies_and_copyright(archives, tmp_path, package, needs):
    [archive] = (it for it in archives if it.name.startswith(package))
    depends = {it.split()[0] for it in output_of("dpkg-deb", "--field", archive, "Depends").split(",")}
    assert needs | {"libc6", "libibverbs1"} <= depends and "libmpich12" not in depends
    output_of("dpkg-deb", "--extract", archive, tmp_path)
    notices = (tmp_path / f"usr/share/doc/{package}/copyright").read_text()
    assert "The ferry authors" in notices and "rdma-sys" in notices
    assert ("Argonne" in notices) == (package == "ferry-mpich")
    assert list(tmp_path.rglob("ferry.conf")) == []


@mark.parametrize("tool", ["ferry-info", "ferry-run"])
def test_commands_and_their_manual_pages(machine, tool):
    assert machine.run(f"{tool} --version").stdout.startswith(tool)
    page = machine.run(f"man --warnings {tool}")
    assert "EXIT STATUS" in page.stdout and page.stderr == ""


def energy(result):
    return float(re.search(r"Total SCF energy = +(\S+)", result.stdout)[1])


def test_nwchem_over_tcp(machine):
    # One rank, so that the reference owes nothing to any MPI's transport.
    on_debians = machine.run("UCX_TLS=self,sm nwchem.mpich water.nw; rm water.[!n]*")
    assert on_debians.transports == []
    # The Hartree-Fock energy of water in this basis.
    assert energy(on_debians) == approx(-75.984, abs=1e-3)

    on_tcp = f"MPIR_CVAR_NOLOCAL=1 {SETTING_PREFIX}TRANSPORT=tcp"
    for launch in "ferry-run mpiexec -hosts 127.0.0.1 -n 2", f"{MPIEXEC} ferry-run":
        result = machine.run(f"{on_tcp} {launch} nwchem.mpich water.nw; rm water.[!n]*")
        assert energy(result) == approx(energy(on_debians), abs=1e-8)
        assert re.search(r"nproc += +2\b", result.stdout)
        assert result.transports == ["tcp", "tcp"] and result.log("warn") == []
        assert result.total("eager_messages") > 0 and result.total("window_operations") > 0
        assert result.total("shm_messages") == 0


def run_in_guest(machine, command):
    return machine.run(
        "FERRY_CACHE=/run/outside/cache /run/outside/checkout/ci/guest --expect-packets --timeout 280 "
        f"env {SETTING_PREFIX}TRANSPORT=verbs {command}"
    )


def assert_the_example_ran(result, transport):
    assert "correct between all 2 ranks" in result.stdout, result
    assert result.transports == [transport] * 2
    assert result.total("rendezvous_messages") > 0 and result.total("shm_messages") == 0
    assert (result.total("rdma_bytes") > 0) == (transport == "verbs")


@mark.parametrize("command", [ON_MPICH, ON_OPEN_MPI], ids=["mpich", "openmpi"])
def test_the_example_over_verbs(machine, command):
    assert_the_example_ran(run_in_guest(machine, command), "verbs")


@mark.parametrize(
    "command",
    [ON_OPEN_MPI, f"{MODULES}; module load ferry/openmpi; {OPEN_MPIRUN} ./hello.openmpi"],
    ids=["named", "module"],
)
def test_the_example_on_open_mpi_over_tcp(machine, command):
    assert_the_example_ran(machine.run(f"export {SETTING_PREFIX}TRANSPORT=tcp; {command}"), "tcp")


def test_both_hosts_and_the_tools_read_etc_ferry(machine):
    site = """
        trap 'rm /etc/ferry/ferry.conf' EXIT
        printf '%s\n' 'TRANSPORT = tcp' 'TCP_EAGER_LIMIT = 16MiB' >/etc/ferry/ferry.conf
    """
    for command in ON_MPICH, ON_OPEN_MPI:
        result = machine.run(site + command)
        assert result.total("eager_messages") > 0 and result.total("rendezvous_messages") == 0
    assert "etc/ferry.conf, line 2" in machine.run(site + "ferry-info --settings").stdout


def test_a_sites_defaults_outlive_upgrade_and_removal(machine):
    machine.run(f"""
        echo '# ours' >/etc/ferry/ferry.conf
        dpkg --install ./*.deb
        for host in mpich openmpi; do test "$(cat /usr/lib/ferry/$host/etc/ferry.conf)" = '# ours'; done
        dpkg --purge {PACKAGES}
        test "$(cat /etc/ferry/ferry.conf)" = '# ours'
        rm -r /etc/ferry
        dpkg --install ./*.deb
    """)


def test_removal_leaves_nothing(machine):
    alone = machine.run("dpkg --remove ferry-mpich >&2; realpath /usr/bin/ferry-info").stdout
    assert alone == "/usr/lib/ferry/openmpi/bin/ferry-info\n"
    machine.run(f"dpkg --purge {PACKAGES}")
    left = machine.files()
    machine.run("dpkg --install ./*.deb")
    assert left ^ machine.files_before == set()
