"""The names of a classifier's classes."""

import json
import os
import re
from pathlib import Path

_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\s+)(\S.*)")


def read_labels(path: str | os.PathLike[str]) -> dict[int, str]:
    """Names by class index, from lines of text or from a .json list or object.

    Line n names class n, counting from 0, unless every line starts with its own index, in rising order.
    Raises OSError, or ValueError for what the file holds.
    """
    file = Path(path)
    try:
        text = file.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        labels = _from_json(text) if file.suffix.lower() == ".json" else _from_lines(text)
    except UnicodeError:
        raise ValueError(f"labels {file} are not UTF-8 text; save them as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"labels {file} are not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot read labels {file}: {error}") from None
    if not labels:
        raise ValueError(f"labels {file} name no class; write one name a line")
    return labels


def _from_lines(text: str) -> dict[int, str]:
    lines = [" ".join(line.split()) for line in text.rstrip().split("\n")] if text.strip() else []
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = [(int(found[1]), found[2]) for found in matches if found]
    indices = [index for index, _ in numbered]
    # Names such as "20 km/h" start with a number too, but not with a count from the first class.
    if len(numbered) == len(matches) and indices[:1] in ([0], [1]) and indices == sorted(set(indices)):
        return dict(numbered)
    if "" in lines:
        raise ValueError(
            f"line {lines.index('') + 1} is empty and may stand for a class; remove it or give it a name"
        )
    return dict(enumerate(lines))


def _from_json(text: str) -> dict[int, str]:
    table = json.loads(text)
    if isinstance(table, dict):
        table = table.get("id2label", table)
    if isinstance(table, list):
        table = dict(enumerate(table))
    if not isinstance(table, dict) or not all(
        str(k).isdecimal() and isinstance(v, str) for k, v in table.items()
    ):
        raise ValueError('expected a list of names, or an object such as {"0": "cat"}')
    return {int(index): name for index, name in table.items()}
