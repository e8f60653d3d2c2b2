"""Which of a file's columns feed which of a model's inputs, and the feed that one row makes."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferlane.files._numbers import Mark, Numbers
from inferlane.files._paths import counted
from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING

_SHOWN_NAMES = 12


@dataclass(frozen=True)
class RowOptions:
    """The inputs that each row must fill, and the options of `read_inputs` for files of rows."""

    ports: Sequence[Port]
    columns: Sequence[str]
    id_column: str | None
    header: bool | None
    decimal: Mark | None
    encoding: str
    constants: Mapping[str, Array]


def folded(name: str) -> str:
    """Names match whatever their letter case, their Unicode form, and the spaces around them."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find(wanted: str, names: Sequence[str]) -> int | None:
    """The place of a column. An exact match comes first. Raises ValueError if several match equally."""
    found = [place for place, name in enumerate(names) if name == wanted]
    found = found or [place for place, name in enumerate(names) if folded(name) == folded(wanted)]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {quoted(wanted)}; rename all but one")
    return found[0] if found else None


def _row_shape(port: Port) -> tuple[int, ...]:
    """The shape of a request of one row, with -1 for each free axis."""
    if port.shape is None:
        return (1,) if port.dtype == STRING else (1, -1)
    return tuple(size if isinstance(size, int) else -1 if axis else 1 for axis, size in enumerate(port.shape))


def _width(port: Port) -> int | None:
    """The number of values in one row of an input, or None if that is free."""
    return None if -1 in (shape := _row_shape(port)) else math.prod(shape)


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*map(quoted, names[:_SHOWN_NAMES]), *["..."] * (len(names) > _SHOWN_NAMES)])


class Columns:
    """Raises ValueError if a file with these columns cannot feed the model.

    A column whose name is "" is left out unless its number is asked for. `sizes` gives the number of values
    in each column that holds lists.
    """

    def __init__(self, names: Sequence[str], options: RowOptions, sizes: Mapping[int, int]) -> None:
        self._names, self._ports = names, options.ports
        self.id = None if options.id_column is None else self._place(options.id_column)
        chosen = [self._place(name) for name in options.columns]
        offered = chosen or [place for place, name in enumerate(names) if name and place != self.id]
        offered_names = [names[place] for place in offered]
        matches = [find(port.name, offered_names) for port in self._ports]
        named = [offered[match] for match in matches if match is not None]
        self._by_name = len(named) == len(self._ports) and (not chosen or len(chosen) == len(named))
        if self._by_name and len(named) == 1:
            # The columns x, y and z all feed an input that is called x and takes three values.
            width = _width(self._ports[0])
            self._by_name = named[0] in sizes or width == 1 or self._ports[0].dtype == STRING
        self.used = named if self._by_name else offered
        if self._by_name:
            return
        if named and len(self._ports) > 1 and not chosen:
            missing = [port.name for port, match in zip(self._ports, matches, strict=True) if match is None]
            raise ValueError(
                f"no column is called {_listed(missing)}, though others are named after the model's inputs; "
                "rename it, or give --column for each input, in order"
            )
        try:
            self._widths(sum(sizes.get(place, 1) for place in offered))
        except ValueError as error:
            raise ValueError(
                f"{error}, in the columns {_listed(offered_names)}; choose with --column, or --id-column"
            ) from None

    def _place(self, wanted: str) -> int:
        if (place := find(wanted, self._names)) is not None:
            return place
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self._names):
            return int(wanted) - 1
        raise ValueError(f"no column is called {quoted(wanted)}; {choices(wanted, self._names)}")

    def _widths(self, count: int) -> list[int]:
        """How `count` values in order are shared among the inputs."""
        widths = [_width(port) for port in self._ports]
        if widths == [None] and count:
            return [count]
        inputs = _listed([port.name for port in self._ports])
        if None in widths:
            raise ValueError(f"the model does not say how many values {inputs} take, and a row has {count}")
        if (total := sum(fixed := [width or 0 for width in widths])) != count:
            raise ValueError(f"the model takes {counted(total, 'value')} for {inputs}, but a row has {count}")
        return fixed

    def feed(self, cells: Sequence[Any], numbers: Numbers) -> dict[str, Array]:
        """`cells` are those of the columns in `used`. Raises ValueError."""
        columns = [_values(self._names[place], cell) for place, cell in zip(self.used, cells, strict=True)]
        if self._by_name or len(cells) == len(self._ports) == 1:
            return {
                port.name: _shaped(_array(port, values, numbers), port, shape)
                for port, (values, shape) in zip(self._ports, columns, strict=True)
            }
        values = [value for column, _ in columns for value in column]
        feed, start = {}, 0
        for port, width in zip(self._ports, self._widths(len(values)), strict=True):
            feed[port.name] = _shaped(_array(port, values[start : start + width], numbers), port, ())
            start += width
        return feed


def _values(column: str, cell: object) -> tuple[list[tuple[str, object]], tuple[int, ...]]:
    """Each value of a cell with its column's name, and the cell's shape."""
    if not isinstance(cell, list):
        return [(column, cell)], ()
    nested = np.array(cell, dtype=object)
    return [(column, value) for value in nested.ravel()], nested.shape


def _array(port: Port, values: Sequence[tuple[str, object]], numbers: Numbers) -> Array:
    read: list[object] = []
    for column, value in values:
        try:
            read.append(_text(value) if port.dtype == STRING else numbers.read(value, port.dtype))
        except ValueError as error:
            raise ValueError(f"column {quoted(column)}: {error}") from None
    return np.array(read, DTYPES.get(port.dtype, object))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, got {'null' if value is None else quoted(str(value))}; quote it")
    return value


def _shaped(array: Array, port: Port, nesting: tuple[int, ...]) -> Array:
    shape = _row_shape(port)
    if len(nesting) > 1:
        # Nested lists keep their own shape, so that the model refuses a transposed one.
        return array.reshape(nesting if port.shape and len(nesting) == len(shape) else (1, *nesting))
    try:
        return array.reshape(shape)
    except ValueError:
        raise ValueError(
            f"input {quoted(port.name)} has the shape {list(port.shape or shape)}, "
            f"and {array.size} value(s) do not make one row of it"
        ) from None
