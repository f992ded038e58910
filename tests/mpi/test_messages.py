"""MPI's rules for messages, with the default settings and at both extremes."""

import pytest
from pytest import mark, param

SMALLEST = {
    "TCP_EAGER_LIMIT": 0,
    "VERBS_EAGER_LIMIT": 0,
    "SHM_EAGER_LIMIT": 0,
    "REQUESTS": 1,
    "SEND_BUFFERS": 1,
    "RECEIVE_BUFFERS": 1,
    "CREDITS": 1,
    "RINGS": 0,
    "CACHE_ENTRIES": 0,
    "COPY_LIMIT": 0,
}
# Eager messages that are far longer than the one buffer they have to pass through.
LONG_EAGER = SMALLEST | {"TCP_EAGER_LIMIT": "16MiB", "VERBS_EAGER_LIMIT": "16MiB"}

DEFAULT = param({}, id="default", marks=mark.portable)
default_and_smallest = mark.parametrize("settings", [DEFAULT, param(SMALLEST, id="smallest")])
# With one credit every buffer costs a round trip, and thousands of those are too slow in the guest.
default_and_slowly_smallest = mark.parametrize(
    "settings",
    [
        DEFAULT,
        param(SMALLEST, id="smallest", marks=mark.tcp),
        param(SMALLEST, id="smallest-on-verbs", marks=[mark.verbs, mark.heavy]),
    ],
)


@default_and_slowly_smallest
def test_send_modes_sizes_and_truncation(mpi, settings):
    mpi.run("programs/sizes", "all", settings=settings)


@default_and_slowly_smallest
def test_layouts(mpi, settings):
    portable = "every_pair,absolute_addresses"
    mpi.run("programs/layouts", portable if mpi.transport == "mpich" else "all", settings=settings)


@default_and_slowly_smallest
def test_vectors(mpi, settings):
    mpi.run("programs/vectors", "there_and_back" if mpi.transport == "mpich" else "all", settings=settings)


@mark.tcp
def test_wide_elements_and_lower_bounds(mpi):
    mpi.run("programs/datatypes", "all")


@mark.tcp
def test_buffered_sends_give_their_room_back(mpi):
    mpi.run("programs/buffered", "all")


@mark.tcp
def test_threads_exchange_at_once(mpi):
    mpi.run("programs/concurrent", "ring", 500, ranks=3)


@mark.verbs
@mark.parametrize("windows", ["on", "off"])
def test_streams_cross_with_the_smallest_pools(mpi, windows):
    """What the guest has time for: streamed messages and strided packets, both ways at once."""
    settings = SMALLEST | {"PIN_LIMIT": 0, "WINDOWS": windows}
    result = mpi.run("programs/one_sided", "among_messages", settings=settings)
    assert result.total("streamed_bytes") > 0
    assert result.total("rdma_bytes") == result.total("window_direct_bytes") == 0


def test_eager_messages_longer_than_the_pools(mpi):
    scenarios = "truncation,both_ways_at_once" if mpi.transport == "tcp" else "truncation"
    result = mpi.run("programs/sizes", scenarios, settings=LONG_EAGER)
    assert result.total("rendezvous_messages") == 0


@mark.parametrize(
    ("cliques", "settings"),
    [
        param(2, {}, id="shared-memory", marks=mark.portable),
        param(2, SMALLEST, id="shared-memory-smallest"),
        param(None, {}, id="all-remote", marks=[mark.portable, mark.tcp]),
    ],
)
def test_wildcards_and_probes(mpi, cliques, settings):
    result = mpi.run("programs/wildcards", "all", ranks=3, cliques=cliques, settings=settings)
    assert f"rank 0's node holds {2 if cliques else 1}" in result.stdout


@default_and_smallest
def test_cancel(mpi, settings):
    mpi.run("programs/cancel", "all", settings=settings)


@mark.portable
@mark.tcp
def test_cancel_through_shared_memory(mpi):
    block = {"MPIR_CVAR_CLIQUES_BY_BLOCK": 1}
    mpi.run("programs/cancel", "unmatched_receives,matched_receives", ranks=4, cliques=2, env=block)


@mark.parametrize(
    ("cliques", "settings"),
    [
        param(None, {}, id="default", marks=mark.portable),
        param(2, {}, id="shared-memory", marks=[mark.portable, mark.tcp]),
        param(None, LONG_EAGER, id="smallest-pools", marks=mark.tcp),
    ],
)
def test_communicators(mpi, cliques, settings):
    scenarios = (
        "intercommunicator,messages_before_their_communicator,reused_context_ids,"
        "same_envelope_on_many_communicators,freed_while_in_use,error_flag_in_a_collective_tag"
    )
    if mpi.transport != "mpich":
        scenarios += ",revoked,revoked_with_a_message_waiting"
    # A flat tree would give no rank an error to pass on.
    binomial = {"MPIR_CVAR_BCAST_INTRA_ALGORITHM": "binomial"}
    mpi.run("programs/communicators", scenarios, ranks=4, cliques=cliques, settings=settings, env=binomial)


@default_and_slowly_smallest
def test_one_sided(mpi, settings):
    result = mpi.run("programs/one_sided", "all", settings=settings)
    assert mpi.transport == "mpich" or result.total("window_operations") > 10 > result.total("packets")


@default_and_slowly_smallest
@mark.tcp
def test_one_sided_in_the_packets_of_ch3(mpi, settings):
    result = mpi.run("programs/one_sided", "all", settings=settings | {"WINDOWS": "off"})
    assert mpi.transport == "mpich" or result.total("packet_bytes") > 10 << 20


@mark.portable
@mark.tcp
def test_one_sided_beside_shared_memory(mpi):
    mpi.run("programs/one_sided", "all", ranks=3, cliques=2)


@pytest.fixture(
    params=[
        param(100_000, id="100000", marks=mark.tcp),
        param(1_000, id="1000", marks=[mark.verbs, mark.portable]),
        param(100_000, id="100000-on-verbs", marks=[mark.verbs, mark.heavy]),
    ]
)
def count(request):
    """How many operations are outstanding, where each of them costs a round trip."""
    return request.param


def test_100000_outstanding_small_sends(mpi):
    result = mpi.run("programs/outstanding", "standard", 100_000, settings={"REQUESTS": 64})
    assert result.total("eager_messages") >= 300_000


def test_outstanding_synchronous_sends(mpi, count):
    mpi.run("programs/outstanding", "synchronous", count, settings={"REQUESTS": 64}, timeout=300)


def test_outstanding_rendezvous(mpi, count):
    settings = {"REQUESTS": 64, "TCP_EAGER_LIMIT": 64, "VERBS_EAGER_LIMIT": 64}
    result = mpi.run("programs/outstanding", "standard", count, settings=settings, timeout=300)
    if mpi.transport != "mpich":
        assert result.total("rendezvous_messages") == 3 * count
        assert result.total("request_stalls") > 0


def test_outstanding_with_the_smallest_pools(mpi):
    mpi.run("programs/outstanding", "all", 100, settings=SMALLEST)
