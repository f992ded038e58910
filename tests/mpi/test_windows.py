"""The windows that ferry takes over from CH3."""

import re

from pytest import mark, param

PROGRAM = "programs/windows"
WINDOW_BYTES = 320_000
each_flavour = mark.parametrize("flavour", ["created", "allocated", "dynamic"])


def is_ferrys(result):
    """CH3 sends only the packets that close each connection."""
    return result.total("window_operations") > 100 > result.total("packets")


def pinned(result):
    return [int(it) >= WINDOW_BYTES for it in re.findall(r"pinned=(\S+)", result.stdout)]


@each_flavour
def test_across_nodes(mpi, flavour):
    result = mpi.run(PROGRAM, "all", flavour, ranks=3 if mpi.transport == "tcp" else 2)
    is_direct = mpi.transport == "verbs" and flavour != "dynamic"
    assert is_ferrys(result) and not result.log("warn")
    assert (result.total("window_direct_bytes") >= 2 * WINDOW_BYTES) == is_direct
    assert set(pinned(result)) == {is_direct}


@mark.tcp
@each_flavour
@mark.parametrize("cliques", [param(1, id="node"), param(2, id="mixed")])
def test_with_neighbours(mpi, flavour, cliques):
    result = mpi.run(PROGRAM, "all", flavour, ranks=4, cliques=cliques)
    assert is_ferrys(result) and not result.log("warn")


@mark.tcp
@mark.parametrize("setting,ways", [("auto", (True, True)), ("on", (True, False)), ("off", (False, True))])
def test_only_auto_tries_both_ways_to_a_neighbour(mpi, setting, ways):
    result = mpi.run(PROGRAM, "long_batches", "created", cliques=1, settings={"SINGLE_COPY": setting})
    direct = result.total("window_direct_bytes")
    assert (direct > 0, direct < 16 * WINDOW_BYTES) == ways


@mark.tcp
def test_a_target_that_was_never_contacted(mpi):
    result = mpi.run(PROGRAM, "targets_compute", "created", ranks=8)
    assert result.total("background_rounds") > 0


@mark.tcp
def test_without_the_thread_a_rank_that_polls_serves_others(mpi):
    scenarios = "polling,flushing,atomicity"
    result = mpi.run(PROGRAM, scenarios, "created", ranks=3, settings={"BACKGROUND": "off"})
    assert result.total("window_operations") > 0 == result.total("background_rounds")


@mark.verbs
def test_memory_that_cannot_be_pinned_is_reached_by_frames(mpi):
    result = mpi.run(PROGRAM, "pinning,targets_compute", "created", settings={"PIN_LIMIT": "64k"})
    assert result.total("window_direct_bytes") == 0 and set(pinned(result)) == {False}


@mark.tcp
def test_one_rank_that_declines_leaves_the_window_to_ch3(mpi):
    decline = '[ "$PMI_RANK" = 0 ] || export MPIR_CVAR_NEMESIS_FERRY_WINDOWS=off; exec "$@"'
    result = mpi.run(PROGRAM, "atomicity,exclusion", "created", inner=["sh", "-c", decline, "sh"])
    assert result.total("packets") > 100 and result.total("window_operations") == 0
