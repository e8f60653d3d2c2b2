"""What commands print as they go: lines of a report, and results for people, as JSON and as files."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inferlane import InferenceError, Result
from inferlane.files import write_outputs, write_transforms
from inferlane.files._outputs import OutputFormat
from inferlane_cli.output.class_names import ClassNames
from inferlane_cli.output.detections import Detection, detections_in, split_detections
from inferlane_gateway.sinks.encoding import result_json
from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.arrays.topk import count_classes, is_ranking, shortened, top_tensors
from inferlane_schemas.errors import SetupError, printable
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.sizes import describe

_SHOWN_VALUES = 12


def print_line(line: str = "", *, silent: bool) -> None:
    """One line of a report. `silent` is for --json, whose output must hold nothing else."""
    if not silent:
        print(printable(line), flush=True)


def _flat(outputs: dict[str, Array]) -> dict[str, Array]:
    """A pipeline's lists as one output for each member: `name.0`, `name.1` and so on."""
    flat: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, np.ndarray):
            flat[name] = value
        else:
            flat |= {f"{name}.{i}": member for i, member in enumerate(value)}
    return flat


def _ranked(rank: dict[str, Any]) -> str:
    name = f" {printable(rank['label'])}" if rank.get("label") else ""
    return f"{rank['index']}{name} ({rank['score']:.4g})"


def _detection_lines(label: str, detections: list[Detection] | None) -> list[str]:
    if not detections:
        return [] if detections is None else [f"{label}: no detections"]
    has_rows = any(each.row for each in detections)
    return [f"{label}{f' row {each.row}' if has_rows else ''}: {each}" for each in detections]


class Reading(NamedTuple):
    """A result as the flags ask to see it."""

    # The fields of `--json`, without the outputs.
    record: dict[str, Any]
    # The outputs that are not shown as detections.
    outputs: dict[str, Array]
    error: InferenceError | None

    @property
    def others(self) -> dict[str, Array]:
        return _flat(self.outputs)

    @property
    def detections(self) -> list[Detection]:
        return self.record.get("detections") or []


@dataclass
class Printer:
    top: int | None
    labels: Path | None
    output: Path | None
    file_format: OutputFormat
    as_json: bool
    detect: bool = False
    # Results go to a table, so only errors and `--json` are printed.
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.top and self.detect:
            raise SetupError("--top ranks a classifier's scores, and --detect shows boxes; give only one")
        if self.labels and not (self.top or self.detect):
            raise SetupError("--labels names the classes that are shown; add --top K or --detect")
        self.shown = self.failures = 0
        self._ranked_by_worker = False
        self.names = ClassNames(self.labels)
        if folder := self.output:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SetupError(
                    f"cannot write to {folder}: {error.strerror}; choose another --output"
                ) from None

    def leave_top_to_worker(self, info: ModelInfo) -> int | None:
        """The `top` to ask the worker for, if nothing but the top is needed."""
        self._ranked_by_worker = not self.output and not self.names.need_all_scores(info)
        return self.top if self._ranked_by_worker else None

    def show(self, result: Result, source: str | None, file_stem: str) -> list[Detection]:
        """`source` is the file that was sent, where that is known. Returns the detections that it showed."""
        reading = self.read(result, source, file_stem)
        self.print(result, reading, source)
        return reading.detections

    def read(self, result: Result, source: str | None, file_stem: str) -> Reading:
        """Rank, name and write a result's outputs, without printing anything."""
        record: dict[str, Any] = {"stream": result.stream, "seq": result.seq, "error": None}
        outputs, error = _flat(result.outputs), result.error
        # Those that are not shown as detections.
        others = result.outputs
        if self.detect:
            record["detections"] = None
        try:
            record["meta"] = result.meta
            if self.output and outputs:
                record["files"] = self._write(self.output, file_stem, outputs, result)
            if self.top:
                record["top"] = self._top_rows(result, outputs, self.top, source is None) if outputs else None
            if self.detect and outputs:
                # Raw outputs can take a megabyte, and are not printed in place of missing boxes.
                others = {}
                columns, others = split_detections(result.outputs)
                names = self.names.of_boxes(result, int(columns["index"].max(initial=0)))
                record["detections"] = detections_in(columns, names)
        except InferenceError as fault:
            error = error or fault
        if error:
            record["error"] = {"code": error.code, "message": error.message}
        return Reading(record, others, error)

    def print(self, result: Result, reading: Reading, source: str | None) -> None:
        record, others, error = reading
        self.shown += 1
        self.failures += error is not None
        label = printable(source or f"{result.stream} {result.seq}")
        if self.as_json:
            self._print_json(record if self.top else record | {"outputs": others}, result)
        elif error:
            print(f"{label}: error: {printable(str(error))}", file=sys.stderr, flush=True)
        elif not self.quiet:
            print("\n".join(self._lines(label, record, _flat(others))), flush=True)

    def _write(self, folder: Path, stem: str, outputs: dict[str, Array], result: Result) -> list[str]:
        """Returns the outputs' files. Transforms are written first, so they exist once the outputs do."""
        try:
            write_transforms(folder, stem, result.transforms)
            return [str(path) for path in write_outputs(folder, stem, outputs, self.file_format)]
        except OSError as error:
            raise SetupError(f"cannot write to {folder}: {error.strerror or error}") from None

    def _top_rows(
        self, result: Result, outputs: dict[str, Array], k: int, consumed: bool
    ) -> list[list[dict[str, Any]]]:
        classes = None
        if self._ranked_by_worker:
            ranked = outputs
        elif consumed and is_ranking(outputs):
            # The producer asked the worker for a top of its own.
            ranked = shortened(outputs, k)
        else:
            ranked, classes = top_tensors(outputs, k), count_classes(outputs)
        names = self.names.of(result, classes, int(ranked["index"].max(initial=-1)))
        return [
            [
                {"index": index, "score": score} | ({"label": names.get(index) or None} if names else {})
                for index, score in zip(*row, strict=True)
                if index >= 0
            ]
            for row in zip(ranked["index"].tolist(), ranked["score"].tolist(), strict=True)
        ]

    def _print_json(self, record: dict[str, Any], result: Result) -> None:
        sys.stdout.buffer.write(result_json(record, result) + b"\n")
        sys.stdout.buffer.flush()

    @staticmethod
    def _lines(label: str, record: dict[str, Any], outputs: dict[str, Array]) -> list[str]:
        if not outputs and record.get("detections") is None:
            return [f"{label}: no outputs"]
        lines = []
        for number, row in enumerate(record.get("top") or ()):
            ranks = "  ".join(map(_ranked, row))
            lines.append(f"{label}{f' row {number}' if len(record['top']) > 1 else ''}: {ranks}")
        if "files" in record:
            lines.append(f"{label}: wrote {printable(', '.join(record['files']))}")
        for name, array in () if lines else outputs.items():
            values = np.array2string(array.ravel(), 10_000, 4, threshold=_SHOWN_VALUES)
            lines.append(
                f"{label}: {printable(name)} {describe(dtype_name(array), array.shape)} {printable(values)}"
            )
        return _detection_lines(label, record.get("detections")) + lines
