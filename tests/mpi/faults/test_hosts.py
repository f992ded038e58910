"""Jobs that span two test hosts, over TCP. Making hosts needs root, so these are part of the guest's run."""

import pytest

from .common import break_link, endpoints, port_name, refusal

pytestmark = pytest.mark.verbs

INTERFACE = "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE"
REAL = ("198.19.0.1", "198.19.0.2")


def two_hosts(cluster, resolving=True):
    hosts = cluster.add_hosts("alpha", "beta")
    for host in hosts:
        # The same on every host, and listed before the real link.
        host.shell("ip link add docker0 up type dummy; ip address add 172.17.0.1/16 dev docker0")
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


def test_job_spans_two_hosts_with_shared_memory_inside_each(cluster):
    two_hosts(cluster)
    cluster.link("eth0", *REAL)
    assert addresses_used(cluster, ranks=4) == set(REAL)


@pytest.mark.parametrize("own_address", ["127.0.1.1", None])
def test_real_link_is_found_when_the_host_name_is_no_help(cluster, own_address):
    for host in two_hosts(cluster, resolving=False):
        if own_address:
            host.resolve(host.name, own_address)
    cluster.link("eth0", *REAL)
    assert addresses_used(cluster) == set(REAL)


def test_interface_setting_is_obeyed(cluster):
    two_hosts(cluster)
    cluster.link("fast0", "198.19.7.1", "198.19.7.2")
    cluster.link("eth0", *REAL)
    used = addresses_used(cluster, env={INTERFACE: "fast0"})
    assert used == {"198.19.7.1", "198.19.7.2"}
    assert "fast9" in refusal(cluster, "faults/connections", "pairs", env={INTERFACE: "fast9"})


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
