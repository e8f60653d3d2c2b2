"""Random edits, broken files and kills under load: `python -m benchmarks.churn [EVENTS [SEED]]`.

No request may fail or get a wrong answer for the model and the pipeline that are left alone. Requests for a
model whose file is replaced and broken may not fail either. Exits with 1 if any does.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import mlp
from tests.support.graphs import save
from tests.support.models import affine, write_config
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import serve, until

_GUESTS = ("guest-a", "guest-b", "guest-c")


class Operator:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.guests, self.factor = {}, 1
        self._large = mlp(1024, 1024, 256)
        for name in ("untouched", "replaced"):
            save(affine(), folder, name)
        for name in _GUESTS:
            save(self._large, folder, name)
        self.config = self.write()

    def write(self, **more):
        models = {name: {"path": f"{name}.onnx", **keys} for name, keys in self.guests.items()}
        models |= {name: {"path": f"{name}.onnx"} for name in ("untouched", "replaced")}
        pipelines = {
            "steady": pipeline({"f": step("same"), "m": {"model": "untouched", "inputs": ["f"]}}),
            "edited": pipeline({"f": step("scale", options={"by": self.factor}, workers=1)}),
        }
        return write_config(self.folder, models=models | more, pipelines=pipelines)

    def add_or_remove(self, service):
        if self.guests.pop(name := self.random.choice(_GUESTS), None) is None:
            save(self._large, self.folder, name)
            self.guests[name] = self.random.choice([{}, {"workers": 1}, {"max_batch": 8}])
        self.write()

    def edit_pipeline(self, service):
        self.factor += 1
        self.write()

    def bad_edit(self, service):
        if self.random.random() < 0.5:
            self.write(absent={"path": "absent.onnx"})
        else:
            self.config.write_text("[models")

    def replace_file(self, service):
        save(affine(self.random.random()), self.folder, "replaced")
        save(self._large, self.folder, self.random.choice(_GUESTS))

    def break_file(self, service):
        path = self.folder / f"{self.random.choice(['replaced', *_GUESTS])}.onnx"
        path.write_bytes(path.read_bytes()[:20])

    def kill(self, service):
        with suppress(ProcessLookupError, IndexError):
            os.kill(self.random.choice(psutil.Process(service.pid).children()).pid, signal.SIGKILL)

    def hang_up(self, service):
        service.popen.send_signal(signal.SIGHUP)

    def settle(self, service):
        """Put the service back as it began, and return its memory in MB and its descriptors."""
        self.guests.clear()
        save(affine(), self.folder, "replaced")
        for name in _GUESTS:
            save(self._large, self.folder, name)
        self.write()
        parent = psutil.Process(service.pid)

        def is_as_it_began():
            status = service.status()
            is_sound = status["ready"] and not status["reload_errors"] and len(status["models"]) == 4
            return is_sound and len(status["workers"]) == len(parent.children()) == 5

        for _ in range(2):
            time.sleep(2)
            until(is_as_it_began, 120, service.status)
        children = sum(child.memory_info().rss for child in parent.children())
        own = f"serve {parent.memory_info().rss / 1e6:.0f} MB and {parent.num_fds()} descriptors"
        return f"{own}, workers {children / 1e6:.0f} MB"


def load(service, model, outcomes, done):
    def inputs():
        number = 0
        while not done.wait(0.002):
            yield np.full((1, 3), number % 1000, np.float32)
            number += 1

    with service.client() as client:
        for result in client.map(model, inputs(), max_pending=64):
            outcome = result.error.code if result.error else "ok"
            if model in ("untouched", "steady") and not result.error:
                outcome = "ok" if (result.outputs["y"] == 2 * (result.seq % 1000) + 1).all() else "wrong"
            outcomes[model, outcome] += 1


def main(events=200, seed=0):
    outcomes, acts, done = Counter(), Counter(), threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        operator = Operator(Path(folder), seed)
        choices = (
            [operator.add_or_remove] * 4
            + [operator.kill] * 3
            + [operator.replace_file, operator.break_file] * 2
        )
        choices += [operator.edit_pipeline, operator.bad_edit, operator.hang_up]
        with serve(operator.config, workers=2) as service:
            models = ("untouched", "steady", "replaced", "edited")
            loads = [threading.Thread(target=load, args=(service, model, outcomes, done)) for model in models]
            for thread in loads:
                thread.start()
            try:
                for number in range(events):
                    if number % 50 == 0:
                        print(f"after {number} events: {operator.settle(service)}", flush=True)
                    (act := operator.random.choice(choices))(service)
                    acts[act.__name__] += 1
                    time.sleep(operator.random.uniform(0.1, 2.0))
                print(f"after {events} events: {operator.settle(service)}")
            finally:
                done.set()
                for thread in loads:
                    thread.join()
            taken = {
                word: service.log.count(word) for word in (" added", " removed", " reloaded", "is refused")
            }
    print(dict(acts), taken, dict(outcomes), sep="\n")
    return int(any(outcome != "ok" for _, outcome in outcomes) or len(outcomes) < len(models))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
