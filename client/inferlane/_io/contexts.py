"""Room in one process for thousands of clients, each with connections of its own."""

import weakref

import zmq

from inferlane_transport.descriptors import raise_descriptor_limit
from inferlane_transport.sockets import Socket

# A connection takes four descriptors and its shared memory two. A `Client` takes four more for its threads.
DESCRIPTORS_EACH = 10
# So many fit easily within the lowest common limit, macOS's 256. Ordinary programs keep the limit they have.
_FEW_CONNECTIONS = 16

_connections: weakref.WeakSet[object] = weakref.WeakSet()


class _Context(zmq.Context[Socket]):
    """The clients' own context. The default one allows 1,023 sockets, and a connection takes three."""

    _instance = None

    def __init__(self, io_threads: int = 1) -> None:
        super().__init__(io_threads)
        self.set(zmq.MAX_SOCKETS, self.get(zmq.SOCKET_LIMIT))


def context_for(connection: object) -> zmq.Context[Socket]:
    """The context in which to dial. Once there are many connections, this raises the descriptor limit."""
    _connections.add(connection)
    if len(_connections) > _FEW_CONNECTIONS:
        raise_descriptor_limit()
    return _Context.instance()


def shortage(error: OSError | zmq.ZMQError) -> OSError:
    return OSError(
        error.errno,
        f"cannot open a client's sockets: {error.strerror}; each client takes up to {DESCRIPTORS_EACH} "
        "descriptors, so raise the hard limit (`ulimit -Hn`), or share one client between threads",
    )
