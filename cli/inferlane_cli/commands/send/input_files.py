"""The files that `send` will read, so that it replaces none of them, and can tell when they have changed."""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from inferlane.files import Item
from inferlane.files._inputs import paths_of, unlisted
from inferlane.files._paths import log
from inferlane_schemas.config.urls import scheme_of

_STDIN = 0


class InputFiles:
    """The arguments after `sources` are those of `paths_of`."""

    def __init__(
        self, sources: Sequence[str], sound_only: bool, rows_first: bool, exclude: Collection[Path]
    ) -> None:
        self._sources, self._sound_only, self._rows_first = sources, sound_only, rows_first
        self._exclude = exclude

    def __iter__(self) -> Iterator[Path | None]:
        """In the order of reading. None stands for a URL or standard input."""
        for source in self._sources:
            found = self._paths(source)
            yield from [Path(source)] if isinstance(found, Item) else found

    def first_missing(self) -> Item | None:
        """The error of the first source that stands for no file."""
        return next((found for found in map(self._paths, self._sources) if isinstance(found, Item)), None)

    def _paths(self, source: str) -> Sequence[Path | None] | Item:
        if source == "-" or scheme_of(source):
            return [None]
        # The reading itself will warn of files that are left out.
        was_disabled, log.disabled = log.disabled, True
        try:
            return paths_of(source, self._sound_only, self._rows_first, self._exclude)
        except (OSError, ValueError) as error:
            return unlisted(source, error)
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
