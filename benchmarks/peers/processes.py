"""A server's tree of processes: starting, pausing, weighing and ending it."""

import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.peers.workloads import BenchmarkError

HOST = "127.0.0.1"
_START_S = 120
_PAGE = os.sysconf("SC_PAGE_SIZE")
# In /proc/PID/pagemap: the page is present, and belongs to a file or to shared memory.
_PRESENT_AND_SHARED = np.uint64(1 << 63 | 1 << 61)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def prepare_for_load() -> None:
    """Allow for hundreds of clients' descriptors, and unwind on a signal, so that no server outlives us."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))


class Tree:
    """It has a folder, which is also its place for temporary files, before it has any process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = tempfile.TemporaryDirectory(prefix="peer-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        self._root: psutil.Popen | None = None

    def start(self, command: Sequence[object], environment: Mapping[str, str]) -> None:
        environment = {**os.environ, "TMPDIR": str(self.folder), **environment}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with (self.folder / "log").open("wb") as log:
            self.started = time.perf_counter()
            self._root = psutil.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=environment,
                process_group=0,
            )

    def wait_for(self, condition: Callable[[], object]) -> None:
        limit = time.monotonic() + _START_S
        while not condition():
            if self._root.poll() is not None or time.monotonic() > limit:
                log = (self.folder / "log").read_text(errors="replace")[-3000:]
                raise BenchmarkError(f"{self.name} does not answer; its log ends:\n{log}")
            time.sleep(0.005)

    def processes(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def busy_share(self, seconds: float) -> float:
        """How many CPUs it keeps busy over the next moments."""

        def used() -> float:
            with suppress(psutil.NoSuchProcess):
                return sum(sum(process.cpu_times()[:2]) for process in self.processes())
            return 0.0

        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._root.pid, number)

    def memory_mb(self) -> float:
        """The tree's PSS as if nothing else ran.

        Plain PSS would favour Inferlane, whose libraries this process maps too and so pays a part of.
        """
        anonymous, pages = 0, set()
        for process in self.processes():
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text().split()
            anonymous += int(rollup[rollup.index("Pss_Anon:") + 1]) * 1024
            pages |= _file_pages(process.pid)
        return (anonymous + len(pages) * _PAGE) / 1e6

    def close(self) -> None:
        if self._root:
            # A paused group that loses its leader gets SIGHUP, which would end the tracker too soon.
            self.resume()
            processes = []
            with suppress(psutil.NoSuchProcess):
                processes = self.processes()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    # Python's resource tracker removes the others' semaphores, and then ends by itself.
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
            limit = time.monotonic() + 2
            while any(map(_alive, processes)) and time.monotonic() < limit:
                time.sleep(0.01)
            self._signal(signal.SIGKILL)
            self._root.wait()
            self._root = None
        self._folder.cleanup()


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _file_pages(pid: int) -> set[tuple[str, str, int]]:
    """The resident pages of mapped files, as device, inode and page number."""
    pages = set()
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, device, inode, *_ = line.split()
            if inode != "0":
                first, end = (int(address, 16) // _PAGE for address in span.split("-"))
                flags = np.frombuffer(os.pread(pagemap.fileno(), 8 * (end - first), 8 * first), np.uint64)
                found = np.flatnonzero(flags & _PRESENT_AND_SHARED == _PRESENT_AND_SHARED)
                pages.update((device, inode, page) for page in (found + int(offset, 16) // _PAGE).tolist())
    return pages
