"""A supervisor's handle on one child process: its socket, what it has reported, and its exit."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from inferlane_cli.supervisor.messages import Instruction, Report, Start, decode, encode
from inferlane_worker.assignment import Applied, Fault, Health

# A killed process is gone within this time, unless the kernel holds it.
_DEATH_S = 1.0
_SUSPENDED_FOR_S = 2.5


class ChildProcess:
    def __init__(self, command: list[str], start: Start, now: float) -> None:
        """Raises OSError."""
        self.assignment = start.assignment
        self.started = now
        self.health = Health()
        self.applied: Applied | None = None
        self.fault: Fault | None = None
        self.served_since: float | None = None
        self._seen_running_at = now
        self._unread = b""
        self.unsent = encode(start)
        self._hung_up = False
        self.socket, theirs = socket.socketpair()
        with theirs:
            try:
                # Its own process group keeps Ctrl-C from reaching the child before the broker has drained.
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
            except OSError:
                self.socket.close()
                raise
        self.pid = self._process.pid
        self.socket.setblocking(False)
        self.flush()

    def send(self, instruction: Instruction) -> None:
        self.unsent += encode(instruction)
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent = b""

    def read(self) -> list[Report]:
        try:
            while data := self.socket.recv(1 << 20):
                self._unread += data
            self._hung_up = True
        except BlockingIOError:
            pass
        except OSError:
            self._hung_up = True
        *lines, self._unread = self._unread.split(b"\n")
        return [decode(line, Report) for line in lines]

    def has_ended(self) -> bool:
        """Also checks the exit status, because a process that the child forked may keep the socket open."""
        return self._hung_up or self._process.poll() is not None

    def kill_if_suspended(self, now: float) -> None:
        """Kill the process if a signal such as SIGSTOP has kept it suspended for too long."""
        with suppress(ChildProcessError):
            if not os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                self._seen_running_at = now
            elif now - self._seen_running_at > _SUSPENDED_FOR_S:
                self.kill()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Kill the child, and the processes that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Kill the process if it still runs, wait for its exit, and return why it ended."""
        self.kill()
        self.socket.close()
        try:
            code = self._process.wait(_DEATH_S)
        except subprocess.TimeoutExpired:
            return "it is stuck in the kernel, as in a driver or on a network disk"
        if self.fault:
            return self.fault.message
        if code >= 0:
            return f"it exited with status {code}"
        return f"it was ended by a signal: {signal.strsignal(-code)}"
