"""Checks of a step's `options`. They raise ValueError, which refuses the node at start-up."""

import reprlib
from typing import NoReturn


def refuse(option: str, expected: str, value: object) -> NoReturn:
    raise ValueError(f"option {option} must be {expected}, got {reprlib.repr(value)}")


def number(option: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        refuse(option, f"a number from {least:g} to {most:g}", value)
    return float(value)


def whole_number(option: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        refuse(option, f"a whole number from {least} to {most}", value)
    return value
