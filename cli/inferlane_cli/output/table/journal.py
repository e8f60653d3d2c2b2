"""The rows of an unfinished table: a file that only grows, with one JSON object a line.

Each row goes to the operating system as soon as it is known. A row counts once its whole line is there, so
a kill or a full disk can only leave a torn last line, which the next run cuts off.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from inferlane_schemas.errors import SetupError, printable


class _Line(msgspec.Struct):
    source: str
    error: dict[str, str] | None


_LINE = msgspec.json.Decoder(_Line)


class Journal:
    """Opening it takes a lock, which ends with the process however that ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = self.failures = 0
        self._file = path.open("a+b")
        if not self._lock():
            self._file.close()
            raise SetupError(f"another send is writing {printable(str(path))}; wait for it, or stop it")

    def _lock(self) -> bool:
        if sys.platform == "win32":
            return True
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The lock's last holder may have renamed the file since it was opened here.
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except (BlockingIOError, FileNotFoundError):
            return False

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def recover(self) -> None:
        """Count the complete rows, and cut off whatever follows them."""
        size = 0
        for line in self.lines():
            try:
                failed = _LINE.decode(line).error is not None
            except (msgspec.DecodeError, UnicodeDecodeError):
                break
            if not line.endswith(b"\n"):
                break
            size += len(line)
            self.rows += 1
            self.failures += failed
        self._file.truncate(size)

    def clear(self) -> None:
        self._file.truncate(0)

    def append(self, line: bytes, failed: bool) -> None:
        self._file.write(line + b"\n")
        self._file.flush()
        self.rows += 1
        self.failures += failed

    def lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from file

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
