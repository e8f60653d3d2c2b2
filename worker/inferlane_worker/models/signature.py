"""Checks a request's tensors against what the model declares."""

from inferlane_schemas.errors import INVALID_INPUT, InferenceError, choices, quoted
from inferlane_schemas.wire.common import Signature, TensorSpec
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING, describe
from inferlane_worker.models.model import Model, ShapeLimits
from inferlane_worker.models.rows import with_size


def check_signature(model: Model, tensors: Signature) -> Signature:
    """Return the signature with its names resolved, or raise `invalid_input`."""
    tensors = _resolve(model, tensors)
    config = model.config
    for spec in tensors:
        if spec.name in config.constants:
            raise _refusal(model, f"takes input {quoted(spec.name)} from its constants table; leave it out")
        if spec.name in config.state:
            raise _refusal(model, f"keeps input {quoted(spec.name)} as each stream's state; leave it out")
        if spec.name in model.shape_limits:
            has_rows = model.verdict.batched and spec.name in model.verdict.row_inputs
            row_axis = model.verdict.axis(spec.name) if has_rows else None
            if fault := outside_limits(model.shape_limits, spec.name, spec.shape, row_axis):
                raise _refusal(model, fault)
    # The state takes its shapes from the request, so those are always checked.
    if not (config.check_inputs or model.slots):
        return tensors
    ports = {port.name: port for port in model.inputs}
    given = {spec.name for spec in tensors}
    missing = [port for port in model.inputs if not port.optional and port.name not in given]
    for spec in tensors:
        if spec.name not in ports:
            known = [port.name for port in missing] or list(ports)
            advice = choices(spec.name, known) if known else "it takes none"
            raise _refusal(model, f"has no input {quoted(spec.name)}; {advice}")
    if missing:
        wanted = ", ".join(f"{quoted(p.name)} ({describe(p.dtype, p.shape)})" for p in missing)
        noun = "inputs" if len(missing) > 1 else "input"
        raise _refusal(model, f"is missing {noun} {wanted}; send every input by name")
    for spec in tensors:
        _check_tensor(model, ports[spec.name], spec)
    return tensors


def outside_limits(
    limits: ShapeLimits, name: str, shape: tuple[int, ...], but: int | None = None
) -> str | None:
    """How an input's shape passes its limits on any axis `but` that one. Its rank is another check's."""
    least, most = limits[name]
    for axis, size in enumerate(shape if len(shape) == len(least) else ()):
        if axis != but and not least[axis] <= size <= most[axis]:
            return (
                f"input {quoted(name)}: its TensorRT engine takes {least[axis]} to {most[axis]} on axis "
                f"{axis}, got {size}; widen trt_profile_min_shapes or trt_profile_max_shapes in its options"
            )
    return None


def spatial_axes(port: Port) -> tuple[int, int] | None:
    """The axes that `image_sizes` applies to: the last two neighbouring free axes of an image input."""
    shape = port.shape or ()
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str) and (axis or len(shape) < 4)]
    if len(shape) >= 3 and len(free) >= 2 and free[-2] + 1 == free[-1]:
        return free[-2], free[-1]
    return None


def _refusal(model: Model, text: str) -> InferenceError:
    return InferenceError(INVALID_INPUT, f"model {quoted(model.name)} {text}")


def _resolve(model: Model, tensors: Signature) -> Signature:
    if all(spec.name for spec in tensors):
        return tensors
    names = [port.name for port in model.inputs if not port.optional] or [p.name for p in model.inputs]
    if not names:
        raise _refusal(model, "takes no inputs; send an empty dict")
    if len(names) > 1:
        listed = ", ".join(map(quoted, names))
        raise _refusal(model, f"has {len(names)} inputs, got an array with no name; send a dict of {listed}")
    if any(spec.name == names[0] for spec in tensors):
        raise _refusal(model, f"got input {quoted(names[0])} twice, once without its name; send it once")
    return tuple(spec if spec.name else TensorSpec(names[0], spec.dtype, spec.shape) for spec in tensors)


def _check_tensor(model: Model, port: Port, spec: TensorSpec) -> None:
    shape = port.shape
    if model.verdict.batched and port.name in model.verdict.row_inputs:
        axis = model.verdict.axis(port.name)
        if shape and isinstance(shape[axis], int):
            shape = with_size(shape, axis, "N")
    fixes = []
    if shape is not None and not _fits(shape, spec.shape):
        fixes.append(_shape_fix(shape, spec.shape))
    if spec.dtype != port.dtype:
        fixes.append("send an array of str" if port.dtype == STRING else "convert with astype")
    if spec.dtype == STRING != port.dtype:
        fixes = ["send an array of numbers, not a name or a path"]
    elif fixes and spec.dtype == "uint8" and len(shape or ()) == 4 and _may_be_pixels(spec.shape):
        # A cast would skip the model's resizing, mean and std.
        fixes = ["for an image, send Frame.rgb(pixels) or Frame.bgr(pixels), with channels last"]
    where = f"input {quoted(port.name)}"
    if fixes:
        expected, got = describe(port.dtype, shape), describe(spec.dtype, spec.shape)
        raise _refusal(model, f"{where}: expected {expected}, got {got}; {' and '.join(fixes)}")
    if model.config.image_sizes and (axes := spatial_axes(port)):
        height, width = (spec.shape[axis] for axis in axes)
        if not any((height, width) == tuple(size) for size in model.config.image_sizes):
            allowed = " or ".join(f"{h}x{w}" for h, w in model.config.image_sizes)
            raise _refusal(
                model,
                f"{where}: expected a height and width of {allowed}, got {height}x{width}; "
                "resize it, or add its size to image_sizes in the configuration",
            )


def _fits(expected: tuple[int | str, ...], got: tuple[int, ...]) -> bool:
    return len(expected) == len(got) and all(
        isinstance(want, str) or want == have for want, have in zip(expected, got, strict=True)
    )


def _shape_fix(expected: tuple[int | str, ...], got: tuple[int, ...]) -> str:
    extra = len(got) - len(expected)
    if extra < 0 and _fits(expected, (1,) * -extra + got):
        return "add the leading axis" if extra == -1 else "add the leading axes"
    if extra > 0 and set(got[:extra]) == {1} and _fits(expected, got[extra:]):
        return "remove the leading axis" if extra == 1 else "remove the leading axes"
    if len(expected) == 4 and extra in (0, -1):
        rows, a, b, c = got if extra == 0 else (1, *got)
        first = "add the leading axis, then " if extra else ""
        if _fits(expected, (rows, c, a, b)):
            return first + "move the channels first with transpose(0, 3, 1, 2)"
        if _fits(expected, (rows, b, c, a)):
            return first + "move the channels last with transpose(0, 2, 3, 1)"
    if extra:
        return f"reshape it to {len(expected)} {'axis' if len(expected) == 1 else 'axes'}"
    axis = next(i for i, want in enumerate(expected) if isinstance(want, int) and want != got[i])
    return f"make axis {axis} of size {expected[axis]}"


def _may_be_pixels(shape: tuple[int, ...]) -> bool:
    return len(shape) in (3, 4) and (shape[-1] in (1, 3) or shape[-3] in (1, 3))
