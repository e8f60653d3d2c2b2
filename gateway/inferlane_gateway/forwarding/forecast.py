"""Forecasts the memory that a result will take, from the model's declared shapes and its past results."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from inferlane_schemas.wire import text as ports
from inferlane_schemas.wire.model_info import ModelInfo, TextInfo
from inferlane_schemas.wire.sizes import ITEM_BYTES

# The most that writing a response in pieces takes: text, a compressor and the socket's buffer.
_WRITING_BYTES = 512 << 10
# If the shapes give no size, a result is given this share of the budget until one has been seen.
_UNSEEN_SHARE = 1 / 32
# The largest result is forgotten this long after the last one that was half its size or more.
_PEAK_KEPT_S = 60.0


def cost_of(size: int) -> int:
    """A result is held twice at most: in its batch and on its own, or as a message and in gRPC's buffer."""
    return 2 * size + min(16 * size, _WRITING_BYTES)


def size_of(value: object) -> int:
    """The memory of the arrays in a feed or a result. Frames are left out."""
    total = 0
    for item in value.values() if type(value) is dict else value if type(value) is list else (value,):
        if type(item) is np.ndarray:
            total += item.nbytes + (sum(map(sys.getsizeof, item.flat)) if item.dtype.hasobject else 0)
        elif type(item) is list:
            total += size_of(item)
    return total


class SizeHint(NamedTuple):
    """A request's size, and its result's size by the declared shapes, if those give one."""

    request_bytes: int
    declared_bytes: int | None
    # The worker pools text to one row for each text, whatever shapes the graph declares.
    is_text: bool = False


class _Peak(NamedTuple):
    result_bytes: int
    request_bytes: int
    time: float


class Forecast:
    """For one version of one model. A result of undeclared size costs at least `unknown_size_cost`."""

    def __init__(self, info: ModelInfo | None, budget_bytes: int, unknown_size_cost: int) -> None:
        self.info = info
        # True once a result had no outputs, as a window gives for every request but its last.
        self.windowed = False
        self.has_result = False
        self._unseen_cost = int(budget_bytes * _UNSEEN_SHARE)
        self._unknown_size_cost = unknown_size_cost
        # The largest recent result, by the bit length of the request's size.
        self._peaks: dict[int, _Peak] = {}
        self._terms = _terms_of(info)
        # Nothing enforces axis names. Beyond an input's row axis, trust them only once a result agrees.
        row_axes = dict(info.other_row_axes if info else ())
        self._trusted = self._terms is not None and all(
            axis == row_axes.get(name, 0)
            for _, axes in self._terms
            for sources in axes
            for name, axis in sources
        )
        # A size is guaranteed if it is fixed, or if the worker has checked for one output row per input row.
        self._guaranteed = self._trusted and bool(
            info and (info.batched or not any(axes for _, axes in self._terms or ()))
        )

    def hint(self, feed: object, request_bytes: int) -> SizeHint:
        if self.info and self.info.text and (bound := _text_bound(self.info.text, feed)) is not None:
            return SizeHint(request_bytes, bound, is_text=True)
        if self._terms is None:
            return SizeHint(request_bytes, None)
        total = 0
        try:
            for size, axes in self._terms:
                for sources in axes:
                    size *= max(_length(feed, name, axis) for name, axis in sources)
                total += size
        except (LookupError, AttributeError):
            return SizeHint(request_bytes, None)
        return SizeHint(request_bytes, total)

    def is_certain(self, hint: SizeHint) -> bool:
        """Whether the result cannot be larger than `cost` allows for."""
        return hint.is_text or (hint.declared_bytes is not None and self._trusted and self._guaranteed)

    def cost(self, hint: SizeHint, may_grow: bool = True) -> int:
        request_bytes, declared, is_text = hint
        if declared is not None and (is_text or self._trusted):
            return cost_of(declared)
        group = request_bytes.bit_length()
        least = self._unknown_size_cost * may_grow if group in self._peaks else self._unseen_cost
        size = declared or 0
        if known := [other for other in self._peaks if other <= group]:
            peak = self._peaks[max(known)]
            size = max(size, peak.result_bytes, peak.result_bytes * request_bytes // peak.request_bytes)
        return max(least, cost_of(size))

    def learn(self, hint: SizeHint, outputs: Mapping[str, Any], size: int, now: float) -> None:
        self.has_result = True
        if hint.is_text:
            return
        if not outputs:
            self.windowed = True
        elif hint.declared_bytes is not None and self._terms is not None:
            self._trusted = size <= hint.declared_bytes
            if self._trusted:
                return
            self._terms = None
        group = hint.request_bytes.bit_length()
        peak = self._peaks.get(group)
        if not peak or size >= peak.result_bytes or now - peak.time > _PEAK_KEPT_S:
            self._peaks[group] = _Peak(size, max(1, hint.request_bytes), now)
        elif 2 * size >= peak.result_bytes:
            self._peaks[group] = peak._replace(time=now)


def _text_bound(text: TextInfo, feed: object) -> int | None:
    """The most bytes that a text model gives for this feed. None if the feed is for the graph itself."""
    width = 1 if text.output == ports.SCORE else text.dimensions
    if text.refusal or not width or not isinstance(feed, dict):
        return None
    if ports.TEXT in feed:
        rows = np.size(feed[ports.TEXT])
    elif isinstance(unnamed := feed.get(""), np.ndarray) and unnamed.dtype.hasobject:
        # The worker takes strings without a name as text.
        rows = unnamed.size
    elif ports.TOKEN_IDS in feed:
        rows = np.size(feed.get(ports.LENGTHS, 0))
    else:
        return None
    # The worker refuses more rows than this. Each row may come with its number of tokens.
    return min(rows, ports.MAX_TEXTS) * (width * ITEM_BYTES["float32"] + ITEM_BYTES["int64"])


# An output's size: a number of bytes, and for each free axis the (input, axis) pairs that give its length.
_Term = tuple[int, list[list[tuple[str, int]]]]


def _terms_of(info: ModelInfo | None) -> list[_Term] | None:
    """None unless the inputs' shapes fix the size of every output."""
    if not info or not info.outputs:
        return None
    sources: dict[str, list[tuple[str, int]]] = {}
    for port in info.inputs:
        for axis, name in enumerate(() if port.optional else port.shape or ()):
            if isinstance(name, str) and name not in ("", "?"):
                sources.setdefault(name, []).append((port.name, axis))
    terms, row_axes = [], dict(info.other_row_axes)
    for port in info.outputs:
        if port.shape is None or port.listed or port.dtype not in ITEM_BYTES:
            return None
        axes = []
        for axis, name in enumerate(port.shape):
            if isinstance(name, int):
                continue
            if name in sources:
                axes.append(sources[name])
            elif axis == row_axes.get(port.name, 0) and info.batched and info.row_input:
                axes.append([(info.row_input, info.row_axis)])
            else:
                return None
        fixed = math.prod(length for length in port.shape if isinstance(length, int))
        terms.append((fixed * ITEM_BYTES[port.dtype], axes))
    return terms


def _length(feed: Any, name: str, axis: int) -> int:
    value = feed[name] if isinstance(feed, dict) else feed
    # The gateway's frames are single images. Their other axes are the worker's choice.
    return 1 if axis == 0 and not isinstance(value, np.ndarray) else int(value.shape[axis])
