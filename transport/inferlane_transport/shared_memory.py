"""Shared memory between processes of one user on one Linux host.

A segment is an anonymous memory file, so it disappears with its last user, even after a crash. Its pages are
reserved at creation and it is sealed against shrinking, so reading it never raises a bus error. Another
process opens it through the holder's entry in /proc, and maps it only if it starts with the digest of the
secret in the `SegmentRef`. So a peer gains nothing by naming someone else's segment, or any other file.
"""

import hashlib
import hmac
import mmap
import os
import secrets
import weakref
from contextlib import ExitStack

from inferlane_schemas.wire.common import SegmentRef
from inferlane_transport.segments import HEADER_BYTES, Segment

_NAME = "inferlane"
MAX_BYTES = 16 << 30
SUPPORTED = hasattr(os, "memfd_create")

if SUPPORTED:
    import fcntl


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _mapped(fd: int, size: int, secret: str, access: int) -> Segment:
    """Takes over `fd`, which is closed with the segment. The memory is unmapped when its last view goes."""
    segment = Segment(SegmentRef(os.getpid(), fd, secret), memoryview(mmap.mmap(fd, size, access=access)))
    weakref.finalize(segment, os.close, fd)
    return segment


def create(size: int) -> Segment | None:
    """A segment with `size` bytes for payloads, or None if the system has no memfd or no room."""
    if not SUPPORTED:
        return None
    try:
        with ExitStack() as undo:
            fd = os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            undo.callback(os.close, fd)
            os.posix_fallocate(fd, 0, HEADER_BYTES + size)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            secret = secrets.token_hex(16)
            os.pwrite(fd, _digest(secret), 0)
            segment = _mapped(fd, HEADER_BYTES + size, secret, mmap.ACCESS_WRITE)
            undo.pop_all()
            return segment
    except OSError:
        return None


def attach(ref: SegmentRef) -> Segment | None:
    """Map another process's segment for reading. None if it is out of reach, or fails a check."""
    if not SUPPORTED:
        return None
    try:
        with ExitStack() as always, ExitStack() as undo:
            # O_PATH names the file without opening it, which for a device or a pipe would have effects.
            handle = os.open(f"/proc/{ref.pid}/fd/{ref.fd}", os.O_PATH)
            always.callback(os.close, handle)
            if os.readlink(f"/proc/self/fd/{handle}") != f"/memfd:{_NAME} (deleted)":  # noqa: PTH115
                return None
            own = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
            undo.callback(os.close, own)
            sealed = fcntl.fcntl(own, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            status = os.fstat(own)
            reserved = HEADER_BYTES <= status.st_size <= min(MAX_BYTES, status.st_blocks * 512)
            if not (sealed and reserved and hmac.compare_digest(os.pread(own, 32, 0), _digest(ref.secret))):
                return None
            segment = _mapped(own, status.st_size, ref.secret, mmap.ACCESS_READ)
            undo.pop_all()
            return segment
    except OSError:
        return None
