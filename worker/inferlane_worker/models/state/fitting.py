"""Checks a stream's state against the model, and against the request that would continue it."""

from inferlane_schemas.errors import INVALID_INPUT, STATE_LOST, InferenceError, quoted
from inferlane_schemas.wire.common import Signature, TensorSpec
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.models.model import Model
from inferlane_worker.models.slots import Carried, Shapes, Slot, label


def state_lost(model: Model, why: str) -> InferenceError:
    return InferenceError(STATE_LOST, f"model {quoted(model.name)} cannot continue the stream: {why}")


def slot_tensors(model: Model, request: Signature, held: Signature | None) -> Signature:
    """The slots' tensors for a checked request: those `held`, or else the first step's zeros."""
    shapes = {spec.name: spec.shape for spec in request}
    if held is None:
        return tuple(TensorSpec(slot.name, slot.port.dtype, slot.first_shape(shapes)) for slot in model.slots)
    if [spec.name for spec in held] != [slot.name for slot in model.slots]:
        had, has = (", ".join(label(each.name) for each in some[:8]) for some in (held, model.slots))
        raise state_lost(model, f"it has {had or 'no state'}, but the model now has {has}")
    for slot, spec in zip(model.slots, held, strict=True):
        if spec.dtype != slot.port.dtype or not slot.fits(spec.shape):
            got = describe(spec.dtype, spec.shape)
            raise state_lost(model, f"its {label(slot.name)} is {got}, which does not fit the model now")
    for slot, spec in zip(model.slots, held, strict=True):
        if not slot.continues(spec.shape, shapes):
            raise InferenceError(
                INVALID_INPUT,
                f"model {quoted(model.name)}: {_difference(slot, spec, shapes)}; keep that size throughout "
                "a stream, or end the segment first",
            )
    return held


def _difference(slot: Slot, held: TensorSpec, request: Shapes) -> str:
    needed = slot.first_shape(request)
    if isinstance(slot, Carried) and (axis := slot.row_axis) is not None:
        return (
            f"the stream's {label(slot.name)} has {held.shape[axis]} row(s), and the request {needed[axis]}"
        )
    got, wanted = (describe(held.dtype, shape) for shape in (held.shape, needed))
    return f"the stream's {label(slot.name)} is {got}, and the request's rows need {wanted}"
