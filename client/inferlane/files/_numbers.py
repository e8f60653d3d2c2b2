"""Numbers as spreadsheets write them, and their conversion to a model's dtype.

A value such as 1,5 or 1.234,5 shows its own decimal mark. One such as 1,234 does not. It is read only if
the caller gave the mark, or if the file's other values use its mark for decimals.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, Self

import numpy as np

from inferlane_schemas.arrays.tensors import DTYPES
from inferlane_schemas.errors import quoted

Mark = Literal[".", ","]

_GROUPS = " '\u00a0\u202f\u2019"
_SPELLED = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUPS}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
        rf"|[{mark}][0-9]+)(?:e[-+]?[0-9]{{1,4}})?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    mark: str.maketrans({mark: "."} | dict.fromkeys(other + _GROUPS, "")) for mark, other in (".,", ",.")
}
_WORDS = {"true": "1", "false": "0"} | {
    word: word for word in ("nan", "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity")
}
_MISSING = ("na", "n/a", "#n/a", "null", "none", "?", "-")
_LARGEST = {name: float(np.finfo(dtype).max) for name, dtype in DTYPES.items() if dtype.kind == "f"}
_RANGES = {"bool": (0, 1)} | {
    name: (np.iinfo(dtype).min, np.iinfo(dtype).max) for name, dtype in DTYPES.items() if dtype.kind in "iu"
}


def _tidy(cell: str) -> str:
    return cell.strip().lower().replace("\u2212", "-")


def _readings(text: str) -> dict[str, str]:
    """The value in Python's spelling, for each decimal mark with which it is a number."""
    return {mark: text.translate(_PLAIN[mark]) for mark, form in _SPELLED.items() if form.fullmatch(text)}


def is_value(cell: str) -> bool:
    """Whether a cell holds a number or stands for a missing one, and so is no column's name."""
    text = _tidy(cell)
    return text in _WORDS or text in _MISSING or bool(_readings(text))


@dataclass(frozen=True)
class Numbers:
    """How one file spells its numbers. `given` is True if the caller chose `mark`."""

    mark: str | None
    given: bool = False

    @classmethod
    def like(cls, cells: Iterable[str], default: Mark | None) -> Self:
        """`default` is for a sample in which no value shows its mark."""
        marks = {mark for cell in cells if len(found := _readings(_tidy(cell))) == 1 for mark in found}
        return cls(None if len(marks) > 1 else next(iter(marks), default))

    def read(self, value: object, dtype: str) -> float | int:
        """A cell or a JSON value as a number that `dtype` holds. Raises ValueError."""
        if value is None or (isinstance(value, str) and not value.strip()):
            raise ValueError("it is empty; fill it in, with nan if the model takes missing values")
        if not isinstance(value, str | int | float):
            raise ValueError("expected a number, got a list or an object")
        exact = Decimal(self._plain(value) if isinstance(value, str) else value)
        if dtype in _RANGES:
            lowest, highest = _RANGES[dtype]
            if exact.is_finite() and lowest <= exact <= highest and exact == int(exact):
                return int(exact)
        elif not exact.is_finite() or abs(float(exact)) <= _LARGEST.get(dtype, _LARGEST["float64"]):
            return float(exact)
        raise ValueError(f"the model takes {dtype}, which does not hold {quoted(str(value))}")

    def _plain(self, cell: str) -> str:
        if (text := _tidy(cell)) in _WORDS:
            return _WORDS[text]
        readings = _readings(text)
        if self.given:
            readings = {mark: plain for mark, plain in readings.items() if mark == self.mark}
        if not readings:
            with_mark = f' with the decimal mark "{self.mark}"' if self.given else ""
            raise ValueError(f"{quoted(cell)} is not a number{with_mark}")
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if self.mark and self.mark in text:
            return readings[self.mark]
        raise ValueError(
            f"{quoted(cell)} may be {' or '.join(readings.values())}; give --decimal . or --decimal ,"
        )
