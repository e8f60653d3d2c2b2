"""Checks a sink's table, and runs the sink."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferlane import Client
from inferlane_gateway import log
from inferlane_gateway.sinks.address import Address, address_of
from inferlane_gateway.sinks.backlog import Limits
from inferlane_gateway.sinks.heartbeat import send_heartbeats
from inferlane_gateway.sinks.outbox import Outbox
from inferlane_gateway.sinks.reading import BEGINNING, Follower
from inferlane_gateway.sinks.reports import Reports
from inferlane_gateway.sinks.resume import ResumeFile
from inferlane_gateway.sinks.sending import Sender
from inferlane_gateway.sinks.server import Server
from inferlane_gateway.sinks.tls import tls_context
from inferlane_schemas.config.sinks import SinkConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.extras import extra

# A stopping sink reads its streams' last results for at most the first, and ends within the second.
_LAST_READ_S = 1.0
_STOP_S = 2.0


def check_sink(name: str, config: SinkConfig) -> None:
    """Raises SetupError if the sink could never work. Makes no connection."""
    _prepared(name, config)


def run_sink(
    name: str, config: SinkConfig, client: Client, stopping: threading.Event, resume: Path | None
) -> None:
    """Publish until `stopping` is set, then flush briefly. `resume` is a file that outlasts this process."""
    address, server = _prepared(name, config)
    streams, noted = list(dict.fromkeys(config.streams)), ResumeFile(resume)
    limits = Limits(config.retry_s, config.max_pending_mb << 20)
    sender = Sender(Outbox(streams, limits, Reports(str(address), address.password)), server, noted)
    log.info("publishing %s to %s", ", ".join(map(quoted, streams)), address)
    crashes: list[Exception] = []
    finishing = threading.Event()
    followers = {
        stream: Follower(client, stream, noted.positions.get(stream, BEGINNING), limits.bytes)
        for stream in streams
    }
    readers = [_started(partial(sender.take, f.messages(finishing)), crashes) for f in followers.values()]
    sending = _started(sender.run, crashes)
    beating = _started(partial(send_heartbeats, client, name, lambda: sender.trouble, finishing), crashes)
    while not (crashes or stopping.wait(0.2)):
        pass
    finishing.set()
    since = time.monotonic()
    for reader in readers:
        reader.join(since + _LAST_READ_S - time.monotonic())
    read_to = {stream: follower.position for stream, follower in followers.items()}
    sender.close(since + _STOP_S - time.monotonic(), read_to)
    for thread in sending, beating:
        thread.join(since + _STOP_S - time.monotonic())
    if crashes:
        raise crashes[0]


def _prepared(name: str, config: SinkConfig) -> tuple[Address, Server]:
    try:
        address = address_of(config.url)
        if "" in config.streams:
            raise SetupError("a name in its streams is empty")
        if address.tls:
            tls_context(config)
        elif config.tls_ca or config.tls_cert or config.tls_key:
            raise SetupError(f"it has TLS files, but its url has no TLS; start it with {address.kind}s://")
        with extra(address.kind, "its url"):
            if address.kind == "mqtt":
                from inferlane_gateway.sinks.mqtt import MqttServer

                return address, MqttServer(address, config)
            from inferlane_gateway.sinks.redis_streams import RedisServer

            return address, RedisServer(address, config)
    except SetupError as error:
        raise SetupError(f"sink {quoted(name)}: {error}") from None


def _started(loop: Callable[[], None], crashes: list[Exception]) -> threading.Thread:
    def run() -> None:
        try:
            loop()
        except Exception as error:
            crashes.append(error)

    # A thread that waits for a hung server or an absent broker must not keep the process from ending.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
