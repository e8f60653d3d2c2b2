"""How a request asks for boxes in place of a detector's raw outputs, and what it then gets."""

from collections.abc import Iterable, Mapping, Sequence
from operator import methodcaller
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, ValidationError, convert, to_builtins

from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.model_info import Port

Kind = Literal["yolo-generic", "yolox", "yolonas", "dfine", "rfdetr", "detr"]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Class = Annotated[int, Meta(ge=0, lt=1 << 24)] | Annotated[str, Meta(max_length=256)]


class Detect(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a request leaves unset comes from its model's `detect` table, and else has its default."""

    kind: Kind | None = None
    min_score: _Share | None = None
    max_iou: _Share | None = None
    # The only classes to keep, by name or number.
    classes: Annotated[tuple[_Class, ...], Meta(min_length=1, max_length=1024)] | None = None
    # The most boxes for one row.
    limit: Annotated[int, Meta(ge=1, le=4096)] | None = None
    # A box suppresses only boxes of its own class.
    per_class: bool | None = None


# What a worker makes of a model's outputs: its boxes, or so many top scores. 0 leaves them as they are.
Reduction = Annotated[int, Meta(ge=0, le=65_536)] | Detect
DetectLike = bool | Mapping[str, Any] | Detect

DETECTIONS = (
    Port("boxes", "float32", ("K", 4)),
    Port("score", "float32", ("K",)),
    Port("index", "int64", ("K",)),
    Port("row", "int64", ("K",)),
)
CANNOT_DETECT = "cannot detect"
NO_KIND = (
    'its files do not say what kind of detector it is; set detect.kind in its table, as in "yolo-generic"'
)


def asked_by(setting: bool | Detect) -> Detect | None:
    """The request for a `detect` key, which is a flag or a table."""
    return Detect() if setting is True else setting or None


def read_detect(keyword: DetectLike) -> Detect | None:
    """The request for a `detect` keyword. Raises ValueError."""
    if isinstance(keyword, bool | Detect):
        return asked_by(keyword)
    if not isinstance(keyword, Mapping):
        raise ValueError(f'detect must be True, False or a dict such as {{"kind": "detr"}}, got {keyword!r}')
    for key in keyword.keys() - Detect.__struct_fields__:
        raise ValueError(
            f"detect has no key {quoted(str(key))}; {choices(str(key), Detect.__struct_fields__)}"
        )
    if (kind := keyword.get("kind")) not in (None, *get_args(Kind)):
        raise ValueError(f"detect has no kind {quoted(str(kind))}; {choices(str(kind), get_args(Kind))}")
    try:
        # Scores and classes often come from numpy.
        return convert(to_builtins(dict(keyword), enc_hook=methodcaller("tolist")), Detect)
    except (ValidationError, AttributeError) as error:
        raise ValueError(f"detect: {error}") from None


def class_numbers(classes: Iterable[int | str], labels: Sequence[str]) -> frozenset[int]:
    """Several classes may share a name. Raises ValueError."""
    numbers = set()
    for each in classes:
        if isinstance(each, int):
            if labels and each >= len(labels):
                raise ValueError(f"detect.classes has {each}, but its classes are 0 to {len(labels) - 1}")
            numbers.add(each)
        elif named := {i for i, label in enumerate(labels) if label and label.casefold() == each.casefold()}:
            numbers |= named
        else:
            known = list(filter(None, labels))
            advice = choices(each, known) if known else "give numbers, or set labels to a file of names"
            raise ValueError(f"detect.classes has {quoted(each)}, but no class has that name; {advice}")
    return frozenset(numbers)
