"""Labels in JSON, and in the Python literals that are often published in its place."""

import ast
import json
import re
from typing import Any

from inferlane_schemas.labels.entries import by_number
from inferlane_schemas.labels.tables import Row, from_table

# Where a larger document keeps its labels: Hugging Face, timm, Ultralytics, COCO, torchvision and Keras.
_KEYS = (
    "id2label",
    "label_names",
    "names",
    "categories",
    "class_names",
    "classes",
    "labels",
    "label2id",
    "class_to_idx",
    "class_indices",
)
# A vocabulary may start with a name such as [PAD], which is not JSON.
JSON_START = re.compile(r"""\s*(\{\s*["'0-9]|\[\s*["'{\[])""")
_WORDNET_CODE = re.compile(r"n[0-9]{8}")
_EXPECTED = 'expected a list of names, or an object such as {"0": "cat"} or {"cat": 0}'


def from_json(text: str) -> list[str] | dict[int, str]:
    table = _load(text)
    if isinstance(table, dict):
        table = next((table[key] for key in _KEYS if isinstance(table.get(key), list | dict)), table)
    if isinstance(table, list):
        if table and all(isinstance(entry, dict) for entry in table):
            return _from_records(table)
        return [_name(entry) for entry in table]
    if not isinstance(table, dict):
        raise ValueError(_EXPECTED)
    numbered = all(re.fullmatch("-?[0-9]+", str(key)) for key in table)
    if all(type(value) is int for value in table.values()):
        if numbered and any(int(key) != value for key, value in table.items()):
            raise ValueError(
                'both its keys and its values are numbers; put the names in quotes, as in {"0": "7"}'
            )
        return by_number((index, str(name)) for name, index in table.items())
    if not numbered:
        raise ValueError(_EXPECTED)
    return by_number((int(index), _name(entry)) for index, entry in table.items())


def _load(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"it is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is both {table[key]!r} and {value!r}; keep one of them")
    return table


def _name(entry: object) -> str:
    match entry:
        case str(name):
            return name
        # Keras pairs each of ImageNet's names with its code.
        case [str(code), str(name)] if _WORDNET_CODE.fullmatch(code):
            return name
    raise ValueError(f"{_EXPECTED}, but one name is {repr(entry)[:60]}")


def _from_records(records: list[dict[Any, Any]]) -> list[str] | dict[int, str]:
    """Objects such as COCO's {"id": 1, "name": "person"} are the rows of a table."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    values = ([record.get(key) for key in keys] for record in records)
    rows = [Row(n, ["" if value is None else str(value) for value in row]) for n, row in enumerate(values, 1)]
    return from_table([str(key) for key in keys], rows)
