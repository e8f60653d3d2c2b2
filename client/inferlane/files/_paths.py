"""Which files a name on the command line stands for."""

import glob
import logging
import os
import re
from collections.abc import Collection, Container, Iterable, Sequence
from pathlib import Path

from inferlane_schemas.errors import printable

log = logging.getLogger("inferlane.files")

_NUMBER = re.compile(r"%(0\d+)?d")


def expand(
    source: str, preferred: Sequence[Container[str]], kinds: str, exclude: Collection[Path]
) -> list[Path]:
    """A file; the files with a known suffix in a folder or matching a glob; or a numbered series.

    Of the groups of suffixes in `preferred`, the first that finds a file is the only one that counts.
    A file in `exclude` is passed over in silence, unless `source` is that very file.
    """
    path = Path(source)
    if path.is_dir():
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    elif path.exists():
        return [path]
    elif number := _NUMBER.search(path.name):
        return _numbered(path, number, exclude)
    elif glob.escape(source) != source:
        matches = map(Path, glob.iglob(str(path.expanduser()), recursive=True))  # noqa: PTH207
        entries = [entry for entry in matches if not entry.is_dir()]
    else:
        raise ValueError("no such file or folder")
    entries = _without(entries, exclude)
    files: list[Path] = []
    for group in preferred:
        files = files or [entry for entry in entries if entry.suffix.lower() in group and not entry.is_dir()]
    left_out = _described(set(entries) - set(files))
    if not files:
        raise ValueError(f"found no {kinds} files{left_out and f', only {left_out}'}")
    if left_out:
        log.warning(
            "%s: reading %s, and leaving out %s", printable(source), counted(len(files), "file"), left_out
        )
    return sorted(files, key=_natural)


def _without(entries: Iterable[Path], exclude: Collection[Path]) -> list[Path]:
    # Resolving is slow, so it is done only for a file of the same name.
    names, resolved = {path.name for path in exclude}, set(map(os.path.realpath, exclude))
    return [entry for entry in entries if entry.name not in names or os.path.realpath(entry) not in resolved]


def _described(left_out: set[Path]) -> str:
    folders = {entry for entry in left_out if entry.is_dir()}
    parts = []
    if others := left_out - folders:
        suffixes = sorted({printable(entry.suffix.lower()) or "none" for entry in others})
        shown = ", ".join(suffixes[:5] + ["..."] * (len(suffixes) > 5))
        parts.append(f"{counted(len(others), 'file')} with another suffix ({shown})")
    if folders:
        parts.append(counted(len(folders), "subfolder"))
    return " and ".join(parts)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


def _numbered(pattern: Path, number: re.Match[str], exclude: Collection[Path]) -> list[Path]:
    before, after = pattern.name[: number.start()], pattern.name[number.end() :]
    series = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
    files = [
        entry
        for entry in _without(pattern.parent.iterdir(), exclude)
        if (found := series.fullmatch(entry.name)) and number[0] % int(found[1]) == found[1]
    ]
    if not files:
        raise ValueError(f"found no files named like {before}{number[0] % 1}{after}")
    return sorted(files, key=_natural)


def _natural(path: Path) -> tuple[list[str | int], str]:
    """Sorts img2 before img10."""
    pieces = re.split("([0-9]+)", str(path).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)
