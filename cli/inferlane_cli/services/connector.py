"""Runs one source or sink, in a child process."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from inferlane_cli.supervisor.messages import Connector, Report, SourceAssignment
from inferlane_schemas.errors import SetupError
from inferlane_worker.assignment import Health

# How long a source's last frames get for their outcomes. The supervisor allows 10 s in all.
_LAST_OUTCOMES_S = 5.0
# Reserved whole at the first frame. It holds five frames of 1080p; those that do not fit take the socket.
_SHARED_MB = 16


def run_connector(assignment: Connector, report: Callable[[Report], None]) -> None:
    """Run until SIGTERM. Raises SetupError."""
    # numpy would start a thread for each CPU, in each of many processes that never multiply a matrix.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from inferlane import Client

    dialing, stopping = assignment.dialing, threading.Event()
    try:
        client = Client(
            dialing.endpoints,
            secret_key=dialing.key,
            broker_key=dialing.broker_key,
            shared_memory_mb=_SHARED_MB,
        )
    except ValueError as error:
        raise SetupError(str(error)) from None
    if isinstance(assignment, SourceAssignment):
        from inferlane_gateway.sources.run import run_source

        run = partial(run_source, assignment.source, assignment.config, client, stopping)
    else:
        from inferlane_gateway.sinks.run import run_sink

        run = partial(run_sink, assignment.sink, assignment.config, client, stopping, assignment.resume)
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    report(Health(connected=True))
    try:
        # The handler runs on the main thread, and would deadlock if that thread held the event's lock.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run).result()
    finally:
        client.close(_LAST_OUTCOMES_S)
