"""Starts `inferlane` commands as forks of a process that has already imported them.

Imports are most of what a short-lived command costs, and the tests start several hundred. A forked command is
still a process of its own, and so is each of its workers, which `forked_workers.py` forks on Linux. A test
gets new interpreters throughout if it passes `fresh=True` or options to Popen, changes the environment or
wraps the command. So do the benchmarks.
"""

import atexit
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
from itertools import dropwhile

from tests.support import forked_workers

_PRELOADED = [
    "inferlane",
    "inferlane.files",
    "inferlane_cli.main",
    "inferlane_cli.services.serve",
    "inferlane_cli.services.worker",
    "inferlane_cli.services.broker",
    "inferlane_cli.commands.bench.report",
    "inferlane_cli.commands.bench.target",
    "inferlane_cli.commands.check.checking",
    "inferlane_cli.commands.send.sending",
    "inferlane_cli.output.printing",
    "inferlane_cli.output.watching",
    "inferlane_cli.commands._shared.connecting",
    "inferlane_worker.images.pixels",
    "inferlane_worker.io.process",
    "inferlane_worker.running.loaded_models",
    "tests.support.forked",
    # Typer imports this as each command starts. The server passes over a module that does not exist.
    "typer._adapters",
]
_context = multiprocessing.get_context("forkserver")
# That of the fork server. Modules may have read it while they were imported.
_environment = None


def _present_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def start_server():
    global _environment
    _environment = _present_environment()
    _context.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()


def popen(command, stdout, stderr, fresh=False, **options):
    """Start a command with a pipe as its standard input, and its output appended to files at these paths."""
    is_plain = command[0] == sys.executable and command[1] in ("-m", "-P") and not options
    if is_plain and not fresh and _environment == _present_environment():
        return _Fork(command, stdout, stderr)
    with stdout.open("ab") as out, stderr.open("ab") as errors:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=errors, **options)


def _run(command, stdin, stdout, stderr):
    os.dup2(stdin.fileno(), 0)
    for number, path in ((1, stdout), (2, stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), number)
    sys.stdin = os.fdopen(0, closefd=False)
    gc.freeze()
    if sys.platform == "linux" and {"serve", "worker"} & set(command):
        command = forked_workers.split() or command
    sys.argv = list(dropwhile(lambda word: word in ("-P", "-m"), command[1:]))
    try:
        (runpy.run_module if "-m" in command[1:3] else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


class _Fork:
    """As much of Popen as the tests use."""

    def __init__(self, command, stdout, stderr):
        self.args = command
        theirs, self.stdin = _context.Pipe(duplex=False)
        with theirs:
            self._process = _context.Process(target=_run, args=(command, theirs, stdout, stderr))
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
