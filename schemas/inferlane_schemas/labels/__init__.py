"""The names of a classifier's classes, from the files in which models' makers publish them.

A file is a list, whose nth name belongs to class n, or it gives each name a number. One stray line in a list
shifts every class after it. So a list must be as long as the model has classes, and a file that could be read
in two ways is refused.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from inferlane_schemas.labels.lines import from_lines
from inferlane_schemas.labels.objects import JSON_START, from_json
from inferlane_schemas.labels.tables import from_csv, has_column_header
from inferlane_schemas.labels.unparsed import refuse_by_content, refuse_by_suffix


@dataclass(frozen=True)
class LabelFile:
    path: Path
    names: dict[int, str]
    # The file gives each name's index, so it may leave classes out.
    numbered: bool

    def check_count(self, classes: int) -> None:
        """Raise ValueError unless the file fits a model with this many classes."""
        last, count = max(self.names), len(self.names)
        if self.numbered and last >= classes:
            from_one = last == classes and 0 not in self.names
            raise ValueError(
                f"labels {self.path} name class {last}, but the model has {classes} classes, 0 to "
                f"{classes - 1}; {'number them from 0' if from_one else 'use the labels of this model'}"
            )
        if not self.numbered and count != classes:
            advice = "use the labels of this model, or start each line with its class's number"
            if count == classes + 1:
                advice = f"if the first, {self.names[0]!r}, is a header or a background class, remove it"
            raise ValueError(
                f"labels {self.path} have {count} names, but the model has {classes} classes; {advice}"
            )

    def check_index(self, index: int) -> None:
        """Raise ValueError if a class that the model gave shows that the list is too short."""
        if not self.numbered and index >= len(self.names):
            raise ValueError(
                f"labels {self.path} have {len(self.names)} names, but the model gave class {index}; "
                "use the labels of this model"
            )


def read_labels(path: str | os.PathLike[str], classes: int | None = None) -> dict[int, str]:
    """Read names by class index from a UTF-8 file of lines, CSV, TSV or JSON.

    With `classes`, the number that the model has, a file that does not fit the model is refused.
    Raises `OSError`, or `ValueError` for a file that is malformed, ambiguous or does not fit.
    """
    labels = read_label_file(Path(path))
    if classes is not None:
        labels.check_count(classes)
    return labels.names


def read_label_file(path: Path) -> LabelFile:
    try:
        names = _parse(path)
    except UnicodeError:
        raise ValueError(f"labels {path} are not UTF-8 text; save them as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"cannot read labels {path}: {error}") from None
    if not names:
        raise ValueError(f"labels {path} name no class; write one name a line")
    if isinstance(names, dict):
        return LabelFile(path, names, numbered=True)
    return LabelFile(path, dict(enumerate(names)), numbered=False)


def _parse(path: Path) -> list[str] | dict[int, str]:
    suffix = path.suffix.lower()
    refuse_by_suffix(suffix)
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise UnicodeError
    if suffix == ".json" or JSON_START.match(text):
        return from_json(text)
    refuse_by_content(text)
    if suffix in (".csv", ".tsv") or has_column_header(text):
        return from_csv(text)
    return from_lines(text)
