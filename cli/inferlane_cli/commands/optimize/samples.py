"""The user's files as feeds, prepared as a worker would, and divided for calibrating and for judging."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from inferlane.files import Item, read_inputs
from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.arrays.tensors import Feed, unpack
from inferlane_schemas.errors import InferenceError, SetupError, printable
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.text import TEXT, TRUNCATE, as_text_model
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.batching.text_intake import TextReplica
from inferlane_worker.models.model import Model
from inferlane_worker.models.rows import with_size
from inferlane_worker.models.signature import check_signature
from inferlane_worker.models.text.tokens import rows_of
from inferlane_worker.models.text_recipe import TextRecipe

FEWEST = 8
_MOST = 2000
_MOST_BYTES = 512 << 20
_MOST_CALIBRATING = 256


@dataclass(frozen=True)
class Sample:
    source: str
    file: str
    feed: Feed


def read_samples(model: Model, sources: Sequence[str]) -> list[Sample]:
    """All the samples, or a uniform reservoir sample if there are more than time and memory allow."""
    policy, draw = ModelReplica(model), random.Random(0)
    kept: list[Sample] = []
    most = _MOST
    for seen, item in enumerate(_items(model, sources)):
        if len(kept) < most:
            kept.append(_prepared(policy, item))
            size = sum(array.nbytes for array in kept[-1].feed.values())
            most = max(len(kept), FEWEST, min(most, _MOST_BYTES // max(1, size)))
        elif (place := draw.randrange(seen + 1)) < most:
            kept[place] = _prepared(policy, item)
    if len(kept) < FEWEST:
        unit = "row or image" if _is_cut_into_rows(model) else "file, as this model's rows cannot be split"
        raise SetupError(
            f"--samples holds {len(kept)}, and at least {FEWEST} are needed (a sample is one {unit}); "
            "give a hundred or more if you can"
        )
    return kept


def divide(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """About a third to calibrate on, and the rest to judge by.

    Frames of one video are much alike, and would flatter a candidate. So where there are several files,
    no file is in both parts.
    """
    by_file: dict[str, list[Sample]] = {}
    for sample in samples:
        by_file.setdefault(sample.file, []).append(sample)
    whole = max(map(len, by_file.values())) <= len(samples) / 3
    groups = list(by_file.values()) if whole else [[sample] for sample in samples]
    random.Random(0).shuffle(groups)
    calibrating: list[Sample] = []
    while len(calibrating) < min(_MOST_CALIBRATING, len(samples) // 3):
        calibrating += groups.pop()
    return calibrating, [sample for group in groups for sample in group]


def _is_cut_into_rows(model: Model) -> bool:
    """Files are cut along their first axes."""
    return model.verdict.batched and not any(map(model.verdict.axis, model.verdict.row_inputs))


def _items(model: Model, sources: Sequence[str]) -> Iterator[Item]:
    rows = 1 if _is_cut_into_rows(model) else None
    ports = [
        msgspec.structs.replace(port, shape=with_size(port.shape, model.verdict.axis(port.name), "N"))
        if port.shape and port.name in model.verdict.row_inputs
        else port
        for port in model.inputs
    ]
    text = model.text if isinstance(model.text, TextRecipe) else None
    for_text = TextReplica(model, text) if text else None
    row_ports = as_text_model(ModelReplica(model).info()).inputs if text else ports
    for item in read_inputs(
        sources, msgspec.to_builtins(ports), rows=rows, row_inputs=msgspec.to_builtins(row_ports)
    ):
        if item.error:
            raise SetupError(printable(f"{item.source}: {item.error}"))
        is_text = isinstance(item.feed, Mapping) and TEXT in item.feed
        yield _tokenised(for_text, item) if for_text and is_text else item


def _tokenised(replica: TextReplica, item: Item) -> Item:
    assert isinstance(item.feed, Mapping)
    feed = {name: np.asarray(value, object) for name, value in item.feed.items()} | {TRUNCATE: np.array(True)}
    try:
        row = rows_of(replica.recipe, feed)[0]
    except InferenceError as error:
        raise SetupError(printable(f"{item.source}: the model {error.message}")) from None
    arrays = replica.arrays(row, replica.recipe.fixed_length or len(row.ids))
    return dataclasses.replace(item, feed={name: array[0] for name, array in arrays.items()})


def _prepared(policy: ModelReplica, item: Item) -> Sample:
    model = policy.model
    values = item.feed if isinstance(item.feed, Mapping) else {"": item.feed}
    try:
        specs, arrays = [], []
        for name, value in values.items():
            spec, payload = pack_value(name, value, None)
            if spec.image and (preparer := policy.image_preparer(spec)):
                arrays.append(np.empty(preparer.shape_of(payload), preparer.dtype))
                preparer.write(payload, arrays[-1])
                specs.append(TensorSpec(name, preparer.dtype, arrays[-1].shape))
            else:
                arrays.append(unpack(spec, 1, payload)[0, ...])
                specs.append(spec)
        feed = {spec.name: a for spec, a in zip(check_signature(model, tuple(specs)), arrays, strict=True)}
    except InferenceError as error:
        raise SetupError(printable(f"{item.source}: {error.message}")) from None
    if not all(array.size for array in feed.values()) and model.verdict.batched:
        raise SetupError(printable(f"{item.source}: it is empty; leave it out"))
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in feed.values()):
        raise SetupError(printable(f"{item.source}: it holds NaN or an infinity; leave it out"))
    file, _, part = item.source.rpartition("#")
    filled = with_rows(model, feed, model.verdict.fixed_rows) if model.verdict.fixed_rows else feed
    return Sample(item.source, file if file and part.isdecimal() else item.source, filled)


def with_rows(model: Model, feed: Feed, rows: int) -> Feed:
    """The feed with its rows repeated, or cut off, to make this many."""
    axes = model.verdict.axes(model.verdict.row_inputs)
    return {n: a.take(range(rows), axes[n], mode="wrap") if n in axes else a for n, a in feed.items()}
