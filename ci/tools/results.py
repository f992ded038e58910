"""The verdicts of a run: kept in a file as they come, and summed up at the end."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .processes import Failure
from .testlist import Entry

PASSED, FAILED, XFAIL, LEFT_OUT, NOT_RUN = "passed", "failed", "upstream xfail", "left out", "not run"
VERDICTS = (PASSED, FAILED, XFAIL, LEFT_OUT, NOT_RUN)


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str
    seconds: float = 0
    complaint: str = ""
    output: str = ""

    def to_line(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_line(line: str) -> "Result":
        return Result(**json.loads(line))


def read_file(path: Path) -> tuple[object, dict[str, Result]]:
    """The conditions of the run, from the first line, and the last result of each entry."""
    try:
        conditions, *lines = path.read_text().splitlines()
        return json.loads(conditions), {result.name: result for result in map(Result.from_line, lines)}
    except (ValueError, TypeError) as error:
        raise Failure(f"{path} is not a results file of ci/suite ({error})") from error


class Results:
    def __init__(self, path: Path | None, conditions: Mapping[str, object]) -> None:
        self.path = path
        self.by_name: dict[str, Result] = {}
        if path and path.exists():
            earlier, self.by_name = read_file(path)
            if earlier != conditions:
                raise Failure(f"{path} is from a run with other conditions: {json.dumps(earlier)}")
        elif path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(conditions) + "\n")

    def add(self, result: Result) -> None:
        self.by_name[result.name] = result
        if self.path:
            with self.path.open("a") as file:
                print(result.to_line(), file=file)

    def of(self, entry: Entry) -> Result:
        return self.by_name.get(entry.name, Result(entry.name, NOT_RUN))


def totals(results: Sequence[Result]) -> str:
    verdicts = [result.verdict for result in results]
    shown = [verdict for verdict in VERDICTS if verdict in (PASSED, FAILED, *verdicts)]
    return ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in shown)


def print_report(by_directory: Mapping[str, Sequence[Result]]) -> None:
    everything = [result for results in by_directory.values() for result in results]
    for result in everything:
        if result.verdict == FAILED:
            print(f"\nFAILED {result.name}: {result.complaint}")
            print("".join(f"    {line}\n" for line in result.output.splitlines()), end="")
    print()
    for directory, results in by_directory.items():
        print(f"{directory:<9}{sum(result.seconds for result in results):6.0f} s  {totals(results)}")
    print(totals(everything), flush=True)
