"""Runs a program under callgrind, and reads the profiles that it asks for."""

import re
from dataclasses import dataclass
from pathlib import Path


def wrapper(calls: list[str], folder: Path) -> tuple[str, ...]:
    """Counts only inside these calls. Each rank's profiles are named rank-RANK.NUMBER."""
    return (
        "valgrind",
        "--tool=callgrind",
        "--quiet",
        "--instr-atstart=no",
        "--compress-strings=no",
        "--compress-pos=no",
        f"--callgrind-out-file={folder}/rank-%q{{PMI_RANK}}",
        *(f"--toggle-collect=*{call}" for call in calls),
    )


@dataclass(frozen=True)
class Block:
    """One of the equal stretches of a pattern of benches/program/counted.c, on one rank."""

    path: Path
    pattern: str
    messages: int
    # Without those of the stand-in for libibverbs, and of whatever it calls.
    instructions: int

    @staticmethod
    def read(path: Path) -> "Block | None":
        """None for a profile that the program did not ask for."""
        text = path.read_text()
        label = re.search(r"^desc: Trigger: Client Request: (\w+) (\d+)$", text, re.MULTILINE)
        total = re.search(r"^summary: (\d+)", text, re.MULTILINE)
        if not label or not total:
            return None
        stand_in = re.findall(r"^cfn=null_.*\ncalls=.*\n\S+ (\d+)", text, re.MULTILINE)
        return Block(path, label[1], int(label[2]), int(total[1]) - sum(map(int, stand_in)))

    def save(self, path: Path) -> None:
        """Leaves out the calls that were under way all through, which callgrind_annotate counts twice."""
        call_under_way = r"^(?:cob=.*\n)?(?:cf[il]=.*\n)?cfn=.*\ncalls=0 .*\n.*\n"
        path.write_text(re.sub(call_under_way, "", self.path.read_text(), flags=re.MULTILINE))


def blocks(folder: Path, rank: int, pattern: str) -> list[Block]:
    profiles = map(Block.read, sorted(folder.glob(f"rank-{rank}.*")))
    return [block for block in profiles if block and block.pattern == pattern]
