"""Rules for operators on [rows, channels, ...] tensors: convolution, pooling and their kin."""

from collections.abc import Sequence

from inferlane_worker.loading.batch_safety.rules.algebra import MICROSOFT
from inferlane_worker.loading.batch_safety.rules.layers import leading
from inferlane_worker.loading.batch_safety.rules.sizes import Size, derived, fresh, product, quotient
from inferlane_worker.loading.batch_safety.rules.values import Rule, Step, Value, named


def _windows(
    step: Step, sizes: Sequence[Size], kernel: Sequence[Size], transposed: bool = False
) -> list[Size]:
    """The output's spatial sizes."""
    rank = len(sizes)
    strides, dilations = (step.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = step.attribute("pads") or [0] * 2 * rank
    extra = step.attribute("output_padding") or [0] * rank
    same = step.attribute("auto_pad", b"").startswith(b"SAME")
    rounds_up = step.attribute("ceil_mode")
    result: list[Size] = []
    for axis, (size, width, stride) in enumerate(zip(sizes, kernel, strides, strict=True)):
        if not isinstance(width, int) or (transposed and (same or step.attribute("output_shape"))):
            result.append(fresh())
            continue
        # How far a window reaches beyond its first element, less the padding.
        overhang = 0 if same else (width - 1) * dilations[axis] - pads[axis] - pads[rank + axis]
        if stride == 1 and not overhang and not extra[axis]:
            result.append(size)
        elif not isinstance(size, int):
            result.append(derived("window", size, stride, overhang, extra[axis], transposed, rounds_up))
        elif transposed:
            result.append((size - 1) * stride + overhang + extra[axis] + 1)
        else:
            last, spare = divmod(size - 1 - overhang, stride)
            partial = rounds_up and spare and (last + 1) * stride < size + pads[axis]
            result.append(last + 1 + bool(partial and not same) if last >= 0 else fresh())
    return result


def _convolution(step: Step, weights: int = 1, rows: Sequence[int] = (0,)) -> Value:
    source, (channels, _, *kernel) = leading(step, rows), step[weights].dims
    return source.reshaped([source.dims[0], channels, *_windows(step, source.dims[2:], kernel)])


def _transposed_convolution(step: Step) -> Value:
    source, (_, each, *kernel) = leading(step), step[1].dims
    channels = product([each, step.attribute("group", 1)])
    return source.reshaped([source.dims[0], channels, *_windows(step, source.dims[2:], kernel, True)])


def _pool(step: Step) -> Value:
    source, kernel = leading(step), step.attribute("kernel_shape")
    dims = source.dims
    last = step.attribute("channels_last")
    sizes = dims[1:-1] if last else dims[2:]
    pooled = _windows(step, sizes, kernel) if kernel else [1] * len(sizes)
    return source.reshaped([dims[0], *pooled, dims[-1]] if last else [*dims[:2], *pooled])


def _blocks(step: Step) -> Value:
    source, block = leading(step), step.attribute("blocksize")
    rows, *sizes = source.dims
    spreads = step.node.op_type == "DepthToSpace"
    scaled = [
        product([size, factor]) if grows else quotient(size, factor) or derived("Div", size, factor)
        for size, factor, grows in zip(
            sizes, (block**2, block, block), (not spreads, spreads, spreads), strict=True
        )
    ]
    return source.reshaped([rows, *scaled])


def _grid_sample(step: Step) -> Value:
    source = leading(step, [0, 1])
    return source.reshaped([*source.dims[:2], *step[1].dims[1:-1]])


def _columns_to_image(step: Step) -> Value:
    source = leading(step)
    return source.reshaped([source.dims[0], fresh(), *(fresh() for _ in step.vector(1) or ())])


RULES = {
    **named("Conv ConvInteger", Rule(_convolution)),
    "QLinearConv": Rule(lambda step: _convolution(step, weights=3)),
    "DeformConv": Rule(lambda step: _convolution(step, rows=(0, 2, 4))),
    f"{MICROSOFT}.FusedConv": Rule(lambda step: _convolution(step, rows=(0, 3))),
    "ConvTranspose": Rule(_transposed_convolution),
    **named("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool", Rule(_pool)),
    **named("QLinearAveragePool QLinearGlobalAveragePool", Rule(_pool), MICROSOFT),
    **named("DepthToSpace SpaceToDepth", Rule(_blocks)),
    "GridSample": Rule(_grid_sample),
    "Col2Im": Rule(_columns_to_image),
}
