"""Which of a file's columns feed which of a model's inputs, and the feed that one row makes."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferlane.files._numbers import Mark, Numbers, is_value
from inferlane.files._paths import counted
from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.common import ANY
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING
from inferlane_schemas.wire.text import QUERY, TEXT

_SHOWN_NAMES = 12
_UNTYPED = 'the input has no type, so for text give its node input_types = {{ {} = "string" }}'


@dataclass(frozen=True)
class RowOptions:
    """The inputs that each row must fill, and the options of `read_inputs` for files of rows."""

    ports: Sequence[Port]
    columns: Sequence[str]
    id_column: str | None
    header: bool | None
    quotes: bool | None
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


def query_advice(unfilled: Sequence[Port]) -> str:
    """The start of the advice for inputs that a file does not fill."""
    return "give --query, or " if any(port.name == QUERY for port in unfilled) else ""


def _widths(ports: Sequence[Port], count: int) -> list[int]:
    """How `count` values in order are shared among these inputs."""
    widths = [_width(port) for port in ports]
    if widths == [None] and count:
        return [count]
    if not ports and count:
        raise ValueError(f"each input has a column of its name, which leaves {counted(count, 'value')} over")
    inputs = _listed([port.name for port in ports])
    if None in widths:
        raise ValueError(f"the model does not say how many values {inputs} take, and a row has {count}")
    if (total := sum(fixed := [width or 0 for width in widths])) != count:
        raise ValueError(f"the model takes {counted(total, 'value')} for {inputs}, but a row has {count}")
    return fixed


class Columns:
    """Raises ValueError if a file with these columns cannot feed the model.

    A column that has an input's name feeds that input. The other columns fill the other inputs in order.
    A column whose name is "" is left out unless its number is asked for. `sizes` gives the number of values
    in each column that holds lists.
    """

    def __init__(self, names: Sequence[str], options: RowOptions, sizes: Mapping[int, int]) -> None:
        self._names, self._ports, self._sizes = names, options.ports, sizes
        self.id = None if options.id_column is None else self._place(options.id_column)
        chosen = [self._place(name) for name in options.columns]
        others = [place for place, name in enumerate(names) if name and place not in (self.id, *chosen)]
        self._named, ordered = self._from_chosen(chosen, others) if chosen else self._from_all(others)
        self._unnamed = [port for port in self._ports if port not in self._named]
        self.used = [*self._named.values(), *ordered]
        try:
            _widths(self._unnamed, self._count(ordered))
        except ValueError as error:
            where = f", in the columns {_listed([names[place] for place in ordered])}" if ordered else ""
            advice = f"{query_advice(self._unnamed)}choose with --column, or --id-column"
            raise ValueError(f"{error}{where}; {advice}") from None

    def _from_all(self, places: list[int]) -> tuple[dict[Port, int], list[int]]:
        """The columns that feed inputs by name, and those that go in order, if the caller chose none."""
        named = self._by_name(self._ports, places)
        if len(named) == len(self._ports):
            return named, []
        names = [self._names[place] for place in places]
        missing = [port for port in self._ports if find(port.name, names) is None]
        # A column that is left over may well hold ids, so it stands in for a missing one only if chosen.
        if 0 < len(missing) < len(self._ports):
            raise ValueError(
                f"no column is called {_listed([port.name for port in missing])}, though others are named "
                f"after the model's inputs; {query_advice(missing)}name its column with --column"
            )
        return named, [place for place in places if place not in named.values()]

    def _from_chosen(self, chosen: list[int], others: list[int]) -> tuple[dict[Port, int], list[int]]:
        """As `_from_all`. Columns that were not chosen count only where the chosen ones are too few."""
        if len(self._ports) == 1:
            return {}, chosen
        named = self._by_name(self._ports, chosen)
        ordered = [place for place in chosen if place not in named.values()]
        unnamed = [port for port in self._ports if port not in named]
        if self._count(ordered) < sum(_width(port) or 1 for port in unnamed):
            spare = self._by_name(unnamed, others)
            if ordered and len(spare) == len(unnamed):
                # The chosen column is the text, though another is called so.
                spare = {port: place for port, place in spare.items() if port.name != TEXT}
            named |= spare
        return named, ordered

    def _by_name(self, ports: Sequence[Port], places: Sequence[int]) -> dict[Port, int]:
        names = [self._names[place] for place in places]
        found = {port: places[at] for port in ports if (at := find(port.name, names)) is not None}
        # The columns x, y and z all feed an input that is called x and takes three values.
        single = (1,) if len(self._ports) == 1 else (1, None)
        return {
            port: place
            for port, place in found.items()
            if place in self._sizes or _width(port) in single or port.dtype == STRING
        }

    def _count(self, places: Sequence[int]) -> int:
        return sum(self._sizes.get(place, 1) for place in places)

    def _place(self, wanted: str) -> int:
        if (place := find(wanted, self._names)) is not None:
            return place
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self._names):
            return int(wanted) - 1
        raise ValueError(f"no column is called {quoted(wanted)}; {choices(wanted, self._names)}")

    def feed(self, cells: Sequence[Any], numbers: Numbers) -> dict[str, Array]:
        """`cells` are those of the columns in `used`. Raises ValueError."""
        columns = [_values(self._names[place], cell) for place, cell in zip(self.used, cells, strict=True)]
        parts = dict(zip(self._named, columns, strict=False))
        ordered = columns[len(parts) :]
        if len(ordered) == len(self._unnamed) == 1:
            parts[self._unnamed[0]] = ordered[0]
        elif ordered:
            values, start = [value for column, _ in ordered for value in column], 0
            for port, width in zip(self._unnamed, _widths(self._unnamed, len(values)), strict=True):
                parts[port] = values[start : start + width], ()
                start += width
        return {
            port.name: _shaped(_array(port, parts[port][0], numbers), port, parts[port][1])
            for port in self._ports
        }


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
            is_text = port.dtype == ANY and isinstance(value, str) and not is_value(value)
            advice = f"; {_UNTYPED.format(port.name)}" if is_text else ""
            raise ValueError(f"column {quoted(column)}: {error}{advice}") from None
    return np.array(read, DTYPES.get(port.dtype, object))


def _text(value: object) -> str:
    if value is None:
        raise ValueError("expected text, got null; fill it in, or remove the row")
    if not isinstance(value, str):
        raise ValueError(f"expected text, got {quoted(str(value))}; quote it")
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
