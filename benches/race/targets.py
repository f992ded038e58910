"""What ferry aims for. Each target is a least ratio of ferry's speed to another speed in the same race."""

from dataclasses import dataclass

from .cases import NODE_QUEUES, NODE_SPEED, NODE_WINDOWS, Case
from .contenders import FERRY, FLOOR, PEERS
from .results import Results

# "The same cost" cannot be exact. A deep queue outgrows the processor's caches, so it has more room.
SAME, FLAT = 1 / 1.1, 1 / 1.5

MOST_INSTRUCTIONS = {
    "tcp": {"MPI_Isend": 350, "MPI_Irecv": 330, "MPI_Send+MPI_Recv": 1600},
    "verbs": {"MPI_Isend": 350, "MPI_Irecv": 330, "MPI_Send+MPI_Recv": 1300},
}


@dataclass(frozen=True)
class Target:
    case: Case
    # The fastest of these is the one to beat.
    rivals: list[str]
    least_ratio: float
    # The rivals' case: ferry's own, unless ferry is compared with itself at another scale.
    yardstick: Case


def target(case: str, rivals: list[str], least_ratio: float, yardstick: str = "") -> Target:
    return Target(Case.parse(case), rivals, least_ratio, Case.parse(yardstick or case))


def window_targets(transport: str, many_puts: float, lock: float) -> list[Target]:
    ratios = dict.fromkeys(["put:256", "get:8", "fetch:8", "put:1m", "get:1m", "put-fence:8"], 1.0)
    ratios |= {"puts:8": many_puts, "lock-put:8": lock, "lock-busy:8": 20}
    return [target(case, PEERS[transport], ratio) for case, ratio in ratios.items()]


TARGETS = {
    "tcp": [
        target("pingpong:8", PEERS["tcp"], 1),
        target("pingpong:8", [FLOOR], 1 / 1.1),
        target("pingpong:4k", PEERS["tcp"], 1),
        target("stream:8", PEERS["tcp"], 4),
        target("stream:64k", PEERS["tcp"], 1),
        target("stream:1m", PEERS["tcp"], 1),
        target("stream:1m", [FLOOR], 0.95),
        target("strided:1m", PEERS["tcp"], 1),
        target("posted:16384", PEERS["tcp"], 3),
        target("unexpected:16384", PEERS["tcp"], 3),
        target("posted:100000", [FERRY], FLAT, "posted:1000"),
        target("unexpected:100000", [FERRY], FLAT, "unexpected:1000"),
        target("allreduce:8", ["nemesis"], 10),
        target("pair-allreduce:8", PEERS["tcp"], 1.12),
        target("pair-allreduce:1m", PEERS["tcp"], 1),
        target("halo:2k", PEERS["tcp"], 1.31),
        target("halo:128k", PEERS["tcp"], 1),
        target("idle:200", [FERRY], SAME, "idle:2"),
        *(target(case, PEERS["tcp"], 1) for case in NODE_SPEED),
        *(target(case, PEERS["tcp"], 10) for case in NODE_QUEUES),
        target("shm-idle:200", [FERRY], SAME, "shm-idle:2"),
        *window_targets("tcp", many_puts=1.2, lock=1.5),
        *(target(case, ["nemesis"], 1) for case in NODE_WINDOWS),
    ],
    "verbs": [
        target("pingpong:8", PEERS["verbs"], 1),
        target("pingpong:4k", PEERS["verbs"], 1),
        target("stream:8", PEERS["verbs"], 3),
        target("stream:64k", PEERS["verbs"], 1),
        target("stream:1m", PEERS["verbs"], 1),
        target("stream:1m", [FLOOR], 0.95),
        target("strided:1m", PEERS["verbs"], 1.2),
        *window_targets("verbs", many_puts=3, lock=1.2),
    ],
}


OPEN_MPI_TARGETS = [
    target("pingpong:8", ["openmpi"], 1.2),
    target("stream:8", ["openmpi"], 5),
    target("stream:1m", ["openmpi"], 1),
    *(target(case, ["openmpi"], 0.9) for case in NODE_SPEED),
]


def targets_of(results: Results) -> list[Target]:
    return OPEN_MPI_TARGETS if results.host == "openmpi" else TARGETS[results.transport]


@dataclass(frozen=True)
class Verdict:
    text: str
    rival: str = ""
    ratio: float | None = None


def judge(goal: Target, results: Results) -> Verdict:
    raced = [rival for rival in goal.rivals if results.attempts(rival, goal.yardstick)]
    if not raced or not results.attempts(FERRY, goal.case):
        return Verdict("not measured")
    ours = results.time(FERRY, goal.case)
    if ours is None:
        return Verdict("MISSED: ferry did not finish")
    finishers = [(time, rival) for rival in raced if (time := results.time(rival, goal.yardstick))]
    if not finishers:
        return Verdict("no ratio: no rival finished (raise --limit)")

    theirs, rival = min(finishers)
    ratio = theirs / ours
    margin = ratio / goal.least_ratio
    text = "met" if margin >= 1 else "MISSED"
    if max(margin, 1 / margin) < max(results.noise(goal.case), results.noise(goal.yardstick)):
        text += ", by less than the control differs"
    if absent := [rival for rival in goal.rivals if rival not in raced]:
        text += f", without {' or '.join(absent)}"
    return Verdict(text, rival if goal.yardstick == goal.case else goal.yardstick.title, ratio)
