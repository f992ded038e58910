"""Why a job is stuck, and why it was slow: ferry-info --job, STALL_REPORT and the summary."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from pytest import mark, param

from harness import MPICH, SETTING_PREFIX
from open_mpi import OpenMpiLauncher

INFO = MPICH / "bin/ferry-info"
NOBODY = 65534
on_both_hosts = mark.parametrize("host", ["mpich", param("openmpi", marks=mark.tcp)], indirect=True)


@pytest.fixture
def host(request, mpi):
    launcher = mpi if request.param == "mpich" else OpenMpiLauncher(mpi.transport, mpi.folder)
    yield launcher
    for job in launcher.jobs:
        job.kill()


def process(job, rank):
    return int(job.wait_for(rf"^rank {rank} is process (\d+)$")[1])


def ask(pid, *options, **how):
    return subprocess.run(
        [INFO, "--job", str(pid), *options], capture_output=True, text=True, timeout=30, **how
    )


def once_it_is(activity, job, rank):
    """The rank's answer, as JSON and as text."""
    pid, deadline = process(job, rank), time.monotonic() + 30
    while True:
        done = ask(pid, "--json")
        assert (done.returncode, done.stderr) == (0, ""), done
        seen = json.loads(done.stdout)
        if seen["activity"] == activity:
            assert (seen["rank"], seen["pid"]) == (rank, pid)
            return seen, ask(pid).stdout
        assert time.monotonic() < deadline, seen
        time.sleep(0.1)


def groups(queue):
    keys = ("communicator", "source", "lowest_tag", "highest_tag", "count", "bytes")
    return [tuple(group[key] for key in keys) for group in queue["groups"]]


@on_both_hosts
def test_a_ring_with_one_wrong_tag(host):
    started = time.monotonic()
    job = host.start("programs/stuck", "ring", ranks=4, settings={"LOG": None, "STATS": None})
    once_it_is("waiting", job, 3)
    seen, text = once_it_is("waiting", job, 2)
    assert "near miss: waits for tag 8 from rank 1, which has sent tag 7, on MPI_COMM_WORLD\n" in text
    assert re.match(
        r"rank 2 of 4 \(process \d+ on .*\) has waited for .*\n  waits for tag 8 from rank 1", text
    )
    assert groups(seen["posted"]) == [("MPI_COMM_WORLD", 1, 8, 8, 1, 8)]
    assert groups(seen["unmatched"]) == [("MPI_COMM_WORLD", 1, 7, 7, 1, 8)]
    [peer] = (it for it in seen["peers"] if it["world_rank"] == 1)
    path = ("queue_pairs", ["rxe0:1"]) if host.transport == "verbs" else ("tcp", [])
    assert (peer["path"], peer["ports"], peer["received"]) == (*path, {"messages": 1, "bytes": 8})

    time.sleep(0.5)
    later, _ = once_it_is("waiting", job, 2)
    assert seen["seconds"] + 0.4 < later["seconds"] < time.monotonic() - started
    assert once_it_is("waiting", job, 3)[0]["near_misses"] == []
    sender, text = once_it_is("computing", job, 1)
    assert "computes" in text and sender["posted"]["count"] == 0
    assert [it["sent"] for it in sender["peers"] if it["world_rank"] == 2] == [{"messages": 1, "bytes": 8}]
    assert job.so_far().stderr == ""


@mark.tcp
@mark.parametrize("settings", [{"BACKGROUND": "off", "YIELD": "off"}, {"SPIN": "0"}], ids=["spins", "sleeps"])
def test_a_rank_answers_however_it_waits(mpi, settings):
    job = mpi.start("programs/stuck", "ring", ranks=3, cliques=1, settings=settings)
    seen, _ = once_it_is("waiting", job, 2)
    assert len(seen["near_misses"]) == 1 and [it["path"] for it in seen["peers"]] == ["shared_memory"]
    once_it_is("computing", job, 1)


@mark.tcp
class TestReasons:
    @on_both_hosts
    def test_wrong_communicator_whose_name_stays_text(self, host):
        seen, text = once_it_is("waiting", host.start("programs/stuck", "wrong_communicator"), 0)
        assert groups(seen["posted"]) == [('"rows"\x1b[2J\n', 0, 5, 5, 1, 8)]
        miss = (
            r'tag 5 from rank 0 (world rank 1) on "rows"\u{1b}[2J\n, '
            "but that rank has sent tag 5 on MPI_COMM_WORLD"
        )
        assert miss in text and "\x1b" not in text

    @on_both_hosts
    def test_wrong_collective(self, host):
        seen, _ = once_it_is("waiting", host.start("programs/stuck", "wrong_collective"), 0)
        assert seen["near_misses"] == [
            "waits for a collective's barrier step from rank 1, "
            "which has sent a collective's broadcast step, on MPI_COMM_WORLD"
        ]

    @on_both_hosts
    def test_both_send(self, host):
        seen, text = once_it_is("waiting", host.start("programs/stuck", "both_send"), 1)
        assert "  waits to send tag 3 to rank 0 on MPI_COMM_WORLD\n" in text
        assert seen["sends"]["bytes"] == seen["unmatched"]["bytes"] == 1 << 20

    def test_a_small_synchronous_send_has_its_size(self, mpi):
        seen, _ = once_it_is("waiting", mpi.start("programs/stuck", "both_send_synchronously"), 1)
        assert seen["sends"]["bytes"] == 80

    def test_a_fence_names_its_window(self, mpi):
        _, text = once_it_is("waiting", mpi.start("programs/stuck", "lone_fence"), 0)
        assert re.search(r"waits for .* barrier step from world rank 1 on window \d+ \(2 ranks\)", text), text

    @on_both_hosts
    def test_a_long_queue_is_summarised(self, host):
        seen, text = once_it_is("waiting", host.start("programs/stuck", "probe_behind_a_flood"), 0)
        assert groups(seen["unmatched"]) == [("MPI_COMM_WORLD", 1, 100, 20099, 20000, 160000)]
        assert "probes for tag 9 from any source" in text and len(text.splitlines()) < 15
        assert "waits for tag 9 from any source, and rank 1 has sent tag 100" in text

    def test_a_kept_lock(self, mpi):
        job = mpi.start("programs/stuck", "kept_lock", ranks=3)
        assert "\n  waits for the lock of rank 0, in window grid\\n\n" in once_it_is("waiting", job, 2)[1]
        assert "holds the lock of rank 0" in once_it_is("computing", job, 1)[1]
        ties = once_it_is("computing", job, 0)[0]["windows"]
        assert [(it["world_rank"], it["relation"], it["is_exclusive"]) for it in ties] == [
            (1, "is_locked_by", True),
            (2, "lock_is_wanted_by", False),
        ]

    def test_a_busy_rank_answers_and_goes_on(self, mpi):
        job = mpi.start("programs/stuck", "busy", cliques=1)
        counts = [once_it_is("communicating", job, 0)[0]["peers"] for _ in range(4)]
        assert counts[-1][0]["received"]["messages"] > counts[1][0]["received"]["messages"]


@mark.tcp
class TestAsking:
    def refusal(self, pid, **how):
        done = ask(pid, **how)
        assert (done.returncode, done.stdout) == (1, ""), done
        return done.stderr

    def test_what_is_no_rank(self, mpi):
        assert "no process 4194305" in self.refusal(4194305)
        assert "is no rank on ferry" in self.refusal(os.getpid())
        job = mpi.start("programs/stuck", "both_send")
        ranks = {str(process(job, rank)) for rank in (0, 1)}
        assert set(self.refusal(job.process.pid).partition("below it are: ")[2].split()) == ranks
        assert ask("rank0").returncode == ask(1, "--check").returncode == 2

    def test_a_rank_can_do_without_threads(self, mpi):
        pid = process(
            mpi.start("programs/stuck", "both_send", settings={"INSPECTION": 0, "BACKGROUND": 0}), 0
        )
        assert "INSPECTION" in self.refusal(pid) and os.listdir(f"/proc/{pid}/task") == [str(pid)]

    def test_a_stopped_rank(self, mpi):
        job = mpi.start("programs/stuck", "both_send")
        pid = process(job, 0)
        os.kill(pid, signal.SIGSTOP)
        while ") T " not in Path(f"/proc/{pid}/stat").read_text() and time.monotonic() < job.deadline:
            time.sleep(0.01)
        assert "is stopped" in self.refusal(pid)
        os.kill(pid, signal.SIGCONT)
        once_it_is("waiting", job, 0)

    def test_only_the_same_user(self, mpi):
        assert os.geteuid() == 0, "this test changes its user: run it as root"
        pid = process(mpi.start("programs/stuck", "both_send"), 0)
        with INFO.open("rb") as program:
            as_nobody = {"user": NOBODY, "cwd": "/", "pass_fds": [program.fileno()]}
            assert "another user's" in self.refusal(
                pid, executable=f"/proc/self/fd/{program.fileno()}", **as_nobody
            )

        name = re.search(rf"@(ferry-job-{pid}-\w+)", Path("/proc/net/unix").read_text(errors="replace"))[1]

        def answer(user):
            with socket.socket(socket.AF_UNIX) as caller:
                caller.settimeout(10)
                os.seteuid(user)
                try:
                    caller.connect(f"\0{name}")
                finally:
                    os.seteuid(0)
                return caller.recv(1)

        assert (answer(NOBODY), answer(0)) == (b"", b"{")


@mark.tcp
@on_both_hosts
def test_a_stall_is_reported_once_for_each_wait(host):
    result = host.run("programs/stuck", "late_twice", settings={"STALL_REPORT": "1s"})
    lines = result.log("stall")
    assert [it.split()[1] for it in lines if "has waited for 1." in it] == ["0", "0"], result
    assert [it.split()[3] for it in lines if it.startswith("  waits for")] == ["0", "1"]


@mark.tcp
def test_a_rank_that_sends_between_its_polls_has_not_stalled(mpi):
    assert mpi.run("programs/stuck", "producer", settings={"STALL_REPORT": 1}).log("stall") == []


@mark.tcp
@mark.alone
def test_a_rank_that_computes_between_its_polls_has_not_stalled_and_one_that_sleeps_has(mpi):
    job = mpi.start("programs/stuck", "rare_polls", settings={"STALL_REPORT": 1})
    job.wait_for("stall: rank 1 of 2")
    while (seen := once_it_is("computing", job, 0)[0])["seconds"] < 0.5:
        assert time.monotonic() < job.deadline, seen
    assert "stall: rank 0" not in job.so_far().stderr


def summary(result):
    """Its lines by their titles. Only rank 0 prints it."""
    assert set(re.findall(r":(\d+)\] summary:", result.stderr)) == {"0"}, result
    heading, *lines = result.log("summary")
    sections = {"heading": [heading]}
    for title, _, text in (line.partition(": ") for line in lines):
        sections.setdefault(title, []).append(text)
    return sections


@on_both_hosts
@mark.alone
def test_the_summary_names_a_straggler_and_not_those_who_pass_its_delay_on(host):
    result = host.run("programs/stuck", "straggler", 2, ranks=4)
    said = summary(result)
    assert said["heading"][0].startswith("4 ranks ran for") and len(result.log("stats")) == 4
    assert said["paths"][0].startswith("verbs, " if host.transport == "verbs" else "TCP, ")
    assert (said["traffic"], said["fall-backs"]) == (["60 messages, 0 B"], ["none"])
    if host.transport == "tcp":
        [late] = said["waited for most"]
        assert re.fullmatch(r"rank 2 on \S+ kept others waiting for .*, and waited \d+ ms itself", late)


@mark.tcp
class TestSummary:
    def test_a_healthy_job(self, mpi):
        said = summary(mpi.run("programs/traffic", "exchange", cliques=1))
        assert said["paths"] == ["shared memory, 1 connection"]
        assert said["look at"] == ["no counter points to a setting"]

    @mark.parametrize("cliques", [1, 2])
    def test_one_sided_traffic(self, mpi, cliques):
        result = mpi.run("programs/stuck", "one_sided", cliques=cliques)
        assert summary(result)["traffic"][0].endswith("; 8 one-sided operations, 4.0 MiB")
        assert result.total("window_bytes") == 4 * ((1 << 20) + 4)

    def test_a_fall_back_and_a_setting(self, mpi):
        settings = {"TRANSPORT": None, "DEVICES": "absent_0", "UNEXPECTED_LIMIT": "256k"}
        said = summary(mpi.run("programs/stuck", "early_flood", settings=settings))
        assert re.fullmatch(r"using TCP instead of verbs: .* \(2 ranks\)", said["fall-backs"][0])
        assert said["look at"][0].startswith(f"{SETTING_PREFIX}UNEXPECTED_LIMIT: ")

    @mark.parametrize(("quiet_rank", "headings"), [(0, []), (1, ["2 of 3 ranks"])])
    def test_nobody_hangs_for_a_rank_with_stats_off(self, mpi, quiet_rank, headings):
        script = f'[ "$PMI_RANK" != {quiet_rank} ] || unset {SETTING_PREFIX}STATS; exec "$@"'
        result = mpi.run("programs/stuck", "straggler", -1, ranks=3, inner=["sh", "-c", script, "sh"])
        assert re.findall(r"summary: (.*) ran for", result.stderr) == headings
