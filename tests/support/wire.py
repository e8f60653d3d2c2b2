"""A peer that writes its own messages, as a client in another language would."""

from contextlib import contextmanager

import msgpack
import zmq


class Peer:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, *payload, **fields):
        self.socket.send_multipart([b"IL1", msgpack.packb({"type": kind, **fields}), *payload])

    def receive(self):
        """The next header that is not a heartbeat, and its payload."""
        while True:
            _, packed, *payload = self.socket.recv_multipart()
            if (header := msgpack.unpackb(packed))["type"] != "heartbeat":
                return header, payload

    def greet(self):
        self.send("hello", client=f"peer-{id(self)}")
        header, _ = self.receive()
        assert header["type"] == "welcome"
        return header


@contextmanager
def peer(endpoint):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(endpoint)
        yield Peer(socket)
