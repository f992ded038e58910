"""The command line, and the plan for one race that follows from it."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

from . import RaceError
from .cases import Case, Programme, programme_of
from .contenders import CONTROL, FERRY, FLOOR, PEERS, SETTING, THREADED, Contender, ferry, rivals

NAMES = [FERRY, CONTROL, *PEERS["tcp"], *(peer + THREADED for peer in PEERS["tcp"]), "ucx-ud", FLOOR]

DESCRIPTION = """\
Races ferry against itself (the control), other MPI libraries and the floor: over TCP on loopback, and
over verbs in the guest. Each contender's figure is its second best of many short, interleaved runs.
Keep the machine idle meanwhile. Results, as JSON, and plots go to target/bench."""

EPILOG = """\
contenders:
  ferry, control  the same library twice; a ratio inside their difference means nothing
  nemesis         MPICH's own TCP netmod, in the same build
  ucx, libfabric  MPICH 5 from conda-forge, through micromamba (or set FERRY_BENCH_MPICH5=PREFIX)
  openmpi         Debian's Open MPI, on ob1
  PEER-thread     the same with its own progress thread, in the cases about overlap
  floor           a busy-polled socket pair; over verbs, ib_write_lat and ib_write_bw
Over verbs, ucx is the only peer that runs. ucx-ud is the same on datagrams, to set beside
--variant 'QUEUE_PAIRS=0'.

sets of cases:
  targets         speed; over TCP also deep queues, allreduce and shared-memory
  speed           latency, message rate and bandwidth, contiguous and strided
  extras          both ways, fresh buffers, put with flush
  applications    allreduce on 2 ranks, halo exchanges, blocking sends, the delay of a burst's last message
  depths          queues of 1,000, 16,384 and 100,000 messages
  idle            MPI_Iprobe with 2 and with 200 connected peers (over verbs, 16)
  shared-memory   speed and deep queues within a node, against nemesis, ch4 and vader
  overlap         what 16 MiB costs ranks that compute, and how soon such a rank answers
  windows         one-sided operations, locks and fences
  node-windows    the same within a node, on created and allocated windows, against nemesis
  all             all of the above
  sweep           latency and bandwidth against size, drawn as SVG

single cases, as in stream:64k:
  pingpong, stream, exchange, fresh, strided, allreduce :BYTES
  put, get, fetch, puts, lock-put, put-fence, lock-busy, each also as put-allocated is :BYTES
  pair-allreduce, halo, blocking, last-send, last-isend :BYTES
  overlap-send, overlap-recv, overlap-both :BYTES
  answer, answer-tail :MESSAGES
  posted, unexpected, posted-any, unexpected-any :MESSAGES
  idle :PEERS
With shm- in front, as in shm-stream:64k, the ranks share a node.

example:
  ci/bench tcp --cases stream:64k,stream:256k --contenders ferry,control --variant TCP_EAGER_LIMIT=32k"""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f'needs a whole number above 0, not "{text}"')
    return int(text)


def settings(text: str) -> dict[str, str]:
    pairs = [re.fullmatch(rf"(?:{SETTING})?(\w+)=(.*)", word) for word in text.split()]
    if not pairs or None in pairs:
        raise argparse.ArgumentTypeError(f'needs NAME=VALUE, or several with spaces between, not "{text}"')
    result = {pair[1].upper(): pair[2] for pair in pairs if pair}
    if result.keys() & {"TRANSPORT", "LOG"}:
        raise argparse.ArgumentTypeError("the race sets TRANSPORT and LOG itself")
    return result


def contender_names(text: str) -> list[str]:
    for name in text.split(","):
        if name not in NAMES:
            raise argparse.ArgumentTypeError(f'"{name}" is not one of {", ".join(NAMES)}')
    return text.split(",")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ci/bench",
        usage="%(prog)s [tcp | verbs] [OPTION...]",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("transport", nargs="?", choices=["tcp", "verbs"], help="only this one (default: both)")
    add("--host", choices=["mpich", "openmpi"], default="mpich", help="openmpi races mtl_ferry against ob1")
    add("--contenders", type=contender_names, metavar="A,B", help="only these (default: all)")
    add("--cases", metavar="A,B", help="sets or single cases (default: targets)")
    add("--rounds", type=positive, metavar="N", help="default 11, over verbs 5; slow cases get at most 4")
    add(
        "--batch",
        type=positive,
        metavar="MS",
        help="how long each sample is timed (default 50, over verbs 200)",
    )
    add(
        "--limit",
        type=positive,
        metavar="S",
        help="give up on a sample after this long (default 4, over verbs 20)",
    )
    add(
        "--set",
        type=settings,
        default={},
        metavar="'NAME=VALUE ...'",
        help="settings for ferry and the control",
    )
    add(
        "--variant",
        type=settings,
        default=[],
        action="append",
        metavar="'NAME=VALUE ...'",
        help="add ferry with these settings as a contender (may be repeated)",
    )
    add("--verify", action="store_true", help="check every payload; the figures then mean little")
    add("--output", type=Path, metavar="DIR", help="where results and plots go")
    add(
        "--keep-profiles",
        action="store_true",
        help="with --instructions, save the profile behind each count, for callgrind_annotate",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--smoke", action="store_true", help="only check that each kind of case runs on ferry, verified")
    mode(
        "--instructions",
        action="store_true",
        help="only count the instructions of an 8-byte message; verbs then runs here, on a stand-in",
    )
    mode("--report", type=Path, metavar="FILE", help="only print and draw saved results")
    # ci/bench asks what to build; the host asks the guest for samples.
    add("--list-needs", action="store_true", help=argparse.SUPPRESS)
    add("--in-guest", action="store_true", help=argparse.SUPPRESS)

    options = parser.parse_intermixed_args(arguments)
    if options.keep_profiles and not options.instructions:
        parser.error("--keep-profiles needs --instructions")
    if options.host == "openmpi":
        if options.transport == "verbs" or options.instructions:
            parser.error("--host openmpi races only over TCP and within a node, and counts no instructions")
        options.transport = "tcp"
        options.cases = options.cases or ("smoke" if options.smoke else "speed,shared-memory")
        options.contenders = options.contenders or ([FERRY] if options.smoke else [FERRY, CONTROL, "openmpi"])
    if options.in_guest:
        options.transport = "verbs"
    options.transports = [options.transport] if options.transport else ["tcp", "verbs"]
    options.cases = (options.cases or ("smoke" if options.smoke else "targets")).split(",")
    if options.smoke:
        options.contenders = options.contenders or [FERRY]
    return options


@dataclass(frozen=True)
class Pace:
    rounds: int
    batch_milliseconds: int
    limit_seconds: int


def default_pace(options: argparse.Namespace, transport: str) -> Pace:
    if options.smoke:
        return Pace(1, 5, 60)
    if options.cases == ["sweep"]:
        return Pace(5, 10, 4) if transport == "tcp" else Pace(3, 50, 20)
    return Pace(11, 50, 4) if transport == "tcp" else Pace(5, 200, 20)


@dataclass(frozen=True)
class Plan:
    transport: str
    contenders: list[Contender]
    programme: Programme
    pace: Pace
    verify: bool

    def cases_of(self, contender: Contender) -> list[Case]:
        return [
            case
            for case, invited in self.programme.items()
            if contender.can_run(case)
            and (contender.is_ferry or invited is None or contender.name in invited)
        ]


def chosen_contenders(options: argparse.Namespace, transport: str) -> list[Contender]:
    def is_chosen(contender: Contender) -> bool:
        return options.contenders is None or contender.name in options.contenders

    twins = [ferry(name, options.host, transport, options.set) for name in (FERRY, CONTROL)]
    variants = [
        ferry(
            " ".join(f"{name}={value}" for name, value in variant.items()),
            options.host,
            transport,
            options.set | variant,
        )
        for variant in options.variant
    ]
    return [*filter(is_chosen, twins), *variants, *filter(is_chosen, rivals(transport))]


def plan_for(options: argparse.Namespace, transport: str) -> Plan:
    default = default_pace(options, transport)
    pace = Pace(
        options.rounds or default.rounds,
        options.batch or default.batch_milliseconds,
        options.limit or default.limit_seconds,
    )
    programme = programme_of(options.cases, transport)
    plan = Plan(
        transport, chosen_contenders(options, transport), programme, pace, options.verify or options.smoke
    )
    plan.contenders[:] = filter(plan.cases_of, plan.contenders)
    if not plan.contenders:
        raise RaceError(f"none of these contenders runs these cases over {transport}")
    return plan
