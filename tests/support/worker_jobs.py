"""One worker's core with a real model, given jobs and run until it has answered them."""

import time

from inferlane_schemas.arrays.tensors import unpack
from inferlane_schemas.arrays.values import values_of
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.worker import Job, Jobs
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.running.warmup import warm_up
from inferlane_worker.worker import Worker


class JobRig:
    def __init__(self, model):
        self.replica = warm_up(model, time.monotonic)
        self.worker = Worker("w", 1, "cpu", 1)
        self.worker.serve(self.replica)
        self.broker = self.worker.add_broker()
        # Each execution's rows, and the shape of its first input.
        self.batches, self.shapes = [], []

    def answers(self, *packages, **terms):
        """For each package, which is a job of its own: its outputs, or its failure."""
        worker, name = self.worker, self.replica.model.name
        jobs = [Job(number, name, 1, tensors, **terms) for number, (tensors, _) in enumerate(packages)]
        worker.on_jobs(self.broker, Jobs(jobs), [part for _, parts in packages for part in parts], 0.0)
        while batch := worker.next_batch(0.0, hurry=True):
            worker.begin(batch, 0.0)
            assembled = assemble(batch, time.monotonic)
            self.batches.append(batch.rows)
            self.shapes.append(next(iter(assembled.feed.values())).shape)
            worker.finish(batch, run(assembled, time.monotonic), 0.0)
        found = {}
        for message, payload in map(codec.from_worker().decode, worker.outgoing(self.broker)):
            parts = iter(payload)
            for answer in getattr(message, "answers", ()):
                assert answer.id not in found
                arrays = [(spec, unpack(spec, 1, next(parts))[0, ...]) for spec in answer.tensors]
                found[answer.id] = answer.error or values_of(arrays)
        return [found[number] for number in range(len(packages))]
