"""Reads the lists that say how each of MPICH's tests is run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .processes import Failure

DEFAULT_RANKS = 2
DEFAULT_TIME_LIMIT = 180
POOL_LIST = "testlist.dtp"
LARGE_MARK = "@largetest@"
# These select among MPI standards and extensions, which MPICH has all of, or concern upstream's own runner.
IRRELEVANT_KEYS = ("strict", "mpix", "mpiversion", "lock", "gpu")


@dataclass
class Entry:
    """One job: a line of a test list."""

    program: str  # as in threads/pt2pt/alltoall
    ranks: int = DEFAULT_RANKS
    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    mpiexec_arguments: list[str] = field(default_factory=list)
    time_limit: float = DEFAULT_TIME_LIMIT
    gigabytes: float = 0
    result_test: str = ""
    xfail: bool = False
    from_pool_list: bool = False
    repetition: int = 1

    @property
    def name(self) -> str:
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        repetition = [f"({self.repetition})"] if self.repetition > 1 else []
        return " ".join([self.program, str(self.ranks), *self.arguments, *settings, *repetition])

    @property
    def directory(self) -> str:
        return self.program.partition("/")[0]

    def is_named(self, name: str) -> bool:
        """A name means one entry, or all those of a program or directory."""
        return name in (self.name, self.program) or self.program.startswith(name + "/")


def parse_entry(directory: str, words: Sequence[str]) -> Entry:
    entry = Entry(f"{directory}/{words[0]}", int(words[1]) if words[1:] else DEFAULT_RANKS)
    # MPICH's own runner passes over words without "=" too, and some lists have them.
    for key, _, value in (word.partition("=") for word in words[2:] if "=" in word):
        match key:
            case "arg":
                entry.arguments.append(value)
            case "env":
                name, _, setting = value.partition("=")
                entry.environment[name] = setting
            case "mpiexecarg":
                entry.mpiexec_arguments.append(value)
            case "timeLimit":
                entry.time_limit = float(value)
            case "mem":
                entry.gigabytes = float(value)
            case "resultTest":
                entry.result_test = value
            case "xfail":
                entry.xfail = True
            case _ if key not in IRRELEVANT_KEYS:
                raise Failure(f"{entry.program}: its test list has the unknown key {key}")
    return entry


@dataclass(frozen=True)
class TestLists:
    source: Path
    build: Path
    algorithms: bool = False
    large: bool = False

    def entries(self) -> list[Entry]:
        # Upstream's top list has ft switched off.
        directories = dict.fromkeys([*(words[0] for words in self.lines("", "testlist")), "ft"])
        entries = [entry for directory in directories for entry in self.entries_in(directory)]
        seen = Counter[str]()
        for entry in entries:
            seen[entry.name] += 1
            entry.repetition = seen[entry.name]
        return entries

    def entries_in(self, directory: str) -> Iterator[Entry]:
        for name in ["testlist", POOL_LIST] + ["testlist.cvar"] * self.algorithms:
            for words in self.lines(directory, name):
                if (self.source / directory / words[0]).is_dir():
                    yield from self.entries_in(f"{directory}/{words[0]}")
                else:
                    entry = parse_entry(directory, words)
                    entry.from_pool_list = name == POOL_LIST
                    yield entry

    def lines(self, directory: str, name: str) -> list[list[str]]:
        """The words of each line. A list that configure made hides one in the source."""
        lines = read_lines(self.build / directory / name) or read_lines(self.source / directory / name)
        if self.large:
            template = read_lines(self.source / directory / f"{name}.in")
            lines += [line.removeprefix(LARGE_MARK) for line in template if line.startswith(LARGE_MARK)]
        return [words for line in lines if (words := line.partition("#")[0].split())]


def read_lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []
