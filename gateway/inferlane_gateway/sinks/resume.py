"""The file in which a sink notes what the server has confirmed, so that its next process starts there.

The file is overwritten in place. That outlasts a killed process, and leaves the disk to the system's periodic
write-back. Renaming a new file over it would write to the disk, often an SD card, five times a second.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from inferlane_gateway import log
from inferlane_gateway.sinks.messages import Position

# After a kill, an MQTT server gets about this much again.
INTERVAL_S = 0.2
# The ranges that `Client.subscribe` takes.
_Noted = tuple[
    Annotated[str, msgspec.Meta(pattern=r"\A[\x00-\x7f]{1,64}\Z")],
    Annotated[int, msgspec.Meta(ge=0, le=2**53)],
    bool,
]


class ResumeFile:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._due = -math.inf
        self._has_warned = False
        try:
            noted = msgspec.json.decode(path.read_bytes(), type=dict[str, _Noted]) if path else {}
        except (OSError, ValueError):
            noted = {}
        self.positions = {stream: Position(*position) for stream, position in noted.items()}

    def note(self, positions: dict[str, Position], now: float) -> None:
        if not self._path or now < self._due or positions.items() <= self.positions.items():
            return
        self.positions, self._due = self.positions | positions, now + INTERVAL_S
        try:
            with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                # Spaces cover the rest of a longer text.
                file.write(msgspec.json.encode(self.positions).ljust(os.fstat(file.fileno()).st_size))
        except OSError as error:
            if not self._has_warned:
                text = "cannot write %s: %s; a restarted sink may repeat results, and miss gaps"
                log.warning(text, self._path, error.strerror)
            self._has_warned = True

    def note_last(self, positions: dict[str, Position], read_to: Mapping[str, Position]) -> None:
        """Where the server has all that was read, the reader's position also says whether the epoch ended."""
        positions = self.positions | positions
        for stream, read in read_to.items():
            if stream in positions and positions[stream]._replace(ended=read.ended) == read:
                positions[stream] = read
        self.note(positions, math.inf)
