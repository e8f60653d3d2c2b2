"""Notices when files have changed and then settled, so that a half-written file is not loaded."""

from pathlib import Path

from inferlane_worker.assignment import Stamp, stamp


class FileWatch:
    def __init__(self) -> None:
        # The paths to watch, each with the stamp that it had when it was last read.
        self.stamps: dict[Path, Stamp] = {}
        # Their stamps at the last poll.
        self._seen: dict[Path, Stamp] = {}

    def poll(self) -> tuple[bool, set[Path]]:
        """Returns whether any changed path has settled since the last poll, and the paths still changing."""
        seen, self._seen = self._seen, {path: stamp([path]) for path in self.stamps}
        changed = {path for path, mark in self._seen.items() if mark != self.stamps[path]}
        changing = {path for path in changed if self._seen[path] != seen.get(path)}
        return changed != changing, changing
