"""A temporary folder that only this user can open, and that can be restored if a cleaner of /tmp removes it.

The folder is locked while in use, so systemd-tmpfiles skips it. A killed process leaves its model copies
unlocked, and the next start removes them.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import threading
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

# An ipc path may have about 100 bytes.
_MAX_TEMP_PATH = 60
_COPIES = "inferlane-copies-"
# A younger folder may be about to be locked.
_LEFT_BEHIND_AFTER_S = 60.0


def _locked(path: Path) -> int:
    """Raises OSError if another process has the lock."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


class PrivateFolder(AbstractContextManager["PrivateFolder"]):
    def __init__(self, parent: str, prefix: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self._fd: int | None = None
        self._mutex = threading.Lock()
        self.ensure()

    @classmethod
    def for_sockets(cls) -> "PrivateFolder":
        usual = tempfile.gettempdir()
        return cls(usual if len(os.fsencode(usual)) <= _MAX_TEMP_PATH else "/tmp", "inferlane-")

    @classmethod
    def for_copies(cls) -> "PrivateFolder":
        """Prefers /var/tmp, because models are large and /tmp is often in memory."""
        on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
        parent = "/var/tmp" if on_disk else tempfile.gettempdir()
        for other in Path(parent).glob(f"{_COPIES}*"):
            with suppress(OSError):
                status = other.lstat()
                if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _LEFT_BEHIND_AFTER_S:
                    os.close(_locked(other))
                    shutil.rmtree(other)
        return cls(parent, _COPIES)

    def ensure(self) -> None:
        """Create and lock the folder if it is gone. Raises OSError, also if another user took its name."""
        with self._mutex:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            status = self.path.lstat()
            if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
                raise PermissionError(f"{self.path} is no longer private to this user")
            if self._fd is None or not os.path.samestat(os.fstat(self._fd), status):
                self._unlock()
                # Some file systems have no locks.
                with suppress(OSError):
                    self._fd = _locked(self.path)

    def _unlock(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._unlock()
