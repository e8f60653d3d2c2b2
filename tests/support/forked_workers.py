"""Lets a forked `serve` or `worker` command start its CPU workers as forks too.

A supervisor has threads and sockets, so it cannot fork itself. A copy of it, made before it had any, forks in
its place. The supervisor then adopts the new process, and so signals it and waits for it as usual.
Gateways, and workers on any other device, start as new interpreters.
"""

import ctypes
import os
import pickle
import resource
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from inferlane_cli.supervisor import supervisor
from inferlane_worker.assignment import WorkerAssignment

# The copy's name in the process table.
NAME = "worker forker"
_PR_SET_CHILD_SUBREAPER = 36


def split():
    """Returns None in this process, and returns again in each of its workers, with the worker's command."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        _redirect_starts(ours)
        return None
    ours.close()
    Path("/proc/self/comm").write_text(NAME)
    with theirs:
        return _fork_on_request(theirs)


def _fork_on_request(channel):
    while True:
        request, descriptors, *_ = socket.recv_fds(channel, 1 << 16, 1)
        if not request:
            os._exit(0)
        [stdin], (reader, writer) = descriptors, os.pipe()
        if not (parent := os.fork()):
            if pid := os.fork():
                os.setpgid(pid, pid)
                os.write(writer, b"%d" % pid)
                os._exit(0)
            break
        # Once its parent is gone, the worker is the supervisor's child.
        os.waitpid(parent, 0)
        channel.send(os.read(reader, 16))
        for descriptor in (stdin, reader, writer):
            os.close(descriptor)
    Path("/proc/self/comm").write_text("python")
    os.dup2(stdin, 0)
    for descriptor in (stdin, reader, writer):
        os.close(descriptor)
    command, file_limits = pickle.loads(request)
    resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)
    return command


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _redirect_starts(channel):
    forking = threading.local()

    class ChildProcess(supervisor.ChildProcess):
        def __init__(self, command, start, now):
            assignment = start.assignment
            forking.is_on = isinstance(assignment, WorkerAssignment) and assignment.device == "cpu"
            try:
                super().__init__(command, start, now)
            finally:
                forking.is_on = False

    class Popen(subprocess.Popen):
        def __new__(cls, command, *arguments, **options):
            if not getattr(forking, "is_on", False):
                return super().__new__(cls)
            assert not arguments and options == {"stdin": options["stdin"], "process_group": 0}
            # A worker inherits the limit, which the supervisor may have raised since the copy was made.
            request = pickle.dumps((command, resource.getrlimit(resource.RLIMIT_NOFILE)))
            with _adopting_orphans():
                socket.send_fds(channel, [request], [options["stdin"]])
                return _Adopted(int(channel.recv(16)))

    supervisor.ChildProcess, subprocess.Popen = ChildProcess, Popen


class _Adopted:
    """As much of Popen as a supervisor uses."""

    def __init__(self, pid):
        self.pid = pid
        self._code = None

    def poll(self):
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.002)
        return self._code

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


def children(pid):
    """The processes that a command has started."""
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            if child.name() != NAME:
                found.append(child)
    return found
