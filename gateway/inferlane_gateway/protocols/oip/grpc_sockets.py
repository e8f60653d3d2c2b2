"""Closes one of gRPC's connections. Its Python server can neither do that nor cancel a stuck write."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from urllib.parse import unquote

from inferlane_gateway import log
from inferlane_transport.addresses import Address
from inferlane_transport.descriptors import borrowed_socket


def hang_up(port: int, peer: str) -> None:
    """`port` is the server's. `peer` is gRPC's name for the caller, such as `ipv4:127.0.0.1:50000`."""
    host, peer_port = Address.parse(unquote(peer).partition(":")[2])
    wanted = (port, _plain(host), int(peer_port))
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        # Other descriptors are files, have no peer, or have been closed since the listing.
        with suppress(OSError), borrowed_socket(descriptor) as found:
            if found.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            found_host, found_port = found.getpeername()[:2]
            if (found.getsockname()[1], _plain(found_host), found_port) == wanted:
                found.shutdown(socket.SHUT_RDWR)
                log.warning("closed the gRPC connection from %s: it reads nothing, and others wait", peer)
                return


def _plain(host: str) -> IPv4Address | IPv6Address:
    """gRPC serves IPv4 through IPv6 sockets."""
    address = ip_address(host.partition("%")[0])
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
