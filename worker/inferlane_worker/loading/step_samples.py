"""Makes up steps for a model with state, and finds the sizes from which its free axes start."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed, dtype_name
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.loading.samples import Sample, find_samples
from inferlane_worker.models.model import Execute, ExecutionError
from inferlane_worker.models.rows import with_size
from inferlane_worker.models.slots import Carried, Like, Slot
from inferlane_worker.models.state.stepping import Stepping

# The most combinations of starting sizes that are tried on each made-up request.
_MOST_STARTS = 32


class StepSamples:
    """A free axis starts at 0 if the model runs so, else at 1, else at the request's axis of that name."""

    def __init__(self, run: Execute, stepping: Stepping, row_axes: Mapping[str, int]) -> None:
        self._run, self._stepping, self._row_axes = run, stepping, row_axes
        self._starts = list(self._possible_starts())
        self._has_run = False
        # First steps whose shapes differ from those of the next step, as with a cache that grows.
        self.first_steps: list[Sample] = []

    def find(self, size: tuple[int, int] | None) -> Iterator[Sample]:
        """Each sample is a stream's second step if that runs, so its state is like that of most steps."""
        for found in find_samples(self._from_zeros, self._stepping.inputs, self._row_axes, size):
            first = Sample(found.feed | _zeros(self._starts[0], found.feed), found.outputs)
            feed = found.feed | self._next_state(found.outputs)
            try:
                second = Sample(feed, self._run(feed))
            except ExecutionError:
                yield first
                continue
            if any(array.shape != first.feed[name].shape for name, array in feed.items()):
                self.first_steps.append(first)
            yield second

    def slots(self) -> tuple[Slot, ...]:
        """The slots with every starting size known. Raises SetupError if no sample has shown them."""
        for slot in () if self._has_run else self._stepping.slots:
            if isinstance(slot, Carried) and None in slot.start:
                raise SetupError(
                    f"state input {quoted(slot.name)} is {describe(slot.port.dtype, slot.port.shape)}, and "
                    "no trial input runs with its free axes at 0 or 1; set constants, image_sizes or "
                    "row_axis so that one does, or export the model with fixed sizes for its state"
                )
        return self._starts[0]

    def _possible_starts(self) -> Iterator[tuple[Slot, ...]]:
        """Axes with one name start alike. So do unnamed axes at one place in tensors of one shape."""
        sent = [port for port in self._stepping.inputs if not port.optional]
        named = {size: Like(p.name, axis) for p in sent[::-1] for axis, size in enumerate(p.shape or ())}
        carried = [slot for slot in self._stepping.slots if isinstance(slot, Carried)]
        keys = list(dict.fromkeys(key for slot in carried for key in _unknown_axes(slot).values()))
        options: list[list[int | Like]] = [[0, 1, named[key]] if key in named else [0, 1] for key in keys]
        uniform = [tuple(each[place] for each in options) for place in (1, -1)]
        for choice in dict.fromkeys([*islice(product(*options), _MOST_STARTS), *uniform]):
            sizes = dict(zip(keys, choice, strict=True))
            yield tuple(_started(s, sizes) if isinstance(s, Carried) else s for s in self._stepping.slots)

    def _from_zeros(self, request: Mapping[str, Array]) -> list[Array]:
        """The first start that runs is kept."""
        for slots in self._starts:
            try:
                outputs = self._run({**request, **_zeros(slots, request)})
            except ExecutionError:
                continue
            after = self._next_state(outputs)
            if not self._has_run:
                if not self._may_be_empty(slots, request, after):
                    continue
                self._starts = [tuple(self._with_rows(slot, after[slot.name], request) for slot in slots)]
                self._has_run = True
            return outputs
        raise ExecutionError

    def _may_be_empty(self, slots: Sequence[Slot], request: Mapping[str, Array], after: Feed) -> bool:
        """Whether the axes that start at 0 can really have that size. That a step runs does not show it.

        An empty axis is broadcast against 1, and then stays empty. And the runtime's Concat skips an empty
        tensor whatever its other sizes, and leaves that part of its result unwritten.
        """
        empty: dict[str, list[tuple[str, int]]] = {}
        for planned, slot in zip(self._stepping.slots, slots, strict=True):
            if isinstance(planned, Carried) and isinstance(slot, Carried):
                for axis, key in _unknown_axes(planned).items():
                    if slot.start[axis] == 0:
                        empty.setdefault(key, []).append((slot.name, axis))

        def runs(axes: Sequence[tuple[str, int]], change: int) -> bool:
            state = dict(after)
            for name, axis in axes:
                state[name] = state[name].take(range(after[name].shape[axis] + change), axis, mode="wrap")
            try:
                self._run({**request, **state})
            except ExecutionError:
                return False
            return all(array.size for array in state.values())

        if not all(after[name].size for axes in empty.values() for name, _ in axes):
            return False
        # An axis that takes the size of the first step's result, and no size beside it, does not grow.
        return not empty or not runs([], 0) or all(runs(a, 1) or runs(a, -1) for a in empty.values())

    def _next_state(self, outputs: Sequence[Array]) -> Feed:
        slots = self._stepping.slots
        state = dict(zip((slot.name for slot in slots), outputs[-len(slots) :], strict=True))
        for slot in slots:
            if not slot.fits((array := state[slot.name]).shape):
                raise SetupError(
                    f"state input {quoted(slot.name)} is {describe(slot.port.dtype, slot.port.shape)}, but "
                    f"output {quoted(slot.output)} came as {describe(dtype_name(array), array.shape)}; name "
                    "the output that has the input's next value"
                )
        return state

    def _with_rows(self, slot: Slot, after: Array, request: Mapping[str, Array]) -> Slot:
        """In a graph that is not batched, a state's only free axis holds rows if it stays at the one row."""
        rows = self._stepping.rows
        if not isinstance(slot, Carried) or slot.row_axis is not None or self._stepping.verdict.batched:
            return slot
        free = [axis for axis, size in enumerate(slot.port.shape or ()) if isinstance(size, str)]
        if not rows or len(free) != 1 or request[rows.input].shape[rows.axis] != 1:
            return slot
        if (slot.start[free[0]], after.shape[free[0] : free[0] + 1]) != (1, (1,)):
            return slot
        return replace(slot, row_axis=free[0], start=with_size(slot.start, free[0], rows))


def _unknown_axes(slot: Carried) -> dict[int, str]:
    """A key for each axis whose starting size is not known."""
    shape = slot.port.shape or ()
    unknown = [axis for axis, size in enumerate(slot.start) if size is None]
    return {axis: f"{axis} of {shape}" if shape[axis] == "?" else str(shape[axis]) for axis in unknown}


def _started(slot: Carried, sizes: Mapping[str, int | Like]) -> Carried:
    keys = _unknown_axes(slot)
    return replace(slot, start=tuple(sizes[keys[i]] if i in keys else s for i, s in enumerate(slot.start)))


def _zeros(slots: Sequence[Slot], request: Mapping[str, Array]) -> Feed:
    shapes = {name: array.shape for name, array in request.items()}
    return {slot.name: np.zeros(slot.first_shape(shapes), slot.port.dtype) for slot in slots}
