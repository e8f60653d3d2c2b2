"""Notices when files have changed and then stood still."""

from pathlib import Path

from inferlane_worker.orders import Stamp, stamp


class FileWatch:
    def __init__(self) -> None:
        # Each path's stamp when it was last acted on, and when it was last looked at.
        self._taken: dict[Path, Stamp] = {}
        self._seen: dict[Path, Stamp] = {}

    def follow(self, stamps: dict[Path, Stamp]) -> None:
        """Watch these paths from now on. Each comes with the stamp that it had when it was last read."""
        self._taken = stamps

    def look(self) -> tuple[bool, set[Path]]:
        """Whether any path has changed and then stood still since the last look; and those still changing."""
        seen, self._seen = self._seen, {path: stamp([path]) for path in self._taken}
        changed = {path for path, mark in self._seen.items() if mark != self._taken[path]}
        moving = {path for path in changed if self._seen[path] != seen.get(path)}
        return changed != moving, moving
