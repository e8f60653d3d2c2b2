"""Lines to CSV records. A stray quote costs one line, and not every line up to the next quote.

CSV has a standard for quotes, and TSV has two customs. Excel and pandas quote cells as in CSV, while
databases and scripts write quotes as any other character. Unless the caller says which applies, a line of
TSV is read as quoted if it can be, and as plain if not. Lines that make rows either way are a fault.
"""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from inferlane.files._lines import MAX_ROW_CHARS, Line

_BAD_QUOTE = (
    'a quote is not closed, or text follows it; write a quote inside a quoted cell as "", '
    "or give --no-quotes if quotes are part of the text"
)
UNCLEAR_QUOTES = (
    "the lines up to the closing quote may be one row with a quoted cell, or rows whose text has quotes; "
    "give --quotes or --no-quotes"
)


class Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]
    fault: str | None

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


def read_records(lines: Iterable[Line], separator: str, quotes: bool | None) -> Iterator[Record]:
    """Cells lose the spaces around them, and records with only empty cells are left out.

    `quotes` says whether cells may be quoted, and is None if that is unknown.
    """
    # The module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    unread = iter(lines)
    again: deque[Line] = deque()
    taken: list[Line] = []

    def take() -> Iterator[str]:
        chars = 0
        while chars <= MAX_ROW_CHARS and (line := again.popleft() if again else next(unread, None)):
            taken.append(line)
            chars += len(line.text)
            yield line.text

    quoting: Literal[0, 3] = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    while True:
        taken.clear()
        reader = csv.reader(take(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].text.removesuffix("\n").split(separator)
            if quotes is not None or any(map(_looks_quoted, cells)):
                yield Record(taken[0].number, taken[0].number, [], taken[0].fault or _BAD_QUOTE)
                continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            cells = [cell.strip(" \t") for cell in cells]
            fault = next((line.fault for line in taken if line.fault), None)
            if quotes is None and _may_be_rows(taken, cells, separator):
                fault = fault or UNCLEAR_QUOTES
            yield Record(taken[0].number, taken[-1].number, cells, fault)


def _looks_quoted(cell: str) -> bool:
    """Such a cell may be a quoted one that is escaped in another way, as R does it with backslashes."""
    return len(cell := cell.strip()) > 1 and cell[0] == cell[-1] == '"'


def _may_be_rows(lines: Sequence[Line], cells: Sequence[str], separator: str) -> bool:
    """Whether the lines of one record could each be a row instead."""
    if len(lines) == 1 or lines[0].text.count(separator) != lines[-1].text.count(separator):
        return False
    return len(cells) == 1 or any(separator in cell for cell in cells)
