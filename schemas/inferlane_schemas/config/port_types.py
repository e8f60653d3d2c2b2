"""Types that a function node declares, written as errors and `check` show them: `float32 [N,3]`."""

import re

from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import ITEM_BYTES, STRING

_TYPE = re.compile(r"\s*(\w+)\s*(?:\[(\s*|\s*\w+\s*(?:,\s*\w+\s*)*)\])?\s*", re.ASCII)


def declared_port(name: str, text: str) -> Port:
    """Without brackets it has any shape. Raises ValueError."""
    if not (found := _TYPE.fullmatch(text)):
        raise ValueError(f'the type of {quoted(name)} is {quoted(text)}; write it as in "float32 [N,3]"')
    dtype, axes = found.groups()
    if dtype not in (dtypes := [*ITEM_BYTES, STRING]):
        raise ValueError(f"the type of {quoted(name)} has no dtype {quoted(dtype)}; {choices(dtype, dtypes)}")
    sizes = (int(size) if size.isdigit() else size for size in re.findall(r"\w+", axes or ""))
    return Port(name, dtype, None if axes is None else tuple(sizes))
