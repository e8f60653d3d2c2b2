"""The file in which a sink notes what the server has confirmed, so that its next process starts there."""

import math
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

    def note(self, confirmed: dict[str, Position], now: float) -> None:
        if not self._path or now < self._due or confirmed.items() <= self.positions.items():
            return
        self.positions, self._due = self.positions | confirmed, now + INTERVAL_S
        draft = self._path.with_name(self._path.name + ".new")
        try:
            draft.write_bytes(msgspec.json.encode(self.positions))
            draft.replace(self._path)
        except OSError as error:
            if not self._has_warned:
                log.warning("cannot write %s: %s; a restarted sink may repeat results", draft, error.strerror)
            self._has_warned = True
