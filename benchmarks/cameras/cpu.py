"""CPU time for each frame: all the service's processes against a plain script.

The machine's speed drifts within seconds. So both sides stay connected, each to its own copy of the cameras,
and those take brief turns at sending the same frames.
"""

import json
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil

from benchmarks.cameras import plain
from benchmarks.cameras.detector import detector
from benchmarks.cameras.pausing import pausing_cameras
from benchmarks.cameras.rig import spread, video_server, watching
from benchmarks.peers.workloads import BenchmarkError
from tests.support.graphs import save

# Well below the 5 s of silence after which a source connects again.
_TURN_S = 2.0
# For the last frames' results.
_DRAIN_S = 0.1


class _Service:
    def __init__(self, watched):
        self.processes, self._watched = watched.processes(), watched

    def take_counts(self):
        """The frames, their boxes and the sum of their ages since the last call."""
        seen = [each for each in self._watched.take() if each.outcome == "ok"]
        return {"frames": len(seen), "boxes": sum(s.boxes for s in seen), "age_s": sum(s.age_s for s in seen)}


class _Script:
    def __init__(self, process):
        self.processes, self._process = {"script": [psutil.Process(process.pid)]}, process

    def take_counts(self):
        print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise BenchmarkError("the plain script failed")
        return json.loads(line)


@contextmanager
def _script(cameras, path):
    """Gives a `_Script` once every camera has results."""
    command = [sys.executable, "-P", plain.__file__, path, *cameras.urls.values()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            (script := _Script(process)).take_counts()
            yield script
        finally:
            process.kill()


@contextmanager
def _playing(*all_cameras):
    """They take turns while the block runs, and end with the same frame."""

    def play():
        while not stopping.is_set():
            for cameras in all_cameras:
                cameras.play(_TURN_S)

    stopping = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(play)
        try:
            yield
        finally:
            stopping.set()
        playing.result()


def _turn(cameras, side):
    """The frames sent and detected, the boxes, and the CPU seconds of each job."""

    def cpu_s():
        return {job: sum(sum(p.cpu_times()[:2]) for p in each) for job, each in side.processes.items()}

    side.take_counts()
    before, sent = cpu_s(), cameras.play(_TURN_S)
    time.sleep(_DRAIN_S)
    used = {job: after - before[job] for job, after in cpu_s().items()}
    return Counter(sent=sent, **side.take_counts(), **used, cpu_s=sum(used.values()))


def measure(count, turns):
    with video_server() as (video, port), ExitStack() as stack:
        model = detector(video)
        cameras = [stack.enter_context(pausing_cameras(video, port, name, count)) for name in "ab"]
        with _playing(*cameras):
            service = _Service(stack.enter_context(watching(cameras[0], model)))
            sides = service, stack.enter_context(_script(cameras[1], save(model, video.parent)))
        # The first two turns are for the frames that piled up during start-up.
        pairs = [tuple(map(_turn, cameras, sides)) for _ in range(2 + turns)][2:]
    if not all(turn["frames"] for pair in pairs for turn in pair):
        raise BenchmarkError("a turn detected no frame")
    _report(count, pairs, service.processes)


def _ms_a_frame(turn, job="cpu_s"):
    return 1000 * turn[job] / turn["frames"]


def _report(count, pairs, jobs):
    print(f"cpu: {count} cameras send {plain.FPS * count} frames/s to a generated detector")
    ours, theirs = zip(*pairs, strict=True)
    for name, side in (("Inferlane", ours), ("the plain script", theirs)):
        whole = sum(side, Counter())
        print(
            f"  {name}: {spread(list(map(_ms_a_frame, side)), '.2f')} ms of CPU a frame, "
            f"{whole['frames']} of {whole['sent']} frames, "
            f"{whole['boxes'] / whole['frames']:.1f} boxes a frame"
        )
    ages_ms = [1000 * turn["age_s"] / turn["frames"] for turn in ours]
    print(f"  Inferlane's results are {spread(ages_ms, '.0f')} ms old, as each turn's mean")
    parts = (f"{job} {statistics.median(_ms_a_frame(turn, job) for turn in ours):.2f}" for job in jobs)
    print(f"  Inferlane's ms by process: {', '.join(parts)}")
    ratios = [_ms_a_frame(a) / _ms_a_frame(b) for a, b in pairs]
    in_all = _ms_a_frame(sum(ours, Counter())) / _ms_a_frame(sum(theirs, Counter()))
    print(f"  ratio {spread(ratios, '.2f')}, and {in_all:.2f} in all; the target is at most 1.3", flush=True)
    if uneven := sum(any(abs(turn["frames"] / turn["sent"] - 1) > 0.1 for turn in pair) for pair in pairs):
        print(
            f"  invalid: in {uneven} turn(s) a side did not keep pace; use an idle machine or fewer --cameras"
        )
