"""Lines to CSV records. A stray quote costs one line, and not every line up to the next quote."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from inferlane.files._lines import MAX_ROW_CHARS, Line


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


def read_records(lines: Iterable[Line], separator: str) -> Iterator[Record]:
    """Cells lose the spaces around them, and records with only empty cells are left out."""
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

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(take(), delimiter=separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            fault = 'a quote is not closed, or text follows it; write a quote inside a quoted cell as ""'
            yield Record(taken[0].number, taken[0].number, [], taken[0].fault or fault)
            continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            cells = [cell.strip(" \t") for cell in cells]
            faults = (line.fault for line in taken if line.fault)
            yield Record(taken[0].number, taken[-1].number, cells, next(faults, None))
