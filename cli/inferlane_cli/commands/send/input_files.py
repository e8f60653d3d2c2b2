"""The files that `send` will read, so that it replaces none of them, and can tell when they have changed."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from inferlane.files._inputs import paths_of
from inferlane.files._paths import log
from inferlane_schemas.config.urls import scheme_of

_STDIN = 0


class InputFiles:
    """The arguments after `sources` are those of `paths_of`."""

    def __init__(self, sources: Sequence[str], sound_only: bool = False, rows_first: bool = False) -> None:
        self._sources, self._sound_only, self._rows_first = sources, sound_only, rows_first

    def __iter__(self) -> Iterator[Path | None]:
        """In the order of reading. None stands for a URL or standard input."""
        for source in self._sources:
            yield from [None] if source == "-" or scheme_of(source) else self._paths(source)

    def _paths(self, source: str) -> list[Path]:
        # The reading itself will warn of files that are left out, and report a source that is not there.
        was_disabled, log.disabled = log.disabled, True
        try:
            return paths_of(source, self._sound_only, self._rows_first)
        except (OSError, ValueError):
            return [Path(source)]
        finally:
            log.disabled = was_disabled

    @cached_property
    def _known(self) -> set[tuple[int, int]]:
        piped = _identity(_STDIN) if "-" in self._sources else set()
        return piped.union(*(_identity(path) for path in self if path))

    def holds(self, path: Path) -> bool:
        """Knows a file by its device and inode, so links and other spellings of its path count too."""
        # Resolved first, as `new/../a.png` has no status until the folder `new` is made.
        return bool(self._known & _identity(Path(os.path.realpath(path))))


def _identity(file: Path | int) -> set[tuple[int, int]]:
    """Empty if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return set()
    return {(status.st_dev, status.st_ino)}
