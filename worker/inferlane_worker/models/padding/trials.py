"""Tests whether padding changes a model's results, and looks for pad values that do not.

Trial rows must be varied and also valid. Equal tokens give the same average however many of them a model
attends to, which would hide a wrongly padded mask. A row that is wholly masked has no right result at all.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.errors import quoted
from inferlane_worker.models.model import ExecutionError, Model
from inferlane_worker.models.padding.scheme import Padding
from inferlane_worker.models.rounding import same

# The centre and spread of each trial row's floats. A pad value of 0 is the maximum of a negative row, and
# the minimum of a positive one.
_FLOAT_STYLES = ((0.0, 1.0), (-5.0, 1.0), (5.0, 1.0))
# Ranges of integers to try in turn: token ids above the usual special ones, a small vocabulary, and flags.
_INTEGER_RANGES = ((4, 100), (2, 8), (0, 2))
_SHORT = 3


@dataclass(frozen=True)
class Fault:
    text: str
    # The `trim` entry that is missing, if that is the cause: an output and its axis.
    untrimmed: tuple[str, int] | None = None


def _is_mask(name: str, like: Array) -> bool:
    return like.dtype.kind == "b" or "mask" in name.lower()


def padding_fault(model: Model, padding: Padding) -> Fault | None:
    """How padding changes an answer, or None if no trial shows that it does."""
    trials = _Trials(model, padding)
    return next(filter(None, trials.faults()), None) or (None if trials.compared else trials.failure)


def harmless_values(model: Model, padding: Padding) -> dict[str, float] | None:
    """Pad values that pass the trials, as close to the configured ones as possible."""
    sample, values = model.samples[0], dict(padding.values)
    masks = [name for name in values if _is_mask(name, sample[name])]
    changes: list[dict[str, float]] = [dict.fromkeys(masks, 0)]
    for name in sorted(values, key=lambda name: name not in masks):
        extreme = 6e4 if sample[name].dtype == np.float16 else 1e30
        fills = (0, 1, -extreme, extreme) if sample[name].dtype.kind == "f" else (0, 1)
        changes += [{name: fill} for fill in fills]
    changes.append(dict.fromkeys(values, 0))
    tried = [values]
    for change in changes:
        if (candidate := values | change) not in tried:
            tried.append(candidate)
            if not padding_fault(model, replace(padding, values=candidate)):
                return candidate
    return None


class _Trials:
    """Trials of one `Padding`. If none could be `compared`, `failure` says why."""

    def __init__(self, model: Model, padding: Padding) -> None:
        self._model, self._padding = model, padding
        self._rng = np.random.default_rng(0)
        self.compared = False
        self.failure = Fault("no padded trial input runs")

    def faults(self) -> Iterator[Fault | None]:
        """Each trial's fault, or None. Rows are padded to twice their length, from very short, and by one."""
        padding, sample = self._padding, self._model.samples[0]
        floats = any(sample[name].dtype.kind == "f" for name in padding.values)
        length = sample[next(iter(padding.values))].shape[padding.axis]
        short = min(_SHORT, length)
        lengths = [(length, 2 * length), (short, length), (length - 1, length)]
        to_buckets = [(length if length < size else short, size) for size in padding.buckets]
        for number, style in enumerate(_FLOAT_STYLES if floats else _FLOAT_STYLES[:1]):
            row = self._varied(sample, style)
            for own, padded in dict.fromkeys(lengths if number else lengths + to_buckets):
                if 0 < own < padded:
                    for feed in self._at_length(row, own):
                        yield self._compare(feed, own, padded)

    def _varied(self, sample: Feed, style: tuple[float, float]) -> Feed:
        """The sample with each padded input as varied as the model accepts."""
        row = dict(sample)
        others = {name: fill for name, fill in self._padding.values.items() if not _is_mask(name, row[name])}
        for name, fill in self._padding.values.items():
            # Masks differ in which value means "keep". Assume that it is the opposite of the pad value.
            if name not in others:
                row[name] = np.full_like(row[name], not fill)
        for name, fill in others.items():
            for values in self._candidates(row[name], fill, style):
                outputs = self._try(row | {name: values})
                if outputs is not None and not any(
                    a.dtype.kind == "f" and np.isnan(a).any() for a in outputs
                ):
                    row[name] = values
                    break
        return row

    def _candidates(self, like: Array, fill: float, style: tuple[float, float]) -> Iterator[Array]:
        if like.dtype.kind == "f":
            yield self._rng.normal(*style, like.shape).astype(like.dtype)
            return
        for low, high in _INTEGER_RANGES:
            values = self._rng.integers(low, high, like.shape).astype(like.dtype)
            if not low:
                # These flags may be a mask under another name, which must keep something.
                values[(slice(None),) * self._padding.axis + (0,)] = not fill
            yield values

    def _at_length(self, row: Feed, length: int) -> Iterator[Feed]:
        """The row cut to `length`. Then the same, with `length` in each input that may be a length input."""
        feed = self._resized(row, length)
        yield feed
        counts = {
            name: np.full_like(array, min(length, np.iinfo(array.dtype).max))
            for name in self._model.verdict.row_inputs
            if name not in self._padding.values
            and (array := feed[name]).dtype.kind in "iu"
            and array.size == len(array)
        }
        if counts:
            yield feed | counts

    def _resized(self, feed: Feed, length: int) -> Feed:
        places, axis = np.arange(length), self._padding.axis
        return feed | {name: feed[name].take(places, axis, mode="wrap") for name in self._padding.values}

    def _compare(self, feed: Feed, length: int, padded_length: int) -> Fault | None:
        if (alone := self._try(feed)) is None:
            return None
        try:
            padded = self._model.run(_padded(feed, self._padding.axis, self._padding.values, padded_length))
        except ExecutionError as error:
            self.failure = Fault(f"a trial input fails when padded to length {padded_length} ({error})")
            # Without buckets, a batch is only ever padded to the length of a request in it.
            reached = padded_length in self._padding.buckets or self._try(self._resized(feed, padded_length))
            return self.failure if reached else None
        self.compared = True
        for port, want, got in zip(self._model.outputs, alone, padded, strict=True):
            if fault := self._difference(port.name, want, got, length, padded_length):
                return fault
        return None

    def _difference(self, name: str, alone: Array, padded: Array, length: int, longer: int) -> Fault | None:
        trim = self._padding.trim
        if trim.get(name, -1) >= padded.ndim:
            return Fault(f"output {quoted(name)} has no axis {trim[name]} to trim")
        if same(alone, self._padding.trimmed(name, padded, length), self._model.tolerance):
            return None
        sizes = zip(alone.shape, padded.shape, strict=False)
        grown = [axis for axis, pair in enumerate(sizes) if pair == (length, longer)]
        if len(grown) == 1 and trim.get(name) != grown[0] and name in self._model.verdict.row_outputs:
            return Fault(f"output {quoted(name)} grows on axis {grown[0]} with the padding", (name, grown[0]))
        return Fault(f"output {quoted(name)} changes when a trial input is padded from {length} to {longer}")

    def _try(self, feed: Feed) -> list[Array] | None:
        try:
            return self._model.run(feed)
        except ExecutionError:
            return None


def _padded(feed: Feed, axis: int, values: Mapping[str, float], length: int) -> Feed:
    longer = dict(feed)
    for name, value in values.items():
        widths = [(0, length - size if index == axis else 0) for index, size in enumerate(feed[name].shape)]
        longer[name] = np.pad(feed[name], widths, constant_values=value)
    return longer
