"""Finds a CSV file's separator, title and header in its first lines.

Separators are tried in the order of how evenly they split the lines. The header is the first row with the
names that the caller or the model asks for. Without such names, it is the first full row, unless that row
has a number in it. Whatever comes before the header is a title.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from inferlane.files._columns import RowOptions, folded
from inferlane.files._csv_records import UNCLEAR_QUOTES, Record, read_records
from inferlane.files._lines import Line
from inferlane.files._numbers import is_value
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.sizes import STRING

# The comma is the last choice among equals, because it is also a decimal mark.
_SEPARATORS = "\t;|,"
# ASCII's unit separator stands in for none, in a file of one column.
_ONE_COLUMN = "\x1f"
_MAX_TITLE_ROWS = 5
_EXCEL_HINT = re.compile(r'"?sep=([^\w\s"]|\t)"?\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    # As `read_records` takes it.
    quotes: bool | None
    # A column without a header is named by its number, from 1. One that holds nothing to send has "".
    names: list[str]
    header: Record | None
    # The first and last line of the title, if there is one.
    title: tuple[int, int] | None
    # The rows start at this line, and `sample` has the first of them.
    start: int
    sample: list[Record]


def find_layout(lines: Sequence[Line], options: RowOptions, named_tsv: bool) -> Layout:
    """Raises ValueError if the layout is ambiguous."""

    def quotes(separator: str) -> bool | None:
        is_tsv = separator == "\t" or (separator == _ONE_COLUMN and named_tsv)
        return options.quotes if is_tsv else options.quotes is not False

    hint = _EXCEL_HINT.fullmatch(lines[0].text)
    splits = {
        separator: list(read_records(lines[1:] if hint else lines, separator, quotes(separator)))
        for separator in (hint[1] if hint else _SEPARATORS) + _ONE_COLUMN
    }
    ranked = sorted(splits, key=lambda separator: -_evenness(splits[separator], separator))
    asked = [name for name in (*options.columns, options.id_column) if name and not name.isdecimal()]
    if options.header is not False:
        wanted = asked or [port.name for port in options.ports]
        # A lone value "text" among the rows is no header, unless the caller says that there is such a name.
        for anywhere in (False, True) if asked or len(wanted) > 1 else (False,):
            for separator in ranked:
                if (at := _named_header(splits[separator], wanted, separator, anywhere)) is not None:
                    return _layout(separator, quotes(separator), splits[separator], at, True)
    if options.decimal == "," and _is_one_number_a_line(splits[_ONE_COLUMN]):
        ranked = [_ONE_COLUMN]
    records = splits[ranked[0]]
    if not any(record.cells for record in records):
        raise ValueError(next((r.fault for r in records if r.fault), "the file has no rows"))
    at = _header_below_title(records) or _first_full(records)
    # A name that no row has is reported later, with the names that this header has.
    has_header = bool(asked) or _is_header(records[at], options) if options.header is None else options.header
    if not has_header:
        # A first row that is short or damaged is an error, and no title.
        at = next((i for i in range(at) if _is_data(records[i], options)), at)
    return _layout(ranked[0], quotes(ranked[0]), records, at, has_header)


def _usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it."""
    counts = Counter(len(record.cells) for record in records if record.cells)
    return max(counts.items(), key=lambda pair: (pair[1], pair[0]), default=(0, 0))


def _evenness(records: Sequence[Record], separator: str) -> float:
    """The share of records with the usual width. A separator must beat a third to beat having none."""
    if separator == _ONE_COLUMN:
        return 1 / 3
    split = [record for record in records if len(record.cells) > 1]
    return _usual_width(split)[1] / max(len(records), 1)


def _is_one_number_a_line(records: Sequence[Record]) -> bool:
    """The first line may be a header."""
    return len(records) > 1 and all(record.cells and is_value(record.cells[0]) for record in records[1:])


def _names(record: Record) -> list[str]:
    # numpy.savetxt writes its header as a comment.
    return [cell.strip().removeprefix("" if place else "# ") for place, cell in enumerate(record.cells)]


def _named_header(
    records: Sequence[Record], wanted: Sequence[str], separator: str, anywhere: bool
) -> int | None:
    found = [
        at
        for at, record in enumerate(records)
        if (len(record.cells) > 1 or separator == _ONE_COLUMN)
        and set(map(folded, wanted)) <= set(map(folded, _names(record)))
        and (anywhere or not _follows_rows(records, at))
    ]
    # A title that spreadsheets pad with empty cells may be the same word as a column's name.
    return next((at for at in found if records[at].width > 1), found[0] if found else None)


def _follows_rows(records: Sequence[Record], at: int) -> bool:
    """Whether the row directly above is just as full, as a title's last line hardly ever is."""
    if not at or records[at - 1].last_line + 1 < records[at].first_line:
        return False
    above, filled = records[at - 1].filled, len(records[at].filled)
    return len(above) >= filled and (filled > 1 or at > 1) and not above[0].startswith("#")


def _header_below_title(records: Sequence[Record]) -> int | None:
    """A title such as "Report,2024" can look like a row. An empty line and a row of names give it away."""
    for at, (above, record) in enumerate(pairwise(records[: _MAX_TITLE_ROWS + 1]), 1):
        if all(map(is_value, above.filled)):
            break
        is_names = len(record.filled) > 1 and not any(map(is_value, record.filled))
        if is_names and above.last_line + 1 < record.first_line and record.width >= _usual_width(records)[0]:
            return at if any(is_value(cell) for row in records[at + 1 :] for cell in row.filled) else None
    return None


def _first_full(records: Sequence[Record]) -> int:
    """A full row may lack one cell, as pandas gives its index no name."""
    counts = Counter(len(record.filled) for record in records if record.cells)
    usual = max(counts, key=lambda count: (counts[count], count))
    least = max(usual - 1, min(usual, 2))
    width = _usual_width(records)[0]
    return next(
        at
        for at, record in enumerate(records)
        if len(record.filled) >= usual
        or (len(record.cells) == width and not record.cells[0].strip() and len(record.filled) >= least - 1)
    )


def _is_data(record: Record, options: RowOptions) -> bool:
    return options.header is False or not record.cells or any(map(is_value, record.filled[:1]))


def _is_header(record: Record, options: RowOptions) -> bool:
    cells = [cell.strip() for cell in record.cells[: record.width]]
    counting = [str(number) for number in range(len(cells))]
    if len(cells) > 2 and cells == ["", *counting[:-1]]:
        return True
    if all(port.dtype == STRING for port in options.ports):
        # The inputs that such a header lacks are reported later.
        inputs = {folded(port.name) for port in options.ports}
        if not options.columns and len(inputs) > 1 and inputs & set(map(folded, cells)):
            return True
        shown = ", ".join(map(quoted, cells[:8]))
        advice = "give --header or" if options.columns else "name the text's column with --column, or give"
        raise ValueError(f"line {record.first_line} ({shown}) may be a header or a row; {advice} --no-header")
    if len(cells) > 1 and cells == counting:
        raise ValueError(
            f"line {record.first_line} counts from 0, and may be a header or a row; "
            "give --header or --no-header"
        )
    return not any(map(is_value, cells))


def _layout(separator: str, quotes: bool | None, records: list[Record], at: int, has_header: bool) -> Layout:
    for record in records:
        if record.fault == UNCLEAR_QUOTES:
            raise ValueError(f"line {record.first_line}: {record.fault}")
    first, sample = records[at], records[at + has_header :]
    if has_header:
        if first.fault:
            raise ValueError(f"line {first.first_line}: {first.fault}")
        names = _names(first)[: first.width]
    else:
        width = _usual_width(sample)[0]
        even = [row for row in sample if len(row.cells) == width]
        names = [str(i + 1) if any(row.cells[i].strip() for row in even) else "" for i in range(width)]
        while names and not names[-1]:
            names.pop()
    title = (records[0].first_line, records[at - 1].last_line) if at else None
    start = first.last_line + 1 if has_header else first.first_line
    return Layout(separator, quotes, names, first if has_header else None, title, start, sample)
