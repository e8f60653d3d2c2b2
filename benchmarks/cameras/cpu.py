"""CPU time for each frame: all the service's processes against a plain script."""

import json
import statistics
import sys
from typing import NamedTuple

from benchmarks.cameras import plain
from benchmarks.cameras.detector import detector
from benchmarks.cameras.rig import spread, watching
from benchmarks.peers.workloads import BenchmarkError
from tests.support.graphs import save
from tests.support.service import output


class _Turn(NamedTuple):
    frames: int
    boxes: int
    # By the processes' job.
    cpu_s: dict[str, float]

    def ms_a_frame(self, *jobs):
        return 1000 * sum(self.cpu_s[job] for job in jobs or self.cpu_s) / self.frames


def _service(cameras, model, seconds):
    with watching(cameras, model) as watched:
        processes = watched.processes()

        def cpu_s():
            return {job: sum(sum(p.cpu_times()[:2]) for p in each) for job, each in processes.items()}

        before, seen, after = cpu_s(), watched.during(seconds), cpu_s()
    boxes = [each.boxes for each in seen if each.outcome == "ok"]
    return _Turn(len(boxes), sum(boxes), {job: after[job] - before[job] for job in after})


def _script(cameras, path, seconds):
    arguments = [plain.__file__, path, seconds, *cameras.urls.values()]
    done = json.loads(output(*arguments, command=[sys.executable, "-P"], timeout=seconds + 120))
    return _Turn(done["frames"], done["boxes"], {"script": done["cpu_s"]})


def measure(cameras, turns, seconds):
    model = detector(cameras.video)
    path = save(model, cameras.video.parent)
    pairs = [(_service(cameras, model, seconds), _script(cameras, path, seconds)) for _ in range(turns)]
    if not all(turn.frames for pair in pairs for turn in pair):
        raise BenchmarkError("a turn detected no frame; give more --seconds")
    count = len(cameras.urls)
    print(f"cpu: {count} cameras send {plain.FPS * count} frames/s to a generated detector")
    ours, theirs = zip(*pairs, strict=True)
    for name, side in (("Inferlane", ours), ("the plain script", theirs)):
        print(
            f"  {name}: {spread([turn.ms_a_frame() for turn in side], '.2f')} ms of CPU a frame, "
            f"{spread([turn.frames / seconds for turn in side], '.0f')} frames/s, "
            f"{sum(turn.boxes for turn in side) / sum(turn.frames for turn in side):.1f} boxes a frame"
        )
    parts = (f"{job} {statistics.median(turn.ms_a_frame(job) for turn in ours):.2f}" for job in ours[0].cpu_s)
    print(f"  Inferlane's ms by process: {', '.join(parts)}")
    ratios = [a.ms_a_frame() / b.ms_a_frame() for a, b in pairs]
    print(f"  ratio {spread(ratios, '.2f')}; the target is at most 1.3", flush=True)
    sent = plain.FPS * count * seconds
    if uneven := sum(any(abs(turn.frames / sent - 1) > 0.1 for turn in pair) for pair in pairs):
        print(
            f"  invalid: in {uneven} turn(s) a side did not keep pace; use an idle machine or fewer --cameras"
        )
