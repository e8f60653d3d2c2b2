"""Reads a configuration file, and names the table and the key of each fault in it."""

import re
import tomllib
import typing
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal

import msgspec

from inferlane_schemas.config import hub
from inferlane_schemas.config.tables import Config
from inferlane_schemas.errors import InferenceError, SetupError, choices, quoted
from inferlane_schemas.wire.common import Limits
from inferlane_schemas.wire.sizes import check_name


def load_config(path: Path) -> Config:
    def beside_file(_: type, value: Any) -> Path:
        if not isinstance(value, str):
            raise ValueError(f"Expected a path in quotes, got `{value}`")
        if value.startswith(hub.SCHEME):
            return Path(value)
        try:
            return path.absolute().parent / Path(value).expanduser()
        except RuntimeError:
            raise ValueError(
                f"{quoted(value)} starts with the home folder of a user who does not exist"
            ) from None

    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read configuration {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    try:
        _check_keys(table, Config, "")
        config = msgspec.convert(table, Config, dec_hook=beside_file)
        for pipeline in config.pipelines.values():
            pipeline.folder = pipeline.folder or path.absolute().parent
        for name in (*config.models, *config.pipelines):
            check_name("model", name, Limits())
        for name, source in config.sources.items():
            if not name:
                raise ValueError("a source needs a name, as in [sources.door]")
            source.folder = source.folder or path.absolute().parent
            check_name("stream", name, Limits())
    except InferenceError as error:
        raise SetupError(f"{path}: {error.message}") from None
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    return config


def _check_keys(value: Any, kind: Any, where: str) -> None:
    """Find faults table by table: msgspec alone names neither the model nor the nearest known key."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        if isinstance(value, str) and value not in arguments:
            raise ValueError(f"{where} cannot be {quoted(value)}; {choices(value, arguments)}")
    elif origin in (typing.Union, UnionType) and arguments[1:] == (NoneType,):
        _check_keys(value, arguments[0], where)
    elif not isinstance(value, dict):
        return
    elif origin is dict:
        for name, entry in value.items():
            _check_keys(entry, arguments[1], f"{where}.{name}")
    elif isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        _check_section(value, kind, where)
    else:
        for alternative in arguments:
            _check_keys(value, alternative, where)


def _check_section(table: dict[str, Any], kind: type[msgspec.Struct], where: str) -> None:
    known = typing.get_type_hints(kind)
    place = f"in [{where}]" if where else "at the top level"
    for key, value in table.items():
        if key not in known:
            raise ValueError(f"unknown key {quoted(key)} {place}; {choices(key, known)}")
        _check_keys(value, known[key], f"{where}.{key}".lstrip("."))
    try:
        msgspec.convert(table, kind, dec_hook=lambda *_: Path())
    except msgspec.ValidationError as error:
        # TOML has no null.
        text = str(error).replace(" | null", "")
        raise ValueError(re.sub(r" - at `\$\.(.*)`$", r" for \1", text) + f" {place}") from None
