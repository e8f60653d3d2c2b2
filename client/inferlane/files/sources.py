"""Which files a name on the command line stands for."""

import glob
import re
from collections.abc import Container, Iterable
from pathlib import Path

_NUMBER = re.compile(r"%(0\d+)?d")


def expand(source: str, suffixes: Container[str]) -> list[Path]:
    """A file; the files with a known suffix in a folder or matching a glob; or a numbered series."""
    path = Path(source)
    if path.is_dir():
        entries: Iterable[Path] = (entry for entry in path.iterdir() if not entry.name.startswith("."))
    elif path.exists():
        return [path]
    elif number := _NUMBER.search(path.name):
        return _numbered(path, number)
    elif glob.escape(source) != source:
        entries = map(Path, glob.iglob(str(path.expanduser()), recursive=True))  # noqa: PTH207
    else:
        raise ValueError("no such file or folder")
    files = [entry for entry in entries if entry.suffix.lower() in suffixes and not entry.is_dir()]
    if not files:
        raise ValueError("found no tensor, image or video files")
    return sorted(files, key=_natural)


def _numbered(pattern: Path, number: re.Match[str]) -> list[Path]:
    before, after = pattern.name[: number.start()], pattern.name[number.end() :]
    series = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
    files = [
        entry
        for entry in pattern.parent.iterdir()
        if (found := series.fullmatch(entry.name)) and number[0] % int(found[1]) == found[1]
    ]
    if not files:
        raise ValueError(f"found no files named like {before}{number[0] % 1}{after}")
    return sorted(files, key=_natural)


def _natural(path: Path) -> tuple[list[str | int], str]:
    """Sorts img2 before img10."""
    pieces = re.split("([0-9]+)", str(path).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)
