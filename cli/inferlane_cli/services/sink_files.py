"""Where each sink notes its position: in a file that outlasts the service, if there is a place for one."""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

log = logging.getLogger("inferlane.serve")


def _state_folder() -> Path:
    """systemd's, or else the one of the XDG specification. Raises OSError or RuntimeError."""
    if named := os.environ.get("STATE_DIRECTORY"):
        folder = Path(named.partition(":")[0])
    else:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "inferlane")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only")
    return folder.absolute()


class SinkFiles:
    def __init__(self, configuration: Path, temporary_folder: Callable[[], Path]) -> None:
        """The configuration's path tells this service's sinks from another's of the same name."""
        self._configuration = configuration.absolute()
        self._temporary_folder = temporary_folder

    def path_for(self, sink: str) -> Path:
        """Raises SetupError."""
        key = hashlib.sha256(os.fsencode(f"{self._configuration}\0{sink}"))
        return self._folder / f"sink-{key.hexdigest()[:16]}.json"

    @cached_property
    def _folder(self) -> Path:
        try:
            return _state_folder()
        except (OSError, RuntimeError) as error:
            log.warning(
                "sinks cannot keep their positions (%s), so what a stop loses is not announced; "
                "set XDG_STATE_HOME to a folder that lasts",
                error,
            )
            return self._temporary_folder()
