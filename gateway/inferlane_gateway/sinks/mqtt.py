"""Publishes to an MQTT server at QoS 1.

Each connection has a new paho client and a clean session. So paho keeps nothing to send again, and the outbox
alone decides what is retried.
"""

import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import quote

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from inferlane_gateway.sinks.address import Address
from inferlane_gateway.sinks.messages import Message
from inferlane_gateway.sinks.server import CLOSED_EARLY, TIMEOUT_S, NoReply, Refused, ServerError, TooLarge
from inferlane_gateway.sinks.tls import explained, tls_context
from inferlane_schemas.config.sinks import SinkConfig

_KEEPALIVE_S = 10
# The protocol's own limit, and the most that a PUBLISH packet adds to its topic and payload.
_MAX_PACKET_BYTES = 268_435_455
_HEADER_BYTES = 10
# How many messages may be unacknowledged where the server does not say. It is paho's and mosquitto's default.
_WINDOW = 20


def topic_of(prefix: str, stream: str) -> str:
    """The stream's name is one level, with what MQTT reserves or forbids escaped as in a URL."""
    level = "".join(quote(c, safe="") if c in "%/+#" or not c.isprintable() else c for c in stream)
    return f"{prefix}/{level}"


class MqttServer:
    def __init__(self, address: Address, config: SinkConfig) -> None:
        self._address = address
        self._tls = tls_context(config) if address.tls else None
        # Reconnecting under one id ends the earlier connection, whose late messages would break the order.
        self._id = "inferlane" + secrets.token_hex(7)
        self._client: Client | None = None
        self._welcome: ReasonCode | None = None
        self._acknowledgements: list[ReasonCode] = []
        self._max_packet_bytes, self._window = _MAX_PACKET_BYTES, _WINDOW

    def connect(self) -> None:
        welcome = self._open(MQTTProtocolVersion.MQTTv5)
        if welcome == "Unsupported protocol version":
            self.close()
            welcome = self._open(MQTTProtocolVersion.MQTTv311)
        if welcome in ("Not authorized", "Bad user name or password"):
            raise ServerError(f"it refuses the login ({welcome}); check the url's user and password")
        if welcome.is_failure:
            raise ServerError(f"it refuses the connection ({welcome})")

    def send(self, batch: Sequence[Message]) -> int:
        assert self._client
        topic = topic_of(self._address.prefix, batch[0].stream)
        if len(batch[0].payload) + len(topic.encode()) + _HEADER_BYTES > self._max_packet_bytes:
            raise TooLarge(f"it takes at most {self._max_packet_bytes} bytes in a packet")
        for start in range(0, len(batch), self._window):
            self._publish(self._client, topic, batch[start : start + self._window])
        return batch[-1].end

    def keep_alive(self) -> None:
        self._loop(0)

    def close(self) -> None:
        if client := self._client:
            self._client = None
            with suppress(OSError):
                client.disconnect()
            if connection := client.socket():
                connection.close()

    def _open(self, version: MQTTProtocolVersion) -> ReasonCode:
        address = self._address
        client = Client(CallbackAPIVersion.VERSION2, self._id, protocol=version, reconnect_on_failure=False)
        self._client, self._welcome = client, None
        client.connect_timeout, client.max_inflight_messages = TIMEOUT_S, 0
        client.on_connect, client.on_publish = self._on_connect, self._on_publish
        if address.user or address.password:
            client.username_pw_set(address.user or "", address.password)
        if self._tls:
            client.tls_set_context(self._tls)
        try:
            client.connect(address.host, address.port, _KEEPALIVE_S)
            if isinstance(connection := client.socket(), socket.socket):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except TimeoutError:
            raise NoReply from None
        except OSError as error:
            raise ServerError(explained(error)) from None
        try:
            self._wait(lambda: self._welcome is not None)
        except NoReply:
            raise
        except ServerError:
            # paho reports a refusal as a lost connection too.
            if self._welcome is None:
                raise ServerError(CLOSED_EARLY) from None
        assert self._welcome is not None
        return self._welcome

    def _publish(self, client: Client, topic: str, messages: Sequence[Message]) -> None:
        self._acknowledgements.clear()
        for message in messages:
            client.publish(topic, message.payload, qos=1)
        self._wait(lambda: len(self._acknowledgements) == len(messages))
        for reason in self._acknowledgements:
            if reason.is_failure:
                raise Refused(f"it refuses the topic {topic} ({reason})")

    def _wait(self, is_done: Callable[[], bool]) -> None:
        until = time.monotonic() + TIMEOUT_S
        while not is_done():
            if (left_s := until - time.monotonic()) <= 0:
                raise NoReply
            self._loop(left_s)

    def _loop(self, timeout_s: float) -> None:
        assert self._client
        try:
            failed = self._client.loop(timeout_s) or not self._client.socket()
        except Exception as error:
            # paho raises several types for a reply that breaks the standard, such as mosquitto's to a
            # message over its `message_size_limit`.
            raise ServerError(f"its reply is not valid MQTT ({error})") from None
        if failed:
            raise ServerError("it closed the connection")

    def _on_connect(
        self, _client: Client, _data: object, _flags: object, reason: ReasonCode, limits: Properties | None
    ) -> None:
        self._welcome = reason
        self._max_packet_bytes = min(
            getattr(limits, "MaximumPacketSize", _MAX_PACKET_BYTES), _MAX_PACKET_BYTES
        )
        self._window = getattr(limits, "ReceiveMaximum", _WINDOW)
        if getattr(limits, "MaximumQoS", 1) < 1:
            self._welcome = ReasonCode(reason.packetType, "QoS not supported")

    def _on_publish(
        self, _client: Client, _data: object, _id: int, reason: ReasonCode, _: Properties
    ) -> None:
        self._acknowledgements.append(reason)
