"""A result as one row of a table."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferlane import Result
from inferlane_cli.output.printing import Reading
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.common import PIPELINE
from inferlane_schemas.wire.model_info import ModelInfo

# An output with one of these names gets a prefix.
OWN_COLUMNS = ("source", "id", "pts", "error", "top", "detections", "transforms")

Row = dict[str, Any]


class RowMaker:
    def __init__(self, info: ModelInfo, with_ids: bool) -> None:
        self._with_ids = with_ids
        self._by_row = _outputs_by_row(info)

    def row(self, result: Result, reading: Reading, single: bool) -> Row:
        """`single` is True if the request was one frame or one row of a file. It then loses its row axis."""
        record, meta = reading.record, reading.record["meta"]
        row: Row = {"source": meta["source"]}
        if self._with_ids:
            row["id"] = meta.get("id")
        if "pts" in meta:
            row["pts"] = meta["pts"]
        row["error"] = record["error"]
        if reading.error:
            return row
        if "top" in record:
            ranks = enumerate(record["top"] or ())
            return row | {"top": [rank | ({"row": n} if n else {}) for n, best in ranks for rank in best]}
        if "detections" in record:
            row["detections"] = msgspec.to_builtins(record["detections"])
        elif result.transforms:
            row["transforms"] = [
                {"input": name, "source": each.source, "target": each.target}
                for name, transforms in result.transforms.items()
                for each in transforms
            ]
        for name, value in reading.others.items():
            squeeze = single and name in self._by_row and value.shape[:1] == (1,)
            row[_column(name, reading.others)] = value[0, ...] if squeeze else value
        return row


def _column(output: str, outputs: Mapping[str, Array]) -> str:
    name = output
    while name in OWN_COLUMNS or (name != output and name in outputs):
        name = f"output_{name}"
    return name


def _outputs_by_row(info: ModelInfo) -> set[str]:
    """The outputs whose first axis counts the request's rows, and not something else, such as boxes."""
    row_axes = {1} | {port.shape[0] for port in info.inputs if port.shape and isinstance(port.shape[0], str)}
    return {
        port.name
        for port in info.outputs
        if port.name not in dict(info.other_row_axes)
        and (
            (info.batched and info.provider != PIPELINE) or (port.shape and port.shape[0] in row_axes - {"?"})
        )
    }
