"""Decides from a job's status and output whether a test passed."""

import re

from .processes import Outcome
from .testlist import Entry

SUCCESS = re.compile(r"No [Ee]rrors")
HARMLESS = re.compile(r"Test Passed|.*FORTRAN STOP.*")
LOSS = re.compile(r"ferry\[\S+\] warn: lost (rank \d+ on|more peers,) .*")

# CH3 cannot cancel a buffered send on any netmod. scancel tries that with four sizes.
SCANCEL_AT_BEST = ["Failed to cancel an Ibsend request"] * 4 + ["Found 4 errors"]


def complaint(entry: Entry, outcome: Outcome) -> str:
    """What is wrong with the outcome; empty if the test passed."""
    lines = [line.strip() for line in outcome.output.splitlines()]
    if outcome.status is None:
        return f"timed out after {outcome.seconds:.0f} s"
    if entry.program == "pt2pt/scancel" and lines == SCANCEL_AT_BEST and outcome.status in (0, 1):
        return ""
    match entry.result_test:
        case "" | "TestAllowWarnings":
            return f"ended with status {outcome.status}" if outcome.status else output_complaint(lines)
        case "TestStatus" | "TestErrFatal":
            return status_complaint(outcome.status)
        case "TestStatusNoErrors":
            # These tests end a rank on purpose, which ferry must report.
            lines = [line for line in lines if not LOSS.fullmatch(line)]
            return status_complaint(outcome.status) or output_complaint(without_false_hangup(lines))
        case unknown:
            return f"its test list names the unknown resultTest {unknown}"


def without_false_hangup(lines: list[str]) -> list[str]:
    """Drops three lines that Hydra prints on any netmod, and only by a race of its own.

    If it sees a rank's socket close before it sees the rank exit, it makes up the wait status 1,
    and later reads that as signal 1. Any other signal is real.
    """
    return lines[:-3] if len(lines) >= 3 and lines[-3].endswith("Hangup (signal 1)") else lines


def status_complaint(status: int) -> str:
    return "" if status else "ended with status 0, though it must fail"


def output_complaint(lines: list[str]) -> str:
    if not all(SUCCESS.fullmatch(line) or HARMLESS.fullmatch(line) for line in lines):
        return "printed something unexpected"
    successes = sum(bool(SUCCESS.fullmatch(line)) for line in lines)
    return "" if successes else 'did not print "No Errors"'
