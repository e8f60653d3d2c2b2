"""A model's ONNX metadata, in the form that Ultralytics' Triton client reads from the model's config.

That client runs the text through `eval`, and some of its values through `eval` again. A model's file may come
from anyone, so the text is built here from plain values, and never passed on as it stands.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress

from inferlane_schemas.wire.metadata import read_literal

# The client evaluates these a second time if they are text.
_EVALUATED = frozenset({"imgsz", "names", "kpt_shape", "kpt_names", "args", "end2end"})
# Given any metadata, the client fails unless it has these.
_REQUIRED = frozenset({"stride", "task", "batch", "imgsz", "names"})


def metadata_literal(pairs: Sequence[tuple[str, str]]) -> str | None:
    """None unless the metadata is an Ultralytics export's. Without any, the client uses its defaults."""
    read = ((key, _literal(text) if key in _EVALUATED else text) for key, text in pairs)
    values = {key: value for key, value in read if value is not None}
    return repr(values) if values.keys() >= _REQUIRED else None


def _literal(text: str) -> object:
    """The list, dict or number that the text spells, or else None."""
    with warnings.catch_warnings(action="ignore"):
        value = read_literal(text)
    # Infinities and the like have no literal of their own, and `repr` refuses a huge integer.
    with suppress(ValueError):
        if isinstance(value, list | tuple | dict | int) and read_literal(repr(value)) == value:
            return value
    return None
