"""What is remembered of a job beside its table, so that `--resume` can tell whether it is the same job."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from inferlane_schemas.errors import SetupError, printable

# Raise it whenever this file, the journal's lines, or the way that inputs become rows changes.
FORMAT = 2


class Identity(Struct, frozen=True):
    """Everything on which a table's rows depend."""

    model: str
    version: str
    # A hash of how the model is served: its ports, class names and preparation.
    settings: str
    # By flag. A flag that was not given is left out.
    options: dict[str, Any]
    # A hash of the files' names and contents, or None if some input can be read only once.
    inputs: str | None

    def change_from(self, old: "Identity") -> str | None:
        if self.inputs is None or old.inputs is None:
            return "a URL, a pipe or standard input cannot be read again"
        if self.model != old.model:
            return f"the model was {old.model}, and is now {self.model}"
        if self.version != old.version:
            return f"the model's version was {old.version}, and is now {self.version}"
        if self.settings != old.settings:
            return "the model's settings have changed"
        for flag in sorted({*self.options, *old.options}):
            was, now = (options.get(flag, "not given") for options in (old.options, self.options))
            if was != now:
                return f"{flag} was {was}, and is now {now}"
        return None if self.inputs == old.inputs else "the input files, or their names or order, have changed"


class JobFile(Struct):
    format: int
    identity: Identity
    # The latest row, counted from 0, before which the model's state was reset.
    fresh_row: int = 0
    # The numbers of rows and of failures, once the journal has every row.
    totals: tuple[int, int] | None = None

    def save(self, path: Path) -> None:
        new = path.with_name(f"{path.name}.new")
        with new.open("wb") as file:
            file.write(msgspec.json.encode(self) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)


class _Header(Struct):
    format: int


def read_job_file(path: Path) -> JobFile | None:
    """None if there is no such file."""
    try:
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_Header).format) == FORMAT:
            return msgspec.json.decode(data, type=JobFile)
        fault = f"has format {found}, and this release reads format {FORMAT}; use the release that wrote it"
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        fault = "is damaged; restore it"
    raise SetupError(f"cannot resume: {printable(str(path))} {fault}, or start again with --overwrite")
