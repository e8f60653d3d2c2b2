"""Labels in CSV and TSV files: which row is the header, and which columns hold the numbers and the names."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from inferlane_schemas.labels.entries import by_number, by_position, is_count, tidy

_SEPARATORS = "\t;,|"
# Headers are compared in lower case, without spaces and punctuation.
_INDEX_HEADER = re.compile(r"(class|label|category)?(id|index|idx|number|num|no|nr)|class|label")
# In order of preference: Open Images has both a DisplayName and a LabelName, and the latter is a code.
_NAME_HEADERS = (
    "displaynames?",
    "names?",
    "(class|label|category|sign)names?",
    "labels?",
    "class(es)?",
    "category",
    "description",
)
# Spreadsheets and pandas may write a whole number as 3.0.
_NUMBER = re.compile(r"(-?\d{1,9})(?:[.,]0+)?")
# The codes that ImageNet (from WordNet), and AudioSet and Open Images (from Freebase), put beside a name.
_CODE = re.compile(r"n[0-9]{8}|/[mgt]/\w+")
_ADVICE = "put a header above the columns, with `id` over the numbers and `name` over the names"


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def has_column_header(text: str) -> bool:
    """Whether a text file is a table: its first line has a header for numbers and another for names."""
    first = [_word(cell) for cell in re.split(f"[{_SEPARATORS}]", text.lstrip().partition("\n")[0])]
    indices, names = set(filter(_INDEX_HEADER.fullmatch, first)), set(filter(_is_name_header, first))
    return bool(indices and names and len(indices | names) > 1)


def from_csv(text: str) -> list[str] | dict[int, str]:
    # Excel reads a first line of "sep=;" as an instruction. It becomes a comment, to keep the lines' numbers.
    text = re.sub(r"\Asep=.\n", "#\n", text)
    try:
        rows = max((_rows(text, separator) for separator in _SEPARATORS), key=_likeness_to_a_table)
        if not any(_likeness_to_a_table(rows)):
            # The file has one column, so a separator in a line is part of the name.
            rows = _rows(text, "\0")
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV: {error}") from None
    header = _header(rows)
    if header is None:
        filled = [row for row in rows if row.width]
        if len(filled) == 1 and not any(map(_NUMBER.fullmatch, filled[0].cells)):
            return [name for name in filled[0].cells if name]
        return from_table([], rows)
    return from_table(header.cells, [row for row in rows if row.line > header.line])


def from_table(header: Sequence[str], rows: Sequence[Row]) -> list[str] | dict[int, str]:
    """The names in the rows below a header, which is empty if the table has none."""
    words = [_word(cell) for cell in header]
    if max((row.width for row in rows), default=0) <= 1 and sum(map(bool, header)) <= 1:
        return by_position([(row.line, "".join(row.cells)) for row in rows])
    rows = [row for row in rows if row.width and row.cells != header and not _is_comment(row)]
    if not rows:
        return []
    if not header:
        rows = _without_titles(rows)
    columns = [c for c in range(max(len(row.cells) for row in rows)) if any(row.cell(c) for row in rows)]
    words += [""] * (columns[-1] + 1 - len(words))
    index = _index_column(words, rows, columns)
    name = _name_column(words, rows, [column for column in columns if column != index])
    if header and (wide := next((row for row in rows if any(row.cells[len(header) :])), None)):
        raise ValueError(f"line {wide.line} has more cells than the header; put its name in double quotes")
    if index is None:
        return by_position([(row.line, row.cell(name)) for row in rows])
    return by_number((_index(row, index), row.cell(name)) for row in rows)


def _rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [Row(reader.line_num, [tidy(cell) for cell in cells]) for cells in reader]


def _likeness_to_a_table(rows: list[Row]) -> tuple[int, bool]:
    """How many rows split into a number or a header and something more, and whether every row splits."""
    split = [row for row in rows if len(row.cells) > 1]
    telling = sum(any(_NUMBER.fullmatch(cell) or _is_header(cell) for cell in row.cells) for row in split)
    return telling, len(split) == sum(bool(row.cells) and not _is_comment(row) for row in rows) > 0


def _header(rows: list[Row]) -> Row | None:
    """A row with a header's word in it, and nothing but titles above it."""
    above: list[Row] = []
    for row in rows:
        if row.width > 1 and any(map(_NUMBER.fullmatch, row.cells)):
            break
        if any(_is_name_header(_word(cell)) or (row.width > 1 and _is_header(cell)) for cell in row.cells):
            # In a single column a title looks like a name, unless an empty row follows it.
            set_apart = row.width == 1 and len(above) == 2 and not above[1].width
            if set_apart or all(other.width < row.width or _is_comment(other) for other in above):
                return row
        above.append(row)
    return None


def _without_titles(rows: list[Row]) -> list[Row]:
    """Leave out what comes before the first row with a number: titles, and headers in words other than ours.

    Unless class 0 follows, a row of several cells may be that class with its number mistyped, so it stays.
    """
    starts = (i for i, row in enumerate(rows) if row.width > 1 and any(map(_NUMBER.fullmatch, row.cells)))
    start = next(starts, 0)
    has_zero = any("0" in row.cells for row in rows[start:])
    return [row for i, row in enumerate(rows) if i >= start or (row.width > 1 and not has_zero)]


def _index_column(words: list[str], rows: Sequence[Row], columns: list[int]) -> int | None:
    """The column of class numbers, or None if the order of the rows gives them."""
    numbers = {
        c: [int(number[1]) for row in rows if (number := _NUMBER.fullmatch(row.cell(c)))] for c in columns
    }
    numeric = [column for column in columns if len(numbers[column]) >= len(rows) / 2]
    headed = [column for column in numeric if _INDEX_HEADER.fullmatch(words[column])]
    unheaded_first = [column for column in numeric if column == columns[0] and not words[column]]
    # Other numbers may be counts or colours, unless they count the rows.
    found = headed or unheaded_first or [column for column in numeric if is_count(numbers[column])]
    if any(numbers[column] != numbers[found[0]] for column in found):
        raise ValueError(
            f"columns {_listed(found)} could each hold the classes' numbers; keep only the right one"
        )
    if numeric and not found and not any(map(_is_name_header, words)):
        raise ValueError(f"column {numeric[0] + 1} may or may not hold the classes' numbers; {_ADVICE}")
    return found[0] if found else None


def _name_column(words: list[str], rows: Sequence[Row], columns: list[int]) -> int:
    if not columns:
        raise ValueError("it has numbers but no names; add a column of names")
    for pattern in (_NUMBER, _CODE):
        columns = [c for c in columns if not all(pattern.fullmatch(row.cell(c)) for row in rows)] or columns
    for header in _NAME_HEADERS:
        if headed := [column for column in columns if re.fullmatch(header, words[column])]:
            columns = headed
            break
    if len(columns) > 1:
        raise ValueError(
            f"columns {_listed(columns)} could each hold the names; {_ADVICE}, and put a name that has a "
            "separator in double quotes"
        )
    return columns[0]


def _index(row: Row, column: int) -> int:
    if not (found := _NUMBER.fullmatch(row.cell(column))):
        raise ValueError(
            f"line {row.line} has {row.cell(column)!r} in place of a class's number; correct or remove it"
        )
    return int(found[1])


def _word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _is_name_header(word: str) -> bool:
    return any(re.fullmatch(header, word) for header in _NAME_HEADERS)


def _is_header(cell: str) -> bool:
    return bool(_INDEX_HEADER.fullmatch(word := _word(cell))) or _is_name_header(word)


def _is_comment(row: Row) -> bool:
    return row.cell(0).startswith("#") and not any(map(_NUMBER.fullmatch, row.cells))


def _listed(columns: list[int]) -> str:
    return " and ".join(str(column + 1) for column in columns)
