"""The `inferlane` command, with workers whose models keep a journal and misbehave to order.

    python rigged_command.py FOLDER ARGUMENT...

An input `x` of three columns holds a request's number, an order and an amount. A model's name can also set
its cost. Time passes in sleeps, so the tests hold on a busy machine. The outputs are the real model's.
"""

import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# No made-up input has these values. SLEEP's amount is seconds; BREAK and LAG apply to the worker of that pid.
HOLD, SLEEP, CRASH, BREAK, FAIL, LAG, HOLD_GIL = range(7001, 7008)


class RiggedExecution:
    def __init__(self, model, folder):
        self._model = model
        self._folder = folder
        self._shapes = set()
        self._broken = False

    def __call__(self, feed):
        shape = max((array.shape for array in feed.values()), key=len, default=())
        entry = {"model": self._model.name, "pid": os.getpid(), "shape": shape}
        orders = feed["x"].tolist() if "x" in feed and feed["x"].shape[1:] == (3,) else []
        with (self._folder / "journal").open("a") as journal:
            journal.write(json.dumps(entry | {"rows": orders}) + "\n")
        self._take_time(shape)
        for number, order, amount in orders:
            self._obey(number, order, amount)
        return self._model.run(feed)

    def _take_time(self, shape):
        match self._model.name.split("_"):
            case ["flat", ms]:
                time.sleep(int(ms) / 1000)
            case ["linear", ms]:
                time.sleep(int(ms) / 1000 * shape[0])
            case ["compiling", ms] if shape not in self._shapes:
                self._shapes.add(shape)
                time.sleep(int(ms) / 1000)

    def _obey(self, number, order, amount):
        from inferlane_worker.models.model import ExecutionError

        self._broken |= order == BREAK and amount == os.getpid()
        if self._broken or order == FAIL:
            raise ExecutionError("ordered to fail")
        if order == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if order == SLEEP:
            time.sleep(amount)
        if order == LAG and amount == os.getpid():
            time.sleep(0.05)
        if order == HOLD_GIL:
            # Opening a pipe waits for its other end.
            ctypes.PyDLL(None).open(bytes(self._folder / f"pipe-{number:.0f}"), os.O_RDONLY)
        while order == HOLD and not (self._folder / f"release-{number:.0f}").exists():
            time.sleep(0.005)


def rig_models(folder):
    from inferlane_worker.devices.names import prepare_process

    prepare_process("cpu")
    from inferlane_worker.running import loaded_models

    load = loaded_models.load_model

    def load_rigged(*arguments):
        model = load(*arguments)
        return dataclasses.replace(model, run=RiggedExecution(model, folder))

    loaded_models.load_model = load_rigged


def rig_children(folder):
    popen = subprocess.Popen

    def popen_rigged(command, **options):
        assert command[-1] == "inferlane_cli.services.child"
        return popen([sys.executable, "-P", __file__, folder, "child"], **options)

    import inferlane_cli.services.serve  # noqa: F401  Its annotations need the real class.

    subprocess.Popen = popen_rigged


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    (rig_children if sys.argv[2] in ("serve", "worker") else rig_models)(Path(sys.argv.pop(1)))
    if sys.argv[1] == "child":
        from inferlane_cli.services.child import main
    else:
        from inferlane_cli.main import main
    main()
