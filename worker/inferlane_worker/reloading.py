"""Loads a model again when its files change, beside the version in service."""

import logging
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.served import Served

log = logging.getLogger("inferlane.worker")
POLL_S = 0.5
Stamp = tuple[tuple[int, int, int, int] | None, ...]


def stamp(files: Iterable[Path]) -> Stamp:
    def one(path: Path) -> tuple[int, int, int, int] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return tuple(map(one, files))


class WatchedModel:
    def __init__(
        self, served: Served, files: list[Path], before: Stamp, load: Callable[[], tuple[Served, list[Path]]]
    ) -> None:
        """`before` is the first file's stamp from before it was read, so that a change meanwhile counts.

        `load` returns a warmed model and the files that it came from, or raises SetupError.
        """
        self.served, self._files, self._load = served, files, load
        self._tried = self._seen = before + stamp(files)[1:]

    def refresh(self, forced: bool) -> Served | None:
        """The new version, if the files have changed and then stood still, and it loads."""
        current = stamp(self._files)
        settled, self._seen = current == self._seen, current
        if not forced and (current == self._tried or not settled):
            return None
        self._tried = current
        old = self.served.model
        try:
            self.served, files = self._load()
        except SetupError as error:
            log.error("%s; version %s goes on serving", error, old.version)
            return None
        if files != self._files:
            self._files = files
            self._tried = self._seen = current[:1] + stamp(files)[1:]
        log.info("model %s reloaded: version %s", quoted(old.name), self.served.model.version)
        return self.served


class Reloader:
    def __init__(self, models: list[WatchedModel], switch: Callable[[Served], None]) -> None:
        self._models = models
        self._switch = switch
        self._asked = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="reloader", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        """Reload every model, changed or not. Safe in a signal handler."""
        self._asked = True

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_S):
            forced, self._asked = self._asked, False
            for model in self._models:
                if served := model.refresh(forced):
                    self._switch(served)
