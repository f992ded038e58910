"""What a site's scanner does to a listener. The test visits its own job, on loopback."""

import contextlib
import random
import re
import select
import socket
import time

import pytest

from .common import LEDGER

MOST_WAITING = 64
SECONDS_TO_PRESENT_THE_SECRET = 10


class Visits(contextlib.ExitStack):
    """A job whose ranks connect to each other only once the visits are over."""

    def __init__(self, mpi):
        super().__init__()
        self.folder = mpi.folder
        self.job = mpi.start("faults/connections", "await_visitors", preload=LEDGER)
        self.ports = [
            int(self.job.wait_for(rf"rank {rank} listens on \S+ port (\d+)\n")[1]) for rank in (0, 1)
        ]

    def connect(self, rank):
        return self.enter_context(socket.create_connection(("127.0.0.1", self.ports[rank]), timeout=20))

    def finish(self):
        (self.folder / "visited").touch()
        result = self.job.wait()
        growth = [int(grown) for grown in re.findall(r"grew by (-?\d+) bytes", result.stdout)]
        assert len(growth) == 2 and max(growth) <= MOST_WAITING * 1024, result
        assert not result.log("error") and len(result.log("warn")) <= 2, result


def await_drops(visitors, wanted, seconds):
    """Waits until the job has closed that many of the connections, on which it may have said nothing."""
    waiting = {visitor.fileno(): visitor for visitor in visitors}
    poll = select.poll()
    for visitor in visitors:
        poll.register(visitor, select.POLLIN)
    deadline = time.monotonic() + seconds
    while len(visitors) - len(waiting) < wanted:
        assert time.monotonic() < deadline, f"{len(waiting)} of {len(visitors)} strangers are still connected"
        for descriptor, _ in poll.poll(100):
            poll.unregister(descriptor)
            with contextlib.suppress(ConnectionResetError):
                assert waiting.pop(descriptor).recv(100) == b"", "the job answered a stranger"


def test_strangers_that_close_or_talk_are_dropped(mpi):
    noise = random.Random(1)
    speeches = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 40,
        bytes(4096),
        b"\xff" * 4096,
        *(noise.randbytes(size) for size in (1024, 4096, 1 << 20)),
    ]
    with Visits(mpi) as visits:
        for rank in (0, 1):
            visits.connect(rank).close()
            talkers = []
            for speech in speeches:
                talkers.append(visits.connect(rank))
                with contextlib.suppress(ConnectionError):
                    talkers[-1].sendall(speech)
            for length in (1, 7, 33):
                talkers.append(visits.connect(rank))
                with contextlib.suppress(OSError):
                    talkers[-1].sendall(noise.randbytes(length))
                    talkers[-1].shutdown(socket.SHUT_WR)
            await_drops(talkers, len(talkers), SECONDS_TO_PRESENT_THE_SECRET - 2)
        visits.finish()


def test_hundreds_of_silent_strangers_crowd_out_nobody(mpi):
    with Visits(mpi) as visits:
        for rank in (0, 1):
            silent = [visits.connect(rank) for _ in range(300)]
            await_drops(silent, len(silent) - MOST_WAITING, SECONDS_TO_PRESENT_THE_SECRET - 2)
        visits.finish()


@pytest.mark.heavy
def test_silent_stranger_is_dropped_in_time(mpi):
    with Visits(mpi) as visits:
        await_drops([visits.connect(0)], 1, SECONDS_TO_PRESENT_THE_SECRET + 3)
        visits.finish()
