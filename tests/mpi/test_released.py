"""What was written for an earlier release runs unchanged."""

import json
import os
import subprocess

from harness import MPICH, ROOT, built

COUNTERS = """
    eager_messages eager_bytes rendezvous_messages rdma_bytes streamed_bytes packets packet_bytes
    merged_messages ring_writes posted_depth unexpected_depth credit_stalls buffer_stalls request_stalls
    cache_hits cache_misses tcp_connections verbs_connections pinned_bytes huge_page_bytes
"""
TOPICS = "transport,listener,locked memory,descriptors,huge pages,registration cache,loopback"


def test_a_program_and_a_job_script_for_0_1_0(transport, tmp_path):
    command = [ROOT / "tests/mpi/released/job", transport, built("released/hello")]
    env = {"PATH": f"{MPICH}/bin:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    log = (tmp_path / "job.log").read_text()
    assert done.returncode == 0 and "] warn:" not in log, (done, log)
    assert f"transport: {transport} (3 connections)" in done.stdout and done.stdout.endswith("\n3\n")

    counters = dict(pair.split("=") for pair in (tmp_path / "counters.txt").read_text().split())
    assert list(counters)[: len(COUNTERS.split())] == [f"ferry_{name}" for name in COUNTERS.split()]
    assert int(counters["ferry_eager_messages"]) > 0

    node = json.loads((tmp_path / "node.json").read_text())
    for part, fields in [
        (node, "version host rdma tcp settings findings status"),
        (node["rdma"], "chosen ports"),
        (node["tcp"], "interfaces offered ports error"),
        (node["tcp"]["interfaces"][0], "name address prefix_len"),
        (node["settings"][0], "name value is_valid default origin allowed aliases help"),
        (node["findings"][0], "topic level text remedy"),
    ]:
        assert set(fields.split()) <= part.keys()
    assert set(TOPICS.split(",")) <= {it["topic"] for it in node["findings"]}
