"""Two test hosts on one link. Each is a process that holds namespaces, so nothing outlives it."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from .common import shell

ENTER = Path(__file__).with_name("enter-host")


def hold(words):
    """Starts a process that keeps the namespaces which `words` make, until its input closes."""
    command = [*words, "sh", "-c", "echo ready; exec cat"]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"ready\n", f"failed: {command}"
    return holder


class Host:
    def __init__(self, name, folder, become_root):
        self.name = name
        self.names = folder / f"{name}.hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self.holder = hold([*become_root, "unshare", "--net", "--uts", "--mount"])
        (folder / f"{name}.pid").write_text(str(self.holder.pid))
        target = f"--target={self.holder.pid}"
        self.enter = [*become_root, "nsenter", target, "--net", "--uts", "--mount", f"--wd={folder}"]
        self.shell(f"""
            hostname {name}; ip link set lo up; mount --bind {self.names} /etc/hosts
            echo 'hosts: files' >{name}.nss; mount --bind {folder}/{name}.nss /etc/nsswitch.conf
        """)

    def set_speeds(self, **speeds):
        """Has sysfs show these, in Mb/s."""
        self.shell("mount -t tmpfs speeds /sys/class/net")
        for name, speed in speeds.items():
            self.shell(f"mkdir /sys/class/net/{name}; echo {speed} >/sys/class/net/{name}/speed")

    def shell(self, script):
        shell(script, self.enter)

    def resolve(self, name, address):
        with self.names.open("a") as names:
            names.write(f"{address} {name}\n")


class Cluster(ExitStack):
    def __init__(self, mpi):
        super().__init__()
        self.mpi = mpi
        self.folder = mpi.folder
        self.hosts = []
        self.addresses = []
        self.become_root = []
        if not os.environ.get("FERRY_GUEST"):
            owner = hold(["unshare", "--user", "--map-root-user"])
            self.callback(owner.communicate, timeout=10)
            self.become_root = ["nsenter", f"--target={owner.pid}", "--user", "--preserve-credentials"]

    def make_host(self, name):
        """A host on which no rank runs."""
        host = Host(name, self.folder, self.become_root)
        self.callback(host.holder.communicate, timeout=10)
        return host

    def add_hosts(self, *names):
        self.hosts += map(self.make_host, names)
        return self.hosts

    def link(self, name, *addresses):
        """Joins the two hosts. The launcher uses the last link made."""
        first, second = self.hosts
        first.shell(f"ip link add {name} type veth peer name {name} netns {second.holder.pid}")
        for host, address in zip(self.hosts, addresses, strict=True):
            suffix = "/64 nodad" if ":" in address else "/24"
            host.shell(f"ip address add {address}{suffix} dev {name}; ip link set {name} up")
        self.addresses = addresses

    def start(self, program, *arguments, **options):
        """Starts mpiexec on the first host, which deals the ranks to the hosts in turn."""
        return self.mpi.start(
            program,
            *arguments,
            hosts=",".join(host.name for host in self.hosts),
            outer=self.hosts[0].enter,
            mpiexec=["-launcher", "rsh", "-launcher-exec", ENTER, "-localhost", self.addresses[0]],
            env={"MPIR_CVAR_NOLOCAL": None} | options.pop("env", {}),
            **options,
        )
