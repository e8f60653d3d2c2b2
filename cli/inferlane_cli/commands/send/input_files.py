"""The files that `send` will read, so that `--draw` replaces none of them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from inferlane.files._inputs import SUFFIXES
from inferlane.files._paths import expand, log
from inferlane_schemas.config.urls import scheme_of

_STDIN = 0


class InputFiles:
    """Knows a file by its device and inode, so links and other spellings of its path count too."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._known: set[tuple[int, int]] = set()
        # The reading itself will warn of files that are left out, and report a source that is not there.
        was_disabled, log.disabled = log.disabled, True
        try:
            for source in sources:
                with suppress(OSError, ValueError):
                    if source == "-":
                        self._known |= _identity(_STDIN)
                    elif not scheme_of(source):
                        self._known.update(*map(_identity, expand(source, SUFFIXES, "input")))
        finally:
            log.disabled = was_disabled

    def holds(self, path: Path) -> bool:
        # Resolved first, as `new/../a.png` has no status until the folder `new` is made.
        return bool(self._known & _identity(Path(os.path.realpath(path))))


def _identity(file: Path | int) -> set[tuple[int, int]]:
    """Empty if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return set()
    return {(status.st_dev, status.st_ino)}
