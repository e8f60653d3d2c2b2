"""Rules for elementwise operators, reductions and matrix products."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from inferlane_worker.loading.batch_safety.rules import sizes, values
from inferlane_worker.loading.batch_safety.rules.layout import as_size
from inferlane_worker.loading.batch_safety.rules.sizes import N, Size
from inferlane_worker.loading.batch_safety.rules.values import Doubt, Rule, Step, Value

MICROSOFT = "com.microsoft"


def unchanged(step: Step) -> Value:
    """The output has the shape and the rows of the first input, and the other inputs are shared."""
    step.rows_only_in(0)
    return Value(step[0].shape, step[0].outer)


def _pointwise(step: Step) -> Value:
    """The same function is applied to every element, so equal elements stay equal."""
    return replace(unchanged(step), repeated=step[0].repeated)


def _meet(step: Step, axes: Sequence[tuple[int, int, Size]], like: Value) -> Size:
    """The size of an output axis on which these (input, its axis, size) are broadcast together."""
    if not any(sizes.counts_rows(size) for *_, size in axes):
        return reduce(sizes.broadcast, [size for *_, size in axes])
    parts = []
    for position, axis, size in axes:
        if sizes.counts_rows(size):
            # Unequal parts make a batch fail rather than mix, so the sizes need not be known to match.
            part = sizes.quotient(size, sizes.product([N, like.outer]))
            if step[position].outer != like.outer or part is None:
                raise Doubt(values.ACROSS)
            parts.append(part)
        elif size != 1:
            step.aligned(position, axis, like)
    return sizes.product([N, like.outer, reduce(sizes.broadcast, parts)])


def _broadcast_shape(step: Step, positions: Sequence[int], trailing: int = 0) -> list[Size]:
    """Broadcast the inputs' shapes together, leaving out their last `trailing` axes."""
    like = step.first_with_rows(positions)
    shapes = {position: step[position].dims[: -trailing or None] for position in positions}
    return [
        _meet(step, [(p, len(s) - back, s[-back]) for p, s in shapes.items() if len(s) >= back], like)
        for back in range(max(map(len, shapes.values())), 0, -1)
    ]


def elementwise(step: Step) -> Value:
    if step.attribute("broadcast"):
        raise Doubt("broadcasts in the manner of opset 6")
    return step.first_with_rows(step.given()).reshaped(_broadcast_shape(step, step.given()))


def _quantize(step: Step) -> Value:
    if step.attribute("block_size") and step[0].axis is not None:
        raise Doubt("has a scale for each place in the batch")
    if sizes.product(step[1].dims) != 1:
        step[0].non_row_axes([step.attribute("axis", 1)])
    return unchanged(step)


def _along(step: Step, axes: Iterable[int]) -> Value:
    """For an operator that works along these axes of its first input, and keeps its shape."""
    step[0].non_row_axes(axes)
    return unchanged(step)


def _softmax(step: Step) -> Value:
    if step.opset >= 13:
        return _along(step, [step.attribute("axis", -1)])
    return _along(step, range(step[0].from_front(step.attribute("axis", 1)), len(step[0].dims)))


def _mean_variance(step: Step) -> Value:
    return _along(step, step.attribute("axes", [0, 2, 3]) or range(len(step[0].dims)))


def _layer_normalization(step: Step) -> list[Value]:
    source = step[0]
    axes = source.non_row_axes(range(source.from_front(step.attribute("axis", -1)), len(source.dims)))
    _broadcast_shape(step, step.given())
    statistics = _reduced(source, axes, keep=True)
    return [unchanged(step), statistics, statistics]


def _reduced(source: Value, axes: Sequence[int], keep: bool) -> Value:
    gone = source.non_row_axes(axes)
    return source.reshaped(
        1 if i in gone else size for i, size in enumerate(source.dims) if keep or i not in gone
    )


def _reduce(step: Step) -> Value:
    every = () if step.attribute("noop_with_empty_axes") else range(len(step[0].dims))
    return _reduced(step[0], step.integers(1, "axes") or every, step.attribute("keepdims", 1))


def _arg_extreme(step: Step) -> Value:
    return _reduced(step[0], [step.attribute("axis", 0)], step.attribute("keepdims", 1))


def _top_k(step: Step) -> list[Value]:
    [axis], [k] = step[0].non_row_axes([step.attribute("axis", -1)]), step.vector(1, "k") or []
    return [step[0].with_size(axis, as_size(k))] * 2


def _matrix_product(step: Step, left: int, right: int) -> Value:
    step.rows_only_in(left, right)
    a, b = step[left], step[right]
    a.non_row_axes([-1])
    b.non_row_axes([-2 if len(b.dims) > 1 else -1])
    columns = b.dims[-1:] if len(b.dims) > 1 else ()
    shape = [*_broadcast_shape(step, [left, right], trailing=2), *a.dims[-2:-1], *columns]
    return step.first_with_rows([left, right]).reshaped(shape)


def _matmul(step: Step) -> Value:
    if any(step.attribute(name) for name in ("transA", "transB", "transBatchA", "transBatchB")):
        raise Doubt("transposes its inputs in a way that is not followed")
    return _matrix_product(step, 0, 1)


def _quantized_matmul(step: Step, operands: dict[int, tuple[int, ...]]) -> Value:
    """`operands` maps each operand's position to those of its scale and zero point."""
    for operand, settings in operands.items():
        if step[operand].axis is not None and any(
            sizes.product(value.dims) != 1 for position in settings if (value := step.get(position))
        ):
            raise Doubt("has a scale for each place in the batch")
    return _matrix_product(step, *operands)


def _matmul_bits(step: Step) -> Value:
    [axis] = step[0].non_row_axes([-1])
    return step[0].with_size(axis, step.attribute("N"))


def _gemm(step: Step, right: int = 1, bias: int = 2) -> Value:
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


def _einsum(step: Step) -> Value:
    left, arrow, right = step.attribute("equation").decode().replace(" ", "").partition("->")
    terms = [_labels(term, len(step[position].dims)) for position, term in enumerate(left.split(","))]
    spread = max(sum(label.isdigit() for label in term) for term in terms)
    if not arrow:
        once = [letter for letter in left if letter.isalpha() and left.count(letter) == 1]
        right = "..." + "".join(sorted(once))
    output = _labels(right, len(right.replace("...", "")) + spread)
    like = step.first_with_rows(step.given())
    meeting: dict[str, list[tuple[int, int, Size]]] = {}
    for position, term in enumerate(terms):
        for axis, (label, size) in enumerate(zip(term, step[position].dims, strict=True)):
            if sizes.counts_rows(size) and (label not in output or term.count(label) > 1):
                raise Doubt(values.ACROSS)
            meeting.setdefault(label, []).append((position, axis, size))
    return like.reshaped([_meet(step, meeting[label], like) for label in output])


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis; those under the ellipsis are numbered from its end."""
    before, ellipsis, after = term.partition("...")
    if "." in before + after:
        raise Doubt(values.UNFOLLOWED)
    return [*before, *(map(str, range(rank - len(before + after), 0, -1)) if ellipsis else ()), *after]


def _pairwise_distances(step: Step) -> Value:
    step[0].non_row_axes([1])
    step[1].non_row_axes([1])
    return step.first_with_rows([0, 1]).reshaped([step[0].dims[0], step[1].dims[0]])


RULES = {
    **values.named(
        """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu
        HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal RegexFullMatch Relu Round Selu
        Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""",
        Rule(_pointwise),
    ),
    **values.named("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", Rule(unchanged), MICROSOFT),
    **values.named(
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual
        Max Mean Min Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor""",
        Rule(elementwise),
    ),
    **values.named("BiasGelu FastGelu QLinearAdd QLinearMul", Rule(elementwise), MICROSOFT),
    **values.named(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
        Rule(_reduce, rows=(0,)),
    ),
    "Identity": Rule(lambda step: step[0], sizes=(0,)),
    "CastLike": Rule(lambda step: Value(step[0].shape, step[0].outer), sizes=(1,)),
    "Dropout": Rule(lambda step: [unchanged(step)] * 2),
    **values.named("QuantizeLinear DequantizeLinear", Rule(_quantize)),
    **values.named("QuantizeLinear DequantizeLinear", Rule(_quantize), MICROSOFT),
    **values.named("Softmax LogSoftmax Hardmax", Rule(_softmax)),
    "LpNormalization": Rule(lambda step: _along(step, [step.attribute("axis", -1)])),
    "MeanVarianceNormalization": Rule(_mean_variance),
    **values.named("CumSum CumProd", Rule(lambda step: _along(step, step.integers(1) or [0]))),
    "Trilu": Rule(lambda step: _along(step, [-2, -1])),
    **values.named(
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        Rule(_layer_normalization, rows=(0,)),
    ),
    **values.named("ArgMax ArgMin", Rule(_arg_extreme)),
    "TopK": Rule(_top_k, rows=(0,)),
    "MatMul": Rule(_matmul),
    "MatMulInteger": Rule(lambda step: _quantized_matmul(step, {0: (2,), 1: (3,)})),
    "QLinearMatMul": Rule(lambda step: _quantized_matmul(step, {0: (1, 2, 6, 7), 3: (4, 5, 6, 7)})),
    "Gemm": Rule(_gemm),
    "Einsum": Rule(_einsum),
    "Det": Rule(lambda step: _reduced(step[0], [-2, -1], keep=False)),
    f"{MICROSOFT}.FusedMatMul": Rule(_matmul),
    f"{MICROSOFT}.FusedGemm": Rule(_gemm),
    f"{MICROSOFT}.QGemm": Rule(lambda step: _gemm(step, right=3, bias=6)),
    f"{MICROSOFT}.MatMulNBits": Rule(_matmul_bits, rows=(0,)),
    f"{MICROSOFT}.CDist": Rule(_pairwise_distances),
}
