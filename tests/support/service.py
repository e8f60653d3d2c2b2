"""Real Inferlane processes for tests, on loopback ports that the system picks."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from inferlane import Client, InferenceError
from tests.support.forked import popen

# Compiling the source anew would double the cost of starting each process.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

COMMAND = [sys.executable, "-m", "inferlane_cli"]
ANY_PORT = "tcp://127.0.0.1:*"
ANY_ADDRESSES = ["--bind", ANY_PORT, "--metrics", "127.0.0.1:0"]


def until(condition, timeout_s=30.0, what=None):
    """Wait for a condition, and return its value."""
    started = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started
        assert waited_s < timeout_s, what() if what else f"{condition} did not come true"
        # Most conditions ask a service, which takes CPU time from the work that they wait for.
        time.sleep(min(0.01 + waited_s / 20, 0.05))
    return value


def cli(*arguments, timeout=60, command=COMMAND, **options):
    """Run a command to its end."""
    command = [*command, *map(str, arguments)]
    if options:
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "out"), Path(folder, "errors")
        process = popen(command, *files)
        process.stdin.close()
        try:
            return subprocess.CompletedProcess(command, process.wait(timeout), *map(Path.read_text, files))
        finally:
            process.kill()
            process.wait()


def output(*arguments, **options):
    """What a command prints; it must succeed."""
    done = cli(*arguments, **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def refusal(*arguments, **options):
    """The one error line of a command that must fail."""
    done = cli(*arguments, **options)
    errors = [line for line in done.stderr.splitlines() if "error" in line.lower().split(": ")]
    assert done.returncode == 1 and "Traceback" not in done.stderr and len(errors) == 1, done.stderr
    return errors[0]


@contextmanager
def fails(code, pattern=None):
    with pytest.raises(InferenceError, match=pattern) as caught:
        yield
    assert caught.value.code == code, caught.value


def codes(results):
    return [result.error.code if result.error else "ok" for result in results]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def memory_mb(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


@contextmanager
def frozen(pid):
    """Stop a process for a while."""
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


class Process:
    """A running command, with its log in a file."""

    def __init__(self, *arguments, command=COMMAND, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self.popen = popen([*command, *map(str, arguments)], self._log, self._log, **options)
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log.read_text()

    def expect(self, pattern, timeout_s=90):
        def found():
            alive = self.popen.poll() is None
            match = re.search(pattern, self.log)
            assert match or alive, f"exited with {self.popen.returncode}:\n{self.log}"
            return match

        return until(found, timeout_s, lambda: f"no {pattern!r} in:\n{self.log}")

    def stop(self, how=signal.SIGTERM):
        self.popen.send_signal(how)
        return self.wait()

    def press_ctrl_c(self):
        """Signal the whole group, as a terminal does. Needs `start_new_session`."""
        os.killpg(self.pid, signal.SIGINT)

    def wait(self):
        return self.popen.wait(40)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.popen.stdin.close()
        try:
            self.popen.wait(5 if "--stop-on-eof" in self.popen.args else 0)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()
        log = self.log
        self._folder.cleanup()
        if kind:
            print(log)
        else:
            # A user's function is the one thing whose exceptions are logged.
            assert "Traceback" not in re.sub(r'function "[^\n]*" raised \w+\nTraceback', "", log), log


class Service(Process):
    """`serve` or `broker`, once it is ready."""

    def wait_listening(self):
        found = self.expect(r"clients at (\S+?),(?: workers at (\S+),)? metrics at (\S+)/metrics")
        self.endpoint, self.worker_endpoint, self.http = found.groups()
        return self

    def client(self, **options):
        return Client(self.endpoint, **options)

    def status(self):
        with self.client() as client:
            return client.status()

    def model(self, name):
        return next(model for model in self.status()["models"] if model["name"] == name)

    def held(self):
        """Requests that workers hold. One that has ended counts until its worker has let it go."""
        return sum(worker["held"] for worker in self.status()["workers"])

    def cpu_seconds(self):
        """Of this process and its children."""
        parent = psutil.Process(self.pid)
        return sum(sum(process.cpu_times()[:2]) for process in (parent, *parent.children()))

    def worker_pids(self):
        return [worker["pid"] for worker in self.status()["workers"]]

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.http + path, timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [
            s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        assert samples, f"no sample {name} {labels}"
        return sum(sample.value for sample in samples)


@contextmanager
def serve(*arguments, workers=1, bind=ANY_PORT, **options):
    """`inferlane serve ARGUMENTS`. `workers=None` leaves the count to the command."""
    flags = ["--bind", bind, "--metrics", "127.0.0.1:0", "--stop-on-eof"]
    with Service(
        "serve", *arguments, *flags, *(["--workers", workers] if workers else []), **options
    ) as service:
        yield service.wait_listening()


@contextmanager
def broker(*arguments, bind=ANY_PORT, worker_bind=ANY_PORT, **options):
    flags = ["--bind", bind, "--worker-bind", worker_bind, "--metrics", "127.0.0.1:0"]
    with Service("broker", *arguments, *flags, **options) as service:
        yield service.wait_listening()


def worker(service, *arguments, **options):
    return Process("worker", *arguments, "--broker", service.worker_endpoint, "--threads", 1, **options)


def script(source, *arguments, prefix=(), **options):
    """A Python program in a process of its own."""
    command = [*prefix, sys.executable, "-u", "-c", textwrap.dedent(source)]
    return Process(*arguments, command=command, **options)
