"""A supervisor's handle on one child process: its line, what it has reported, and its end."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from inferlane_cli.supervisor.messages import Order, Report, Start, decode, encode
from inferlane_worker.orders import Fault, Health, Obeyed

# A killed process is gone within this time, unless the kernel holds it.
_DEATH_S = 1.0


class ChildProcess:
    def __init__(self, command: list[str], start: Start, now: float) -> None:
        """Raises OSError."""
        self.started = now
        self.health = Health()
        self.obeyed: Obeyed | None = None
        self.fault: Fault | None = None
        # When it first served, if it has.
        self.served_since: float | None = None
        # When it was last seen not to be stopped.
        self.ran_at = now
        self._unread = b""
        self._unsent = encode(start)
        self._hung_up = False
        self.line, theirs = socket.socketpair()
        with theirs:
            try:
                # A group of its own keeps Ctrl-C from reaching it before the broker has drained.
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
            except OSError:
                self.line.close()
                raise
        self.pid = self._process.pid
        self.line.setblocking(False)
        self.flush()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, order: Order) -> None:
        self._unsent += encode(order)
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                self._unsent = self._unsent[self.line.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""

    def read(self) -> list[Report]:
        try:
            while data := self.line.recv(1 << 20):
                self._unread += data
            self._hung_up = True
        except BlockingIOError:
            pass
        except OSError:
            self._hung_up = True
        *lines, self._unread = self._unread.split(b"\n")
        return [decode(line, Report) for line in lines]

    def has_ended(self) -> bool:
        """A process that it forked may keep the line open, so that alone does not tell."""
        return self._hung_up or self._process.poll() is not None

    def is_stopped(self) -> bool:
        """By a signal such as SIGSTOP."""
        with suppress(ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Also ends the processes that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def bury(self) -> str:
        """End it, if it has not ended, and say why it stopped."""
        self.kill()
        self.line.close()
        try:
            code = self._process.wait(_DEATH_S)
        except subprocess.TimeoutExpired:
            return "it is stuck in the kernel, as in a driver or on a network disk"
        if self.fault:
            return self.fault.message
        if code >= 0:
            return f"it exited with status {code}"
        return f"it was ended by a signal: {signal.strsignal(-code)}"
