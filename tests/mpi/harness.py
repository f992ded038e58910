"""Starts MPI jobs on one transport, and checks that it was the one they used."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MPICH = Path(os.environ.get("FERRY_MPICH") or ROOT / "target/mpich")
PROGRAMS = ROOT / "target/mpi-tests"
SETTING_PREFIX = "MPIR_CVAR_NEMESIS_FERRY_"
LOG_LINE = re.compile(r"ferry\[[^\]]*:(\d+)\] (\w+): (.*)")
CARD_SUMMARY = re.compile(r"card\[(\d+)\] summary: (.*)")


def built(name):
    """The path of what the Makefile made from tests/mpi/NAME.c."""
    path = PROGRAMS / name
    assert path.exists(), f"{path} is missing: run make -C tests/mpi"
    return path


def card_variables(card, staging=None):
    """What makes a preloaded card.so stand in for a card. See docs/stand-in.md."""
    staged = {f"FERRY_CARD_{name}": str(value) for name, value in (staging or {}).items()}
    return {"FERRY_CARD": card, "FERRY_CARD_SUMMARY": "1"} | staged


def descendants(pid):
    """The processes below one, parents first."""
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_text(errors="replace").rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    family = [pid]
    for member in family:
        family.extend(children.get(member, []))
    return family[1:]


@dataclass(repr=False)
class Result:
    """A job that has ended."""

    command: str
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"{self.command}\nstatus {self.status}\n{self.stdout[-4000:]}\n{self.stderr[-8000:]}"

    @property
    def output(self):
        return self.stdout + self.stderr

    def log(self, level):
        """The text of ferry's lines at one level: error, warn, info, debug, stats, summary or stall."""
        return [text for _, found, text in LOG_LINE.findall(self.stderr) if found == level]

    @property
    def transports(self):
        """The transport that each rank named at start-up."""
        return re.findall(r"\btransport=(\w+)", "\n".join(self.log("info")))

    @property
    def cards(self):
        """The stand-in's summary of each rank that ended normally, in order of rank."""
        lines = sorted((int(rank), text) for rank, text in CARD_SUMMARY.findall(self.stderr))
        return [
            {
                name: int(value) if value.isdecimal() else value
                for name, value in re.findall(r"(\w+)=(\S+)", text)
            }
            for _, text in lines
        ]

    def total(self, variable):
        """A performance variable at finalize, without its `ferry_`, summed over the ranks."""
        values = re.findall(rf"\bferry_{variable}=(\d+)", "\n".join(self.log("stats")))
        assert values, f"no rank printed ferry_{variable}: {self}"
        return sum(map(int, values))


class Job:
    """A running mpiexec. Its output goes to files, so it never blocks on a pipe."""

    def __init__(self, words, variables, stem, timeout, prove):
        self.command = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])
        self.deadline = time.monotonic() + timeout
        self.prove = prove
        self.files = stem.with_suffix(".out"), stem.with_suffix(".err")
        tuning = ("MPIR_CVAR_", "MPIR_PARAM_", "MPICH_", "MXM_", "OMPI_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
        with self.files[0].open("w") as stdout, self.files[1].open("w") as stderr:
            self.process = subprocess.Popen(
                words,
                env=inherited | variables,
                cwd=stem.parent,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def so_far(self):
        status = self.process.poll()
        return Result(self.command, status, *(file.read_text(errors="replace") for file in self.files))

    def wait_for(self, pattern):
        """Waits until the job has printed something, and returns the match."""
        while True:
            seen = self.so_far()
            if match := re.search(pattern, seen.output, re.MULTILINE):
                return match
            assert seen.status is None and time.monotonic() < self.deadline, f"no {pattern!r} from {seen}"
            time.sleep(0.02)

    def wait(self, check=True):
        """Waits for the end. With `check`, the job must have succeeded, on the launcher's transport."""
        try:
            self.process.wait(max(self.deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"timed out: {self.so_far()}") from None
        result = self.so_far()
        if check:
            assert result.status == 0, f"failed: {result}"
            self.prove(result)
        return result

    def kill(self):
        if self.process.poll() is not None:
            return
        # Hydra gives each proxy and rank a session of its own, so mpiexec's group is not enough.
        for pid in [*descendants(self.process.pid), -self.process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Launcher:
    """The `mpi` fixture."""

    def __init__(self, transport, folder, card=None):
        self.transport = transport
        self.card = card
        self.folder = folder
        self.jobs = []

    def run(self, program, *arguments, check=True, **options):
        """Runs a job to its end: see `start` and `Job.wait`."""
        return self.start(program, *arguments, **options).wait(check)

    def start(
        self,
        program,
        *arguments,
        ranks=2,
        cliques=None,
        settings=None,
        env=None,
        preload=None,
        card=None,
        staging=None,
        hosts="127.0.0.1",
        outer=(),
        mpiexec=(),
        inner=(),
        timeout=120,
        prove=True,
    ):
        """Starts `OUTER mpiexec MPIEXEC -n RANKS INNER PROGRAM ARGUMENTS` in the background.

        program   a name such as "faults/death", or an absolute path
        cliques   deals the ranks into pretend nodes; without it every peer is remote
        settings  ferry's, without their prefix; None as a value unsets one, here and in `env`
        preload   a library for the ranks, such as "faults/preload_verbs"
        card      runs the ranks under the stand-in for this card, instead of the launcher's own `card`
        staging   the stand-in's variables, without their FERRY_CARD_
        prove     whether a checked wait demands that every rank named the transport
        """
        chosen = {"TRANSPORT": self.transport, "LOG": "info", "STATS": 1} | (settings or {})
        variables = {SETTING_PREFIX + name: value for name, value in chosen.items()}
        if self.transport == "mpich":
            variables = {"MPIR_CVAR_NEMESIS_NETMOD": "tcp"}
        variables |= {"MPIR_CVAR_NUM_CLIQUES": cliques} if cliques else {"MPIR_CVAR_NOLOCAL": 1}
        libraries = [preload] if preload else []
        if card := card or self.card:
            libraries.append("card")
            variables |= card_variables(card, staging)
        assert card or not staging, "staging needs a card"
        variables = {
            name: str(value) for name, value in (variables | (env or {})).items() if value is not None
        }

        words = [*outer, MPICH / "bin/mpiexec", "-hosts", hosts, *mpiexec]
        if libraries:
            words += ["-genv", "LD_PRELOAD", ":".join(str(built(f"{name}.so")) for name in libraries)]
        words += ["-n", ranks, *inner, built(program), *arguments]

        def prove_path(result):
            if self.transport == "mpich":
                assert not result.transports, f"ferry ran: {result}"
            elif prove:
                named = result.transports
                assert len(named) >= ranks and set(named) == {self.transport}, f"wrong path: {result}"

        stem = self.folder / f"job{len(self.jobs)}"
        self.jobs.append(Job([str(word) for word in words], variables, stem, timeout, prove_path))
        return self.jobs[-1]
