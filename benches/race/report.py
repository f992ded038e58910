"""Prints results as Markdown tables, which read well in a terminal too."""

from .cases import TITLES, Case
from .contenders import FERRY
from .results import Results
from .targets import judge, targets_of

WIRES = {"tcp": "TCP on loopback", "verbs": "Verbs on Soft-RoCE, in the guest (only ratios mean anything)"}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print()


def three_digits(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}"


def figure_cell(results: Results, contender: str, case: Case) -> str:
    time = results.time(contender, case)
    attempts = results.attempts(contender, case)
    if time is None:
        return f"over {results.limit_seconds} s" if attempts else ""
    lapses = f" ({attempts.count(None)} unfinished)" if None in attempts else ""
    return f"{three_digits(case.figure(time))} ~{results.spread(contender, case):.0%}{lapses}"


def ratio_cell(results: Results, rival: str, case: Case) -> str:
    ours, theirs = results.time(FERRY, case), results.time(rival, case)
    return f"{theirs / ours:.2f}" if ours and theirs else ""


def ordered_cases(results: Results) -> list[Case]:
    return sorted(results.cases(), key=lambda case: (list(TITLES).index(case.kind), case.number))


def print_figures(results: Results) -> None:
    print(f"\n{WIRES[results.transport]}\n{results.machine}\n$ {results.command}\n")
    rounds = 1 + max(sample.round for sample in results.samples)
    print(
        f"Rounds: {rounds}. Figures are the second best; ~ is how much longer the median took than the best."
    )
    rows = [
        [f"{case.title}, {case.unit}", *(figure_cell(results, name, case) for name in results.contenders)]
        for case in ordered_cases(results)
    ]
    print_table(["Case", *results.contenders], rows)


def print_ratios(results: Results) -> None:
    rivals = [name for name in results.contenders if name != FERRY]
    rows = [
        [case.title, *(ratio_cell(results, name, case) for name in rivals)] for case in ordered_cases(results)
    ]
    if rows := [row for row in rows if any(row[1:])]:
        print("ferry's speed over each one's: above 1, ferry is faster.")
        print_table(["Case", *rivals], rows)


def print_targets(results: Results) -> None:
    verdicts = [(goal, judge(goal, results)) for goal in targets_of(results)]
    rows = [
        [goal.case.title, it.rival, f"{goal.least_ratio:.2f}", f"{it.ratio:.2f}" if it.ratio else "", it.text]
        for goal, it in verdicts
        if results.attempts(FERRY, goal.case)
    ]
    if rows:
        print_table(["Target", "Against", "Needs", "Has", "Verdict"], rows)
    if absent := len(verdicts) - len(rows):
        print(f"{absent} of the {len(verdicts)} targets were not in this race; --cases all has every one.")
