"""The stand-in for real cards: each rule trips, a legal program trips none, and each fault can be staged."""

import errno
import re
import signal
import subprocess

import pytest
from pytest import mark

from harness import Result, built, card_variables

pytestmark = mark.verbs

MOST_INLINE = {"mlx5-ib": 828, "mlx5-roce": 828, "hfi1": 0, "bnxt": 96, "e810": 101, "efa": 32}


@pytest.fixture
def run(tmp_path):
    """Runs "PROGRAM SCENARIO ARGUMENT..." under a card, with the stand-in's variables as keywords."""

    def run(command, card="mlx5-ib", status=0, **staging):
        program, *arguments = command.split()
        variables = card_variables(card, staging) | {"LD_PRELOAD": built("card.so")}
        words = [built(f"card/{program}"), *arguments]
        ended = subprocess.run(
            words, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        result = Result(command, ended.returncode, ended.stdout.strip(), ended.stderr)
        assert result.status == status, result
        return result

    return run


@mark.parametrize("card", [card for card in MOST_INLINE if card != "efa"])
def test_legal_program_trips_no_rule(run, card):
    (summary,) = run(f"answers legal {MOST_INLINE[card]}", card, SPLIT=2).cards
    assert summary["opens"] == summary["registrations"] == summary["relaxed_registrations"] == 2
    assert summary["split_writes"] > 0 and summary["lost_receives"] == 0


@mark.parametrize(
    ("scenario", "card", "rule", "cause"),
    [
        ("send_before_rts", "mlx5-ib", 2, "before RTS"),
        ("receive_before_init", "e810", 2, "before INIT"),
        ("nothing_signalled", "mlx5-ib", 3, "nothing in it is signalled"),
        ("small_completion_queue", "mlx5-ib", 4, "2 requests could complete in a queue of 1"),
        ("small_completion_queue", "e810", 4, "2 requests could complete in a queue of 1"),
        ("empty_entry", "mlx5-ib", 5, "length 0"),
        ("excess_inline", "hfi1", 5, "0 were granted"),
        ("send_outside_key", "mlx5-ib", 5, "outside their key"),
        ("receive_outside_key", "e810", 5, "outside their key"),
        ("empty_behind_bytes", "bnxt", 5, "chained behind"),
        ("destroyed_handle", "mlx5-ib", 5, "has been destroyed"),
        ("foreign_handle", "mlx5-ib", 5, "another domain or port"),
        ("handle_destroyed_early", "bnxt", 6, "destroyed before"),
        ("changed_datagram", "mlx5-ib", 6, "changed before"),
        ("changed_buffer", "mlx5-ib", 6, "changed before"),
        ("early_deregistration", "mlx5-ib", 6, "deregistered before"),
        ("unacknowledged_event", "mlx5-ib", 9, "acknowledged"),
    ],
)
def test_violation_aborts_and_names_its_rule(run, scenario, card, rule, cause):
    result = run(f"violations {scenario}", card, status=-signal.SIGABRT)
    assert re.search(rf"rule {rule} \(.*\) is broken: .*{cause}", result.stderr), result


@mark.parametrize(
    ("card", "answer"),
    [
        ("mlx5-ib", f"mlx5_0 sge=30 wr=32768 reads=16 srq=1 errno={errno.EINVAL}"),
        ("hfi1", "hfi1_0 sge=32 wr=16383 reads=16 srq=1 granted=0"),
        ("bnxt", f"bnxt_re0 sge=6 wr=4351 reads=126 srq=1 errno={errno.EDOM}"),
        ("e810", f"irdma0 sge=13 wr=4063 reads=127 srq=0 errno={errno.EINVAL}"),
        ("efa", f"efa_0 sge=2 wr=4096 reads=0 srq=0 errno={errno.EOPNOTSUPP}"),
    ],
)
def test_limits(run, card, answer):
    assert run(f"answers limits {MOST_INLINE[card]}", card).stdout == answer


@mark.parametrize("scenario", ["bad_transitions", "slots_wait_for_the_poll", "undefined_fields"])
def test_answers_that_soft_roce_would_not_give(run, scenario):
    run(f"answers {scenario}", "mlx5-roce")


@mark.parametrize(
    ("staging", "fitted"),
    [
        # Two pages are registered and two hold queues. Each queue pair then takes eight.
        ({"PIN_LIMIT": (4 + 2 * 8 + 3) << 12}, "2 3"),
        ({"PIN_LIMIT": (3 + 2) << 16, "PAGE": 1 << 16}, "2 0"),
        ({"QUEUE_PAIRS": 3}, "3 20"),
    ],
)
def test_exhaustion(run, staging, fitted):
    assert run("answers exhaustion", **staging).stdout == fitted


@mark.parametrize(
    ("card", "flushed", "lost"), [("mlx5-ib", "1 2 3", 0), ("e810", "1 2 3", 0), ("bnxt", "3", 2)]
)
def test_flush_comes_late(run, card, flushed, lost):
    result = run("answers late_flush 100", card, FLUSH_MS=100, FLUSH_RECEIVES=3)
    assert (result.stdout, result.cards[0]["lost_receives"]) == (flushed, lost)


def test_destruction_before_the_flush_loses_buffers(run):
    result = run("answers destruction_before_the_flush", FLUSH_MS=100_000, FLUSH_RECEIVES=3)
    assert result.cards[0]["lost_receives"] == 3


def test_writes_land_out_of_order(run):
    run("answers last_byte_lands_early", SPLIT=1)


@mark.parametrize(
    ("card", "ports", "path", "fate"),
    [
        ("mlx5-ib", "x:1; x:2", "right", "arrived"),
        ("mlx5-ib", "x; y", "own_lid", "lost"),
        ("mlx5-ib", "x; y", "wrong_way_back", "lost"),
        ("mlx5-ib", "x lid=5; y lid=5 fabric=1", "right", "lost"),
        ("mlx5-ib", "x; y prefix=0xfec0000000000001", "global", "lost"),
        ("mlx5-ib", "x; y grh=1", "right", "lost"),
        ("mlx5-ib", "x; y grh=1", "global", "arrived"),
        ("mlx5-ib", "pkeys=0x7fff,0xffff", "right", "lost"),
        ("mlx5-ib", "pkeys=0x7fff,0xffff", "second_pkey", "arrived"),
        ("mlx5-ib", "x pkeys=0x8001,0x8002; y pkeys=0x8002,0x8001", "right", "lost"),
        ("mlx5-roce", "x; y fabric=1", "right", "lost"),
        ("mlx5-roce", "x; y subnet=1", "right", "arrived"),
        ("mlx5-roce", "x; y subnet=1", "roce_v1", "lost"),
    ],
)
def test_paths(run, card, ports, path, fate):
    assert run(f"paths write_over {path} 0", card, PORTS=ports).stdout == fate


@mark.parametrize(("path", "fates"), [("right", "arrived lost"), ("mtu_1024", "arrived arrived")])
def test_narrow_path(run, path, fates):
    assert run(f"paths write_over {path} 1024 1025", "mlx5-roce", PATH_MTU=1024).stdout == fates


@mark.parametrize(
    ("hidden", "files"), [(0, ["200 Gb/sec (4X HDR)", "RoCE v2", "Global tclass=106"]), (1, ["none"] * 3)]
)
def test_ports_and_their_sysfs(run, hidden, files):
    ports = "lid=7 manager=3 pkeys=0x7fff; mlx5_1 link=ethernet rate=200 class=106 subnet=4"
    assert run("paths describe", PORTS=ports, HIDE_SYSFS=hidden).stdout.splitlines() == [
        "mlx5_0:1 link=1 lid=7 manager=3 pkey=0x7fff gid=fe80::200:0:0:2 type=0",
        "mlx5_1:1 link=2 lid=0 manager=0 pkey=0xffff gid=::ffff:10.4.0.3 type=2",
        *files,
    ]


def test_traffic_stalls_through_a_flap(run):
    run("paths flap 300", CHANGES="down_ms=300 after=1")


def test_changed_addresses(run):
    result = run("paths readdress", PORTS="x; y", CHANGES="y:1 lid=9 address=0x99 pkeys=0x7fff when=now")
    assert result.stdout.splitlines() == [
        "y:1 link=1 lid=3 manager=1 pkey=0xffff gid=fe80::200:0:0:3 type=0",
        "y:1 link=1 lid=9 manager=1 pkey=0x7fff gid=fe80::200:0:0:99 type=0",
    ]


@mark.parametrize("card", MOST_INLINE)
def test_legal_datagrams_trip_no_rule_and_escape_the_reliable_limits(run, card):
    staging = {"QUEUE_PAIRS": 0, "RECEIVES": 0, "RTR_TIMEOUTS": 9}
    (summary,) = run(f"datagrams legal {MOST_INLINE[card]}", card, **staging).cards
    assert (summary["datagrams"], summary["lost_datagrams"], summary["address_handles"]) == (7, 0, 1)
    assert summary["queue_pairs"] == summary["rtr_timeouts"] == 0 and "port" not in summary


@mark.parametrize(
    ("card", "staging", "scenario", "fates"),
    [
        ("mlx5-ib", {"PORTS": "x:1; x:2"}, "send_over right 0", "arrived"),
        ("mlx5-ib", {"PORTS": "x:1; x:2"}, "send_over own_address 0", "lost"),
        ("mlx5-ib", {"PORTS": "x lid=5; y lid=5 fabric=1"}, "send_over right 0", "lost"),
        ("mlx5-ib", {"PORTS": "x; y prefix=0xfec0000000000001"}, "send_over global 0", "lost"),
        ("mlx5-ib", {"PORTS": "x; y grh=1"}, "send_over right 0", "lost"),
        ("mlx5-ib", {"PORTS": "x; y grh=1"}, "send_over global 0", "arrived"),
        ("mlx5-ib", {"PORTS": "x; y state=down"}, "send_over right 0", "lost"),
        ("mlx5-ib", {"PORTS": "pkeys=0x7fff,0xffff"}, "send_over right 0", "lost"),
        ("mlx5-ib", {"PORTS": "pkeys=0x7fff,0xffff"}, "send_over second_pkey 0", "arrived"),
        ("mlx5-ib", {}, "send_over wrong_qkey 0", "lost"),
        ("mlx5-ib", {}, "send_over own_qkey 0", "arrived"),
        ("mlx5-roce", {"PORTS": "x; y"}, "send_over own_address 0", "lost"),
        ("mlx5-roce", {"PORTS": "x; y subnet=1"}, "send_over right 0", "arrived"),
        ("mlx5-roce", {"PORTS": "x; y subnet=1"}, "send_over roce_v1 0", "lost"),
        ("mlx5-roce", {"PATH_MTU": 1024}, "send_over right 1025 1024", "lost arrived"),
        ("mlx5-roce", {"INBOUND_MTU": 1024}, "send_over right 1025 1024", "lost arrived"),
        ("mlx5-roce", {"PORTS": "x; y mtu=1024"}, "send_over right 1025 1024", "lost arrived"),
        ("mlx5-ib", {"CHANGES": "pkeys=0x7fff after=2"}, "send_over right 0 0", "arrived lost"),
        ("mlx5-ib", {"CHANGES": "lid=9 after=2"}, "readdress", "arrived lost arrived"),
        ("bnxt", {"CHANGES": "address=9 after=2"}, "readdress", "arrived lost arrived"),
        ("mlx5-ib", {"PORTS": "x; y", "CHANGES": "down_ms=1000 after=1"}, "flap", "lost arrived"),
    ],
)
def test_fates_of_datagrams(run, card, staging, scenario, fates):
    result = run(f"datagrams {scenario}", card, **staging)
    assert (result.stdout, result.cards[0]["lost_datagrams"]) == (fates, fates.count("lost"))


@mark.parametrize("mtu", [256, 4096])
def test_datagram_above_the_mtu_fails(run, mtu):
    run(f"datagrams too_long {mtu}", PORTS=f"x mtu={mtu}; y")


@mark.parametrize("scenario", ["refusals", "reset_forgets", "handles_from_a_thread"])
def test_datagram_queue_pairs_and_handles(run, scenario):
    run(f"datagrams {scenario}", "mlx5-roce", PORTS="x; y")


def test_e810_does_not_come_back_from_a_reset(run):
    run("datagrams reset_is_final", "e810")


def test_handle_for_another_subnet_times_out(run):
    run("datagrams unanswered_arp", "mlx5-roce", PORTS="x; y subnet=1", ARP_MS=1)


def test_datagrams_share_completion_queues_with_a_reliable_pair(run):
    (summary,) = run("datagrams beside_reliable", QUEUE_PAIRS=2, RECEIVES=1).cards
    assert (summary["queue_pairs"], summary["datagrams"], summary["lost_datagrams"]) == (2, 2, 1)


def test_exhaustion_of_handles(run):
    result = run("datagrams exhaustion", ADDRESS_HANDLES=3)
    assert (result.stdout, result.cards[0]["address_handles"]) == ("3", 4)


def test_timeouts_at_rtr_and_the_path_in_the_summary(run):
    (summary,) = run("paths slow_neighbour", "bnxt", RTR_TIMEOUTS=9, RTR_TIMEOUTS_0=2, RTR_TIMEOUTS_1=5).cards
    assert (summary["rtr_timeouts"], summary["traffic_class"], summary["path_mtu"]) == (2, 106, 2048)


def test_seed_decides_the_faults(run):
    def faults(seed):
        result = run("paths slow_neighbour", "bnxt", FAULTS="rtr,mtu,flap,lid,gid", SEED=seed)
        assert result.cards[0]["rtr_timeouts"] > 0
        return re.findall("fault: .*", result.stderr)

    assert faults(1) == faults(1) != faults(2)


@mark.parametrize(
    ("staging", "cause"),
    [
        ({"PATH_MUT": 1024}, "there is no variable FERRY_CARD_PATH_MUT"),
        ({"PORTS": "lid=many"}, 'lid needs a number from 1 to 49151, not "many"'),
        ({"CHANGES": "lid=4"}, "needs after=SENDS or when=FILE"),
    ],
)
def test_bad_staging_is_named(run, staging, cause):
    assert cause in run("paths describe", status=2, **staging).stderr


def test_each_rank_of_a_job_has_its_own_port(mpi):
    staging = {"PORTS_0": "left pkeys=0x8001", "PORTS_1": "right pkeys=0x8001 mtu=1024"}
    result = mpi.run("faults/connections", "pairs", card="hfi1", staging=staging)
    paths = [(card["port"], card["pkey"], card["path_mtu"]) for card in result.cards]
    assert paths == [("left:1", 0x8001, 1024), ("right:1", 0x8001, 1024)] and result.total("rdma_bytes") > 0
