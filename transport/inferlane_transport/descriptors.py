"""File descriptors: the process's limit on them, and access to sockets that a library owns."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Container runtimes may set a hard limit of a billion, and some programs loop over every possible descriptor.
_ENOUGH = 1 << 20


def raise_descriptor_limit() -> None:
    """Raise the soft limit, which is often 1,024, to the hard limit. Child processes inherit it."""
    try:
        import resource
    except ImportError:
        # Only Unix has such a limit.
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # A sandbox may forbid the change. The process then works within the limit that it has.
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def borrowed_socket(fd: int) -> Iterator[socket.socket]:
    """The socket with this descriptor, which stays open for its owner. Raises OSError if it is no socket."""
    borrowed = socket.socket(fileno=fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()
