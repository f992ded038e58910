"""The floor for verbs: perftest's RDMA writes, between two processes in the guest."""

import re
import time
from pathlib import Path

from . import process
from .cases import Case
from .contenders import on_core, two_cores

PORT = 18515
MEBIBYTE = 1 << 20


def is_listening() -> bool:
    sockets = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
    return re.search(rf":{PORT:04X} 0+:0000 0A", sockets) is not None


def command(case: Case) -> list[str]:
    # perftest times only whole seconds, so these are counts: about half a second under emulation.
    common = ["--gid-index=1", "--CPU-freq", f"--port={PORT}", f"--size={case.number}"]
    if case.kind == "pingpong":
        iterations = max(5, min(5000, 8 * MEBIBYTE // case.number))
        return ["ib_write_lat", *common, f"--iters={iterations}", "--output=latency"]
    window = 64 if case.number <= 8192 else 8
    iterations = max(2 * window, min(10000, 16 * MEBIBYTE // case.number))
    return ["ib_write_bw", *common, f"--iters={iterations}", f"--tx-depth={window}", "--output=bandwidth"]


def measure(case: Case, limit_seconds: int) -> float | None:
    """The seconds for one message, or None if the limit came first."""
    server_core, client_core = two_cores()
    with process.started([*on_core(server_core), *command(case)]) as server:
        deadline = time.monotonic() + limit_seconds
        while not is_listening() and server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        client = process.run([*on_core(client_core), *command(case), "127.0.0.1"], limit_seconds)
    if client.status is None:
        return None
    figure = re.search(r"^\s*([0-9]+\.[0-9]+)\s*$", client.output, re.MULTILINE)
    if client.status != 0 or not figure:
        raise client.error("perftest failed")
    # Latency is the mean in µs, as the MPI program's is. perftest's "MB" is 2^20 bytes.
    return float(figure[1]) / 1e6 if case.kind == "pingpong" else case.number / (float(figure[1]) * MEBIBYTE)
