"""Gives freed memory back to the system."""

import ctypes
from contextlib import suppress


def return_freed_memory() -> None:
    """glibc keeps freed memory that lies below any which is still in use. Elsewhere this does nothing."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
