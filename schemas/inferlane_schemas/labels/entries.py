"""The rules that names and their numbers follow in every form of label file."""

from collections.abc import Iterable, Sequence


def tidy(text: str) -> str:
    return " ".join(text.split())


def is_count(indices: Sequence[int]) -> bool:
    """Whether these are 0, 1, 2 and so on, or 1, 2, 3 and so on, in any order."""
    first = min(indices, default=-1)
    return first in (0, 1) and sorted(indices) == list(range(first, first + len(indices)))


def by_number(entries: Iterable[tuple[int, str]]) -> dict[int, str]:
    """Names by index, leaving out the classes whose name is empty."""
    names: dict[int, str] = {}
    for index, name in entries:
        if index < 0:
            raise ValueError(f"{name!r} has the number {index}, but classes count from 0; remove it")
        if name and names.setdefault(index, name) != name:
            raise ValueError(f"class {index} is both {names[index]!r} and {name!r}; keep one of them")
    return names


def by_position(lines: Sequence[tuple[int, str]]) -> list[str]:
    """The names of a list, each given with its line's number. Empty lines may follow the last."""
    names = [name for _, name in lines]
    while names and not names[-1]:
        names.pop()
    if "" in names:
        line = lines[names.index("")][0]
        raise ValueError(f"line {line} is empty and may stand for a class; remove it or give it a name")
    return names
