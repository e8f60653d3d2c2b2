"""Files of rows: lines of text, JSON Lines and CSV. Each row is one request, or one error."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from msgspec import structs

from inferlane.files._columns import Columns, RowOptions, query_advice
from inferlane.files._csv_layout import Layout, find_layout
from inferlane.files._csv_records import Record, read_records
from inferlane.files._item import Item
from inferlane.files._json_lines import field, find_columns, parse_line
from inferlane.files._lines import MAX_ROW_CHARS, SAMPLE_ROWS, Line, read_lines
from inferlane.files._numbers import Numbers
from inferlane.files._paths import counted, log
from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.common import ANY
from inferlane_schemas.wire.sizes import STRING

ROW_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
# An id travels in a request's metadata, which holds 64 KiB.
_MAX_ID_CHARS = 4096
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_rows(path: Path, options: RowOptions) -> Iterator[Item]:
    """Raises ValueError or OSError for a fault of the whole file."""
    if not options.ports:
        raise ValueError("rows are read as the model's inputs say; give those inputs")
    read = {".txt": _text, ".jsonl": _json, ".ndjson": _json}.get(path.suffix.lower(), _csv)
    with closing(read_lines(path, options.encoding)) as lines:
        if not (sample := _first(lines)):
            raise ValueError("the file has no rows")
        yield from read(path, sample, chain(sample, lines), options)


def _first(lines: Iterator[Line]) -> list[Line]:
    """The sample from which a layout is decided. It starts at the first line that is not blank."""
    sample, chars, filled = [], 0, 0
    for line in dropwhile(_is_blank, lines):
        sample.append(line)
        chars += len(line.text)
        filled += not _is_blank(line)
        if filled >= SAMPLE_ROWS or chars > MAX_ROW_CHARS:
            break
    return sample


def _is_blank(line: Line) -> bool:
    return not line.text.strip()


def _item(
    source: str, cell: Callable[[int], Any], columns: Columns, numbers: Numbers, options: RowOptions
) -> Item:
    """`cell` gives the row's value in a column, or raises ValueError."""
    row_id = None
    try:
        if columns.id is not None:
            row_id = _id(cell(columns.id))
        feed = columns.feed([cell(place) for place in columns.used], numbers)
    except ValueError as error:
        return Item(source, error=printable(str(error)), id=row_id)
    return Item(source, feed | dict(options.constants), id=row_id, is_row=True)


def _id(value: object) -> str | None:
    text = value if isinstance(value, str) or value is None else json.dumps(value, ensure_ascii=False)
    if text and (len(text) > _MAX_ID_CHARS or _SURROGATE.search(text)):
        raise ValueError(f"the id is not text of at most {_MAX_ID_CHARS} characters")
    return text


def _text(path: Path, _sample: list[Line], lines: Iterable[Line], options: RowOptions) -> Iterator[Item]:
    if options.columns or options.id_column is not None:
        raise ValueError("a .txt file has no columns; if this one is a table, name it .csv")
    if [port.dtype for port in options.ports] not in ([STRING], [ANY]):
        inputs = ", ".join(f"{quoted(port.name)} ({port.dtype})" for port in options.ports)
        advice = f"{query_advice(options.ports)}use .csv or .jsonl"
        raise ValueError(f"a line of a .txt file is one text, but the model takes {inputs}; {advice}")
    options = replace(options, ports=[structs.replace(options.ports[0], dtype=STRING)])
    columns, numbers = Columns(["line"], options, {}), Numbers(None)
    for line in lines:
        if line.fault:
            yield Item(f"{path}:{line.number}", error=line.fault)
        elif not _is_blank(line):
            cells = [line.text.rstrip(" \t\n")]
            yield _item(f"{path}:{line.number}", cells.__getitem__, columns, numbers, options)


def _csv(path: Path, sample: list[Line], lines: Iterable[Line], options: RowOptions) -> Iterator[Item]:
    layout = find_layout(sample, options, path.suffix.lower() == ".tsv")
    columns = Columns(layout.names, options, {})
    if layout.title:
        first, last = layout.title
        title = counted(last - first + 1, "line")
        log.warning("%s: leaving out a title of %s, from line %d", printable(str(path)), title, first)
    cells = (row.cells[place] for row in layout.sample for place in columns.used if place < len(row.cells))
    # Spreadsheets separate with semicolons where the decimal mark is a comma.
    numbers = Numbers.like(cells, None if layout.separator == ";" else ".")
    if options.decimal:
        numbers = Numbers(options.decimal, given=True)
    found = False
    body = (line for line in lines if line.number >= layout.start)
    for record in read_records(body, layout.separator, layout.quotes):
        # Files that were joined with `cat` repeat their header.
        if layout.header and record.cells == layout.header.cells and len(record.filled) > 1:
            continue
        found, source = True, f"{path}:{record.first_line}"
        if fault := record.fault or _misfit(record, layout):
            yield Item(source, error=fault, id=_id_despite_fault(record, columns))
        else:
            yield _item(source, record.cells.__getitem__, columns, numbers, options)
    if not found:
        raise ValueError("the file has a header, but no rows")


def _misfit(record: Record, layout: Layout) -> str | None:
    expected = len(layout.names)
    if record.width <= expected <= len(record.cells):
        return None
    span = f" up to line {record.last_line}" * (record.last_line > record.first_line)
    if record.width > expected:
        advice = f"put quotes around a cell that holds {quoted(layout.separator)}"
        return f"expected {counted(expected, 'cell')}, got {record.width}{span}; {advice}"
    return f"expected {counted(expected, 'cell')}, got {len(record.cells)}{span}"


def _id_despite_fault(record: Record, columns: Columns) -> str | None:
    """Where cells are missing or extra, only the first is certain to be in its column."""
    with suppress(ValueError):
        if record.cells and columns.id == 0:
            return _id(record.cells[0])
    return None


def _json(path: Path, sample: list[Line], lines: Iterable[Line], options: RowOptions) -> Iterator[Item]:
    if sample[0].text.strip() == "[":
        raise ValueError("it is JSON over several lines; write one value a line, as `jq -c '.[]'` does")
    rows = []
    for line in sample:
        with suppress(ValueError):
            rows.append(parse_line(line))
    names, columns = find_columns(rows, options)
    numbers = Numbers(options.decimal or ".", given=bool(options.decimal))
    for line in lines:
        if _is_blank(line):
            continue
        source = f"{path}:{line.number}"
        try:
            row = parse_line(line)
            if columns is None:
                names, columns = find_columns([row], options)
        except ValueError as error:
            yield Item(source, error=printable(str(error)))
        else:
            assert columns
            yield _item(source, partial(field, row, names), columns, numbers, options)
