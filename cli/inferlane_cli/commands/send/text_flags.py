"""What `--query`, `--prompt` and `--truncate` add to each row. What cannot work is refused before sending."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from inferlane.files._rows import ROW_SUFFIXES
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.text import PROMPT, QUERY, TRUNCATE, as_text_model


def seen_by_rows(info: ModelInfo, files: Iterable[Path | None]) -> ModelInfo:
    """The model with the ports that rows of files fill: those for text, if it has a tokenizer."""
    if not info.text:
        return info
    if not info.text.refusal:
        return as_text_model(info)
    if any(file and file.suffix.lower() in ROW_SUFFIXES for file in files):
        raise SetupError(f"model {quoted(info.name)} takes no text: {info.text.refusal}")
    return info


def text_constants(
    info: ModelInfo, query: str | None, prompt: str | None, truncate: bool
) -> dict[str, Array]:
    """`info` is from `seen_by_rows`."""
    given = {QUERY: query, PROMPT: prompt, TRUNCATE: truncate or None}
    constants = {name: np.array([value]) for name, value in given.items() if value is not None}
    takers = {QUERY: "a cross-encoder", PROMPT: "an embedding model", TRUNCATE: "a text model"}
    for name in constants:
        if all(port.name != name for port in info.inputs):
            raise SetupError(f"--{name} is for {takers[name]}, and {quoted(info.name)} takes no {name}")
    if prompt and info.text and prompt not in (prompts := info.text.prompts):
        advice = choices(prompt, prompts) if prompts else "it has none, so leave --prompt out"
        raise SetupError(f"model {quoted(info.name)} has no prompt {quoted(prompt)}; {advice}")
    return constants
