"""RTSP cameras through a light detector: `python -m benchmarks.cameras [--only PART]`.

Each of 12 cameras sends 720p H.264 to mediamtx on loopback, at 10 frames a second, without decoding it.
The detector is generated. It has the input, output and metadata of a YOLO11 export of 320x320,
and random weights. The service has default settings, and shares two cores with the cameras and a consumer.

cpu: every frame is detected. The CPU time of all the service's processes is compared with that of plain.py,
one process that reads the same frames, and decodes, prepares, infers and finds the boxes.

overload: the detector gets more layers, its capacity is measured, and the sources' `fps` is set to twice
that, first with no deadline and then with one. A result's age runs from `meta["time"]` until a consumer has
the result.

memory: runs only with `--only memory`. Cameras are killed or fall silent, and return. The figure is the
proportional set size (PSS) of all the service's processes, with each shared segment counted whole, once.
"""

import argparse
import os
import sys
import time

import pytest

from benchmarks.cameras import cpu, memory, overload
from benchmarks.cameras.rig import running_cameras
from benchmarks.peers.workloads import BenchmarkError

_CORES = 2


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cameras",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("--only", choices=["cpu", "overload", "memory"], help="run just this part")
    add("--cameras", type=int, default=12, help="(default: 12)")
    add("--cpu-turns", type=int, default=60, help="of 2 s for each side (default: 60)")
    add("--turns", type=int, default=6, help="under overload (default: 6)")
    add("--seconds", type=float, default=5, help="of each of those (default: 5)")
    add("--minutes", type=float, default=10, help="of the memory run (default: 10)")
    options = parser.parse_args()
    if min(options.cameras, options.cpu_turns, options.turns, options.seconds) < 1 or options.minutes < 0.1:
        parser.error("--cameras, --seconds and the turns must be 1 or more, and --minutes 0.1 or more")
    return options


def main() -> None:
    options, started = parse(), time.time()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    if options.only in (None, "cpu"):
        cpu.measure(options.cameras, options.cpu_turns)
    if options.only != "cpu":
        with running_cameras(options.cameras) as cameras:
            if options.only == "memory":
                memory.measure(cameras, options.minutes)
            else:
                overload.measure(cameras, options.turns, options.seconds)
    print(f"took {time.time() - started:.0f} s on {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    try:
        main()
    # A missing program asks pytest to skip, with the command that installs it.
    except (BenchmarkError, pytest.skip.Exception) as error:
        sys.exit(f"error: {error}")
