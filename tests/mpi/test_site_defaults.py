"""ferry.conf in real jobs and in ferry-info. tests/site_defaults.rs has its syntax."""

import json
import shlex
import subprocess

from pytest import mark

from harness import MPICH, ROOT, SETTING_PREFIX
from open_mpi import PREFIX, OpenMpiLauncher
from test_info import FAILS, report, run
from test_settings import listed, refusal

pytestmark = mark.tcp


def with_own_file(prefix, text, folder):
    """What to put before a command, so that it alone finds this in the installation's etc/ferry.conf."""
    (folder / "upper/etc").mkdir(parents=True)
    (folder / "upper/etc/ferry.conf").write_text(text)
    layers = shlex.quote(f"lowerdir={folder / 'upper'}:{prefix}")
    script = f'mount -t overlay -o {layers} site {shlex.quote(str(prefix))} && exec "$@"'
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def test_the_installations_file_counts_below_the_environment(mpi, tmp_path):
    outer = with_own_file(
        MPICH, "# ours\ntcp_eager_limit = 64k\nCREDITS = 5\nLink_Timeout = 2min\n", tmp_path
    )
    result = mpi.run("programs/settings", "send_around_64k", outer=outer, settings={"CREDITS": 7})
    assert result.total("rendezvous_messages") == 1 and result.log("warn") == []
    assert (listed(result)["CREDITS"], listed(result)["LINK_TIMEOUT"]) == (7, 120)

    seen = report("--settings", outer=outer, CREDITS="7")
    origins = {it["name"].removeprefix(SETTING_PREFIX): it["origin"] for it in seen["settings"]}
    assert origins["TCP_EAGER_LIMIT"] == f"{MPICH}/etc/ferry.conf, line 2"
    assert (origins["CREDITS"], origins["RAILS"]) == (SETTING_PREFIX + "CREDITS", "default")
    assert f"=120 (from {MPICH}/etc/ferry.conf, line 4; " in run("--settings", outer=outer).stdout


def test_config_replaces_the_installations_file_also_through_mpi_t(mpi, tmp_path):
    outer = with_own_file(MPICH, "TCP_EAGER_LIMIT = 1k\n", tmp_path)
    (tmp_path / "my site.conf").write_bytes(b"\xef\xbb\xbfTCP_EAGER_LIMIT = 64k\r\n")
    for writes, settings in ([], {"CONFIG": "my site.conf"}), (["CONFIG=my site.conf"], {}):
        result = mpi.run("programs/settings", "send_around_64k", *writes, outer=outer, settings=settings)
        assert result.total("rendezvous_messages") == 1


def test_a_bad_line_or_a_missing_file_stops_init(mpi, tmp_path):
    (tmp_path / "site.conf").write_text("RAILS = 1\n\nCREDITS = lots\n")
    for name, cause in ("site.conf", 'site.conf, line 3: CREDITS="lots"'), ("absent.conf", "No such file"):
        assert cause in refusal(mpi, "programs/traffic", "exchange", settings={"CONFIG": name})
        assert cause in report("--settings", status=FAILS, CONFIG=str(tmp_path / name))["findings"][0]["text"]


def test_a_short_name_gets_one_hint(mpi):
    [hint] = mpi.run("programs/traffic", "exchange", ranks=3, env={"FERRY_TRANSPORT": "verbs"}).log("warn")
    assert hint == f"FERRY_TRANSPORT is not a setting. Did you mean {SETTING_PREFIX}TRANSPORT?"


def test_under_open_mpi(tmp_path):
    outer = with_own_file(PREFIX, "STATS = on\nCREDITS = 5\n", tmp_path)
    (tmp_path / "other.conf").write_text("stats = on\nTCP_EAGER_LIMIT = 1k\n")
    ompi = OpenMpiLauncher("tcp", tmp_path)
    for config, offered in (None, 0), ("other.conf", 2000):
        result = ompi.run(
            "programs/stuck", "early_flood", outer=outer, settings={"STATS": None, "CONFIG": config}
        )
        assert result.total("rendezvous_messages") == offered

    command = [*outer, "env", "OMPI_MCA_mtl_ferry_rails=1", PREFIX / "bin/ferry-info", "--settings", "--json"]
    settings = json.loads(subprocess.check_output(command, timeout=30))["settings"]
    origins = {it["origin"] for it in settings if it["name"].endswith(("_RAILS", "_CREDITS"))}
    assert origins == {"OMPI_MCA_mtl_ferry_rails", f"{PREFIX}/etc/ferry.conf, line 2"}


def test_the_manuals_example_is_valid(tmp_path):
    example = (ROOT / "docs/settings.md").read_text().split("```ini\n")[1].split("```")[0]
    (tmp_path / "ferry.conf").write_text(example)
    seen = report("--settings", CONFIG=str(tmp_path / "ferry.conf"))
    assert seen["findings"] == []
    assert sum(", line " in it["origin"] for it in seen["settings"]) == example.count("=")
