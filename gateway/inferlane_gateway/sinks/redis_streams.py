"""Appends to Redis or Valkey streams, each result once.

Beside each stream the server keeps a hash with the next seq of each recent epoch. One script checks that
position, appends and moves the position, as one atomic step. So a batch that comes twice is written once,
even if its first copy arrives late on an abandoned connection.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from inferlane_gateway.sinks.address import Address
from inferlane_gateway.sinks.messages import Message
from inferlane_gateway.sinks.server import CLOSED_EARLY, TIMEOUT_S, NoReply, Refused, ServerError
from inferlane_gateway.sinks.tls import explained
from inferlane_schemas.config.sinks import SinkConfig
from inferlane_schemas.errors import quoted

# KEYS are the stream and its positions. ARGV has the length, the epoch and the first seq, and then for each
# message the number of seqs that it covers and its payload. A script that fails is not rolled back, so the
# position is read with the command that later moves it: a lack of permission then shows before any XADD.
# An open gap covers no seq and travels alone. A field of its own, EPOCH+SEQ, records that it was written.
_APPEND = """
local epoch = ARGV[2]
local needed = redis.call('HINCRBY', KEYS[2], epoch, 0)
if needed ~= tonumber(ARGV[3]) then return needed end
while redis.call('HLEN', KEYS[2]) > 1024 do
    local epochs = redis.call('HKEYS', KEYS[2])
    table.sort(epochs)
    redis.call('HDEL', KEYS[2], epochs[1] == epoch and epochs[2] or epochs[1])
end
local function append(payload)
    redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[1], '*', 'json', payload)
end
if ARGV[4] == '0' then
    local mark = epoch .. '+' .. ARGV[3]
    if redis.call('HINCRBY', KEYS[2], mark, 0) == 0 then
        append(ARGV[5])
        redis.call('HINCRBY', KEYS[2], mark, 1)
    end
    return needed
end
for i = 4, #ARGV, 2 do
    append(ARGV[i + 1])
    needed = redis.call('HINCRBY', KEYS[2], epoch, ARGV[i])
end
return needed
"""


@contextmanager
def _translated(connecting: bool = False) -> Iterator[None]:
    try:
        yield
    except redis.TimeoutError:
        raise NoReply from None
    except redis.AuthenticationError:
        raise ServerError("it refuses the login; check the url's user and password") from None
    except redis.ResponseError as error:
        # The reply to an unknown command goes on to quote its arguments.
        reply = str(error).partition(", with args")[0].partition(" script: ")[0]
        raise (ServerError if reply.startswith("Protocol error") else Refused)(reply) from None
    except (redis.RedisError, OSError, ValueError) as error:
        # redis-py raises ValueError for some replies of a server that is not Redis.
        if not connecting:
            raise ServerError("it closed the connection") from None
        closed = "closed by server" in str(error)
        raise ServerError(CLOSED_EARLY if closed else explained(error)) from None


class RedisServer:
    def __init__(self, address: Address, config: SinkConfig) -> None:
        self._prefix, self._max_length = address.prefix, config.max_length
        files = {
            "ssl_ca_certs": config.tls_ca,
            "ssl_certfile": config.tls_cert,
            "ssl_keyfile": config.tls_key,
        }
        tls: dict[str, Any] = {name: str(path) for name, path in files.items() if path}
        # The defaults of protocol, retry and ssl_check_hostname differ between redis-py's releases.
        self._redis = redis.Redis(
            address.host,
            address.port,
            address.database,
            username=address.user,
            password=address.password,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            ssl=address.tls,
            ssl_check_hostname=True,
            **tls,
        )

    def connect(self) -> None:
        with _translated(connecting=True):
            self._redis.ping()

    def send(self, batch: Sequence[Message]) -> int:
        first = batch[0]
        keys = f"{self._prefix}:{first.stream}", f"{self._prefix}.positions:{first.stream}"
        arguments: list[Any] = [self._max_length, first.epoch, first.seq]
        for message in batch:
            arguments += message.end - message.seq, message.payload
        try:
            with _translated():
                needed = self._redis.eval(_APPEND, len(keys), *keys, *arguments)
        except Refused as error:
            if "WRONGTYPE" not in str(error):
                raise
            raise Refused(
                f"the key {quoted(keys[0])} is not a stream, or {quoted(keys[1])} is not a hash; "
                "delete it, or change the url's path"
            ) from None
        assert isinstance(needed, int)
        return needed

    def keep_alive(self) -> None:
        """Redis needs no pings. A connection that it closed is replaced at the next send."""

    def close(self) -> None:
        self._redis.connection_pool.disconnect()
