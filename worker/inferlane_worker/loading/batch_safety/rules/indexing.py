"""Rules for operators that read or write elements by index."""

from inferlane_worker.loading.batch_safety.rules.layout import as_size
from inferlane_worker.loading.batch_safety.rules.values import ACROSS, UNFOLLOWED, Doubt, Rule, Step, Value


def _gather(step: Step) -> Value:
    data, indices = step[0], step[1]
    axis = data.from_front(step.attribute("axis", 0))
    if axis == data.axis:
        raise Doubt("picks rows by their place in the batch")
    like = step.first_with_rows([0, 1])
    return like.reshaped([*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :]])


def _gather_elements(step: Step) -> Value:
    data, indices = step[0], step[1]
    [axis] = data.non_row_axes([step.attribute("axis", 0)])
    if data.axis is not None or indices.axis not in (None, axis):
        indices = step.aligned(1, data.axis or 0, data)
    return indices.reshaped(indices.dims)


def _gather_nd(step: Step) -> Value:
    data, indices, leading = step[0], step[1], step.attribute("batch_dims", 0)
    if not isinstance(depth := indices.dims[-1], int):
        raise Doubt(UNFOLLOWED)
    if data.axis is not None and data.axis < leading:
        indices = step.aligned(1, data.axis, data)
    elif data.axis is not None or (indices.axis is not None and indices.axis < leading):
        raise Doubt(ACROSS)
    return indices.reshaped([*indices.dims[:-1], *data.dims[leading + depth :]])


def _scatter_elements(step: Step) -> Value:
    like = step.first_with_rows(range(3))
    like.non_row_axes([step.attribute("axis", 0)])
    data, _, _ = (step.aligned(position, like.axis or 0, like) for position in range(3))
    return data.reshaped(data.dims)


def _scatter_nd(step: Step) -> Value:
    data, (*places, depth) = step[0], step[1].dims
    if data.axis is not None:
        if not isinstance(depth, int) or data.axis < depth:
            raise Doubt("writes to rows by their place in the batch")
        step.aligned(2, len(places) + data.axis - depth, data)
    elif step[2].axis is not None:
        raise Doubt(ACROSS)
    return data.reshaped(data.dims)


def _one_hot(step: Step) -> Value:
    shape, [depth] = list(step[0].dims), step.vector(1) or []
    shape.insert(range(len(shape) + 1)[step.attribute("axis", -1)], as_size(depth))
    return step[0].reshaped(shape)


RULES = {
    "Gather": Rule(_gather),
    "GatherElements": Rule(_gather_elements),
    "GatherND": Rule(_gather_nd),
    **dict.fromkeys(("Scatter", "ScatterElements"), Rule(_scatter_elements)),
    "ScatterND": Rule(_scatter_nd, rows=(0, 2)),
    "OneHot": Rule(_one_hot, rows=(0,)),
}
