"""Stores the bytes of unread responses: in memory at first, then in one nameless temporary file."""

import os
import shutil
import tempfile
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO

from inferlane import InferenceError
from inferlane_gateway import log
from inferlane_schemas.errors import DROPPED

Bytes = bytes | memoryview
_BLOCK_BYTES = 64 << 10


class Spool:
    """A temporary file, allocated in equal blocks. Until `open` succeeds it has no capacity."""

    def __init__(self) -> None:
        self.capacity = 0
        self._file: IO[bytes] | None = None
        self._blocks = 0
        self._free: list[int] = []

    def open(self, wanted_bytes: int) -> None:
        # Many systems keep /tmp in memory, and /var/tmp on a disk.
        folder = os.environ.get("TMPDIR") or "/var/tmp"
        try:
            self.capacity = min(wanted_bytes, shutil.disk_usage(folder).free // 2)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            self.capacity = 0
            log.warning(
                "cannot keep unread responses in %s (%s), so callers that stop reading can hold up others; "
                "set TMPDIR to a writable folder on a disk",
                folder,
                error.strerror,
            )

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.capacity = None, 0

    def write(self, parts: Sequence[Bytes]) -> list[int] | None:
        """Gives the blocks that hold the parts, end to end; or None if there is no space for them."""
        count = -(-sum(map(len, parts)) // _BLOCK_BYTES)
        added = max(0, count - len(self._free))
        if not self._file or (self._blocks + added) * _BLOCK_BYTES > self.capacity:
            return None
        blocks = [self._free.pop() for _ in range(count - added)]
        blocks += range(self._blocks, self._blocks + added)
        self._blocks += added
        position = 0
        try:
            for whole in parts:
                part = memoryview(whole)
                for offset, length in _spans(blocks, position, position + len(part)):
                    if os.pwrite(self._file.fileno(), part[:length], offset) < length:
                        raise OSError("the disk is full")
                    part, position = part[length:], position + length
        except OSError as error:
            log.warning("cannot write an unread response to the temporary file: %s", error)
            self.free(blocks)
            return None
        return blocks

    def read(self, blocks: list[int], start: int, stop: int) -> bytes:
        assert self._file
        file = self._file.fileno()
        return b"".join([os.pread(file, length, offset) for offset, length in _spans(blocks, start, stop)])

    def free(self, blocks: list[int]) -> None:
        self._free += reversed(blocks)
        if self._file and len(self._free) == self._blocks:
            self._free, self._blocks = [], 0
            self._file.truncate(0)


def _spans(blocks: list[int], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Where in the file a range of the blocks' bytes lies, as offsets and lengths."""
    while start < stop:
        index, within = divmod(start, _BLOCK_BYTES)
        length = min(stop - start, _BLOCK_BYTES - within)
        yield blocks[index] * _BLOCK_BYTES + within, length
        start += length


class StoredResponse:
    """One response's bytes. Reads return copies, so the bytes can move to the spool between two reads."""

    __slots__ = ("_blocks", "_parts", "_spool", "_starts", "size")

    def __init__(self, parts: Sequence[Bytes], spool: Spool) -> None:
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.size = self._starts[-1]
        self._parts: Sequence[Bytes] | None = parts
        self._blocks: list[int] | None = None
        self._spool = spool

    def read(self, start: int, stop: int) -> bytes:
        """Raises InferenceError once the response has been discarded."""
        if self._blocks is not None:
            return self._spool.read(self._blocks, start, stop)
        if self._parts is None:
            raise InferenceError(
                DROPPED, "the gateway ran out of space for unread responses; read them as they come"
            )
        if stop - start == self.size:
            return b"".join(self._parts)
        pieces, index = [], bisect(self._starts, start) - 1
        while (first := self._starts[index]) < stop:
            pieces.append(memoryview(self._parts[index])[max(0, start - first) : stop - first])
            index += 1
        return b"".join(pieces)

    def move_to_spool(self) -> bool:
        """False if there is no space in the spool."""
        assert self._parts is not None
        self._blocks = self._spool.write(self._parts)
        if self._blocks is not None:
            self._parts = None
        return self._parts is None

    def discard(self) -> None:
        if self._blocks is not None:
            self._spool.free(self._blocks)
        self._parts = self._blocks = None
