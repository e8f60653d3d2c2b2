"""The service's memory while cameras drop and return."""

import random
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.cameras.detector import detector
from benchmarks.cameras.rig import watching
from benchmarks.peers.workloads import BenchmarkError

_STEP_S = 2.0
# A source gives up on a silent camera after 5 s, so outages fall on both sides of that.
_OUTAGE_S = (2.0, 10.0)
_LINES = 20
_SEGMENT = "memfd:inferlane"
_RETURN_S = 30
# The default replay buffers would still be filling after ten minutes, which would hide a leak.
_BROKER = {"replay_mb": 2}


def _megabytes(watched):
    """Shared memory counts apart: it is reserved whole, but would enter the PSS only as it is first used."""
    used, segments = Counter(), {}
    for job, processes in watched.processes().items():
        for process in processes:
            kilobytes = dict(
                re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
            )
            used[job] += (int(kilobytes["Pss"]) - int(kilobytes["Pss_Shmem"])) / 1024
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if _SEGMENT in str(link.readlink()):
                        status = link.stat()
                        segments[status.st_ino] = status.st_size
    return {**used, "shared": sum(segments.values()) / 2**20}


def measure(cameras, minutes):
    chance, returns_at, outcomes, samples, outages = random.Random(0), {}, Counter(), [], 0
    steps = round(60 * minutes / _STEP_S)
    print(f"memory in MiB, while one of {len(cameras.urls)} cameras drops every {_STEP_S:g} s")
    with watching(cameras, detector(cameras.video), _BROKER) as watched:
        started = time.monotonic()
        for step in range(steps):
            if working := [name for name in cameras.urls if name not in returns_at]:
                name, outages = chance.choice(working), outages + 1
                chance.choice([cameras.kill, cameras.silence])(name)
                returns_at[name] = time.monotonic() + chance.uniform(*_OUTAGE_S)
            outcomes.update(each.outcome for each in watched.during(_STEP_S))
            now, is_last = time.monotonic(), step == steps - 1
            for name in [name for name, due in returns_at.items() if due <= now or is_last]:
                cameras.start(name)
                del returns_at[name]
            used = _megabytes(watched)
            samples.append(((now - started) / 60, total := sum(used.values())))
            if step % max(1, steps // _LINES) == 0 or is_last:
                parts = ", ".join(f"{job} {size:.0f}" for job, size in used.items())
                print(f"  {now - started:4.0f} s: {total:.0f} ({parts})", flush=True)
        for _ in range(_RETURN_S):
            watched.during(1)
            if not (lost := cameras.urls.keys() - watched.working_cameras()):
                break
        else:
            raise BenchmarkError(f"{', '.join(sorted(lost))} gave no results within {_RETURN_S} s of the end")
    times, totals = np.transpose(samples[len(samples) // 2 :])
    print(f"  {outages} outages, and every camera returned; outcomes: {dict(outcomes)}")
    print(
        f"  in the second half: {totals.min():.0f} to {totals.max():.0f} MiB, "
        f"with a trend of {np.polyfit(times, totals, 1)[0]:+.1f} MiB a minute"
    )
