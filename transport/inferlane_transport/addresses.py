"""Addresses as users write them: `HOST:PORT`, or an endpoint such as `tcp://HOST:PORT` or `ipc://PATH`."""

import ipaddress
from typing import NamedTuple

import zmq

from inferlane_schemas.errors import SetupError, quoted


class Address(NamedTuple):
    # An IPv6 address is held without its brackets.
    host: str
    # Text, because ZeroMQ takes "*" for any free port.
    port: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Split `HOST:PORT`, and check neither half."""
        host, _, port = text.rpartition(":")
        return cls(host.strip("[]"), port)

    @classmethod
    def of_endpoint(cls, endpoint: str) -> "Address":
        return cls.parse(endpoint.removeprefix("tcp://"))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def has_port_number(self) -> bool:
        return self.port.isascii() and self.port.isdecimal() and int(self.port) <= 65535

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None if the host is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """ZeroMQ also takes a network interface for a host, hence the two names."""
        return ip.is_loopback if (ip := self.ip) else self.host in ("lo", "lo0")


def check_endpoint(endpoint: str) -> None:
    scheme, _, rest = endpoint.partition("://")
    address = Address.parse(rest)
    if scheme == "ipc" and rest:
        if len(rest.encode()) > zmq.IPC_PATH_MAX_LEN:
            raise SetupError(f"{endpoint} is too long; an ipc path may have {zmq.IPC_PATH_MAX_LEN} bytes")
    elif not (scheme == "tcp" and address.host and (address.port == "*" or address.has_port_number)):
        raise SetupError(f"{quoted(endpoint)} is not an endpoint; write tcp://HOST:PORT or ipc://PATH")
