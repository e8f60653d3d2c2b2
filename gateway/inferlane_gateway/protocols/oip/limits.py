"""How many connections the two servers keep, and for how long."""

import resource

from inferlane_gateway.memory.unread import READER_TIMEOUT_S

# As in nginx. Load balancers commonly keep an idle connection for 60 s, and must be the ones to close it.
HTTP_IDLE_S = 75.0
# To gRPC a call is over once its response is in the socket, so this also limits how long a reader may pause.
GRPC_IDLE_S = READER_TIMEOUT_S
# gRPC's clients give up on a handshake after this long themselves.
GRPC_HANDSHAKE_S = 20.0
# gRPC shows no progress within a message, so this must cover a large request on a slow network.
GRPC_MESSAGE_S = 300.0
# Descriptors kept for the brokers, the ZeroMQ listeners and their callers, and files.
_SPARE_DESCRIPTORS = 128


def http_connections() -> int:
    return _share_of_descriptors(2 / 3, 8192)


def grpc_connections() -> int:
    return _share_of_descriptors(1 / 3, 4096)


def _share_of_descriptors(share: float, most: int) -> int:
    """Neither server can take the descriptors that the other needs, or those for reaching a broker again."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return most
    return min(most, int(max(limit - _SPARE_DESCRIPTORS, limit // 2) * share))
