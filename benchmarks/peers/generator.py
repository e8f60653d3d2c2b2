"""Runs load.c: writes the files that it reads, and reads those that it writes."""

import struct
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers.install import load_generator
from benchmarks.peers.traces import Trace


class Generated(NamedTuple):
    trace: Trace
    # The last good response to each request that had one, by the request's index.
    responses: dict[int, bytes]
    # The CPU time that the generator itself used while it sent and received.
    cpu_s: float


def write_list(path: Path, items: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(struct.pack("Q", len(item)) + item for item in items)


def _read_list(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size := file.read(8):
            yield file.read(*struct.unpack("Q", size))


def generate(
    folder: Path,
    port: int,
    connections: int,
    seconds: float,
    schedule: np.ndarray | None,
    greeted: Sequence[int] = (),
    shared: Path | None = None,
    streams: bool = False,
) -> Generated:
    """Send the list of `requests` that lies in the folder. load.c describes the arguments."""
    (folder / "schedule").write_bytes(b"" if schedule is None else schedule.tobytes())
    (folder / "greeted").write_bytes(np.array(greeted, np.intc).tobytes())
    arguments = [
        *(["--streams"] if streams else []),
        port,
        connections,
        seconds,
        *([shared] if shared else []),
    ]
    command = [load_generator(), *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, check=True, pass_fds=greeted, stdout=subprocess.PIPE)
    due, ends, status = np.fromfile(folder / "trace").reshape(-1, 3).T
    return Generated(
        Trace(seconds, due, np.where(status == 200, ends, np.inf)),
        {index: data for index, data in enumerate(_read_list(folder / "answers")) if data},
        float(done.stdout),
    )
