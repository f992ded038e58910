"""Takes the samples: every contender in turn, round after round, each run with proof of its path."""

import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from . import perftest, process
from .cases import Case
from .contenders import Contender
from .options import Plan
from .results import Sample

SLOW_ROUNDS = 4
# A contender that ran out of time this often is not asked for that case again.
PATIENCE = 2
START_AND_FINISH_SECONDS = {"tcp": 30, "verbs": 90}

# A counter of the wire, and the most bytes that one count can stand for.
WIRES = {
    "tcp": (Path("/sys/class/net/lo/statistics/tx_bytes"), 1),
    "verbs": (Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"), 4096),
}


@cache
def say_once(text: str) -> None:
    print(text, file=sys.stderr)


def wire_bytes(transport: str) -> int:
    counter, bytes_per_count = WIRES[transport]
    return int(counter.read_text()) * bytes_per_count


def check_ferry_log(outcome: process.Outcome, transport: str) -> None:
    if f"transport={transport}" not in outcome.output:
        raise outcome.error(f"ferry did not report that it uses {transport}")
    for warning in re.findall(r"^ferry\[.*?\] (warn: .*)", outcome.output, re.MULTILINE):
        say_once(f"ferry {warning}")


def launch(plan: Plan, contender: Contender, cases: list[Case]) -> list[float | None]:
    """The seconds for one operation of each case, up to the first that did not finish, which gets None."""
    pace, placement = plan.pace, cases[0]
    arguments = [f"--seconds={pace.batch_milliseconds / 1000}", f"--limit={pace.limit_seconds}"]
    arguments += ["--verify"] * plan.verify + [case.argument for case in cases]
    seconds = START_AND_FINISH_SECONDS[plan.transport] + placement.ranks / 2 + pace.limit_seconds * len(cases)

    before = wire_bytes(plan.transport)
    outcome = process.run(
        contender.command(placement.ranks, arguments), seconds, contender.environment(placement)
    )
    carried = wire_bytes(plan.transport) - before

    results = re.findall(r"^result \S+ (\S+) (\d+) (\d+)$", outcome.output, re.MULTILINE)
    times: list[float | None] = [float(elapsed) / int(operations) for elapsed, operations, _ in results]
    if re.search(r"^unfinished ", outcome.output, re.MULTILINE):
        times.append(None)
    elif outcome.status is None:
        raise outcome.error(f"{contender.name} hung while starting or finishing")
    elif outcome.status != 0 or len(times) != len(cases):
        raise outcome.error(f"{contender.name} failed")

    payload = sum(int(size) for _, _, size in results)
    if not placement.in_shared_memory and carried < payload:
        raise outcome.error(
            f"{contender.name} bypassed {plan.transport}: it saw {carried} of {payload} bytes"
        )
    if contender.is_ferry:
        check_ferry_log(outcome, plan.transport)
        has_shared = bool(re.search(r"ferry_shm_messages=[1-9]", outcome.output))
        if outcome.status == 0 and has_shared != placement.in_shared_memory:
            raise outcome.error("ferry's use of shared memory does not fit the case")
    return times


def run_cases(plan: Plan, contender: Contender, cases: list[Case]) -> Iterator[tuple[Case, float | None]]:
    if contender.library == "perftest":
        yield from ((case, perftest.measure(case, plan.pace.limit_seconds)) for case in cases)
        return
    # Cases with the same placement share a launch. One that is cut short leaves the rest for another.
    jobs: dict[tuple[int, bool], list[Case]] = {}
    for case in cases:
        jobs.setdefault((case.ranks, case.in_shared_memory), []).append(case)
    for waiting in jobs.values():
        while waiting:
            for seconds in launch(plan, contender, waiting):
                yield waiting.pop(0), seconds


def take_samples(plan: Plan) -> Iterator[Sample]:
    rounds = plan.pace.rounds
    slow_rounds = {rounds * part // SLOW_ROUNDS for part in range(SLOW_ROUNDS)}
    time_outs: Counter[tuple[str, Case]] = Counter()
    for number in range(rounds):
        start = time.monotonic()
        # A new order each time, so that nobody always runs in the wake of the same neighbour.
        for contender in random.Random(number).sample(plan.contenders, len(plan.contenders)):
            cases = [
                case
                for case in plan.cases_of(contender)
                if (number in slow_rounds or not case.is_slow) and time_outs[contender.name, case] < PATIENCE
            ]
            for case, seconds in run_cases(plan, contender, cases):
                time_outs[contender.name, case] += seconds is None
                yield Sample(contender.name, str(case), number, seconds)
        took = time.monotonic() - start
        print(f"==> {plan.transport}: round {number + 1} of {rounds} took {took:.0f} s", file=sys.stderr)
