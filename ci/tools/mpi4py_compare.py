"""Runs mpi4py's own tests on ferry and without it, and compares each rank's verdicts.

mpi4py is built from its source distribution, in the cache. The verdicts of the baseline, MPICH's TCP
netmod or Open MPI's ob1, are kept there.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

from . import options
from .launcher import HOSTS, Host, Launcher
from .openmpi import OpenMpi
from .processes import Failure, run_main
from .shell import shell

VERSION = "3.1.6"
SHA256 = "c8fa625e0f92b082ef955bfb52f19fa6691d29273d7d71135d295aa143dee6cb"
RANK_SCRIPT = Path(__file__).with_name("mpi4py_rank.py")
TRIAL = "from mpi4py import MPI; world = MPI.COMM_WORLD; world.sendrecv(0, 1 - world.rank)"

INSTALL = """
folder=$1 mpicc=$2 version=$3 hash=$4
install_mpi4py() {
    cd "$folder"
    rm -rf venv "mpi4py-$version"
    /usr/bin/python3 -m venv venv
    venv/bin/pip install 'setuptools<70' wheel 'numpy<2'
    echo "mpi4py==$version --hash=sha256:$hash" >requirement.txt
    # Python's own -L would otherwise come first, and find any libmpi.so that the system has.
    libraries=$("$mpicc" -show | grep -o -- ' -L[^ ]*' | tr -d '\\n')
    export MPICC=$mpicc CFLAGS=-O0 LDFLAGS="$libraries ${libraries//-L/-Wl,-rpath,}"
    venv/bin/pip download --no-deps --no-binary mpi4py --no-build-isolation --requirement requirement.txt
    tar --extract --no-same-owner --file "mpi4py-$version.tar.gz"
    venv/bin/pip install --no-deps --no-build-isolation --no-cache-dir "./mpi4py-$version"
    touch installed
}
lock "$folder"
[[ -f $folder/installed ]] || step "Building mpi4py $version (about a minute)" install_mpi4py
"""

Verdicts = dict[str, str]


class Mpi4py:
    def __init__(self, host: Host, placement: str, time_limit: int) -> None:
        self.folder = host.build / f"mpi4py-{VERSION}"
        shell(INSTALL, self.folder, host.mpicc, VERSION, SHA256)
        self.python = str(self.folder / "venv/bin/python")
        self.tests = self.folder / f"mpi4py-{VERSION}/test"
        self.ferry = Launcher(host, "tcp", placement)
        self.without = Launcher(host, host.baseline, placement)
        self.time_limit = time_limit

    def modules(self) -> list[str]:
        return sorted(path.stem for path in self.tests.glob("test_*.py"))

    def run(self, launcher: Launcher, module: str, ranks: int) -> Verdicts:
        """Each module is a job of its own, so that a hang or crash costs no other its verdicts."""
        with tempfile.TemporaryDirectory(prefix="ferry-mpi4py-") as scratch:
            words = [self.python, str(RANK_SCRIPT), str(self.tests), module]
            variables = {"TMPDIR": scratch}
            # Open MPI's osc/pt2pt makes no window under MPI_THREAD_MULTIPLE.
            if isinstance(launcher.host, OpenMpi) and "MPI.Win" in (self.tests / f"{module}.py").read_text():
                variables["MPI4PY_RC_THREAD_LEVEL"] = "serialized"
            outcome = launcher.run(ranks, words, variables, Path(scratch), self.time_limit)
            if outcome.status != 0:
                end = "\n".join(outcome.output.splitlines()[-20:])
                fate = "timed out" if outcome.status is None else f"ended with status {outcome.status}"
                raise Failure(f"{module} on {ranks} ranks {fate} on {launcher.transport}:\n{end}")
            return {
                f"{test}, rank {rank} of {ranks}": verdict
                for rank in range(ranks)
                for test, verdict in json.loads(Path(scratch, f"verdicts-{rank}.json").read_text()).items()
            }

    def baseline(self, module: str, ranks: int, anew: bool) -> Verdicts:
        kept = self.folder / f"baseline/{self.without.placement}-{module}-{ranks}.json"
        if anew or not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(json.dumps(self.run(self.without, module, ranks)))
        verdicts: Verdicts = json.loads(kept.read_text())
        return verdicts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ci/mpi4py", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--host", choices=HOSTS, default="mpich", help="the MPI library")
    add("--placement", choices=("nolocal", "node"), default="nolocal", help="over TCP, or on one node")
    add("--ranks", type=options.positive, action="append", metavar="N", help="default: 2, then 3")
    add("--filter", type=options.pattern, default="", metavar="REGEX", help="only these test modules")
    add("--time-limit", type=options.positive, default=300, metavar="SECONDS", help="for each module")
    add("--new-baseline", action="store_true", help="run the baseline again, though its verdicts are kept")
    add("--baseline-only", action="store_true", help="do not run ferry")
    return parser.parse_args()


def compare(mpi4py: Mpi4py, modules: list[str], ranks: int, arguments: argparse.Namespace) -> int:
    """Prints the totals for one size of job, and returns the number of differences."""
    print(f"==> Running {len(modules)} test modules on {ranks} ranks", flush=True)
    start = time.monotonic()
    totals = Counter[str]()
    differences: list[str] = []
    for module in modules:
        try:
            expected = mpi4py.baseline(module, ranks, arguments.new_baseline)
            found = expected if arguments.baseline_only else mpi4py.run(mpi4py.ferry, module, ranks)
        except Failure as failure:
            differences.append(str(failure))
            continue
        totals.update(found.values())
        differences += [
            f"{test}: {found.get(test, 'absent')} on ferry, {expected.get(test, 'absent')} without"
            for test in sorted(expected | found)
            if expected.get(test) != found.get(test)
        ]
    print("".join(f"DIFFERS {difference}\n" for difference in differences), end="")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in totals.most_common())
    print(f"{ranks} ranks, {time.monotonic() - start:.0f} s, a verdict a test and rank: {counts}", flush=True)
    return len(differences)


def main() -> int:
    arguments = parse_arguments()
    mpi4py = Mpi4py(HOSTS[arguments.host].find(), arguments.placement, arguments.time_limit)
    modules = [module for module in mpi4py.modules() if arguments.filter.search(module)]
    if not modules:
        raise Failure(f"--filter matches none of: {' '.join(mpi4py.modules())}")
    for launcher in [mpi4py.without] + [mpi4py.ferry] * (not arguments.baseline_only):
        launcher.prove_path([mpi4py.python, "-c", TRIAL], mpi4py.folder / "venv")
    differences = sum(compare(mpi4py, modules, ranks, arguments) for ranks in arguments.ranks or (2, 3))
    if not arguments.baseline_only:
        print(f"{differences} differences from the baseline")
    return int(differences > 0)


if __name__ == "__main__":
    run_main("mpi4py", main)
