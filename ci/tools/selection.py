"""Which entries a run takes, by its options and the lists in ci/suite.d."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from .mpich import PLACEMENTS
from .processes import Failure
from .shell import CI
from .testlist import Entry

LISTS = CI / "suite.d"
SCOPES = ("all", "guest", "host", *PLACEMENTS)
OTHER_LANGUAGES = ("cxx", "f77", "f90", "f08")
# The largest element count of each size class but the last.
SIZE_CLASSES = (1024, 1 << 20)


@dataclass(frozen=True)
class NameList:
    """A file whose lines read `SCOPE | NAME | REASON`."""

    names: list[str]

    @staticmethod
    def read(path: Path, scopes: Collection[str], entries: Sequence[Entry]) -> "NameList":
        directories = {entry.directory for entry in entries}
        names = []
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if not line.strip() or line.startswith("#"):
                continue
            fields = [field.strip() for field in line.split("|")]
            if len(fields) != 3 or not all(fields) or fields[0] not in SCOPES:
                raise Failure(f"{path}:{number}: expected {'/'.join(SCOPES)} | NAME | REASON")
            scope, name, _reason = fields
            # A directory is absent when this MPICH lacks its language.
            if name.partition("/")[0] in directories and not any(entry.is_named(name) for entry in entries):
                raise Failure(f"{path}:{number}: no test is named {name}")
            if scope in scopes:
                names.append(name)
        return NameList(names)

    def __contains__(self, entry: Entry) -> bool:
        return any(entry.is_named(name) for name in self.names)


def named(entries: Sequence[Entry], names: Sequence[str]) -> list[Entry]:
    def matches(entry: Entry, name: str) -> bool:
        if name == "c":
            return not any(part in OTHER_LANGUAGES for part in entry.program.split("/"))
        return entry.is_named(name.rstrip("/"))

    for name in names:
        if not any(matches(entry, name) for entry in entries):
            directories = " ".join(dict.fromkeys(entry.directory for entry in entries))
            raise Failure(f"no directory or test is named {name}. The directories are: {directories}")
    return [entry for entry in entries if not names or any(matches(entry, name) for name in names)]


def sliced(entries: Sequence[Entry], chosen: NameList) -> list[Entry]:
    """The first entry of each name, so that a program's name stands for one job."""
    firsts = [next((entry for entry in entries if entry.is_named(name)), None) for name in chosen.names]
    uncovered = {entry.directory for entry in entries} - {entry.directory for entry in firsts if entry}
    if uncovered:
        raise Failure(f"the slice has no test from: {' '.join(sorted(uncovered))}")
    return [entry for entry in entries if entry in firsts]


def pool_argument(entry: Entry, name: str) -> int:
    found = re.search(rf" -(?:{name})=(\d+)", entry.name)
    return int(found[1]) if found else 0


def sampled(entries: Sequence[Entry]) -> list[Entry]:
    """Keeps of the datatype-pool lists one entry for each program and size class: the shortest."""

    def count(entry: Entry) -> int:
        return pool_argument(entry, "count|sendcnt")

    classes = defaultdict[tuple[str, int], list[Entry]](list)
    for entry in entries:
        if entry.from_pool_list:
            classes[entry.program, sum(count(entry) > limit for limit in SIZE_CLASSES)].append(entry)
    kept = {
        min(members, key=lambda entry: (pool_argument(entry, "testsize"), count(entry))).name
        for members in classes.values()
    }
    return [entry for entry in entries if not entry.from_pool_list or entry.name in kept]
