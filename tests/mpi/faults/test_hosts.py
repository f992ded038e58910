"""Jobs that span two test hosts, over TCP."""

import subprocess
import sys

import pytest

from harness import built

from .common import break_link, endpoints, port_name, refusal

INTERFACE = "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE"
REAL = ("198.19.0.1", "198.19.0.2")
FAST = ("198.19.7.1", "198.19.7.2")


def two_hosts(cluster, resolving=True):
    hosts = cluster.add_hosts("alpha", "beta")
    for host in hosts:
        # The same on every host, and listed before the real link.
        host.shell("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
        for other, address in zip(hosts, REAL, strict=True):
            if resolving:
                host.resolve(other.name, address)
    return hosts


def addresses_used(cluster, **options):
    result = cluster.start("faults/connections", "show_sockets", **options).wait()
    for host in cluster.hosts:
        assert f"ferry[{host.name}:" in result.stderr, result
    assert not result.log("warn"), result
    return {address.removeprefix("::ffff:") for address, _ in endpoints(result, "talks to")}


@pytest.mark.tcp
def test_job_spans_two_hosts_with_shared_memory_inside_each(cluster):
    two_hosts(cluster)
    cluster.link("eth0", *REAL)
    assert addresses_used(cluster, ranks=4) == set(REAL)


@pytest.mark.parametrize("own_address", ["127.0.1.1", None])
@pytest.mark.tcp
def test_real_link_is_found_when_the_host_name_is_no_help(cluster, own_address):
    for host in two_hosts(cluster, resolving=False):
        if own_address:
            host.resolve(host.name, own_address)
    cluster.link("eth0", *REAL)
    assert addresses_used(cluster) == set(REAL)


@pytest.mark.tcp
def test_interface_setting_is_obeyed(cluster):
    two_hosts(cluster)
    cluster.link("fast0", *FAST)
    cluster.link("eth0", *REAL)
    used = addresses_used(cluster, env={INTERFACE: "fast0"})
    assert used == set(FAST)
    assert "fast9" in refusal(cluster, "faults/connections", "pairs", env={INTERFACE: "fast9"})


def two_speeds(cluster):
    """The names lead to the slower link."""
    hosts = two_hosts(cluster)
    cluster.link("fast0", *FAST)
    cluster.link("eth0", *REAL)
    for host in hosts:
        host.set_speeds(eth0=1000, fast0=100000)
    return hosts


@pytest.mark.tcp
@pytest.mark.parametrize(("allowed", "expected"), [(None, FAST), ("^fast*", REAL), ("198.19.0.0/24", REAL)])
def test_fastest_allowed_link_is_used(cluster, allowed, expected):
    two_speeds(cluster)
    assert addresses_used(cluster, settings={"INTERFACES": allowed}) == set(expected)


@pytest.mark.tcp
def test_black_hole_on_the_fastest_link_is_passed_over(cluster):
    for host, other in zip(two_speeds(cluster), reversed(FAST), strict=True):
        host.shell(f"ip neighbour replace {other} lladdr 02:00:00:00:00:01 dev fast0")
    assert addresses_used(cluster) == set(REAL)


STRANGER = """
import socket, sys
listener = socket.create_server((sys.argv[1], 20000))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.tcp
def test_silent_stranger_at_the_fastest_address_is_passed_over(cluster):
    hosts = two_hosts(cluster)
    cluster.link("eth0", *REAL)
    # Each host's fast link leads to a third, which has the other's address.
    for host, own, other in zip(hosts, FAST, reversed(FAST), strict=True):
        third = cluster.make_host(f"beside-{host.name}")
        host.shell(f"ip link add fast0 type veth peer name fast0 netns {third.holder.pid}")
        for end, address in (host, own), (third, other):
            end.shell(f"ip address add {address}/24 dev fast0; ip link set fast0 up")
        host.set_speeds(eth0=1000, fast0=100000)
        words = [*third.enter, sys.executable, "-c", STRANGER, other]
        stranger = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cluster.callback(stranger.communicate, timeout=10)
        assert stranger.stdout.readline()
    # The launcher would take the port itself.
    assert addresses_used(cluster, inner=["env", "MPIR_CVAR_CH3_PORT_RANGE=20000:20000"]) == set(REAL)


@pytest.mark.tcp
@pytest.mark.parametrize("addresses", [REAL, ("fd00::1", "fd00::2")])
def test_interfaces_are_found_without_netlink(cluster, addresses):
    two_hosts(cluster, resolving=False)
    cluster.link("eth0", *addresses)
    cluster.link("launcher0", *FAST)
    options = {"inner": [built("faults/without_netlink")], "settings": {"INTERFACES": "^launcher0"}}
    assert addresses_used(cluster, **options) == set(addresses)


@pytest.mark.tcp
def test_localhost_in_the_host_list_is_reached_from_another_host(cluster):
    cluster.add_hosts("localhost", "beta")
    cluster.link("eth0", *REAL)
    result = cluster.start("faults/connections", "show_sockets").wait()
    assert "127.0.0.1" not in {address for address, _ in endpoints(result, "listens on")}


@pytest.mark.tcp
def test_peer_to_which_there_never_was_a_route_fails_at_once(cluster):
    for host, address in zip(two_hosts(cluster), ("198.19.8.1", "198.19.9.1"), strict=True):
        host.shell(f"ip link add apart0 up type bridge; ip address add {address}/24 dev apart0")
    cluster.link("eth0", *REAL)
    settings = {"INTERFACES": "apart0,docker0", "LINK_TIMEOUT": 600}
    error = refusal(cluster, "faults/connections", "pairs", settings=settings)
    assert "unreachable; nor to 172.17.0.1" in error and "died" not in error


@pytest.mark.tcp
def test_port_name_fits_with_long_host_names_and_many_ipv6_addresses(cluster):
    hosts = cluster.add_hosts("a" * 63, "b" * 63)
    for network in range(8):
        prefix = f"fd12:3456:789a:bcd{network}:1111:2222:3333"
        cluster.link(f"eth{network}", f"{prefix}:aaaa", f"{prefix}:bbbb")

    def start_on(host, *arguments):
        # The launcher stays on the host's loopback, and must not tell the rank to do the same.
        options = {"outer": host.enter, "mpiexec": ["-disable-hostname-propagation"]}
        return cluster.mpi.start("faults/connections", *arguments, ranks=1, **options)

    server = start_on(hosts[0], "serve_once")
    name = port_name(server)
    assert len(name) < 255
    start_on(hosts[1], "connect_once", 1, name).wait()
    server.wait()


@pytest.mark.verbs  # Only the guest's kernel is sure to have netem.
def test_silently_cut_link_times_out(cluster):
    hosts = two_hosts(cluster)
    cluster.link("eth0", *REAL)

    def on_both(command):
        for host in hosts:
            host.shell(command)

    break_link(
        cluster.start("faults/death", "broken_link", settings={"LINK_TIMEOUT": 2}),
        cluster.folder,
        cut=lambda: on_both("tc qdisc add dev eth0 root netem loss 100%"),
        mend=lambda: on_both("tc qdisc delete dev eth0 root"),
    )


@pytest.mark.tcp
@pytest.mark.parametrize(
    ("program", "background", "callers"),
    # A rank's thread could take the other's call before the rank has made its own.
    [(("programs/traffic", "exchange"), "off", 2), (("faults/in_turn", "call_each"), "on", 1)],
)
def test_ranks_that_share_a_host_name_but_no_memory_use_the_network(cluster, program, background, callers):
    alpha, beta = two_hosts(cluster)
    cluster.link("eth0", *REAL)
    contain = f'[ $PMI_RANK = 0 ] || set -- nsenter --target={beta.holder.pid} --net "$@"; exec "$@"'
    inner = ["env", "-u", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "sh", "-c", contain, "sh"]
    result = cluster.mpi.run(
        *program,
        cliques=1,
        hosts="alpha",
        outer=alpha.enter,
        inner=inner,
        settings={"BACKGROUND": background},
    )
    assert result.total("shm_messages") == 0 and result.total("tcp_connections_total") == 2, result
    # Ranks in different namespaces cannot agree on who speaks, so each caller does.
    warnings = result.log("warn")
    assert len(warnings) == callers, result
    assert all("instead of shared memory" in line and "network namespace" in line for line in warnings)
