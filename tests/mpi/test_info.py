"""ferry-info: what it lists, what its check finds, and its exit status."""

import ipaddress
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from pytest import mark

from faults.fabric import Fabric, packets_sent
from harness import MPICH, ROOT, SETTING_PREFIX, built

INFO = MPICH / "bin/ferry-info"
HEALTHY, FAILS, MISUSED, DEGRADED = range(4)


def run(*arguments, outer=(), env=None, stdout=subprocess.PIPE, **settings):
    """Runs it with no variables but these, so that the caller's own settings cannot count."""
    variables = {SETTING_PREFIX + name: value for name, value in settings.items()} | (env or {})
    return subprocess.run(
        [*outer, INFO, *arguments],
        env={"PATH": os.environ["PATH"]} | variables,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=60,
    )


def report(*arguments, status=HEALTHY, **options):
    done = run("--json", *arguments, **options)
    assert (done.returncode, done.stderr) == (status, ""), done
    return json.loads(done.stdout)


def finding(seen, topic, level):
    """The only finding on a topic, with its remedy. Anything but `ok` must have one."""
    (found,) = (it for it in seen["findings"] if it["topic"] == topic)
    assert found["level"] == level and bool(found["remedy"]) == (level != "ok"), found
    return f"{found['text']}; {found['remedy']}"


def verdicts(seen):
    return {port["device"]: port["passed_over"] for port in seen["rdma"]["ports"]}


@pytest.fixture
def fabric():
    assert os.environ.get("FERRY_GUEST"), "this test changes the machine: run it under ci/guest"
    with Fabric() as devices:
        yield devices


@mark.tcp
class TestCommand:
    def test_help_and_version(self):
        assert re.search(r"(?s)--json.*Exit status", run("--help").stdout)
        version = re.search(r'(?m)^version = "(.*)"', (ROOT / "Cargo.toml").read_text())[1]
        assert run("--version").stdout == f"ferry-info {version}\n"

    @mark.parametrize("words", [["--chek"], ["--local-rank", "x"], ["--markdown", "--json"]])
    def test_bad_command_line(self, words):
        done = run(*words)
        assert (done.returncode, done.stdout) == (MISUSED, "") and words[0] in done.stderr

    @mark.parametrize("words", [[], ["--json"], ["--markdown"], ["--help"]])
    def test_closed_pipe(self, words):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer) as pipe:
            done = run(*words, stdout=pipe)
        assert (done.returncode, done.stderr) == (HEALTHY, "")

    def test_full_disk(self):
        with open("/dev/full", "w") as full:
            done = run("--json", stdout=full)
        assert done.returncode == MISUSED and "cannot write" in done.stderr

    def test_reference_page_is_current(self):
        page = (ROOT / "docs/settings.md").read_text()
        assert run("--markdown").stdout == page, "run: ferry-info --markdown >docs/settings.md"


@mark.tcp
class TestSettings:
    def test_value_default_and_origin(self):
        options = {"TCP_EAGER_LIMIT": " 64Ki\r", "env": {"MXM_RDMA_PORTS": "mlx5_0:1"}}
        listed = {
            it["name"].removeprefix(SETTING_PREFIX): (it["value"], it["origin"])
            for it in report("--settings", **options)["settings"]
        }
        assert listed["TCP_EAGER_LIMIT"] == ("64KiB", SETTING_PREFIX + "TCP_EAGER_LIMIT")
        assert listed["DEVICES"] == ("mlx5_0:1", "MXM_RDMA_PORTS")
        assert listed["TRANSPORT"] == ("auto", "default")
        text = run("--settings", **options).stdout
        assert "DEVICES=mlx5_0:1 (from MXM_RDMA_PORTS; the default is empty)\n      The RDMA ports" in text

    def test_each_default_is_shown_as_its_value(self):
        settings = report("--settings")["settings"]
        assert [it["value"] for it in settings] == [it["default"] for it in settings] != []

    def test_every_bad_value_is_named_and_the_rest_is_still_shown(self):
        seen = report(status=FAILS, CREDITS="0", MERGE="maybe")
        assert [it["value"] for it in seen["settings"] if not it["is_valid"]] == ["maybe", "0"]
        failures = [it["text"] for it in seen["findings"] if it["level"] == "failure"]
        assert len(failures) == 2 and "MERGE" in failures[0] and "from 1 to" in failures[1]
        finding(seen, "loopback", "ok")

    @mark.parametrize(
        ("name", "value", "phrase"),
        [
            (SETTING_PREFIX + "HUGEPAGES", "1", f"Did you mean {SETTING_PREFIX}HUGEPAGE?"),
            ("MXM_SHM_KCOPY_MODE", "off", "ignored"),
            ("MPIR_CVAR_NEMESIS_NETMOD", "tcp", "does not select ferry"),
        ],
    )
    def test_warnings_change_the_status_of_a_check_only(self, name, value, phrase):
        assert phrase in finding(report("--check", status=DEGRADED, env={name: value}), "settings", "warning")
        assert report(env={name: value})["status"] == "warning"


@mark.tcp
class TestTcp:
    @mark.parametrize(
        ("env", "offered"),
        [
            ({"MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE": "lo"}, "127.0.0.1"),
            ({"MPICH_INTERFACE_HOSTNAME": "127.0.0.9"}, "127.0.0.9"),
            ({"MPICH_INTERFACE_HOSTNAME": "127.0.0.9", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME": "::1"}, "::1"),
        ],
    )
    def test_offered_address(self, env, offered):
        assert report("--devices", env=env)["tcp"]["offered"] == [offered]

    @mark.parametrize(
        ("name", "value"),
        [
            ("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE", "nosuch0"),
            ("MPIR_CVAR_CH3_PORT_RANGE", "9:5"),
            ("MPICH_PORT_RANGE", "5000-5100"),
        ],
    )
    def test_bad_variable(self, name, value):
        text = finding(report("--check", status=FAILS, env={name: value}), "listener", "failure")
        assert name in text and value in text

    def test_port_range_that_is_taken_and_then_free(self):
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
            env = {"MPIR_CVAR_CH3_PORT_RANGE": f"{port}:{port}"}
            assert "taken" in finding(report(status=FAILS, env=env), "listener", "failure")
        assert report(env=env)["tcp"]["ports"] == [port, port]

    def test_few_descriptors(self):
        seen = report("--check", status=DEGRADED, outer=["prlimit", "--nofile=100"])
        assert re.search("100.*ulimit -n", finding(seen, "descriptors", "warning"))


@mark.tcp
class TestNode:
    def test_shared_memory_and_single_copy_work(self):
        seen = report("--check")
        assert "KiB for each rank" in finding(seen, "shared memory", "ok")
        assert finding(seen, "single copy", "ok").startswith("on:")

    def test_single_copy_is_forbidden(self):
        seen = report("--check", status=DEGRADED, outer=[built("faults/without_single_copy")])
        assert re.search("copied twice.*ptrace_scope", finding(seen, "single copy", "warning"))

    def test_no_shared_memory(self):
        seen = report("--check", status=DEGRADED, outer=["prlimit", "--fsize=100000"])
        assert "ulimit -f" in finding(seen, "shared memory", "warning")


@mark.tcp
class TestNoDevice:
    def test_tcp_is_chosen_and_works(self):
        seen = report()
        assert seen["rdma"] == {"chosen": None, "ports": []}
        assert "no RDMA device" in finding(seen, "transport", "ok")
        assert re.search(r"3 eager and 1 rendezvous .* over TCP", finding(seen, "loopback", "ok"))
        assert "RDMA ports\n  none\n" in run().stdout

    def test_verbs_is_required(self):
        assert "no RDMA device" in finding(report(status=FAILS, TRANSPORT="verbs"), "transport", "failure")

    def test_a_device_is_named(self):
        finding(report("--check", status=DEGRADED, DEVICES="mlx5_0"), "transport", "warning")


@mark.verbs
class TestOneDevice:
    def test_port_is_described(self):
        rdma = report("--devices")["rdma"]
        (port,) = rdma["ports"]
        assert rdma["chosen"] == "rxe0:1" and port["passed_over"] is None
        assert (port["state"], port["link_layer"], port["mtu"]) == ("active", "Ethernet", 4096)
        assert port["rate_gbps"] > 0
        addresses = [ipaddress.ip_address(gid["address"]).ipv4_mapped for gid in port["gids"]]
        assert ipaddress.ip_address("198.18.0.1") in addresses
        assert re.search(r"rxe0:1  chosen\n +active, Ethernet, .* MTU 4096\n +GID 0", run("--devices").stdout)

    def test_all_names_every_device(self):
        assert report("--devices", DEVICES="All")["rdma"]["chosen"] == "rxe0:1"

    def test_check_sends_through_the_device(self):
        before = packets_sent("rxe0")
        seen = report("--check")
        by_rdma = int(re.search(r"over rxe0:1: .* (\d+) by RDMA", finding(seen, "loopback", "ok"))[1])
        assert packets_sent("rxe0") - before >= by_rdma / 4096 > 0
        assert "on" in finding(seen, "registration cache", "ok").split(":")

    @mark.parametrize(("name", "value"), [("TRANSPORT", "tcp"), ("DEVICES", "^rxe0"), ("GID_INDEX", "77")])
    def test_setting_that_rules_the_port_out(self, name, value):
        seen = report(**{name: value})
        assert name in verdicts(seen)["rxe0"]
        finding(seen, "transport", "ok" if name == "TRANSPORT" else "warning")
        assert "over TCP" in finding(seen, "loopback", "ok")

    @mark.parametrize(("kibibytes", "phrase"), [(1024, "pools"), (8192, "large messages")])
    def test_little_locked_memory(self, kibibytes, phrase):
        limited = ["prlimit", f"--memlock={kibibytes << 10}", "setpriv", "--bounding-set=-ipc_lock"]
        seen = report("--check", status=DEGRADED, outer=limited)
        assert re.search(f"{kibibytes} KiB.*{phrase}.*ulimit -l", finding(seen, "locked memory", "warning"))
        assert "over rxe0:1" in finding(seen, "loopback", "ok")

    def test_without_userfaultfd(self):
        seen = report("--check", status=DEGRADED, outer=[built("faults/without_userfaultfd")])
        assert "userfaultfd" in finding(seen, "registration cache", "warning")

    def test_transfer_that_fails(self):
        # In a new network namespace, lo is down.
        seen = report("--check", status=FAILS, TRANSPORT="tcp", outer=["unshare", "--net"])
        assert "do not arrive over TCP" in finding(seen, "loopback", "failure")

    def test_huge_pages_remedy_works(self, fabric):
        remedy = finding(report("--check", status=DEGRADED, HUGEPAGE="on"), "huge pages", "warning")
        reserved = Path("/proc/sys/vm/nr_hugepages")
        fabric.callback(reserved.write_text, reserved.read_text())
        reserved.write_text(re.search(r"vm.nr_hugepages by (\d+)", remedy)[1])
        finding(report("--check", HUGEPAGE="on"), "huge pages", "ok")


@mark.verbs
class TestTwoDevices:
    def test_the_one_that_is_down_is_passed_over(self, fabric):
        # Its name comes first, so order alone would choose it.
        fabric.island("dark", "198.19.1.1", up=False)
        seen = report()
        assert verdicts(seen) == {"dark": "its state is down", "rxe0": None}
        assert seen["status"] == "ok" and "over rxe0:1" in finding(seen, "loopback", "ok")
        assert "dark:1  passed over: its state is down" in run("--devices").stdout
        seen = report("--check", status=DEGRADED, DEVICES="dark")
        assert "down" in finding(seen, "transport", "warning")

    @staticmethod
    def choices(**options):
        return [report("--devices", "--local-rank", rank, **options)["rdma"]["chosen"] for rank in "012"]

    def test_ranks_spread_over_equal_ports(self, fabric):
        fabric.cable()
        assert self.choices(DEVICES="left,right") == ["left:1", "right:1", "left:1"]

    def test_an_equal_port_that_reaches_no_other_is_passed_over(self, fabric):
        fabric.island("twin", "198.19.1.1")
        assert self.choices() == ["rxe0:1"] * 3
