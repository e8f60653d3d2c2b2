"""The functions that the tests' pipelines are made of."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from inferlane import Frame, InferenceError


def same(x):
    return {"y": x}


def add(a, b):
    return {"y": np.asarray(a + b)}


def scale(x, by=2):
    x *= by
    return {"y": x}


def both(a, b):
    return {"a": a, "b": b}


def positive(x):
    if (x < 0).any():
        raise ValueError("below zero")
    return {"y": x}


def refuse(x):
    raise InferenceError("too_large", "too much for me")


def returns(x, value):
    return value


def count_up(x):
    """x members of growing length: [0], [1, 1] and so on."""
    if x.item(0) < 0:
        raise ValueError("below zero")
    return [{"y": np.full(index + 1, index)} for index in range(x.item(0))]


def each(x):
    return [{"y": row} for row in x[:, None]]


def flatten(x):
    return {"y": np.concatenate([np.zeros(0, np.int64), *x])}


def widen(x):
    return {"y": x.repeat(8192)}


def firsts(x):
    return {"y": np.array([member[0] for member in x])}


def fallback(x="unmapped", error=None):
    values = x if isinstance(x, list) else [x]
    y = [-1 if value is None else value.item(0) for value in values]
    return {"y": np.array(y), "why": np.array(error.code if error else "", object)}


def detections(x):
    return {"y": np.arange(x.item() * 3, dtype=np.float32).reshape(-1, 3)}


def ask(x, call, whom):
    return {"y": call(whom, x)["y"] + 1}


def hold(x, folder):
    """Leaves its pid in `held-X`, and returns once `release-X` exists."""
    Path(folder, f"held-{x.item(0):.0f}-{os.getpid()}").touch()
    while not Path(folder, f"release-{x.item(0):.0f}").exists():
        time.sleep(0.005)
    return {"y": x}


class Counter:
    def __init__(self, start=0):
        self.count = start

    def __call__(self, x):
        self.count += 1
        return {"y": np.array([os.getpid(), self.count])}


def hold_gil(x):
    """For x seconds, without using the CPU."""
    ctypes.PyDLL(None).usleep(int(x * 1e6))
    return {"y": np.array(os.getpid())}


class Untidy:
    """Leaves a file open, prints without flushing, and starts a process."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._file = (self._folder / "lines").open("a")
        self._child = subprocess.Popen(["sleep", "600"])

    def __call__(self, x):
        self._file.write(f"{x}\n")
        print("saw", x)
        return {"y": np.array(self._child.pid)}

    def close(self):
        (self._folder / "closed").touch()


def flatten_rows(x):
    return {"y": np.concatenate(x)}


def sleep(x, ms):
    time.sleep(ms / 1000)
    return {"y": x}


def compute(x, ms):
    until = time.thread_time() + ms / 1000
    while time.thread_time() < until:
        pass
    return {"y": x}


class ScaleBesideAThread:
    """Its thread keeps the process from exiting."""

    def __init__(self):
        threading.Thread(target=time.sleep, args=(600,)).start()

    def __call__(self, x):
        return scale(x)


def misbehave(x):
    """Ends a process that it forked, lets one run out of the function, or raises what is no `Exception`."""
    if x == 0:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, [600])
            time.sleep(0.1)
        return {"y": x}
    if x == 1:
        if not (pid := os.fork()):
            sys.exit(7)
        return {"y": np.array(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))}
    raise KeyboardInterrupt


def history(x, state):
    """All values so far. Below zero it fails, at 0 it keeps its state, and at 99 it resets it."""
    seen = np.append(state["seen"] if state else [], positive(x)["y"]).astype(int)
    return {"y": seen} | {0: {}, 99: {"state": None}}.get(x.item(0), {"state": {"seen": seen}})


def other_history(x, state):
    return history(x, state)


def hoard(x, state):
    return {
        "y": np.array(len(state["bytes"]) if state else 0),
        "state": {"bytes": np.zeros(x.item(0), np.uint8)},
    }


def running_sum(x, state):
    total = x + (state["total"] if state else 0)
    return {"y": total, "state": {"total": total}}


def tell(x, request, **_):
    return {"y": np.array(repr((request.stream, request.seq, request.meta, request.timestamp)), object)}


def find_in_right_half(x, call):
    half = x.crop(x.width // 2, 0, x.width // 2, x.height)
    return {"y": call("yolo", half, detect=True)["boxes"]}


def as_frame(x):
    return {"y": Frame.rgb(x)}


_frames = []


def last_frame(x):
    """The brightest value of the first frame that it was ever given."""
    _frames.append(x)
    return {"y": _frames[0].to_planes()[0].max()}


def repeated(x):
    return [{"y": x}] * 20


def count(x):
    return {"y": len(x)}
