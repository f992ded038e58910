"""Two test hosts on one link. Each is a process that holds namespaces, so nothing outlives it."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

from .common import shell

ENTER = Path(__file__).with_name("enter-host")


class Host:
    def __init__(self, name, folder):
        self.name = name
        self.names = folder / f"{name}.hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        set_up = 'hostname "$1"; mount --bind "$2" /etc/hosts; ip link set lo up; echo ready; exec cat'
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-ec", set_up, "host", name, self.names],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.holder.stdout.readline() == b"ready\n", f"could not make the host {name}"
        (folder / f"{name}.pid").write_text(str(self.holder.pid))
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount", f"--wd={folder}"]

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

    def add_hosts(self, *names):
        for name in names:
            self.hosts.append(Host(name, self.folder))
            self.callback(self.hosts[-1].holder.communicate, timeout=10)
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
