"""Rules for operators that move, cut or repeat elements without computing."""

from collections.abc import Sequence

from inferlane_worker.loading.batch_safety.rules import sizes, values
from inferlane_worker.loading.batch_safety.rules.sizes import Item, N, Size, Unknown
from inferlane_worker.loading.batch_safety.rules.values import Doubt, Rule, Step, Value

# Exporters write "to the end" as some large number.
_THE_END = 10**9


def as_size(item: Item) -> Size:
    if item is Unknown.COUNTED:
        raise Doubt(values.COUNTS)
    return item if sizes.is_size(item) else sizes.fresh()


def _of_size_one(shape: Sequence[Size]) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(shape) if size == 1)


def _shape(step: Step) -> Value:
    return Value.of_items(list(step[0].dims[step.attribute("start", 0) : step.attribute("end")]))


def _outer_at(source: Value, shape: Sequence[Size], axis: int) -> Size | None:
    """The `outer` with which `source`'s elements, in their order, have their rows on this axis of `shape`."""
    outer = sizes.quotient(
        sizes.product([*source.dims[: source.axis], source.outer]), sizes.product(shape[:axis])
    )
    fits = outer is not None and sizes.quotient(shape[axis], sizes.product([outer, N])) is not None
    return outer if fits else None


def regrouped(source: Value, shape: Sequence[Size]) -> Value:
    """The same elements in the same order, under another shape."""
    axis = Value(tuple(shape)).axis
    if source.axis is None:
        if axis is not None:
            raise Doubt(values.COUNTS)
        return Value(tuple(shape))
    if axis is None or (outer := _outer_at(source, shape, axis)) is None:
        raise Doubt("does not keep the rows on an axis of their own")
    return Value(tuple(shape), outer)


def _reshape(step: Step) -> Value:
    source, target = step[0], step.vector(1, "shape") or []
    copies = not step.attribute("allowzero")
    shape = [
        source.dims[axis] if item == 0 and copies else 1 if item == -1 else as_size(item)
        for axis, item in enumerate(target)
    ]
    loses_rows = source.axis is not None and not any(map(sizes.counts_rows, shape))
    written_out = step.fixed_rows if loses_rows else None
    if -1 in target:
        total = sizes.fresh() if source.shape is None else sizes.product(source.shape)
        rest = sizes.quotient(
            sizes.with_rows(total, written_out) if written_out else total, sizes.product(shape)
        )
        shape[target.index(-1)] = sizes.fresh() if rest is None else rest
    if written_out:
        shape = _recover_rows(step, shape, target, written_out)
    return regrouped(source, shape)


def _recover_rows(step: Step, shape: list[Size], target: list[Item], rows: int) -> list[Size]:
    """Find the size in a fixed-batch target that holds the row count. Any that fits is correct."""
    options = []
    for axis, size in enumerate(shape):
        if (each := sizes.quotient(size, rows)) is None:
            continue
        option = [*shape[:axis], sizes.product([each, N]), *shape[axis + 1 :]]
        if (outer := _outer_at(step[0], option, axis)) is not None:
            # Later nodes are likeliest to work on rows that lead their axis and stay out of the features.
            unlikely = outer != 1 or (axis == len(shape) - 1 and each != 1)
            options.append((unlikely, axis, option))
    if not options:
        return shape
    _, axis, option = min(options, key=lambda option: option[:2])
    if target[axis] != -1:
        step.note_size(1, axis, len(target))
    return option


def _flatten(step: Step) -> Value:
    dims, axis = step[0].dims, step.attribute("axis", 1)
    return regrouped(step[0], [sizes.product(dims[:axis]), sizes.product(dims[axis:])])


def _squeeze(step: Step) -> Value:
    source = step[0]
    if not (axes := step.integers(1, "axes")):
        if source.axis is not None:
            raise Doubt("removes the row axis when there is one row")
        if not all(isinstance(size, int) for size in source.dims):
            raise Doubt(values.UNFOLLOWED)
        axes = list(_of_size_one(source.dims))
    gone = source.non_row_axes(axes)
    return source.reshaped(size for axis, size in enumerate(source.dims) if axis not in gone)


def _unsqueeze(step: Step) -> Value:
    shape, axes = list(step[0].dims), step.integers(1, "axes") or []
    for axis in sorted(range(len(shape) + len(axes))[axis] for axis in axes):
        shape.insert(axis, 1)
    return step[0].reshaped(shape)


def _transpose(step: Step) -> Value:
    dims = step[0].dims
    order = step.attribute("perm") or range(len(dims))[::-1]
    if sorted(order) != list(range(len(dims))):
        raise Doubt(values.UNFOLLOWED)
    return step[0].reshaped(dims[axis] for axis in order)


def _concat(step: Step) -> Value:
    like = step.first_with_rows(step.given())
    [axis] = like.non_row_axes([step.attribute("axis", 1)])
    lengths = [step.aligned(position, like.axis or 0, like).dims[axis] for position in step.given()]
    numbers = [length for length in lengths if isinstance(length, int)]
    if len(numbers) == len(lengths):
        return like.with_size(axis, sum(numbers))
    if len(set(lengths)) == 1:
        return like.with_size(axis, sizes.product([lengths[0], len(lengths)]))
    return like.with_size(axis, sizes.derived("sum", *lengths))


def _split(step: Step) -> list[Value]:
    source, parts = step[0], len(step.node.output)
    [axis] = source.non_row_axes([step.attribute("axis", 0)])
    if lengths := step.vector(1, "split"):
        return [source.with_size(axis, as_size(length)) for length in lengths]
    each = sizes.quotient(source.dims[axis], parts)
    return [source.with_size(axis, sizes.fresh() if each is None else each) for _ in range(parts)]


def _slice(step: Step) -> Value:
    source = step[0]
    starts, ends = step.vector(1, "starts") or [], step.vector(2, "ends") or []
    axes = step.integers(3, "axes") or range(len(starts))
    strides = step.vector(4) or [1] * len(starts)
    shape = list(source.dims)
    for index, (axis, start, end, stride) in enumerate(zip(axes, starts, ends, strides, strict=True)):
        size = shape[axis]
        from_start = start == 0 and stride == 1
        if from_start and (end == size or (isinstance(end, int) and end >= _THE_END)):
            continue
        if source.from_front(axis) == source.axis:
            if not from_start or not step.is_fixed_size(end, size):
                raise Doubt("picks rows by their place in the batch")
            step.note_size(2, index, len(ends))
        elif sizes.counts_rows(end):
            raise Doubt(values.COUNTS)
        else:
            shape[axis] = _slice_length(size, start, end, stride)
    return source.reshaped(shape)


def _slice_length(size: Size, start: Item, end: Item, stride: Item) -> Size:
    match size, start, end, stride:
        # Going backwards, ONNX clamps the ends in another way than Python.
        case int(length), int(first), int(last), int(every) if every > 0:
            return len(range(length)[first:last:every])
    return sizes.derived("slice", size, start, end, stride)


def _pad(step: Step) -> Value:
    source, pads = step[0], step.vector(1, "pads") or []
    shape = list(source.dims)
    axes = step.integers(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before == after == 0:
            continue
        source.non_row_axes([axis])
        size = shape[axis]
        if isinstance(size, int) and isinstance(before, int) and isinstance(after, int):
            shape[axis] = size + before + after
        else:
            shape[axis] = sizes.derived("pad", size, before, after)
    return source.reshaped(shape)


def _tile(step: Step) -> Value:
    source, repeats = step[0], [as_size(item) for item in step.vector(1) or []]
    source.non_row_axes([axis for axis, times in enumerate(repeats) if times != 1])
    shape = tuple(sizes.product(pair) for pair in zip(source.dims, repeats, strict=True))
    return Value(shape, source.outer, repeated=_of_size_one(source.dims))


def _expand(step: Step) -> Value:
    source, target = step[0], [as_size(item) for item in step.vector(1) or []]
    rank = max(len(source.dims), len(target))
    have: list[Size] = [*[1] * (rank - len(source.dims)), *source.dims]
    want: list[Size] = [*[1] * (rank - len(target)), *target]
    shape = []
    for axis, (old, new) in enumerate(zip(have, want, strict=True)):
        if sizes.counts_rows(old) and new not in (1, old):
            if not step.is_fixed_size(new, old):
                raise Doubt(values.ACROSS)
            step.note_size(1, axis - rank + len(target), len(target))
        elif sizes.counts_rows(new) and old not in (1, new):
            old = step.aligned(0, axis - rank + len(source.dims), Value((new,))).dims[axis - rank]
        shape.append(old if sizes.counts_rows(old) else sizes.broadcast(old, new))
    return Value(tuple(shape), source.outer, repeated=_of_size_one(have))


def _constant_of_shape(step: Step) -> Value:
    shape = tuple(as_size(item) for item in step.vector(0) or [])
    return Value(shape, repeated=frozenset(range(len(shape))))


def _range(step: Step) -> Value:
    [start], [limit], [delta] = (step.vector(position) or [] for position in range(3))
    if start == 0 and delta == 1 and sizes.is_size(limit):
        return Value((limit,))
    return Value((sizes.derived("range", start, limit, delta),))


def _check_interpolation(step: Step) -> None:
    """Refuse a linear or cubic Resize whose kernel treats the row axis as an axis of the picture.

    Even at a scale of 1, such a kernel adds the next row with a weight of 0, and 0 times NaN or infinity is
    NaN. Only the first of four or more axes is never interpolated: the runtime may move the second, when it
    changes between channels first and channels last.
    """
    source = step[0]
    if source.axis is None or step.attribute("mode", b"nearest") == b"nearest":
        return
    if source.axis == 0 and len(source.dims) >= 4:
        return
    if step.fixed_rows != 1:
        raise Doubt("interpolates along the row axis, so a NaN or infinity would reach other rows")
    step.note_single_row()


def _resize(step: Step) -> Value:
    source = step[0]
    mode = step.attribute("coordinate_transformation_mode", b"")
    # These sample between or beside the rows even when their number stays the same.
    shifts = mode == b"tf_half_pixel_for_nn" and step.attribute("nearest_mode") != b"floor"
    if shifts or mode == b"tf_crop_and_resize":
        raise Doubt("may sample across rows")
    _check_interpolation(step)
    shape = list(source.dims)
    axes = [source.from_front(axis) for axis in step.attribute("axes") or range(len(shape))]
    if not (target := step.vector(3)):
        scales = step.vector(2 if step.opset >= 11 and step.node.op_type == "Resize" else 1, "scales") or []
        for axis, scale in zip(axes, scales, strict=True):
            if scale != 1:
                source.non_row_axes([axis])
                times = int(scale) if isinstance(scale, float) and scale.is_integer() else None
                shape[axis] = sizes.product([shape[axis], times]) if times else sizes.fresh()
        return source.reshaped(shape)
    stretches = step.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    for index, (axis, size) in enumerate(zip(axes, target, strict=True)):
        if axis != source.axis:
            if sizes.counts_rows(size):
                raise Doubt(values.COUNTS)
            shape[axis] = as_size(size) if stretches else sizes.fresh()
        elif stretches and step.is_fixed_size(size, shape[axis]):
            step.note_size(3, index, len(target))
        elif not stretches or size != shape[axis]:
            raise Doubt(values.ACROSS)
    return source.reshaped(shape)


RULES = {
    "Shape": Rule(_shape, sizes=(0,)),
    "Size": Rule(lambda step: Value.of_items(sizes.product(step[0].dims)), sizes=(0,)),
    "Reshape": Rule(_reshape, sizes=(1,), rows=(0,)),
    "Flatten": Rule(_flatten),
    "Squeeze": Rule(_squeeze, rows=(0,)),
    "Unsqueeze": Rule(_unsqueeze, rows=(0,)),
    "Transpose": Rule(_transpose),
    "Concat": Rule(_concat),
    "Split": Rule(_split, rows=(0,)),
    "Slice": Rule(_slice, sizes=(2,), rows=(0,)),
    "Pad": Rule(_pad, rows=(0,)),
    "Tile": Rule(_tile, sizes=(1,), rows=(0,)),
    "Expand": Rule(_expand, sizes=(1,), rows=(0,)),
    "ConstantOfShape": Rule(_constant_of_shape, sizes=(0,), rows=()),
    "Range": Rule(_range, rows=()),
    **values.named("Resize Upsample", Rule(_resize, sizes=(3,), rows=(0,))),
}
