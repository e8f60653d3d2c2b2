"""The `drop_oldest` rule. The client applies it to the requests that it holds, and the broker to its own."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

from inferlane_schemas.errors import DROPPED
from inferlane_schemas.wire.common import Failure

R = TypeVar("R")
OVERTAKEN = Failure(DROPPED, "dropped for a newer request, as the stream's overflow policy asks")


def drop_oldest(waiting: Iterable[R], in_excess: Callable[[R], object], drop: Callable[[R], None]) -> None:
    """Drop waiting runs, oldest first, for as long as each is in excess. The newest is always kept."""
    for run, _newer in pairwise(waiting):
        if not in_excess(run):
            return
        drop(run)
