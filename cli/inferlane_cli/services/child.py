"""The entry point of a worker, gateway, source or sink that a supervisor has started.

Standard input is a socket that carries the messages of `supervisor/messages.py`. If the socket closes, the
supervisor has died, and this process kills itself.
"""

import gc
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from inferlane_cli.output.logs import set_up_logs
from inferlane_cli.supervisor.messages import (
    Connector,
    GatewayAssignment,
    Instruction,
    Report,
    Start,
    decode,
    encode,
)
from inferlane_schemas.errors import SetupError
from inferlane_worker.assignment import fault_of
from inferlane_worker.devices.names import prepare_process


class _SupervisorSocket:
    def __init__(self) -> None:
        # The socket moves off standard input, where a function's subprocesses would read from it. It is never
        # closed, so the supervisor sees it close only when this process has ended.
        self._fd = os.dup(0)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self._lock = threading.Lock()

    def lines(self) -> Iterator[bytes]:
        rest = b""
        with suppress(ConnectionError):
            while data := os.read(self._fd, 1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                yield from lines

    def report(self, report: Report) -> None:
        data = memoryview(encode(report))
        with self._lock, suppress(ConnectionError):
            while data:
                data = data[os.write(self._fd, data) :]


def _listen(lines: Iterator[bytes], inbox: SimpleQueue[Any], folders: list[Path]) -> None:
    for line in lines:
        inbox.put(decode(line, Instruction))
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    # The group has this process, and those that a function has started.
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    supervisor = _SupervisorSocket()
    lines = supervisor.lines()
    if not (first := next(lines, None)):
        return
    start: Start = decode(first, Start)
    assignment, inbox = start.assignment, SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(lines, inbox, start.folders), daemon=True).start()
    set_up_logs(assignment.name, start.log_level, start.log_json)
    try:
        if isinstance(assignment, GatewayAssignment):
            from inferlane_cli.services.gateway import SupervisedGateway

            SupervisedGateway(assignment, supervisor.report).run()
        elif isinstance(assignment, Connector):
            from inferlane_cli.services.connector import run_connector

            run_connector(assignment, supervisor.report)
        else:
            prepare_process(assignment.device)
            # Imports make many objects and little garbage. Collecting meanwhile slows the start by a seventh.
            gc.disable()
            from inferlane_worker.io.process import run_worker

            gc.freeze()
            gc.enable()
            run_worker(assignment, inbox, supervisor.report)
    except SetupError as error:
        supervisor.report(fault_of(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
