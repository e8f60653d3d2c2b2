"""Labels as lines of text: a name on each, with or without its class's number."""

import re

from inferlane_schemas.labels.entries import by_number, by_position, is_count, tidy

# "0 cat", "0: cat", "0,cat", "0 - cat" or "0. cat".
_NUMBER_FIRST = re.compile(r"(?P<index>[0-9]{1,9})(?: ?(?P<mark>[:,;=|]) ?|[.)] | - | )(?P<name>\S.*)")
# "cat,0" or "cat: 0". A space is not enough, because "stage 2" is a name.
_NUMBER_LAST = re.compile(r"(?P<name>.*?\S) *[:,;=|\t]\s*(?P<index>[0-9]{1,9})\s*")


def from_lines(text: str) -> list[str] | dict[int, str]:
    lines = dict(enumerate(text.split("\n"), 1))
    filled = {number: line for number, line in lines.items() if line.strip()[:1] not in ("", "#")}
    first = {
        number: found for number, line in filled.items() if (found := _NUMBER_FIRST.fullmatch(tidy(line)))
    }
    if _are_class_numbers(list(first.values())):
        if len(first) == len(filled):
            return _numbered(list(first.values()))
        if len(first) > max(1, len(filled) / 2):
            stray = min(filled.keys() - first.keys())
            raise ValueError(
                f"line {stray}, {tidy(lines[stray])!r}, has no number and most lines have one; remove it, "
                "start it with #, or write the names as a JSON list if the numbers are part of them"
            )
    last = [found for line in filled.values() if (found := _NUMBER_LAST.fullmatch(line))]
    if len(last) == len(filled) and is_count([int(found["index"]) for found in last]):
        return by_number((int(found["index"]), tidy(found["name"])) for found in last)
    return by_position([(number, tidy(line)) for number, line in lines.items()])


def _are_class_numbers(lines: list[re.Match[str]]) -> bool:
    """Names such as "20 km/h" and "16:9" start with a number too, but not with that of the first class."""
    if not lines:
        return False
    marked = all(found["mark"] and not found["name"][0].isdigit() for found in lines)
    return marked or min(int(found["index"]) for found in lines) <= 1


def _numbered(lines: list[re.Match[str]]) -> dict[int, str]:
    indices = [int(found["index"]) for found in lines]
    if not (indices == sorted(indices) or is_count(indices) or all(found["mark"] for found in lines)):
        raise ValueError(
            "its lines start with numbers that are out of order and have gaps; sort the lines, or write the "
            "names as a JSON list if the numbers are part of them"
        )
    return by_number(zip(indices, (found["name"] for found in lines), strict=True))
