"""The brokers that a list of endpoints stands for. A host name stands for each of its addresses."""

import socket
import threading
from collections.abc import Sequence
from itertools import chain

from inferlane_schemas.errors import SetupError
from inferlane_transport.addresses import Address, check_endpoint

LOOK_UP_EVERY_S = 2.0
# How long a start waits for the first DNS lookup. After that, the addresses arrive in the background.
_FIRST_LOOK_S = 0.1


def _is_fixed(endpoint: str) -> bool:
    address = Address.of_endpoint(endpoint)
    return endpoint.startswith("ipc://") or address.host.lower() == "localhost" or address.ip is not None


def _look_up(endpoint: str) -> list[str]:
    host, port = Address.of_endpoint(endpoint)
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return []
    # A host with both kinds of address is one broker, and not two.
    hosts = [each for each in found if ":" not in each] or found
    return [f"tcp://{Address(each, port)}" for each in sorted(hosts)]


class Addresses:
    """Keeps the brokers' addresses in `current`. A DNS lookup can take seconds, so a thread makes them."""

    def __init__(self, endpoints: str | Sequence[str]) -> None:
        given = [endpoints] if isinstance(endpoints, str) else list(dict.fromkeys(endpoints))
        if not given:
            raise SetupError("give at least one endpoint")
        for endpoint in given:
            check_endpoint(endpoint)
        self._found = {endpoint: [endpoint] if _is_fixed(endpoint) else [] for endpoint in given}
        self._closed = threading.Event()
        self._publish()
        if names := [endpoint for endpoint in given if not self._found[endpoint]]:
            looked = threading.Event()
            threading.Thread(target=self._follow, args=(names, looked), name="addresses", daemon=True).start()
            looked.wait(_FIRST_LOOK_S)

    def __str__(self) -> str:
        return ", ".join(
            endpoint if found else f"{endpoint} (the name has no address)"
            for endpoint, found in self._found.items()
        )

    def _publish(self) -> None:
        self.current = tuple(dict.fromkeys(chain.from_iterable(self._found.values())))

    def _follow(self, names: list[str], looked: threading.Event) -> None:
        while True:
            for name in names:
                # While DNS is down, the brokers are most likely where they were.
                self._found[name] = _look_up(name) or self._found[name]
            self._publish()
            looked.set()
            if self._closed.wait(LOOK_UP_EVERY_S):
                return

    def close(self) -> None:
        self._closed.set()
