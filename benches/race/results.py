"""The raw results of one race, as they are saved, and the figures that stand for them."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from . import RaceError
from .cases import Case
from .contenders import CONTROL, FERRY


@dataclass(frozen=True)
class Sample:
    contender: str
    case: str
    round: int
    # For one operation. None if the case did not finish within the limit.
    seconds: float | None


@dataclass(frozen=True)
class Results:
    transport: str
    command: str
    machine: str
    limit_seconds: int
    contenders: list[str]
    samples: list[Sample]
    host: str = "mpich"

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def record(self, samples: Iterable[Sample], path: Path) -> None:
        """Takes the samples, and saves those that it got even if the race is cut short."""
        try:
            for sample in samples:
                self.samples.append(sample)
        finally:
            if self.samples:
                self.save(path)
                print(f"Saved {path}")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            fields = json.loads(path.read_text())
            return Results(**fields | {"samples": [Sample(**sample) for sample in fields["samples"]]})
        except (ValueError, TypeError, KeyError) as error:
            raise RaceError(f"{path} does not hold the results of a race ({error!r})") from error

    def cases(self) -> list[Case]:
        return [Case.parse(name) for name in dict.fromkeys(sample.case for sample in self.samples)]

    def attempts(self, contender: str, case: Case) -> list[float | None]:
        return [it.seconds for it in self.samples if (it.contender, it.case) == (contender, str(case))]

    def times(self, contender: str, case: Case) -> list[float]:
        return sorted(seconds for seconds in self.attempts(contender, case) if seconds is not None)

    def time(self, contender: str, case: Case) -> float | None:
        """The second best. A shared machine mostly adds time, but the very best may be a stroke of luck."""
        times = self.times(contender, case)
        return times[:2][-1] if times else None

    def spread(self, contender: str, case: Case) -> float:
        """How far the median lies above the best, as a fraction."""
        times = self.times(contender, case)
        return statistics.median(times) / times[0] - 1

    def noise(self, case: Case) -> float:
        """The factor, 1 or more, by which ferry differs from itself."""
        ours, control = self.time(FERRY, case), self.time(CONTROL, case)
        return max(ours / control, control / ours) if ours and control else 1.0
