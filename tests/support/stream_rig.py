"""A `Worker` that serves one loaded model, with the test as the broker that holds each stream's state."""

import time
from dataclasses import dataclass, field

from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.arrays.tensors import unpack
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.common import STATE, Failure, TensorSpec
from inferlane_schemas.wire.worker import Job, Jobs, Register
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.running.warmup import warm_up
from inferlane_worker.worker import Worker


@dataclass
class Reply:
    outputs: dict = field(default_factory=dict)
    # The role of each tensor, in order.
    roles: list = field(default_factory=list)
    state: bytes | None = None
    error: Failure | None = None


class StreamRig:
    def __init__(self, model):
        self.replica = warm_up(model, lambda: 0.0)
        self.info = self.replica.info()
        # The real rows of each batch, and how many answers the worker sent.
        self.batches, self.answers = [], 0
        self._worker = Worker("w", 1, "cpu", 1)
        self._worker.serve(self.replica)
        self._broker = self._worker.add_broker()

    def step(self, feed, state=None, **terms):
        return self.steps([feed], [state], **terms)[0]

    def steps(self, feeds, states=None, merge=True, **terms):
        """A reply for each feed. With `merge`, neighbours that have equal signatures share a job."""
        jobs = []
        for place, (feed, state) in enumerate(zip(feeds, states or [None] * len(feeds), strict=True)):
            packed = [pack_value(name, value, None) for name, value in feed.items()]
            if state is not None:
                packed.append((TensorSpec("", "uint8", (len(state),), None, STATE), state))
            tensors = tuple(spec for spec, _ in packed)
            if not (merge and jobs and jobs[-1][1] == tensors):
                jobs.append((place, tensors, []))
            jobs[-1][2].append([bytes(part) for _, part in packed])
        name = self.info.name
        message = Jobs([Job(place, name, len(parts), tensors, **terms) for place, tensors, parts in jobs])
        payload = [b"".join(column) for _, _, parts in jobs for column in zip(*parts, strict=True)]
        self._worker.on_jobs(self._broker, message, payload, 0.0)
        while batch := self._worker.next_batch(0.0, hurry=True):
            self._worker.validate()
            self.batches.append(batch.rows)
            self._worker.finish(batch, run(assemble(batch, time.monotonic), lambda: 0.0), 0.0)
        replies = self._replies()
        return [replies[place] for place in range(len(feeds))]

    def _replies(self):
        replies = {}
        for parts in self._worker.outgoing(self._broker):
            message, payload = codec.from_worker().decode(parts)
            payload = iter(payload)
            for answer in () if isinstance(message, Register) else message.answers:
                self.answers += 1
                stacks = [(spec, unpack(spec, answer.count, next(payload))) for spec in answer.tensors]
                for index in range(answer.count):
                    place = answer.id + answer.first + index
                    assert place not in replies, "answered twice"
                    replies[place] = Reply(
                        {spec.name: stack[index] for spec, stack in stacks if not spec.role},
                        [spec.role for spec, _ in stacks],
                        next((stack[index].tobytes() for spec, stack in stacks if spec.role == STATE), None),
                        answer.error,
                    )
        return replies
