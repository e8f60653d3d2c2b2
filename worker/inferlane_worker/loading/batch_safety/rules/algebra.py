"""Rules for elementwise operators, reductions and matrix products."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

from inferlane_worker.loading.batch_safety.rules import values
from inferlane_worker.loading.batch_safety.rules.layout import as_size
from inferlane_worker.loading.batch_safety.rules.sizes import (
    N,
    Size,
    broadcast,
    counts_rows,
    product,
    quotient,
)

MICROSOFT = "com.microsoft"


def unchanged(step: values.Step) -> values.Value:
    """The output has the shape and the rows of the first input, and the other inputs are shared."""
    step.rows_only_in(0)
    return values.Value(step[0].shape, step[0].outer)


def _pointwise(step: values.Step) -> values.Value:
    """The same function is applied to every element, so equal elements stay equal."""
    return replace(unchanged(step), repeated=step[0].repeated)


def _identity(step: values.Step) -> values.Value:
    return step[0]


def _cast_like(step: values.Step) -> values.Value:
    return values.Value(step[0].shape, step[0].outer)


def _dropout(step: values.Step) -> list[values.Value]:
    return [unchanged(step)] * 2


def _meet(step: values.Step, sizes: Sequence[tuple[int, int, Size]], like: values.Value) -> Size:
    """The size of an output axis on which these (input, its axis, size) are broadcast together."""
    if not any(counts_rows(size) for *_, size in sizes):
        return reduce(broadcast, [size for *_, size in sizes])
    parts = []
    for position, axis, size in sizes:
        if counts_rows(size):
            # Unequal parts make a batch fail rather than mix, so the sizes need not be known to match.
            if (
                step[position].outer != like.outer
                or (part := quotient(size, product([N, like.outer]))) is None
            ):
                raise values.Doubt(values.ACROSS)
            parts.append(part)
        elif size != 1:
            step.aligned(position, axis, like)
    return product([N, like.outer, reduce(broadcast, parts)])


def _broadcast_shape(step: values.Step, positions: Sequence[int], trailing: int = 0) -> list[Size]:
    """Broadcast the inputs' shapes together, leaving out their last `trailing` axes."""
    like = step.first_with_rows(positions)
    shapes = {position: step[position].dims[: -trailing or None] for position in positions}
    return [
        _meet(step, [(p, len(s) - back, s[-back]) for p, s in shapes.items() if len(s) >= back], like)
        for back in range(max(map(len, shapes.values())), 0, -1)
    ]


def elementwise(step: values.Step) -> values.Value:
    if step.attribute("broadcast"):
        raise values.Doubt("broadcasts in the manner of opset 6")
    return step.first_with_rows(step.given()).reshaped(_broadcast_shape(step, step.given()))


def _quantize(step: values.Step) -> values.Value:
    if step.attribute("block_size") and step[0].axis is not None:
        raise values.Doubt("has a scale for each place in the batch")
    if product(step[1].dims) != 1:
        step[0].non_row_axes([step.attribute("axis", 1)])
    return unchanged(step)


def _along(axes: Callable[[values.Step], Iterable[int]]) -> values.Rule:
    """The rule for an operator that works along these axes of its first input, and keeps its shape."""

    def apply(step: values.Step) -> values.Value:
        step[0].non_row_axes(axes(step))
        return unchanged(step)

    return values.Rule(apply)


def _softmax_axes(step: values.Step) -> Iterable[int]:
    if step.opset >= 13:
        return [step.attribute("axis", -1)]
    return range(step[0].from_front(step.attribute("axis", 1)), len(step[0].dims))


def _mean_variance_axes(step: values.Step) -> Iterable[int]:
    return step.attribute("axes", [0, 2, 3]) or range(len(step[0].dims))


def _layer_normalization(step: values.Step) -> list[values.Value]:
    step.rows_only_in(0)
    source = step[0]
    axes = source.non_row_axes(range(source.from_front(step.attribute("axis", -1)), len(source.dims)))
    _broadcast_shape(step, step.given())
    statistics = _reduced(source, axes, keep=True)
    return [unchanged(step), statistics, statistics]


def _reduced(source: values.Value, axes: Sequence[int], keep: bool) -> values.Value:
    gone = source.non_row_axes(axes)
    return source.reshaped(
        1 if i in gone else size for i, size in enumerate(source.dims) if keep or i not in gone
    )


def _reduce(step: values.Step) -> values.Value:
    step.rows_only_in(0)
    every = () if step.attribute("noop_with_empty_axes") else range(len(step[0].dims))
    return _reduced(step[0], step.integers(1, "axes") or every, step.attribute("keepdims", 1))


def _arg_extreme(step: values.Step) -> values.Value:
    return _reduced(step[0], [step.attribute("axis", 0)], step.attribute("keepdims", 1))


def _top_k(step: values.Step) -> list[values.Value]:
    step.rows_only_in(0)
    [axis], [k] = step[0].non_row_axes([step.attribute("axis", -1)]), step.vector(1, "k") or []
    return [step[0].with_size(axis, as_size(k))] * 2


def _matrix_product(step: values.Step, left: int, right: int) -> values.Value:
    step.rows_only_in(left, right)
    a, b = step[left], step[right]
    a.non_row_axes([-1])
    b.non_row_axes([-2 if len(b.dims) > 1 else -1])
    columns = b.dims[-1:] if len(b.dims) > 1 else ()
    shape = [*_broadcast_shape(step, [left, right], trailing=2), *a.dims[-2:-1], *columns]
    return step.first_with_rows([left, right]).reshaped(shape)


def _matmul(step: values.Step) -> values.Value:
    if any(step.attribute(name) for name in ("transA", "transB", "transBatchA", "transBatchB")):
        raise values.Doubt("transposes its inputs in a way that is not followed")
    return _matrix_product(step, 0, 1)


def _quantized_matmul(operands: dict[int, tuple[int, ...]]) -> values.Rule:
    """`operands` maps each operand's position to those of its scale and zero point."""

    def apply(step: values.Step) -> values.Value:
        for operand, settings in operands.items():
            if step[operand].axis is not None and any(
                product(value.dims) != 1 for position in settings if (value := step.get(position))
            ):
                raise values.Doubt("has a scale for each place in the batch")
        return _matrix_product(step, *operands)

    return values.Rule(apply)


def _matmul_bits(step: values.Step) -> values.Value:
    step.rows_only_in(0)
    [axis] = step[0].non_row_axes([-1])
    return step[0].with_size(axis, step.attribute("N"))


def _gemm(right: int, bias: int) -> values.Rule:
    def apply(step: values.Step) -> values.Value:
        a, b = step[0], step[right]
        step.rows_only_in(0, right, bias)
        kept_a, kept_b = int(bool(step.attribute("transA"))), int(not step.attribute("transB"))
        a.non_row_axes([1 - kept_a])
        b.non_row_axes([1 - kept_b])
        result = step.first_with_rows([0, right]).reshaped([a.dims[kept_a], b.dims[kept_b]])
        if addend := step.get(bias):
            axis = -1 if result.axis is None else result.axis - 2 + len(addend.dims)
            if addend.axis is not None or (axis >= 0 and addend.dims[axis] != 1):
                step.aligned(bias, axis, result)
        return result

    return values.Rule(apply)


def _einsum(step: values.Step) -> values.Value:
    left, arrow, right = step.attribute("equation").decode().replace(" ", "").partition("->")
    terms = [_labels(term, len(step[position].dims)) for position, term in enumerate(left.split(","))]
    spread = max(sum(label.isdigit() for label in term) for term in terms)
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    output = _labels(right, len(right.replace("...", "")) + spread)
    like = step.first_with_rows(step.given())
    meeting: dict[str, list[tuple[int, int, Size]]] = {}
    for position, term in enumerate(terms):
        for axis, (label, size) in enumerate(zip(term, step[position].dims, strict=True)):
            if counts_rows(size) and (label not in output or term.count(label) > 1):
                raise values.Doubt(values.ACROSS)
            meeting.setdefault(label, []).append((position, axis, size))
    return like.reshaped([_meet(step, meeting[label], like) for label in output])


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis; those under the ellipsis are numbered from its end."""
    before, ellipsis, after = term.partition("...")
    if "." in before + after:
        raise values.Doubt(values.UNFOLLOWED)
    return [*before, *(map(str, range(rank - len(before + after), 0, -1)) if ellipsis else ()), *after]


def _determinant(step: values.Step) -> values.Value:
    return _reduced(step[0], [-2, -1], keep=False)


def _pairwise_distances(step: values.Step) -> values.Value:
    step[0].non_row_axes([1])
    step[1].non_row_axes([1])
    return step.first_with_rows([0, 1]).reshaped([step[0].dims[0], step[1].dims[0]])


RULES: values.Rules = {
    **values.named(
        """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu
        HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal RegexFullMatch Relu Round Selu
        Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""",
        values.Rule(_pointwise),
    ),
    **values.named("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", values.Rule(unchanged), MICROSOFT),
    **values.named(
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual
        Max Mean Min Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor""",
        values.Rule(elementwise),
    ),
    **values.named("BiasGelu FastGelu QLinearAdd QLinearMul", values.Rule(elementwise), MICROSOFT),
    **values.named(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
        values.Rule(_reduce),
    ),
    "Identity": values.Rule(_identity, (0,)),
    "CastLike": values.Rule(_cast_like, (1,)),
    "Dropout": values.Rule(_dropout),
    **values.named("QuantizeLinear DequantizeLinear", values.Rule(_quantize)),
    **values.named("QuantizeLinear DequantizeLinear", values.Rule(_quantize), MICROSOFT),
    **values.named("Softmax LogSoftmax Hardmax", _along(_softmax_axes)),
    "LpNormalization": _along(lambda step: [step.attribute("axis", -1)]),
    "MeanVarianceNormalization": _along(_mean_variance_axes),
    **values.named("CumSum CumProd", _along(lambda step: step.integers(1) or [0])),
    "Trilu": _along(lambda _: [-2, -1]),
    **values.named(
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization", values.Rule(_layer_normalization)
    ),
    **values.named("ArgMax ArgMin", values.Rule(_arg_extreme)),
    "TopK": values.Rule(_top_k),
    "MatMul": values.Rule(_matmul),
    "MatMulInteger": _quantized_matmul({0: (2,), 1: (3,)}),
    "QLinearMatMul": _quantized_matmul({0: (1, 2, 6, 7), 3: (4, 5, 6, 7)}),
    "Gemm": _gemm(1, 2),
    "Einsum": values.Rule(_einsum),
    "Det": values.Rule(_determinant),
    f"{MICROSOFT}.FusedMatMul": values.Rule(_matmul),
    f"{MICROSOFT}.FusedGemm": _gemm(1, 2),
    f"{MICROSOFT}.QGemm": _gemm(3, 6),
    f"{MICROSOFT}.MatMulNBits": values.Rule(_matmul_bits),
    f"{MICROSOFT}.CDist": values.Rule(_pairwise_distances),
}
