"""What can be measured, and the named sets of measurements."""

import re
from dataclasses import dataclass

from . import RaceError

KIB, MIB = 1 << 10, 1 << 20
DEPTHS = (1_000, 16_384, 100_000)
SHARED_MEMORY, PAIR = "shm-", "pair-"
NODE_SPEED = [
    f"shm-{it}" for it in ["pingpong:8", "pingpong:4k", "stream:8", "stream:64k", "stream:1m", "strided:1m"]
]
NODE_QUEUES = [f"shm-{kind}:16384" for kind in ("posted", "unexpected", "posted-any", "unexpected-any")]
WINDOWS = "put:256 get:8 fetch:8 puts:8 put:1m get:1m lock-put:8 put-fence:8 lock-busy:8"
NODE_WINDOWS = [f"shm-{it}".replace(":", colon) for colon in (":", "-allocated:") for it in WINDOWS.split()]

ONE_SIDED = {
    "put": "{size} put and flush",
    "get": "{size} get and flush",
    "fetch": "{size} fetch-and-op and flush",
    "puts": "many puts of {size}, then a flush",
    "lock-put": "lock, {size} put, unlock",
    "put-fence": "{size} put and fence",
    "lock-busy": "lock, {size} accumulate, unlock, on a rank that computes",
}
ONE_SIDED |= {f"{kind}-allocated": f"{title}, allocated" for kind, title in ONE_SIDED.items()}

TITLES = {
    **ONE_SIDED,
    "pingpong": "{size} latency",
    "stream": "{size} {flow}",
    "exchange": "{size} {flow}, both ways",
    "fresh": "{size} {flow}, fresh buffers",
    "strided": "{size} {flow}, strided",
    "posted": "{number:,} posted receives",
    "unexpected": "{number:,} unexpected messages",
    "posted-any": "{number:,} posted wildcards",
    "unexpected-any": "{number:,} unexpected messages, by wildcard",
    "allreduce": "{size} allreduce, 8 ranks on 2 cores",
    "pair-allreduce": "{size} allreduce, 2 ranks",
    "halo": "{size} halo exchange, six each way",
    "blocking": "{size} {flow}, blocking sends",
    "last-send": "{size} delay of a burst's last MPI_Send",
    "last-isend": "{size} delay of a burst's last MPI_Isend",
    "overlap-send": "time that {size} adds to its sender's work",
    "overlap-recv": "time that {size} adds to its receiver's work",
    "overlap-both": "time that {size} adds when both ends work",
    "answer": "answer of a rank that computes, median of {number}",
    "answer-tail": "answer of a rank that computes, 99th percentile of {number}",
    "idle": "idle poll, {number} peers",
}
TITLES |= {SHARED_MEMORY + kind: f"{title}, shared memory" for kind, title in TITLES.items()}


def size_text(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


@dataclass(frozen=True)
class Case:
    kind: str
    number: int

    @staticmethod
    def parse(text: str) -> "Case":
        match = re.fullmatch(r"([a-z-]+):([1-9][0-9]*)([km]?)(?:ib)?", text.lower())
        if not match or match[1] not in TITLES:
            raise RaceError(f'"{text}" is neither a set nor KIND:NUMBER (see --help)')
        return Case(match[1], int(match[2]) * {"": 1, "k": KIB, "m": MIB}[match[3]])

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"

    @property
    def argument(self) -> str:
        """The program's name for it. The program does not know where its ranks are, or how many."""
        return str(self).removeprefix(SHARED_MEMORY).removeprefix(PAIR)

    @property
    def pattern(self) -> str:
        """Its kind, wherever its ranks are."""
        return self.kind.removeprefix(SHARED_MEMORY)

    @property
    def in_shared_memory(self) -> bool:
        return self.kind.startswith(SHARED_MEMORY)

    @property
    def ranks(self) -> int:
        return {"allreduce": 8, "idle": self.number + 1}.get(self.pattern, 2)

    @property
    def is_slow(self) -> bool:
        """Whether one sample can take a contender seconds."""
        return self.pattern.startswith(("posted", "unexpected", "allreduce", "idle", "answer", "lock-busy"))

    @property
    def is_about_overlap(self) -> bool:
        return self.pattern.startswith(("overlap", "answer"))

    @property
    def title(self) -> str:
        flow = "bandwidth" if self.unit == "MB/s" else "rate"
        return TITLES[self.kind].format(size=size_text(self.number), number=self.number, flow=flow)

    @property
    def unit(self) -> str:
        if "{flow}" in TITLES[self.kind]:
            return "MB/s" if self.number >= KIB else "1000/s"
        return "ns" if self.pattern == "idle" else "µs"

    def figure(self, seconds: float) -> float:
        """The time of one operation, in this case's unit."""
        return {
            "µs": seconds * 1e6,
            "ns": seconds * 1e9,
            "1000/s": 1e-3 / seconds,
            "MB/s": self.number / seconds / 1e6,
        }[self.unit]


# Each case, with the rivals that ferry meets in it. None stands for all that can run the case.
Programme = dict[Case, frozenset[str] | None]


def against(rivals: list[str] | None, cases: str) -> Programme:
    return {Case.parse(text): None if rivals is None else frozenset(rivals) for text in cases.split()}


def merged(*programmes: Programme) -> Programme:
    result: Programme = {}
    for programme in programmes:
        for case, rivals in programme.items():
            earlier = result.get(case, frozenset())
            result[case] = None if rivals is None or earlier is None else rivals | earlier
    return result


def queues(*depths: int) -> str:
    return " ".join(f"{kind}:{depth}" for kind in ("posted", "unexpected") for depth in depths)


def on_the_wire(transport: str, cases: str) -> Programme:
    if transport == "tcp":
        return against(None, cases)
    # perftest starts afresh for every case, so the guest has time only for one latency and one bandwidth.
    return merged(against(["ucx"], cases), against(None, "pingpong:8 stream:1m"))


def sweep(transport: str) -> Programme:
    sizes = [8, *(4**power for power in range(3, 12 if transport == "tcp" else 11))]
    cases = [f"{kind}:{size}" for kind in ("pingpong", "stream") for size in sizes]
    return on_the_wire(transport, " ".join(cases))


def named_sets(transport: str) -> dict[str, Programme]:
    speed = on_the_wire(transport, "pingpong:8 pingpong:4k stream:8 stream:64k stream:1m strided:1m")
    extras = against(None, "exchange:8 exchange:1m fresh:64k fresh:1m put:8")
    applications = against(
        None, "pair-allreduce:8 pair-allreduce:1m halo:2k halo:128k blocking:8 last-send:8 last-isend:8"
    )
    shared_memory = against(None, " ".join([*NODE_SPEED, *NODE_QUEUES]))
    idle = against([], "idle:2 idle:200 shm-idle:2 shm-idle:200" if transport == "tcp" else "idle:2 idle:16")
    overlaps = ["overlap-send:16m", "overlap-recv:16m", "overlap-both:16m"]
    if transport == "tcp":
        overlaps += ["answer:100", "answer-tail:100"]
        overlaps += [SHARED_MEMORY + case for case in overlaps]
    overlap = against(None, " ".join(overlaps))
    windows = against(None, WINDOWS)
    node_windows = against(["nemesis"], " ".join(NODE_WINDOWS) if transport == "tcp" else "")
    targets = speed
    if transport == "tcp":
        targets = merged(
            speed,
            against([], queues(*DEPTHS)),
            against(None, queues(16_384)),
            against(["nemesis"], "allreduce:8"),
            shared_memory,
        )
    return {
        "targets": targets,
        "speed": speed,
        "extras": extras,
        "applications": applications,
        "depths": against(None, queues(*DEPTHS)),
        "idle": idle,
        "shared-memory": shared_memory,
        "overlap": overlap,
        "windows": windows,
        "node-windows": node_windows,
        "all": merged(targets, extras, applications, idle, overlap, windows, node_windows),
        "sweep": sweep(transport),
        "smoke": against(
            [],
            "pingpong:8 pingpong:4k stream:8 stream:288k exchange:8 exchange:64k fresh:64k strided:288k "
            f"{queues(1_000)} {' '.join(f'{kind}:8' for kind in ONE_SIDED)} allreduce:8 idle:2 "
            "shm-pingpong:8 shm-stream:288k shm-posted-any:1000 shm-unexpected-any:1000 "
            "pair-allreduce:8 pair-allreduce:64k halo:2k halo:32k blocking:8 last-send:8 last-isend:8 "
            "overlap-send:1m overlap-recv:1m overlap-both:1m answer:2 answer-tail:2",
        ),
    }


def programme_of(names: list[str], transport: str) -> Programme:
    if "" in names:
        raise RaceError("--cases has an empty name")
    sets = named_sets(transport)
    return merged(*(sets[name] if name in sets else against(None, name) for name in names))
