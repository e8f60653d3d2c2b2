"""Builds a `Config` from the sources that a command is given: model files, folders, or one TOML file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inferlane_schemas.config import hub
from inferlane_schemas.config.folders import Found, Scan, folder_name, is_folder
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.config.toml import load_config
from inferlane_schemas.errors import SetupError, printable, quoted

_LAYOUTS = "expected NAME.onnx, model.onnx, onnx/model.onnx, NAME/model.onnx or NAME/VERSION/model.onnx"


@dataclass
class Reading:
    """The configuration that the sources gave, with what a reload needs to know about them."""

    config: Config
    # It came from one configuration file, so a change to it is taken or refused whole.
    is_one_file: bool = False
    # The files and folders whose change could alter this reading, apart from the models' own files.
    watched: list[Path] = field(default_factory=list)
    # For each model from a Triton repository, the number of its version.
    versions: dict[str, int] = field(default_factory=dict)
    # The models in a folder that cannot be served, each with the reason.
    refused: dict[str, str] = field(default_factory=dict)
    # Lines for the log, such as which settings were ignored.
    notes: list[str] = field(default_factory=list)


def load_sources(sources: Sequence[Path]) -> Config:
    """Read the sources once, and log what was ignored or refused."""
    reading, log = read_sources(sources), logging.getLogger("inferlane")
    for line in (*reading.notes, *_refusals(reading)):
        log.warning("%s", line)
    return reading.config


def read_sources(sources: Sequence[Path]) -> Reading:
    """Read what the commands take: model files and folders, or one configuration file."""
    scan = Scan()
    if any(source.suffix.lower() == ".toml" and not is_folder(source) for source in sources):
        if len(sources) > 1:
            raise SetupError("give either model files or one configuration file; list the models in the file")
        reading = _read_configuration(sources[0], scan)
    else:
        reading = _read_models([each if hub.is_on_hub(each) else each.absolute() for each in sources], scan)
    reading.watched = list(dict.fromkeys([*reading.watched, *scan.consulted]))
    return reading


def _read_configuration(file: Path, scan: Scan) -> Reading:
    reading = Reading(load_config(file), is_one_file=True, watched=[file.absolute()])
    for name, model in reading.config.models.items():
        if hub.is_on_hub(model.path):
            model.path = hub.fetch(model.path)[1]
        if not is_folder(model.path):
            continue
        try:
            if not (found := scan.model_in(model.path)):
                raise SetupError(
                    f"{model.path} is not one model's folder; "
                    "expected model.onnx, onnx/model.onnx or VERSION/model.onnx in it"
                )
        except SetupError as error:
            raise SetupError(printable(f"{file}: model {quoted(name)}: {error}")) from None
        _take(reading, name, model, found)
    return reading


def _read_models(sources: Sequence[Path], scan: Scan) -> Reading:
    reading = Reading(Config())
    origins: dict[str, Path] = {}
    for source in sources:
        for name, (origin, outcome) in _models_at(source, scan).items():
            if name in origins:
                raise SetupError(_same_name(origins[name], origin, name))
            origins[name] = origin
            if isinstance(outcome, Found):
                _take(reading, name, ModelConfig(path=outcome.path), outcome)
            else:
                reading.refused[printable(name)] = printable(outcome)
    if reading.refused and not reading.config.models:
        raise SetupError("nothing is left to serve: " + ". ".join(_refusals(reading)))
    if sources and not reading.config.models:
        raise SetupError(printable(f"no model in {', '.join(map(str, sources))}; {_LAYOUTS}"))
    return reading


def _models_at(source: Path, scan: Scan) -> dict[str, tuple[Path, Found | str]]:
    """For each name in one source: the file or folder that has it, and the model or why it is refused."""
    if hub.is_on_hub(source):
        name, file = hub.fetch(source)
        return {name: (source, Found(file))}
    if not is_folder(source):
        if source.suffix.lower() != ".onnx" and not os.path.lexists(source):
            raise SetupError(printable(f"{source} does not exist; check the path"))
        return {source.stem: (source, Found(source))}
    members = [(folder_name(source), source)] if scan.is_one_model(source) else scan.members(source)
    models: dict[str, tuple[Path, Found | str]] = {}
    for name, path in members:
        if outcome := _outcome(name, path, scan):
            models[name] = (path, _same_name(models[name][0], path, name) if name in models else outcome)
    return models


def _outcome(name: str, path: Path, scan: Scan) -> Found | str | None:
    try:
        found = scan.model_in(path) if is_folder(path) else Found(path)
    except SetupError as error:
        return str(error)
    # Bytes that are not UTF-8 become surrogates, which no message on the wire can carry.
    if found and any("\ud800" <= character <= "\udfff" for character in name):
        return f"the name of {path} is not UTF-8 text; rename it"
    return found


def _take(reading: Reading, name: str, model: ModelConfig, found: Found) -> None:
    """Add a model. Keys that its table in a configuration file sets win over its config.pbtxt."""
    model.path = found.path
    for key, value in found.table.items():
        # A table's batch_sizes already say how large a batch may be.
        if getattr(model, key) in (None, [], {}) and not (key == "max_batch" and model.batch_sizes):
            setattr(model, key, value)
    reading.config.models[name] = model
    if found.version is not None:
        reading.versions[name] = found.version
    if found.note:
        reading.notes.append(f"model {quoted(name)}: {found.note}")


def _same_name(first: Path, second: Path, name: str) -> str:
    return (
        f"{first} and {second} would both be called {quoted(name)}; "
        "rename one, or name them in a configuration file"
    )


def _refusals(reading: Reading) -> list[str]:
    return [f"model {quoted(name)} is refused: {reason}" for name, reason in reading.refused.items()]
