"""Settings as people give them: in the environment, through MPI_T, and in scripts written for MXM.

Parsing is the same on both transports, so most of this runs natively only.
"""

import re

from pytest import mark, param

from harness import ROOT, SETTING_PREFIX

UNSET = {"TRANSPORT": None, "LOG": None, "STATS": None}


def listed(result, when="after"):
    """The control variables that programs/settings read through MPI_T."""
    lines = re.findall(rf"^{when} (\w+) (\w+) (.*)$", result.stdout, re.MULTILINE)
    return {name: value if kind == "string" else int(value) for name, kind, value in lines}


def refusal(mpi, *command, **options):
    """What a job whose MPI_Init must fail says."""
    result = mpi.run(*command, check=False, timeout=30, **options)
    assert result.status != 0 and "MPI_Init" in result.stderr, result
    return result.stderr


def test_a_healthy_job_prints_nothing(mpi):
    settings = {"LOG": None, "STATS": None}
    assert mpi.run("programs/traffic", "exchange", ranks=3, settings=settings, prove=False).output == ""


def test_auto_takes_the_best_transport_and_each_rank_says_so(mpi):
    # Natively there may be a device too.
    settings = {"TRANSPORT": None} | ({"DEVICES": "absent_0"} if mpi.transport == "tcp" else {})
    result = mpi.run("programs/traffic", "exchange", ranks=3, settings=settings)
    speakers = re.findall(r"^ferry\[[^\]]+:(\d+)\] info: .*\btransport=", result.stderr, re.MULTILINE)
    assert sorted(speakers) == ["0", "1", "2"]


@mark.tcp
def test_stats_prints_every_variable_once_a_rank(mpi):
    names = re.findall(r"^    (\w+): (?:COUNTER|LEVEL),", (ROOT / "src/stats.rs").read_text(), re.MULTILINE)
    result = mpi.run("programs/traffic", "exchange", settings={"LOG": None}, prove=False)
    assert [re.findall(r"ferry_(\w+)=\d+", line) for line in result.log("stats")] == [names, names]
    assert result.total("eager_bytes") == 2 * 100
    assert result.total("rendezvous_messages") == 2


@mark.tcp
@mark.parametrize(
    ("on", "off", "size"),
    [("True", "FALSE", "64k"), (" On ", "Off\r", "64KiB\r"), ("YES\r", "no", " 64 K "), ("1", "", "65536")],
)
def test_values_as_people_type_them(mpi, on, off, size):
    settings = {"BULK_CONNECT": on, "HUGEPAGE": off, "TCP_EAGER_LIMIT": size, "TRANSPORT": " TCP\r"}
    result = mpi.run("programs/settings", "send_around_64k", settings=settings | {"MERGE": ""})
    values = listed(result)
    assert (values["BULK_CONNECT"], values["HUGEPAGE"], values["MERGE"]) == (1, 0, 1)
    assert result.total("rendezvous_messages") == 1
    assert result.log("warn") == []


@mark.tcp
@mark.parametrize(
    ("name", "value", "allowed"),
    [
        (SETTING_PREFIX + "TRANSPORT", "carrier-pigeon", "verbs"),
        (SETTING_PREFIX + "BULK_CONNECT", "maybe", "off"),
        (SETTING_PREFIX + "TCP_EAGER_LIMIT", "64q", "16"),
        (SETTING_PREFIX + "TCP_EAGER_LIMIT", "17MiB", "16"),
        (SETTING_PREFIX + "PIN_LIMIT", "99999999999999999999G", "size"),
        (SETTING_PREFIX + "REQUESTS", "0", "65535"),
        (SETTING_PREFIX + "CREDITS", "-1", "256"),
        (SETTING_PREFIX + "DEVICES", "mlx5_0:first", "PORT"),
        (SETTING_PREFIX + "LOG", "ferry=loud", "debug"),
        ("MPIR_CVAR_NEMESIS_MXM_HUGEPAGE", "2MB", "off"),
        ("MXM_IB_GID_INDEX", "300", "255"),
    ],
)
def test_a_bad_value_stops_init(mpi, name, value, allowed):
    errors = refusal(mpi, "programs/traffic", "exchange", env={name: value})
    assert any(name in line and value in line and allowed in line for line in errors.splitlines()), errors


@mark.tcp
def test_a_misspelt_name_gets_one_warning(mpi):
    result = mpi.run("programs/traffic", "exchange", ranks=4, settings={"BULK_CONECT": 1})
    [warning] = result.log("warn")
    assert SETTING_PREFIX + "BULK_CONECT" in warning and "BULK_CONNECT" in warning


@mark.tcp
def test_every_setting_is_a_control_variable(mpi):
    table = re.findall(r'^    \w+: (\S+) = "(\w+)"', (ROOT / "cvars/table.rs").read_text(), re.MULTILINE)
    result = mpi.run("programs/settings", "show", ranks=1, settings={"CREDITS": 5, "BULK_CONNECT": "On"})
    before = listed(result, "before")
    assert list(before) == [name for _, name in table]
    assert all(f"before {name} int " in result.stdout for kind, name in table if kind == "bool")
    assert (int(before["CREDITS"]), before["BULK_CONNECT"], before["TRANSPORT"]) == (5, 1, "tcp")
    assert listed(result) == before


def test_writes_through_mpi_t_count_and_beat_the_environment(mpi):
    limit = f"{mpi.transport.upper()}_EAGER_LIMIT"
    other = "verbs" if mpi.transport == "tcp" else "tcp"
    writes = [f"TRANSPORT={mpi.transport}", "LOG=info", "STATS=1", f"{limit}=65536"]
    settings = {"TRANSPORT": other, "LOG": "off", "STATS": "off", limit: "1k"}
    result = mpi.run("programs/settings", "send_around_64k", *writes, settings=settings)
    assert result.total("rendezvous_messages") == 1
    assert (listed(result, "before")["TRANSPORT"], listed(result)["TRANSPORT"]) == (other, mpi.transport)


@mark.tcp
@mark.parametrize("write", ["TRANSPORT=smoke", "REQUESTS=0"])
def test_a_bad_value_through_mpi_t_stops_init(mpi, write):
    name, value = write.split("=")
    assert re.search(f"{SETTING_PREFIX}{name}.*{value}", refusal(mpi, "programs/settings", "show", write))


def test_an_mxm_job_script(mpi):
    env = {
        "MPIR_CVAR_NEMESIS_NETMOD": "mxm",
        "MXM_LOG_LEVEL": "INFO",
        "MXM_RDMA_PORTS": "rxe0:1",
        "MXM_IB_GID_INDEX": "1",
        "MXM_TLS": "self,shm,ud" if mpi.transport == "verbs" else None,
        "MXM_ZCOPY_THRESH": "16384",
        "MXM_ASYNC_MODE": "thread",
    }
    settings = {"LOG": None} | ({"TRANSPORT": None} if mpi.transport == "verbs" else {})
    result = mpi.run("programs/settings", "send_around_64k", ranks=3, settings=settings, env=env)
    values = listed(result)
    assert (values["TRANSPORT"], values["DEVICES"]) == (mpi.transport, "rxe0:1")
    assert int(values["GID_INDEX"]) == 1
    warnings = "\n".join(result.log("warn"))
    assert sorted(re.findall(r"\bMXM_\w+", warnings)) == ["MXM_ASYNC_MODE", "MXM_ZCOPY_THRESH"]
    assert "ignor" in warnings


@mark.tcp
@mark.parametrize(
    ("name", "value", "setting", "meaning", "own"),
    [
        ("MXM_TLS", "rc", "TRANSPORT", "verbs", "auto"),
        ("MXM_TLS", "self,shm,dc", "TRANSPORT", "verbs", "auto"),
        ("MXM_TLS", "UD", "TRANSPORT", "verbs", "auto"),
        ("MXM_RDMA_PORTS", "mlx5_0:1,mlx5_1:2", "DEVICES", "mlx5_0:1,mlx5_1:2", "mlx4_0"),
        ("MXM_LOG_LEVEL", "ERROR", "LOG", "error", "off"),
        ("MXM_MEM_ALLOC", "hugetlb,mmap", "HUGEPAGE", "1", "0"),
        ("MXM_IB_GID_INDEX", "3", "GID_INDEX", "3", "2"),
    ],
)
def test_an_mxm_variable_applies_where_ferrys_is_unset(mpi, name, value, setting, meaning, own):
    # MPICH's own netmod lets the variables be read without asking for a device.
    env = {name: value, "MPIR_CVAR_NEMESIS_NETMOD": "tcp"}
    for given, wanted in (None, meaning), (own, own):
        settings = UNSET | {setting: given}
        result = mpi.run("programs/settings", "show", ranks=1, settings=settings, env=env, prove=False)
        assert str(listed(result)[setting]) == wanted


@mark.tcp
@mark.parametrize(
    ("program", "scenarios", "options"),
    [
        param("programs/wildcards", "all", {"ranks": 3, "cliques": 2}, id="wildcards"),
        param("programs/cancel", "unmatched_receives,null_peer,matched_receives", {}, id="cancel"),
        param("programs/communicators", "revoked", {"cliques": 1}, id="revoke"),
        param("programs/dynamic", "spawn", {"ranks": 1}, id="spawn"),
    ],
)
def test_mpichs_own_netmod_still_works(mpi, program, scenarios, options):
    """These are the places that ferry's patches to MPICH touch. `--transport mpich` runs the rest."""
    env = {"MPIR_CVAR_NEMESIS_NETMOD": "tcp"}
    assert mpi.run(program, scenarios, env=env, prove=False, **options).stderr == ""
