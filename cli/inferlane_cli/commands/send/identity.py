"""What a job's results depend on, for `--resume` to compare."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from inferlane_cli.output.table.job_file import Identity
from inferlane_schemas.wire.model_info import ModelInfo

# These say how quickly a model runs or where its files are, and may differ from one start to the next.
_INCIDENTAL = ("provider", "batching_reason", "max_batch", "notes", "repository_version", "preparations")


def identity_of(info: ModelInfo, options: Mapping[str, object], inputs: Iterable[Path | None]) -> Identity:
    """`inputs` has None for a source that is no file."""
    settings = {key: value for key, value in msgspec.to_builtins(info).items() if key not in _INCIDENTAL}
    settings["preparations"] = [(each.input, each.steps) for each in info.preparations]
    given = {
        flag: _hash_of(value)[:12] if isinstance(value, Path) else _plain(value)
        for flag, value in options.items()
        if value is not None
    }
    settings_hash = hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()
    return Identity(info.name, info.version, settings_hash, given, _hash_of_all(inputs))


def _plain(value: object) -> object:
    """An argument may hold bytes that are not UTF-8, which JSON cannot."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _hash_of_all(inputs: Iterable[Path | None]) -> str | None:
    digest = hashlib.sha256()
    for path in inputs:
        if path is None or (os.path.exists(path) and not (path.is_file() or path.is_dir())):  # noqa: PTH110
            return None
        # The only folder that is one input is an ONNX test data set.
        for file in sorted(path.glob("input_*.pb")) if os.path.isdir(path) else [path]:  # noqa: PTH112
            digest.update(os.fsencode(file) + b"\0" + _hash_of(file).encode() + b"\0")
    return digest.hexdigest()


def _hash_of(path: Path) -> str:
    """Contents decide, and times do not, so a job can move to another machine."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"
