"""The libraries of extras are imported when first needed. This says what to do without them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from inferlane_schemas.errors import SetupError


@contextmanager
def extra(name: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SetupError(
            f"{purpose} needs the {name} extra ({error}); install it with: pip install 'inferlane[{name}]'"
        ) from None


vision_extra = partial(extra, "vision")
