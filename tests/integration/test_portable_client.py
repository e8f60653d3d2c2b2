"""The client and its commands, in a Python from which everything that only Linux or Unix has is hidden."""

import json
import sys

import numpy as np

from tests.support.service import output

HIDE = """
import _signal, ctypes, enum, os, select, signal, sys

for name in "fcntl resource pwd grp termios pty tty syslog _posixshmem".split():
    sys.modules[name] = None

def hide(module, prefixes):
    for name in dir(module):
        if name.startswith(tuple(prefixes.split())):
            delattr(module, name)

hide(os, "fork register_at_fork memfd_ MFD_ eventfd EFD_ pidfd_ sched_ posix_ O_PATH O_TMPFILE O_CLOEXEC")
hide(os, "pread pwrite pipe2 getuid geteuid killpg setsid getloadavg")
hide(select, "poll epoll POLL EPOLL")
# This imports `selectors`, which chooses from what `select` has left.
import socket
hide(socket, "AF_UNIX SO_PEERCRED")
kept = {name: getattr(signal, name) for name in "SIGINT SIGILL SIGABRT SIGFPE SIGSEGV SIGTERM".split()}
for module in signal, _signal:
    hide(module, " ".join(signal.Signals.__members__.keys() - kept.keys()))
    hide(module, "pthread_ pidfd_ siginterrupt sigwait sigtimedwait sigpending alarm setitimer pause")
signal.Signals = enum.IntEnum("Signals", kept)

def load(self, name, *arguments, load=ctypes.CDLL.__init__, **options):
    if name is None:
        raise TypeError("the process's own symbols cannot be loaded here")
    load(self, name, *arguments, **options)

ctypes.CDLL.__init__ = load

def refuse_linux_paths(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/dev/shm")):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(refuse_linux_paths)
# Python's own `socketpair` uses loopback TCP where there are no Unix sockets.
def socketpair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connected = socket.create_connection(server.getsockname())
        return server.accept()[0], connected

socket.socketpair = socketpair
# asyncio calls `sysconf` as it is imported, on systems that have `sendmsg`.
import asyncio
hide(os, "sysconf")
"""

PROGRAM = """
import asyncio, contextlib, importlib, pkgutil
import numpy as np
import inferlane

for module in pkgutil.walk_packages(inferlane.__path__, "inferlane."):
    importlib.import_module(module.name)

# On Linux, a tensor of this size would go through shared memory.
x = np.arange(1 << 16, dtype=np.float32).reshape(1, -1)
with contextlib.ExitStack() as stack:
    # With so many, the client tries to raise the limit on descriptors.
    producer, consumer, *_ = [stack.enter_context(inferlane.Client(sys.argv[1])) for _ in range(20)]
    answers = [producer.infer("echo", x), producer.submit("echo", x).result(30)]
    with consumer.subscribe("portable") as subscription:
        with producer.stream("echo", "portable") as stream:
            stream.send(x)
        answers += [result.outputs for result in (*stream.results(), *subscription)]

async def infer():
    async with inferlane.AsyncClient(sys.argv[1]) as client:
        return await client.infer("echo", x)

print([np.array_equal(answer["y"], x) for answer in (*answers, asyncio.run(infer()))])
"""


def test_the_library_works_without_linux(service):
    printed = output(service.endpoint, command=[sys.executable, "-c", HIDE + PROGRAM])

    assert printed == f"{[True] * 5}\n"


def test_send_works_without_linux(service, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, 2]]))
    command = [sys.executable, "-c", f"{HIDE}\nfrom inferlane_cli.main import main\nmain()"]

    printed = output("send", "echo", tmp_path, "--json", "--connect", service.endpoint, command=command)

    assert json.loads(printed)["outputs"] == {"y": [[1, 2]]}
