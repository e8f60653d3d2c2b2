"""Lets a running function ask the broker for a model or a pipeline, and wait for the answer."""

import math
import queue
from itertools import count

from inferlane_schemas.errors import UNAVAILABLE, InferenceError
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure, Signature
from inferlane_schemas.wire.worker import Call, Reply

Mailbox = queue.SimpleQueue[tuple[Reply, Parts]]
NO_BROKER = Failure(UNAVAILABLE, "the worker lost its broker")


class Calls:
    """One connection's unanswered calls."""

    def __init__(self) -> None:
        self._ids = count()
        self._waiting: dict[int, Mailbox] = {}

    def make(
        self, model: str, tensors: Signature, parts: Parts, left_s: float, priority: int
    ) -> tuple[Parts, Mailbox]:
        call = Call(
            next(self._ids), model, tensors, None if left_s == math.inf else max(0.0, left_s) * 1000, priority
        )
        self._waiting[call.id] = Mailbox()
        return encode(call, parts), self._waiting[call.id]

    def on_reply(self, reply: Reply, parts: Parts) -> None:
        if mailbox := self._waiting.pop(reply.id, None):
            mailbox.put((reply, parts))

    def abandon(self) -> None:
        for number in list(self._waiting):
            self.on_reply(Reply(number, error=NO_BROKER), [])


def outcome(mailbox: Mailbox) -> tuple[Signature, Parts]:
    reply, parts = mailbox.get()
    if reply.error:
        raise InferenceError(reply.error.code, reply.error.message)
    return reply.tensors, parts
