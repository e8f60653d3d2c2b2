"""Hosts on one machine: network namespaces joined by a bridge, which has a namespace of its own too."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    def __init__(self, stack, hosts_file):
        self.addresses = {}
        self._stack, self._hosts_file = stack, hosts_file
        self._switch = self._add_namespace("switch")
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")

    @staticmethod
    def _namespace(host):
        return f"inferlane-{os.getpid()}-{host}"

    def _add_namespace(self, host):
        ip("netns", "add", self._namespace(host))
        self._stack.callback(ip, "netns", "delete", self._namespace(host))
        return self._namespace(host)

    def add(self, host):
        inside = self._add_namespace(host)
        self.addresses[host] = address = f"10.77.0.{len(self.addresses) + 1}"
        ip("-n", self._switch, "link", "add", host, "type", "veth", "peer", "name", "eth0", "netns", inside)
        ip("-n", self._switch, "link", "set", host, "master", "bridge0", "up")
        ip("-n", inside, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            ip("-n", inside, "link", "set", device, "up")

    def name(self, name, hosts):
        self._hosts_file.write_text("".join(f"{self.addresses[host]} {name}\n" for host in hosts))

    def on(self, host):
        """The start of a command line that runs there. `ip netns exec` keeps the mount to that command."""
        with_hosts = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', str(self._hosts_file)]
        return ["ip", "netns", "exec", self._namespace(host), *with_hosts]

    def cut(self, host):
        """Packets vanish, and no connection is closed."""
        ip("-n", self._switch, "link", "set", host, "nomaster")

    def mend(self, host):
        ip("-n", self._switch, "link", "set", host, "master", "bridge0")


@contextmanager
def network(folder):
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the `ip` program, from iproute2")
    with ExitStack() as stack:
        try:
            made = Network(stack, folder / "hosts")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"no privilege to make network namespaces: {error.stderr.decode().strip()}")
        yield made
