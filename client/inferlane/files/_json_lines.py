"""JSON Lines as a table: an object's keys are columns, and any other value is a row of one column."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from inferlane.files._columns import Columns, RowOptions, find
from inferlane.files._lines import Line
from inferlane_schemas.errors import quoted

# The name of the one column of a line that is not an object.
_BARE = "(the line)"


def parse_line(line: Line) -> dict[str, Any]:
    if line.fault:
        raise ValueError(line.fault)
    try:
        value = json.loads(line.text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON: {error.msg} at character {error.pos + 1}; write one value a line"
        ) from None
    except RecursionError:
        raise ValueError("the line is nested too deeply") from None
    return value if isinstance(value, dict) else {_BARE: value}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(
            f"the key {quoted(Counter(key for key, _ in pairs).most_common(1)[0][0])} is repeated"
        )
    return found


def find_columns(rows: list[dict[str, Any]], options: RowOptions) -> tuple[list[str], Columns | None]:
    """The columns are the keys of a row with the names asked for, or else of the commonest kind of row."""
    counts = Counter(frozenset(row) for row in rows)
    wanted = [name for name in (*options.columns, options.id_column) if name] or [
        port.name for port in options.ports
    ]
    named = [row for row in rows if all(_has(row, name) for name in wanted)]
    most = max(counts.values(), default=0)
    commonest = [row for row in rows if counts[frozenset(row)] == most]
    bare = [row for row in commonest if _BARE in row]
    refusal = None
    for row in bare + (sorted(named, key=lambda row: -counts[frozenset(row)]) or commonest):
        try:
            sizes = {i: np.array(v, object).size for i, v in enumerate(row.values()) if isinstance(v, list)}
            return list(row), Columns(list(row), options, sizes)
        except ValueError as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return [], None


def _has(row: dict[str, Any], name: str) -> bool:
    with suppress(ValueError):
        return find(name, list(row)) is not None
    return False


def field(row: dict[str, Any], names: list[str], place: int) -> Any:
    if names[place] in row:
        return row[names[place]]
    if (found := find(names[place], keys := list(row))) is not None:
        return row[keys[found]]
    if names[place] == _BARE:
        raise ValueError("the line is an object, unlike the file's other lines")
    raise ValueError(f"the line has no {quoted(names[place])}")
