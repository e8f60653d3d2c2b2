"""A result's `boxes`, `score`, `index`, `row` and `id`, as one record for each object."""

from collections.abc import Mapping

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, printable
from inferlane_schemas.wire.sizes import describe

REQUIRED = ("boxes", "score", "index")
# For each output: the kinds of dtype that it may have, and its axes after the first.
_LAYOUTS = {
    "boxes": ("fiu", (4,)),
    "score": ("fiu", ()),
    "index": ("iu", ()),
    "row": ("iu", ()),
    "id": ("iu", ()),
}


class Detection(Struct, omit_defaults=True):
    """Its fields are those that `--json` prints."""

    index: int
    label: str | None
    score: float
    box: tuple[float, ...]
    # Unset without a tracker, and None for a box that is in no track.
    id: int | UnsetType | None = UNSET
    row: int = 0

    @property
    def track(self) -> int | None:
        return self.id if isinstance(self.id, int) else None

    def __str__(self) -> str:
        name = printable(self.label) if self.label else f"class {self.index}"
        track = "" if self.track is None else f" #{self.track}"
        return f"{name}{track} {self.score:.2f} [{', '.join(f'{edge:.0f}' for edge in self.box)}]"


def split_detections(outputs: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """The outputs that describe boxes, and the others. Raises InferenceError if there are no boxes."""
    if missing := [name for name in REQUIRED if name not in outputs]:
        raise InferenceError(
            INVALID_INPUT,
            f"the result has no {', '.join(missing)}; send with --detect, or consume without it",
        )
    count, columns = np.shape(outputs["boxes"])[:1], {}
    for name, (kinds, rest) in _LAYOUTS.items():
        array = outputs.get(name)
        if isinstance(array, np.ndarray) and array.dtype.kind in kinds and array.shape == (*count, *rest):
            columns[name] = array
        elif name in REQUIRED:
            got = describe(dtype_name(array), array.shape) if isinstance(array, np.ndarray) else "a list"
            raise InferenceError(
                INVALID_INPUT,
                f'--detect needs boxes [K,4], score [K] and integer index [K], but "{name}" is {got}',
            )
    return columns, {name: value for name, value in outputs.items() if name not in columns}


def detections_in(columns: Mapping[str, Array], names: Mapping[int, str]) -> list[Detection]:
    """`columns` are from `split_detections`. Boxes are rounded to a tenth of a pixel."""
    found = [
        Detection(index, names.get(index) or None, round(score, 4), tuple(round(edge, 1) for edge in box))
        for box, score, index in zip(*(columns[name].tolist() for name in REQUIRED), strict=True)
    ]
    for place, each in enumerate(found):
        if "id" in columns:
            each.id = track if (track := int(columns["id"][place])) >= 0 else None
        if "row" in columns:
            each.row = int(columns["row"][place])
    return found
