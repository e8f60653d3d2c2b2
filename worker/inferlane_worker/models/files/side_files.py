"""The JSON files that are published with a model: where they may be, and what they hold."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferlane_schemas.errors import printable

PREPROCESSOR = "preprocessor_config.json"
# transformers 5 saves the image processor of a model with several kinds of input in here.
PROCESSOR = "processor_config.json"
CONFIG = "config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
# Those of sentence-transformers.
MODULES, POOLING = "modules.json", "1_Pooling/config.json"
SENTENCE_BERT, SENTENCE_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
_TEXT_NAMES = (TOKENIZER, TOKENIZER_CONFIG, MODULES, POOLING, SENTENCE_BERT, SENTENCE_CONFIG)
NAMES = (PREPROCESSOR, PROCESSOR, CONFIG, *_TEXT_NAMES)
# The largest tokenizers take about 35 MB.
_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class SideFile:
    # Its path from the model's folder.
    name: str
    digest: bytes = b""
    content: dict[str, Any] = field(default_factory=dict)
    # Why it could not be read.
    fault: str | None = None
    data: bytes = b""


def _places(model: Path) -> list[tuple[str, str]]:
    """Each file's bare name, and its path from the model's folder. Those beside the model come first."""
    prefixes = ("", "../") if model.parent.name == "onnx" else ("",)
    return [(name, prefix + name) for prefix in prefixes for name in NAMES]


def _path(model: Path, place: str) -> Path:
    return model.parent.parent / place[3:] if place.startswith("../") else model.parent / place


def side_paths(model: Path) -> list[Path]:
    """Every file that is read if it exists."""
    return [_path(model, place) for _, place in _places(model)]


def has_side_file(model: Path, name: str) -> bool:
    return any(each == name and os.path.lexists(_path(model, place)) for each, place in _places(model))


def read_side_files(model: Path) -> dict[str, SideFile]:
    """The files that exist, by their bare names. One beside the model wins over one above it."""
    files: dict[str, SideFile] = {}
    for name, place in _places(model):
        # A broken symlink counts: the file is meant to be there, as in a download that was cut short.
        if name not in files and os.path.lexists(path := _path(model, place)):
            files[name] = _read(path, place)
    return files


def version_with(version: str, files: dict[str, SideFile]) -> str:
    """The version of a model's graph and weights together with these files."""
    if not files:
        return version
    digests = b"".join(name.encode() + files[name].digest for name in sorted(files))
    return hashlib.sha256(version.encode() + digests).hexdigest()[: len(version)]


def _read(path: Path, name: str) -> SideFile:
    try:
        # These cases share one fault and one version, so a copy of the model can use an empty file for each.
        if not path.is_file() or not 0 < path.stat().st_size <= _MAX_BYTES:
            fault = f"it is empty, a broken link, or not a regular file of at most {_MAX_BYTES >> 20} MiB"
            return SideFile(name, fault=fault)
        data = path.read_bytes()
    except OSError as error:
        return SideFile(name, fault=f"it cannot be read ({error.strerror})")
    digest = hashlib.sha256(data).digest()
    if path.name == TOKENIZER:
        # Its own library parses it.
        return SideFile(name, digest, data=data)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        return SideFile(name, digest, fault=f"it is not valid JSON ({printable(str(error)[:200])})")
    return SideFile(name, digest, content if isinstance(content, dict) else {}, data=data)
