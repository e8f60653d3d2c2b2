"""Steers and observes the workers of `rigged_command.py`."""

import json
import os
import sys
from contextlib import contextmanager
from itertools import count

import numpy as np

from tests.support import rigged_command
from tests.support.graphs import bare
from tests.support.models import affine, configure
from tests.support.service import serve, until

_numbers = count(100_000)
run_affine = bare(affine())


def request(order=0, amount=0):
    """An input for `models.affine` that no other request equals."""
    return np.array([[next(_numbers), order, amount]], np.float32)


def requests(count):
    return [request() for _ in range(count)]


class Rig:
    def __init__(self, folder):
        self.folder = folder
        (folder / "journal").touch()
        self.command = [sys.executable, "-P", rigged_command.__file__, str(folder)]

    def serve(self, models=None, workers=1, **broker):
        """By default, of `models.affine` as "puppet"."""
        config = configure(self.folder, models or {"puppet": affine()}, broker=broker)
        return serve(config, workers=workers, command=self.command)

    def executions(self, model):
        """Every execution so far, those of the warm-up included."""
        *lines, _unfinished = (self.folder / "journal").read_text().split("\n")
        return [json.loads(line) for line in lines if line.startswith(f'{{"model": "{model}"')]

    def executions_of(self, x, model="puppet"):
        return [entry for entry in self.executions(model) if x[0].tolist() in entry["rows"]]

    def runner_of(self, x, attempt=0):
        """Wait until a request has begun to run, and return its worker's pid."""
        return until(lambda: self.executions_of(x)[attempt:])[0]["pid"]

    def release(self, x):
        (self.folder / f"release-{x[0, 0]:.0f}").touch()

    @contextmanager
    def blocker(self):
        """A request whose execution lasts until it is released, or the block ends."""
        x = request(rigged_command.HOLD)
        try:
            yield x
        finally:
            self.release(x)

    @contextmanager
    def busy(self, service):
        """Keep one worker inside an execution of "puppet", and give its pid."""
        with service.client() as client, self.blocker() as x:
            client.submit("puppet", x)
            yield self.runner_of(x)

    @contextmanager
    def halted(self, service):
        """Keep one worker from running any model. It then finds all that was sent meanwhile waiting."""
        x = request(rigged_command.HOLD_GIL)
        os.mkfifo(pipe := self.folder / f"pipe-{x[0, 0]:.0f}")
        with service.client() as client:
            try:
                client.submit("puppet", x)
                self.runner_of(x)
                yield
            finally:
                other_end = os.open(pipe, os.O_RDWR)
                pipe.unlink()
                os.close(other_end)
