"""The workers of `serve` or `worker`: a supervisor, and a reloader that decides what they serve."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from inferlane_cli.reloading.reloader import Reloader, ReloadHooks
from inferlane_cli.reloading.rollout import Brokers, Rollout, Sizer
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.supervisor import CHILD_COMMAND, Supervisor, SupervisorHooks
from inferlane_schemas.config.load import Reading

log = logging.getLogger("inferlane.serve")


class PoolHooks(ReloadHooks, SupervisorHooks):
    """The service that a pool belongs to."""


class WorkerPool:
    def __init__(self, hooks: PoolHooks, sizer: Sizer, brokers: Brokers, folders: list[Path]) -> None:
        """`folders` are the service's temporary folders, which the children remove if it is killed."""
        self._hooks = hooks
        self._cleanup = ExitStack()
        try:
            copies = self._cleanup.enter_context(PrivateFolder.for_copies())
        except OSError:
            log.warning("there is no temporary folder to keep copies of the models in; set TMPDIR")
            copies = None
        self.supervisor = Supervisor(hooks, CHILD_COMMAND, [*folders, copies.path] if copies else folders)
        self.rollout = Rollout(self.supervisor, sizer, brokers)
        self.reloader = Reloader(hooks, self.rollout, copies)
        self._thread: threading.Thread | None = None

    def start(self, reading: Reading, on_loaded: Callable[[], None]) -> None:
        """Returns at once. If the first load fails, the error goes to `on_fatal`."""

        def run() -> None:
            try:
                self.reloader.start(reading)
                on_loaded()
                self.reloader.run()
            except BaseException as error:
                self._hooks.on_fatal(error)

        self._thread = threading.Thread(target=run, name="reloader", daemon=True)
        self._thread.start()

    def stop(self, timeout_s: float, give_up: Callable[[], bool]) -> None:
        with self._cleanup:
            self.reloader.stop()
            self.supervisor.stop(timeout_s, give_up)
            if self._thread:
                self._thread.join()
