"""ci/bench --instructions: what a count includes, and that it repeats."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from race import RaceError
from race.callgrind import Block
from race.instructions import cheapest

ROOT = Path(__file__).resolve().parents[2]

PROFILE = """\
desc: Trigger: Client Request: window 64
summary: 1000

fn=main
cfn=count
calls=0 9
3 1000

fn=post
0 700
cob=null_verbs.so
cfn=null_post_send
calls=4 0
0 200
cfn=memcpy
calls=1 0
0 100
"""


def profile(folder, text):
    path = folder / "rank-0.1"
    path.write_text(text)
    return Block.read(path)


def test_calls_to_the_stand_in_are_left_out(tmp_path):
    block = profile(tmp_path, PROFILE)
    assert (block.pattern, block.messages, block.instructions) == ("window", 64, 800)


def test_the_profile_at_exit_is_no_block(tmp_path):
    assert profile(tmp_path, PROFILE.replace("Client Request: window 64", "Program termination")) is None


def test_the_cheapest_block_counts_and_one_that_stands_alone_is_reported(capsys):
    def blocks(*counts):
        return [Block(Path(), "window", 64, count) for count in counts]

    assert cheapest(blocks(9, 7, 7), "MPI_Isend").instructions == 7
    assert not capsys.readouterr().err
    assert cheapest(blocks(9, 9, 7), "MPI_Isend").instructions == 7
    assert "may vary" in capsys.readouterr().err
    for nothing in (blocks(), blocks(0, 0)):
        with pytest.raises(RaceError, match="no call to MPI_Isend"):
            cheapest(nothing, "MPI_Isend")


def calls_to(function, text):
    return sum(map(int, re.findall(rf"^cfn={function}\ncalls=(\d+)", text, re.MULTILINE)))


def test_a_message_costs_the_same_twice_and_no_idle_poll_is_counted(tmp_path):
    options = ["--instructions", "--contenders=ferry,control", "--keep-profiles", f"--output={tmp_path}"]
    subprocess.run([ROOT / "ci/bench", *options], check=True, timeout=900)
    counts = json.loads((tmp_path / "instructions.json").read_text())
    for name in ("MPI_Send+MPI_Recv", "MPI_Send+MPI_Recv over verbs"):
        assert counts["ferry"][name] == pytest.approx(counts["control"][name], rel=0.01)

    text = (tmp_path / "ferry-verbs-MPI_Send+MPI_Recv.callgrind").read_text()
    messages = calls_to("P?MPI_Recv", text)
    assert calls_to("null_post_send", text) >= messages > 0
    # A send may look for completions too.
    assert calls_to("null_poll_cq", text) <= 2 * messages
