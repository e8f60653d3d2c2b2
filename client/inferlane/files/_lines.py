"""The numbered lines of a text file, in bounded memory."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

# The most that a request of texts holds. It also bounds the search for the end of an unclosed quote.
MAX_ROW_CHARS = 4 << 20
# A file's layout is decided from this many rows at its start.
SAMPLE_ROWS = 100
# Undecodable bytes become surrogates. UTF-16 that is read as UTF-8 has a NUL in every line.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    # With its line end, which is always "\n".
    text: str
    fault: str | None = None


def read_lines(path: Path, encoding: str) -> Generator[Line, None, None]:
    """A line that is too long or cannot be decoded has a `fault`, and the lines after it are still read."""
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        number = 0
        while text := file.readline(MAX_ROW_CHARS):
            number += 1
            if len(text) == MAX_ROW_CHARS and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = file.readline(MAX_ROW_CHARS)
                yield Line(number, "?\n", f"the line has over {MAX_ROW_CHARS:,} characters; split it")
            elif _NOT_TEXT.search(text):
                cause = "has a NUL" if "\0" in text else "cannot be decoded"
                fault = f"not {encoding} text, as a line {cause}; save it as UTF-8, or give --encoding"
                # With that many NULs it is UTF-16 or no text at all, and every line would fail.
                if number == 1 and text.count("\0") > len(text) // 4:
                    raise ValueError(fault)
                yield Line(number, text, fault)
            else:
                # Files that were joined with `cat` have byte order marks after the first line too.
                yield Line(number, text.removeprefix("\ufeff"))
