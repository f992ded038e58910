"""Further Soft-RoCE devices in the guest, beside rxe0."""

import time
from contextlib import ExitStack
from pathlib import Path

from .common import shell


def port_file(device, name):
    return Path(f"/sys/class/infiniband/{device}/ports/1/{name}").read_text().strip()


def packets_sent(device):
    return int(port_file(device, "hw_counters/sent_pkts"))


class Fabric(ExitStack):
    """Each device lies on a link of the same name. Leaving the `with` block removes them all."""

    def attach(self, device, addresses, up):
        shell(
            "".join(f"ip address add {address}/24 dev {device}\n" for address in addresses)
            + f"rdma link add {device} type rxe netdev {device}"
        )
        self.callback(shell, f"rdma link delete {device}")
        deadline = time.monotonic() + 10
        while ("ACTIVE" in port_file(device, "state")) != up:
            assert time.monotonic() < deadline, f"{device} is {port_file(device, 'state')}"
            time.sleep(0.05)

    def island(self, device, address, up=True):
        """A device that reaches only itself."""
        shell(f"ip link add {device} mtu 9000 {'up' if up else 'down'} type dummy")
        self.callback(shell, f"ip link delete {device}")
        self.attach(device, [address], up)

    def cable(self, left=("198.19.0.1",), right=("198.19.0.2",), mtus=(9000, 9000), suffix=""):
        """The devices `left` and `right`, which reach each other only between addresses of one network."""
        ends = f"left{suffix}", f"right{suffix}"
        shell(f"ip link add {ends[0]} mtu {mtus[0]} type veth peer name {ends[1]} mtu {mtus[1]}")
        self.callback(shell, f"ip link delete {ends[0]}")
        shell(f"""
            for end in {" ".join(ends)}; do
                echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
                echo 2 >/proc/sys/net/ipv4/conf/$end/arp_ignore
                echo 1 >/proc/sys/net/ipv6/conf/$end/disable_ipv6
                ip link set $end up
            done
        """)
        self.attach(ends[0], left, up=True)
        self.attach(ends[1], right, up=True)


def shape(netem, *devices):
    """Spoils what leaves these devices. With no words for netem, mends them."""
    action = f"replace dev {{}} root netem {netem}" if netem else "delete dev {} root"
    shell("\n".join(f"tc qdisc {action.format(device)}" for device in devices))
