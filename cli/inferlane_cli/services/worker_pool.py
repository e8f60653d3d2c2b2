"""A command's workers, from their start to their stop: a supervisor, and a reloader that gives it orders."""

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from inferlane_cli.reloading.reloader import Reloader, Service
from inferlane_cli.reloading.rollout import Planner, Rollout
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.supervisor import Owner, Supervisor
from inferlane_schemas.config.load import Reading
from inferlane_transport.dialing import Credentials

log = logging.getLogger("inferlane.serve")
_CHILD_COMMAND = [sys.executable, "-P", "-m", "inferlane_cli.services.child"]


class Command(Service, Owner, Protocol):
    """`serve` or `worker`."""


class WorkerPool:
    def __init__(
        self,
        command: Command,
        planner: Planner,
        brokers: list[str],
        credentials: Credentials | None,
        folders: list[Path],
        has_own_broker: bool,
    ) -> None:
        """`folders` are the command's temporary ones."""
        self._command = command
        self._cleanup = ExitStack()
        try:
            copies = self._cleanup.enter_context(PrivateFolder.for_copies())
        except OSError:
            log.warning("there is no temporary folder to keep copies of the models in; set TMPDIR")
            copies = None
        self.supervisor = Supervisor(command, _CHILD_COMMAND, [*folders, copies.path] if copies else folders)
        self.rollout = Rollout(self.supervisor, planner, brokers, credentials, has_own_broker)
        self.reloader = Reloader(command, self.rollout, copies)
        self._thread: threading.Thread | None = None

    def start(self, reading: Reading, on_loaded: Callable[[], None]) -> None:
        """Returns at once. A first load that fails goes to the command's `on_fatal`."""

        def run() -> None:
            try:
                self.reloader.start(reading)
                on_loaded()
                self.reloader.run()
            except BaseException as error:
                self._command.on_fatal(error)

        self._thread = threading.Thread(target=run, name="reloader", daemon=True)
        self._thread.start()

    def stop(self, patience_s: float, impatient: Callable[[], bool]) -> None:
        with self._cleanup:
            self.reloader.stop()
            self.supervisor.stop(patience_s, impatient)
            if self._thread:
                self._thread.join()
