"""Spawn, connect, join, and the ends of connections."""

from pytest import mark, param

PROGRAM = "programs/dynamic"


@mark.portable
@mark.parametrize("cliques", [param(None, id="all-remote"), param(1, id="shared-memory", marks=mark.tcp)])
def test_spawn(mpi, cliques):
    mpi.run(PROGRAM, "spawn,three_groups", cliques=cliques)


@mark.tcp
def test_spawn_with_both_bulk_flags(mpi):
    result = mpi.run(PROGRAM, "spawn", settings={"BULK_CONNECT": 1, "BULK_DISCONNECT": 1})
    assert len(result.transports) == 4


@mark.portable
def test_separate_jobs_connect_and_join(mpi):
    server = mpi.start(PROGRAM, "server,join_listening")
    client = mpi.start(PROGRAM, "client,join_calling")
    client.wait()
    server.wait()


def test_looking_at_a_finalized_stranger_opens_nothing(mpi):
    result = mpi.run(PROGRAM, "look_at_a_finalized_stranger", timeout=40)
    assert result.total("packets") == 0
    assert result.log("warn") + result.log("error") == []


def test_looking_at_a_stranger_before_disconnect(mpi):
    result = mpi.run(PROGRAM, "look_at_a_stranger_then_disconnect", timeout=40)
    assert result.log("warn") + result.log("error") == []


def test_close_does_not_overtake_messages(mpi):
    mpi.run(PROGRAM, "close_follows_messages")
