"""A model's ports, labels and batching, as the lines that `status` and `check` both print."""

import json
import re
from collections.abc import Mapping
from typing import Any

from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.sizes import describe
from inferlane_schemas.wire.text import SCORE

_SHOWN_LABELS = 2
_SHOWN_CONSTANT_CHARACTERS = 60


def describe_model(info: dict[str, Any]) -> list[str]:
    axes = dict(info.get("other_row_axes", ()))
    lines = [
        f"  {kind:<8}{printable(port['name'])}: {describe(port['dtype'], port['shape'])}"
        + _rows_on(axes.get(port["name"]))
        + (" (optional)" if port["optional"] else " (a list)" if port["listed"] else "")
        for kind in ("input", "output")
        for port in info[f"{kind}s"]
    ]
    lines += _kept_from_callers(info)
    for each in info.get("preparations", ()):
        how = (
            f"refused: {each['refusal']}"
            if each.get("refusal")
            else f"{each['steps']}; from {each['origin']}"
        )
        lines.append(printable(f"  {'frames':<8}{each['input']}: {how}"))
    if labels := info.get("labels"):
        first = ", ".join(map(quoted, labels[:_SHOWN_LABELS])) + ", ..." * (len(labels) > _SHOWN_LABELS)
        lines.append(f"  {'labels':<8}{len(labels)}: {first}")
    lines += [printable(f"  {'device':<8}{_accuracy(each)}") for each in info.get("accuracy", ())]
    lines += [printable(f"  {'note':<8}{note}") for note in info.get("notes", ())]
    verdict = f"batched, up to {info['max_batch']} rows" if info["batched"] else "unbatched"
    return [*lines, f"  {verdict}: {printable(info['batching_reason'])}"]


def _accuracy(measured: dict[str, Any]) -> str:
    where = measured["device"] + (f" in {measured['precision']}" if measured.get("precision") else "")
    if (error := measured.get("error")) is None:
        return f"{where}: not compared with the CPU provider, since check_outputs = false"
    limit = measured.get("max_error")
    allowed = "float rounding" if limit is None else f"max_error {limit:g}"
    return f"{where}: error {error:.2g} against the CPU provider, within {allowed}"


def describe_text(info: dict[str, Any]) -> list[str]:
    if not (text := info.get("text")):
        return []
    if refusal := text.get("refusal"):
        return [printable(f"  takes tokens, and no text: {refusal}")]
    limit = f"up to {text['max_tokens']} tokens"
    if text["output"] == SCORE:
        return [f'  takes "query" and "text", together {limit}, and gives "score"']
    how = f"{text['pooling']} pooling, {'normalised' if text.get('normalize') else 'not normalised'}"
    prompts = f"; prompts: {', '.join(text['prompts'])}" if text.get("prompts") else ""
    return [
        printable(
            f'  takes "text" of {limit}, and gives "embedding" [N,{text["dimensions"]}] by {how}{prompts}'
        )
    ]


def describe_detector(info: dict[str, Any]) -> list[str]:
    kind = info.get("detector")
    return [f"  a {printable(kind)} detector: `inferlane send --detect` shows its boxes"] if kind else []


def suggest_state(report: dict[str, Any]) -> list[str]:
    """The lines with which `check` offers tables to paste."""
    lines, where = [], f"write in [models.{_key(report['name'])}]:"
    if pairs := report.get("suggested_state"):
        lines += [
            f"  inputs and outputs pair up; to keep them for each stream, {where}",
            _table("state", pairs),
        ]
    if tables := report.get("suggested_for_silero"):
        lines.append(
            f"  it has the ports of Silero's voice detector; for chunks of 512 samples at 16 kHz, {where}"
        )
        lines += (_table(key, table) for key, table in tables.items())
    return lines


def model_table(name: str, keys: Mapping[str, str | float | list[str]]) -> list[str]:
    return [f"[models.{_key(name)}]", *(f"{key} = {_text(value)}" for key, value in keys.items())]


def _table(key: str, table: dict[str, str | int]) -> str:
    entries = ", ".join(f"{_key(name)} = {_text(value)}" for name, value in table.items())
    return f"    {key} = {{ {entries} }}"


def _kept_from_callers(info: dict[str, Any]) -> list[str]:
    """Only `check` has the tables. `status` knows no more than whether there is state."""
    lines = [
        f"  {'state':<8}{port['name']}: {describe(port['dtype'], port['shape'])}{_rows_on(port['row_axis'])}"
        f", from output {port['output']}"
        for port in info.get("state", ())
    ]
    lines += [
        f"  {'context':<8}{name}: the stream's last {length} values go in front"
        for name, length in info.get("context", {}).items()
    ]
    if info.get("stateful") and not lines:
        lines.append(f"  {'state':<8}kept for each stream")
    for name, value in info.get("constants", {}).items():
        text = json.dumps(value, ensure_ascii=False)
        rest = "..." * (len(text) > _SHOWN_CONSTANT_CHARACTERS)
        lines.append(f"  {'const':<8}{name}: {text[:_SHOWN_CONSTANT_CHARACTERS]}{rest}")
    return [printable(line) for line in lines]


def _rows_on(axis: int | None) -> str:
    return f", rows on axis {axis}" if axis else ""


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _text(name)


def _text(value: str | float | list[str]) -> str:
    """As TOML, in full."""
    return printable(json.dumps(value, ensure_ascii=False))
