"""ferry-fabric, on fabrics with known faults. Its own unit tests judge large ones."""

import json
import re
import shlex
import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

from pytest import mark

from harness import MPICH, Job
from open_mpi import LOCAL

from .common import by_rank
from .fabric import shape
from .hosts import ENTER

TOOL = MPICH / "bin/ferry-fabric"
SVG = "{http://www.w3.org/2000/svg}"
BRIEF = ["--time", "40ms", "--json", "out.json"]
IMPATIENT = [*BRIEF, "--timeout", "1s"]
OK, FAILURE, MISUSE, WARNING = range(4)


class Rack:
    """Hosts on two switches: `fab`, which is under test, and `mgmt`, which the launcher uses."""

    def __init__(self, cluster, count):
        self.cluster = cluster
        self.hosts = cluster.add_hosts(*(f"node{rank}" for rank in range(count)))
        switches = cluster.make_host("switches")
        switches.shell("ip link add fab up type bridge; ip link add mgmt up type bridge")
        for rank, host in enumerate(self.hosts):
            for network, address in {"fab": self.address(rank), "mgmt": f"198.19.9.{rank + 1}"}.items():
                switches.shell(f"""
                    ip link add {network}{rank} up master {network} type veth \
                        peer name {network} netns {host.holder.pid}
                """)
                host.shell(f"ip address add {address}/24 dev {network}; ip link set {network} up")
        cluster.addresses = ["198.19.9.1"]

    @staticmethod
    def address(rank):
        return f"198.19.0.{rank + 1}"

    def cut(self, rank, *others):
        """Its packets for the others vanish, with no error."""
        for other in others:
            self.hosts[rank].shell(f"ip neighbour replace {self.address(other)} lladdr 2:0:0:0:0:1 dev fab")

    def throttle(self, rank, other):
        """What it sends to the other crawls at 5 MB/s."""
        self.hosts[rank].shell(f"""
            tc qdisc add dev fab root handle 1: htb
            tc class add dev fab parent 1: classid 1:1 htb rate 40mbit quantum 1514
            tc filter add dev fab parent 1: protocol ip u32 match ip dst {self.address(other)} flowid 1:1
        """)

    def check(self, *arguments, interfaces="fab", **options):
        options |= {"ranks": len(self.hosts), "settings": {"INTERFACES": interfaces}}
        return self.cluster.start(TOOL, *arguments, **options).wait(check=False)


def report(mpi, result, status):
    assert result.status == status, result
    return json.loads((mpi.folder / "out.json").read_text())


def findings(found):
    return [(it["trouble"], it["nodes"], it["ports"], it["paths"]) for it in found["findings"]]


def flawed(found):
    return {tuple(it["ranks"]): it["flaws"][0]["trouble"] for it in found["paths"] if it["flaws"]}


def captions(file):
    """Each cell's caption and colour. Those of the bandwidths come first."""
    cells = ElementTree.parse(file).iterfind(f".//{SVG}rect[{SVG}title]")
    return [(cell.findtext(f"{SVG}title"), cell.get("fill")) for cell in cells]


def assert_sound(found, ranks, transport):
    assert found["status"] == "ok" and found["findings"] == [], found
    assert [tuple(it["ranks"]) for it in found["paths"]] == list(combinations(range(ranks), 2))
    for path in found["paths"]:
        assert path["transport"] == transport and 0 < path["latency"] < 1 and min(path["bandwidth"]) > 0


@mark.tcp
@mark.alone
def test_sound_fabric(mpi, cluster):
    result = Rack(cluster, 5).check(*BRIEF, "--size", "256 KiB", "--svg", "out.svg")
    found = report(mpi, result, OK)
    assert_sound(found, 5, "tcp")
    assert {str(it["ports"]) for it in found["paths"]} == {str([["fab"], ["fab"]])}
    assert max(max(it["size"]) for it in found["paths"]) == 256 << 10
    assert len(re.findall(r"^  node\d \(fab\) +node\d \(fab\) +tcp .* ok$", result.stdout, re.M)) == 10
    assert result.stderr.count("ferry-fabric: measuring in 5 rounds") == 1 and not result.log("warn"), result
    assert len(captions(mpi.folder / "out.svg")) == 2 * 20


@mark.tcp
@mark.alone
def test_cut_link_and_slow_link(mpi, cluster):
    rack = Rack(cluster, 5)
    rack.cut(1, 3)
    rack.throttle(4, 2)
    result = rack.check(*IMPATIENT, "--size", "4k", "--svg", "out.svg")
    found = report(mpi, result, FAILURE)
    assert flawed(found) == {(1, 3): "dead", (2, 4): "slow"}, result
    assert findings(found) == [("dead", ["node1", "node3"], [], 1), ("slow", ["node2", "node4"], [], 1)]
    there, back = next(it["bandwidth"] for it in found["paths"] if it["ranks"] == [2, 4])
    assert 1e6 < back < 10e6 < there, result
    assert "FAILURE  node1 - node3: the path is dead" in result.stdout, result
    assert f"node1 calls node3 at {rack.address(3)}" in result.stdout, result
    assert "WARNING  node2 (fab) - node4 (fab): the path is slow" in result.stdout, result
    cells = captions(mpi.folder / "out.svg")
    assert {text for text, fill in cells if fill == "#000000"} == {
        "node1 to node3: dead",
        "node3 to node1: dead",
    }
    colours = {text.partition(":")[0]: fill for text, fill in cells[:20]}
    assert colours["node4 to node2"] == "#bd0026" != colours["node2 to node4"], cells


@mark.tcp
@mark.alone
def test_node_cut_from_all(mpi, cluster):
    rack = Rack(cluster, 4)
    # It is the one that reports, too.
    rack.cut(0, 1, 2, 3)
    result = rack.check(*IMPATIENT)
    assert findings(report(mpi, result, FAILURE)) == [("dead", ["node0"], [], 3)], result
    assert "node0: 3 of its 3 paths are dead" in result.stdout, result


@mark.tcp
@mark.alone
def test_slow_port(mpi, cluster):
    rack = Rack(cluster, 4)
    rack.hosts[1].shell("tc qdisc add dev fab root tbf rate 80mbit burst 64k latency 50ms")
    result = rack.check(*BRIEF, "--size", "4k")
    assert findings(report(mpi, result, WARNING)) == [("slow", ["node1"], ["fab"], 3)], result
    assert "node1 (fab): 3 of its 3 paths are slow" in result.stdout, result


@mark.tcp
def test_node_that_cannot_be_called(mpi, cluster):
    rack = Rack(cluster, 4)
    # As a firewall would, it drops the replies of its listener, and lets its own calls through.
    rack.hosts[1].shell("ip rule add ipproto tcp sport 23000-23009 blackhole")
    result = rack.check(*IMPATIENT, env={"MPIR_CVAR_CH3_PORT_RANGE": "23000:23009"})
    found = report(mpi, result, FAILURE)
    assert findings(found) == [("dead", ["node1"], [], 3)], result
    assert all("calls node1 at" in flaw["detail"] for it in found["paths"] for flaw in it["flaws"]), found


@mark.tcp
def test_node_that_is_reached_through_another_network(mpi, cluster):
    rack = Rack(cluster, 4)
    rack.hosts[2].shell("ip link set fab down")
    result = rack.check(*BRIEF, interfaces="fab,mgmt")
    assert findings(report(mpi, result, WARNING)) == [("detour", ["node2"], [], 3)], result
    assert "reaches node2 through mgmt, and not through fab" in result.stdout, result


@mark.tcp
def test_damaged_data(mpi):
    result = mpi.run(TOOL, *BRIEF, ranks=4, preload="faults/preload_garble", check=False)
    found = report(mpi, result, FAILURE)
    assert findings(found) == [("damaged", [found["nodes"][2]["name"]], [], 3)], result
    assert "is not the one that was sent" in result.stdout, result


@mark.tcp
def test_node_on_which_ferry_cannot_start(mpi):
    result = mpi.run(TOOL, *BRIEF, ranks=3, inner=by_rank("CREDITS", "many", 8, 8), check=False)
    found = report(mpi, result, FAILURE)
    assert flawed(found) == {(0, 1): "untried", (0, 2): "untried"} and len(found["findings"]) == 1, result
    assert 'FERRY_CREDITS="many" is not valid' in result.stdout, result


@mark.tcp
def test_hostile_host_names_stay_text(mpi, cluster):
    names = ["</text><script>alert(1)</script>", "\x1b[2J\n  ok\u202e\x07", "a\"b'&amp; ]]> cmd=abort\\"]
    rack = Rack(cluster, len(names))
    for host, name in zip(rack.hosts, names, strict=True):
        host.shell(shlex.join([sys.executable, "-c", f"import socket; socket.sethostname({name!r})"]))
    rack.cut(0, 1)
    result = rack.check(*IMPATIENT, "--svg", "out.svg")
    assert [it["host"] for it in report(mpi, result, FAILURE)["nodes"]] == names

    shown = [names[0], r"\u{1b}[2J\n  ok\u{202e}\u{7}", names[2]]
    assert all(line.isprintable() for line in result.stdout.split("\n")), result
    assert f"{shown[0]} - {shown[1]}: the path is dead" in result.stdout and shown[2] in result.stdout, result
    picture = ElementTree.parse(mpi.folder / "out.svg")
    assert {it.tag.removeprefix(SVG) for it in picture.iter()} == {"svg", "g", "rect", "text", "title"}
    assert set(shown) <= {it.text for it in picture.iter(f"{SVG}text")}


@mark.tcp
def test_json_in_place_of_the_table_for_some_rounds(mpi):
    result = mpi.run(TOOL, "--time", "40ms", "--rounds", 2, "--quiet", "--json", ranks=6)
    assert len(json.loads(result.stdout)["paths"]) == 6 and "ferry-fabric:" not in result.stderr, result


@mark.tcp
def test_alone(mpi):
    result = mpi.run(TOOL, ranks=1, check=False)
    assert result.status == MISUSE and "only one rank" in result.stderr and not result.stdout, result
    for variables, complaint in [
        ({}, "no launcher"),
        ({"PMI_FD": "99", "PMI_RANK": "0", "PMI_SIZE": "2"}, "PMI_FD=99 is not an open socket"),
    ]:
        result = subprocess.run([TOOL], env=variables, capture_output=True, text=True, timeout=10)
        assert result.returncode == MISUSE and complaint in result.stderr and not result.stdout, result
    assert "Exit status:" in subprocess.check_output([TOOL, "--help"], text=True, timeout=10)


@mark.tcp
@mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--size 0", "expected a size from 1 to 1GiB"),
        ("--timeout 30", "with its unit"),
        ("--time 0s", "from 1ms"),
        ("--tolerance nan", "a number above 1"),
        ("--rounds 0", "a whole number above 0"),
        ("--sise 1k", "unexpected argument"),
        ("--json kept --svg missing/out.svg", "cannot write missing/out.svg: No such file"),
        ("--json new --svg .", "cannot write .: Is a directory"),
        ("--json kept --svg ./kept", "the same place"),
        ("--json --svg -", "the same place"),
    ],
)
def test_misuse_is_told_once_before_the_measuring(mpi, arguments, complaint):
    (mpi.folder / "kept").write_text("last week's")
    result = mpi.run(TOOL, *arguments.split(), ranks=3, check=False)
    assert result.status == MISUSE and result.stderr.count(complaint) == 1, result
    assert not result.transports and not result.stdout, result
    assert (mpi.folder / "kept").read_text() == "last week's" and not (mpi.folder / "new").exists()


@mark.tcp
def test_disk_that_fills_up_loses_no_other_output(mpi):
    result = mpi.run(TOOL, "--time", "40ms", "--json", "/dev/full", "--svg", "out.svg", check=False)
    assert result.status == MISUSE and "cannot write /dev/full: No space left" in result.stderr, result
    assert "none stands out" in result.stdout and len(captions(mpi.folder / "out.svg")) == 4, result


@mark.tcp
@mark.alone
def test_under_open_mpi(mpi, cluster):
    rack = Rack(cluster, 4)
    rack.cut(0, 3)
    launch = {"plm": "rsh", "plm_rsh_agent": ENTER, "plm_rsh_no_tree_spawn": 1, "oob_tcp_if_include": "mgmt"}
    launch |= {"odls_base_sigkill_timeout": 0}
    # Without the last, the cut pair would get through by `mgmt`.
    parameters = LOCAL | launch | {"mtl_ferry_transport": "tcp", "mtl_ferry_interfaces": "fab"}
    words = [*rack.hosts[0].enter, "mpiexec.openmpi", "--allow-run-as-root", "--map-by", "ppr:1:node"]
    words += [word for parameter in parameters.items() for word in ("--mca", *parameter)]
    words += ["--host", ",".join(host.name for host in rack.hosts), TOOL, *IMPATIENT]
    variables = {"HWLOC_PLUGINS_PATH": "/nonexistent", "TMPDIR": str(mpi.folder)}
    mpi.jobs.append(Job([str(word) for word in words], variables, mpi.folder / "mpirun", 60, None))
    result = mpi.jobs[-1].wait(check=False)
    found = report(mpi, result, FAILURE)
    assert findings(found) == [("dead", ["node0", "node3"], [], 1)] and len(found["paths"]) == 6, result
    assert {it["why_tcp"] for it in found["nodes"]} == {"mtl_ferry_transport is tcp"}


def test_transport_and_ports_are_named(mpi):
    # Soft-RoCE keeps closed queue pairs for a while, which must not leave a later pair with datagrams.
    found = report(mpi, mpi.run(TOOL, *BRIEF, ranks=3, settings={"QUEUE_PAIRS": 2}), OK)
    assert_sound(found, 3, mpi.transport)
    port = "rxe0:1" if mpi.transport == "verbs" else "lo"
    assert all(it["ports"] == [[port], [port]] for it in found["paths"]), found


@mark.verbs
def test_node_that_falls_back_to_tcp(mpi):
    result = mpi.run(TOOL, *BRIEF, ranks=3, inner=by_rank("TRANSPORT", "auto", "tcp", "auto"), check=False)
    found = report(mpi, result, WARNING)
    assert [it["transport"] for it in found["paths"]] == ["tcp", "verbs", "tcp"], result
    assert findings(found) == [("fallback", ["guest:1"], [], 2)], result


@mark.verbs
@mark.heavy
def test_second_cable_that_is_silent(mpi, fabric):
    fabric.cable()
    fabric.cable(["198.19.1.1"], ["198.19.1.2"], suffix="2")
    inner = by_rank("DEVICES", "left,left2", "right,right2")
    found = report(mpi, mpi.run(TOOL, *BRIEF, inner=inner), OK)
    assert found["paths"][0]["ports"] == [["left2:1", "left:1"], ["right2:1", "right:1"]], found
    shape("loss 100%", "left2")
    result = mpi.run(TOOL, *BRIEF, inner=inner, check=False)
    assert flawed(report(mpi, result, WARNING)) == {(0, 1): "detour"}, result
    assert "guest:0 (left2:1) - guest:1 (right2:1): the path leaves out a port" in result.stdout, result
