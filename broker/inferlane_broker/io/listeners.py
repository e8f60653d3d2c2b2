"""The broker's listening sockets, and who may connect to them."""

import errno
import fcntl
import logging
import socket
from contextlib import ExitStack
from pathlib import Path

import zmq

from inferlane_schemas.config.tables import SecurityConfig
from inferlane_schemas.errors import SetupError
from inferlane_transport import keys
from inferlane_transport.addresses import Address, check_endpoint
from inferlane_transport.descriptors import raise_descriptor_limit
from inferlane_transport.sockets import LINGER_MS, Socket

log = logging.getLogger("inferlane.broker")


# For `clients` and for `workers`, the public key in each file.
Admitted = dict[str, dict[Path, bytes]]
# A connection that has not finished its handshake by then is closed. ZeroMQ's default is 30 s.
_HANDSHAKE_MS = 10_000


def read_admitted(security: SecurityConfig | None) -> Admitted:
    """Raises SetupError."""
    if not security:
        return {}
    return {"clients": keys.read_allowed(security.clients), "workers": keys.read_allowed(security.workers)}


class Listeners:
    """Owns the ZeroMQ context, and undoes every bind when closed."""

    def __init__(self, security: SecurityConfig | None, insecure: bool) -> None:
        self._cleanup = ExitStack()
        self._insecure = insecure
        self._pair = security and keys.read_pair(security.key)
        self._admit(read_admitted(security))
        # Each client takes a descriptor, and two more for its shared memory.
        raise_descriptor_limit()
        self._context = zmq.Context()
        self._cleanup.callback(self._context.term)
        if security:
            from zmq.auth.thread import ThreadAuthenticator

            authenticator = ThreadAuthenticator(self._context)
            authenticator.start()
            self._cleanup.callback(authenticator.stop)
            for domain in self.admitted:
                authenticator.configure_curve_callback(domain, self)

    def read_keys(self, security: SecurityConfig) -> None:
        """Raises SetupError if a key cannot be read. Even then, keys whose files have gone are removed."""
        if not (earlier := self.admitted):
            return
        try:
            self._admit(read_admitted(security))
        except SetupError:
            self._admit(
                {name: {f: key for f, key in old.items() if f.exists()} for name, old in earlier.items()}
            )
            raise
        finally:
            for name, by_file in self.admitted.items():
                if by_file != earlier[name]:
                    log.info("the keys of %s have changed; %d are admitted", name, len(by_file))

    def _admit(self, admitted: Admitted) -> None:
        self.admitted = admitted
        self._keys = {domain: frozenset(by_file.values()) for domain, by_file in admitted.items()}

    def admits(self, domain: str, key: bytes) -> bool:
        return key in self._keys[domain]

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's authenticator calls this, from its own thread, for each new connection."""
        if not (is_admitted := self.admits(domain, key)):
            # The key is left out, so that strangers cannot vary the line and pass the limit on repeats.
            log.warning("refused a connection whose key is not among the %s under [security]", domain)
        return is_admitted

    def router(self, max_part_bytes: int, receive_queue: int) -> Socket:
        router = self._context.socket(zmq.ROUTER)
        self._cleanup.callback(router.close, LINGER_MS)
        # A send to a full or vanished peer must fail, not drop silently.
        router.router_mandatory = 1
        router.sndhwm = 8192
        router.rcvhwm = receive_queue
        router.maxmsgsize = max_part_bytes
        router.backlog = 1024
        router.handshake_ivl = _HANDSHAKE_MS
        return router

    def bind(self, router: Socket, endpoint: str, domain: str | None, flag: str) -> str:
        """Listen, and return the endpoint with any `*` filled in.

        `domain` names the allow-list. A private endpoint has none, and is open without keys.
        """
        check_endpoint(endpoint)
        if not endpoint.startswith("ipc://"):
            endpoint = self._check_reach(endpoint)
        elif domain:
            self._claim_path(Path(endpoint.removeprefix("ipc://")), flag)
        if self._pair and domain:
            router.curve_publickey, router.curve_secretkey = self._pair
            router.curve_server = True
            # With the domain enforced, a stopped authenticator admits nobody instead of everybody.
            router.zap_domain = domain.encode()
            router.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        elif self._pair:
            # A listener keeps the options that the socket had when it was bound.
            router.curve_server = False
        router.ipv6 = "[" in endpoint
        try:
            router.bind(endpoint)
        except zmq.ZMQError as error:
            fix = "stop what uses it, or choose" if error.errno == errno.EADDRINUSE else "choose"
            raise SetupError(
                f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}; {fix} another with {flag}"
            ) from None
        return router.get_string(zmq.LAST_ENDPOINT)

    def _check_reach(self, endpoint: str) -> str:
        address = Address.of_endpoint(endpoint)
        if address.host == "localhost":
            address = Address(socket.gethostbyname(address.host), address.port)
        if not (address.is_loopback or self._pair or self._insecure):
            raise SetupError(
                f"{endpoint} can be reached from other machines, and no keys are set; make keys with "
                "`inferlane keygen` and name them under [security], or pass --insecure on a trusted network"
            )
        return f"tcp://{address}"

    def _claim_path(self, path: Path, flag: str) -> None:
        """ZeroMQ would replace whatever is at the path, a live broker's socket included."""
        if path.exists() and not path.is_socket():
            raise SetupError(f"cannot listen on {path}: a file is there; choose another path with {flag}")
        lock_path = path.with_name(path.name + ".lock")
        try:
            lock = self._cleanup.enter_context(lock_path.open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "another broker uses it" if isinstance(error, BlockingIOError) else error.strerror
            raise SetupError(f"cannot listen on {path}: {cause}; choose another path with {flag}") from None
        self._cleanup.callback(lock_path.unlink, missing_ok=True)
        self._cleanup.callback(path.unlink, missing_ok=True)

    def close(self) -> None:
        self._cleanup.close()
