"""Records each tensor's range, and samples of each layer's input, on real inputs and in bounded memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import ModelProto, TensorProto

from inferlane_cli.commands.optimize.graphs import Layer, layers_of, session_for
from inferlane_schemas.arrays.tensors import Array, Feed

_VALUES_KEPT = 1 << 18
_PATCHES_KEPT = 4096
_PATCH_BYTES = 512 << 20
_LEVELS = 255

Range = tuple[float, float]


@dataclass
class _Watched:
    low: float = 0.0
    high: float = 0.0
    values: list[Array] = field(default_factory=list)


@dataclass(frozen=True)
class Calibration:
    # By tensor: the whole range that was seen, and a range that clips outliers to get finer steps.
    full: dict[str, Range]
    clipped: dict[str, Range]
    # By weight: sampled input patches. Each row is what one output is computed from, in the weight's order.
    patches: dict[str, Array]


def calibrate(proto: ModelProto, feeds: Sequence[Feed]) -> Calibration:
    graph = proto.graph
    constants = {tensor.name for tensor in graph.initializer}
    floats = {
        value.name: value
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name not in constants
    }
    exposed = ModelProto()
    exposed.CopyFrom(proto)
    outputs = {value.name for value in graph.output}
    exposed.graph.output.extend(value for name, value in floats.items() if name not in outputs)
    session = session_for(exposed)
    layers = [layer for layer in layers_of(proto) if layer.node.input[0] in floats]
    wanted = min(_PATCHES_KEPT, _PATCH_BYTES // max(1, sum(4 * layer.width for layer in layers)))
    watched = {name: _Watched() for name in floats}
    patches: dict[str, list[Array]] = {}
    rng = np.random.default_rng(0)
    for feed in feeds:
        tensors = dict(zip(floats, session.run(list(floats), feed), strict=True))
        for name, tensor in tensors.items():
            _watch(watched[name], tensor.ravel(), _VALUES_KEPT // len(feeds), rng)
        for layer in layers:
            rows = _patches(layer, tensors[layer.node.input[0]], math.ceil(wanted / len(feeds)), rng)
            if rows is not None:
                patches.setdefault(layer.weight.name, []).append(rows)
    return Calibration(
        {name: (seen.low, seen.high) for name, seen in watched.items()},
        {name: _clipped(seen) for name, seen in watched.items()},
        {name: np.concatenate(patches.pop(name)) for name in list(patches)},
    )


def _watch(watched: _Watched, values: Array, count: int, rng: np.random.Generator) -> None:
    if not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    if len(values):
        watched.low = min(watched.low, float(values.min()))
        watched.high = max(watched.high, float(values.max()))
        watched.values.append(
            values[rng.integers(len(values), size=count)] if len(values) > count else values
        )


def _clipped(watched: _Watched) -> Range:
    """Halfway between the full range and the one with least squared error, since new inputs go further."""
    if not watched.values or watched.low == watched.high:
        return watched.low, watched.high
    values = np.concatenate(watched.values).astype(np.float64)
    # The share of the full range that each value needs.
    needs = np.where(values > 0, values / (watched.high or 1), values / (watched.low or -1))
    rounded = np.count_nonzero(values)

    def squared_error(share: float) -> float:
        cut = values[needs > share]
        cut -= cut.clip(watched.low * share, watched.high * share)
        return float(cut @ cut + rounded * (share * (watched.high - watched.low) / _LEVELS) ** 2 / 12)

    share = (1 + min(np.geomspace(1, 0.1, 20).tolist(), key=squared_error)) / 2
    return watched.low * share, watched.high * share


def _patches(layer: Layer, tensor: Array, count: int, rng: np.random.Generator) -> Array | None:
    if not tensor.size or not np.isfinite(tensor).all():
        return None
    if layer.node.op_type == "Conv":
        return _windows(layer, tensor, count, rng)
    rows = (tensor.T if layer.attributes.get("transA") else tensor).reshape(-1, layer.width)
    return rows[rng.permutation(len(rows))[:count]]


def _windows(layer: Layer, tensor: Array, count: int, rng: np.random.Generator) -> Array | None:
    """Windows at random places. Only their statistics matter, so strides and exact padding do not."""
    kernel, attributes = layer.weight.dims[2:], layer.attributes
    if attributes.get("group", 1) != 1:
        return None
    dilations = attributes.get("dilations", [1] * len(kernel))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    if any(attributes.get("pads", ())) or attributes.get("auto_pad", b"").startswith(b"SAME"):
        tensor = np.pad(tensor, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
    if any(span > size for span, size in zip(spans, tensor.shape[2:], strict=True)):
        return None
    view: Array = np.lib.stride_tricks.sliding_window_view(
        np.moveaxis(tensor, 1, -1), spans, tuple(range(1, 1 + len(spans)))
    )
    taps = [slice(None, None, step) for step in dilations]
    view = view[(*[slice(None)] * tensor.ndim, *taps)]
    places = view.shape[: 1 + len(kernel)]
    chosen = rng.choice(math.prod(places), min(count, math.prod(places)), replace=False)
    return np.asarray(view[np.unravel_index(chosen, places)].reshape(len(chosen), -1))
