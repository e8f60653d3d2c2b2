"""Rules for operators that read or write elements by index."""

from inferlane_worker.loading.batch_safety.rules import values
from inferlane_worker.loading.batch_safety.rules.layout import as_size


def _gather(step: values.Step) -> values.Value:
    data, indices = step[0], step[1]
    axis = data.from_front(step.attribute("axis", 0))
    if axis == data.axis:
        raise values.Doubt("picks rows by their place in the batch")
    like = step.first_with_rows([0, 1])
    return like.reshaped([*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :]])


def _gather_elements(step: values.Step) -> values.Value:
    data, indices = step[0], step[1]
    [axis] = data.non_row_axes([step.attribute("axis", 0)])
    if data.axis is None and indices.axis in (None, axis):
        return indices.reshaped(indices.dims)
    indices = step.aligned(1, data.axis or 0, data)
    return indices.reshaped(indices.dims)


def _gather_nd(step: values.Step) -> values.Value:
    data, indices, leading = step[0], step[1], step.attribute("batch_dims", 0)
    if not isinstance(depth := indices.dims[-1], int):
        raise values.Doubt(values.UNFOLLOWED)
    if data.axis is not None and data.axis < leading:
        indices = step.aligned(1, data.axis, data)
    elif data.axis is not None or (indices.axis is not None and indices.axis < leading):
        raise values.Doubt(values.ACROSS)
    return indices.reshaped([*indices.dims[:-1], *data.dims[leading + depth :]])


def _scatter_elements(step: values.Step) -> values.Value:
    like = step.first_with_rows(range(3))
    like.non_row_axes([step.attribute("axis", 0)])
    data, _, _ = (step.aligned(position, like.axis or 0, like) for position in range(3))
    return data.reshaped(data.dims)


def _scatter_nd(step: values.Step) -> values.Value:
    step.rows_only_in(0, 2)
    data, (*places, depth) = step[0], step[1].dims
    if data.axis is not None:
        if not isinstance(depth, int) or data.axis < depth:
            raise values.Doubt("writes to rows by their place in the batch")
        step.aligned(2, len(places) + data.axis - depth, data)
    elif step[2].axis is not None:
        raise values.Doubt(values.ACROSS)
    return data.reshaped(data.dims)


def _one_hot(step: values.Step) -> values.Value:
    step.rows_only_in(0)
    shape, [depth] = list(step[0].dims), step.vector(1) or []
    shape.insert(range(len(shape) + 1)[step.attribute("axis", -1)], as_size(depth))
    return step[0].reshaped(shape)


RULES: values.Rules = {
    "Gather": values.Rule(_gather),
    "GatherElements": values.Rule(_gather_elements),
    "GatherND": values.Rule(_gather_nd),
    **values.named("Scatter ScatterElements", values.Rule(_scatter_elements)),
    "ScatterND": values.Rule(_scatter_nd),
    "OneHot": values.Rule(_one_hot),
}
