"""The libraries of the `vision` extra are imported when first needed. This says what to do without them."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferlane_schemas.errors import SetupError


@contextmanager
def vision_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SetupError(
            f"{purpose} needs the vision extra ({error}); install it with: pip install 'inferlane[vision]'"
        ) from None
