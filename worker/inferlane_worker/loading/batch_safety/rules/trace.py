"""Walks a graph, applying each operator's rule."""

import contextlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.loading.batch_safety.rules import (
    algebra,
    control,
    images,
    indexing,
    layers,
    layout,
    row_numbers,
)
from inferlane_worker.loading.batch_safety.rules.arithmetic import constant, evaluate
from inferlane_worker.loading.batch_safety.rules.sizes import N, Size, fresh
from inferlane_worker.loading.batch_safety.rules.values import (
    COUNTS,
    UNFOLLOWED,
    Doubt,
    Edit,
    Numbering,
    Step,
    Value,
)
from inferlane_worker.models.files.protos import GraphProto, ModelProto, NodeProto
from inferlane_worker.models.files.reading import subgraphs

Scope = ChainMap[str, Value]

_RULES = algebra.RULES | images.RULES | indexing.RULES | layers.RULES | layout.RULES
_DOMAIN_ALIASES = {"ai.onnx": ""}
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_SCALED_TOGETHER = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "StringSplit", "Unique"}
# The graph is traced before the runtime has checked it, so a rule may meet a node that makes no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Trace:
    outputs: dict[str, Value]
    edits: set[Edit]


def trace(
    proto: ModelProto, ports: Sequence[Port], row_axes: Mapping[str, int], fixed_rows: int | None
) -> Trace:
    """What each output is, if these inputs have rows on these axes. Functions must be inlined."""
    inputs = {}
    for port in ports:
        shape: list[Size] = [size if isinstance(size, int) else fresh() for size in port.shape or ()]
        if port.name in row_axes:
            shape[row_axes[port.name]] = N
        inputs[port.name] = Value(None if port.shape is None else tuple(shape))
    opsets = {_DOMAIN_ALIASES.get(entry.domain, entry.domain): entry.version for entry in proto.opset_import}
    tracer = _Tracer(opsets, fixed_rows, edits=set())
    values = tracer.follow(proto.graph, inputs, ChainMap())
    return Trace({o.name: v for o, v in zip(proto.graph.output, values, strict=True)}, tracer.edits)


@dataclass
class _Tracer:
    opsets: Mapping[str, int]
    fixed_rows: int | None
    edits: set[Edit]

    def follow(self, graph: GraphProto, inputs: Mapping[str, Value], around: Scope) -> list[Value]:
        scope = around.new_child()
        for tensor in graph.initializer:
            try:
                scope[tensor.name] = Value.of_constant(tensor)
            except _MALFORMED:
                scope[tensor.name] = Value()
        scope.update({sparse.values.name: Value(tuple(sparse.dims)) for sparse in graph.sparse_initializer})
        scope.update(inputs)
        for node in _in_order(graph.node):
            scope.update(zip(node.output, self._outputs(node, scope), strict=False))
        # A branch or a loop may give one tensor or another, so no numbering outlives its graph.
        return [replace(_look_up(scope, output.name), numbering=None) for output in graph.output]

    def _outputs(self, node: NodeProto, scope: Scope) -> list[Value]:
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        if doubted := next(
            (value for value in inputs if value and value.doubt and not value.numbering), None
        ):
            return [doubted] * len(node.output)
        domain = _DOMAIN_ALIASES.get(node.domain, node.domain)
        step = Step(node, inputs, self.opsets.get(domain, 1), self.fixed_rows, self.edits)
        operator = f"{domain}.{node.op_type}".lstrip(".")
        if numbered := next((value for value in inputs if value and value.numbering), None):
            return [self._on_row_numbers(operator, step, scope, numbered.doubt)] * len(node.output)
        if node.output and (numbering := row_numbers.begin(operator, step)):
            return [Value(doubt=_blame(node, row_numbers.MISUSED), numbering=numbering)] * len(node.output)
        values: list[Value] = []
        why = "has a further output that may depend on other rows"
        try:
            first, *further = self._apply(operator, step, scope)
            values = [row_numbers.with_bound(operator, step, first), *further]
        except Doubt as doubt:
            why = str(doubt)
        except _MALFORMED:
            why = UNFOLLOWED
        if len(values) >= len(node.output):
            return values
        return [*values, *[Value(doubt=_blame(node, why))] * len(node.output)]

    def _on_row_numbers(self, operator: str, step: Step, scope: Scope, doubt: str | None) -> Value:
        try:
            result = row_numbers.follow(operator, step, lambda plain: self._apply(operator, plain, scope))
        except (Doubt, *_MALFORMED):
            return Value(doubt=doubt)
        return Value(doubt=doubt, numbering=result) if isinstance(result, Numbering) else result

    def _apply(self, operator: str, step: Step, scope: Scope) -> list[Value]:
        if operator == "Constant":
            return [constant(step.node)]
        if operator in _RANDOM or (operator == "Dropout" and step.vector(2) not in (None, [0])):
            raise Doubt("draws random numbers")
        if operator in control.RULES:

            def follow(graph: GraphProto, values: Sequence[Value]) -> list[Value]:
                inputs = {i.name: v for i, v in zip(graph.input, values, strict=True)}
                return self.follow(graph, inputs, scope)

            return control.RULES[operator](step, follow)
        standard = "." not in operator
        if standard and (results := evaluate(step)):
            return results
        rule = _RULES.get(operator)
        known = rule or standard or operator.startswith(f"{layers.ML}.")
        if known and not subgraphs(step.node) and all(step[position].shared for position in step.given()):
            return _on_shared(operator, step)
        if rule is None:
            if known and all(step[position].axis is None for position in step.given()):
                raise Doubt(COUNTS)
            if step.node.op_type in _SCALED_TOGETHER:
                raise Doubt("takes its scale from all rows together")
            if step.node.op_type in _SIZED_BY_DATA:
                raise Doubt("gives a size that depends on the data")
            raise Doubt("is not known to keep rows apart")
        if any(step[position].counted for position in step.given() if position not in rule.sizes):
            raise Doubt(COUNTS)
        return rule.outputs(step)


def _blame(node: NodeProto, why: str) -> str:
    called = quoted(node.name) if node.name else f"for {quoted(node.output[0])}"
    return f"{printable(node.op_type)} node {called} {why}"


def _on_shared(operator: str, step: Step) -> list[Value]:
    """Whatever a deterministic operator makes of shared inputs is shared; only its shape is in question."""
    values: list[Value] = []
    with contextlib.suppress(Doubt, *_MALFORMED):
        values = _RULES[operator].outputs(step)
    return [*values, *[Value()] * len(step.node.output)]


def _look_up(scope: Scope, name: str) -> Value:
    return scope.get(name) or Value(doubt=f"nothing in the graph makes {quoted(name)}")


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """ONNX asks for sorted nodes, but the runtime takes any order, and edited graphs rely on that."""
    made_by = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: [made_by[name] for name in _reads(node) if name in made_by] for index, node in enumerate(nodes)
    }
    if all(source < index for index, earlier in needs.items() for source in earlier):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        return nodes


def _reads(node: NodeProto) -> list[str]:
    inner = [name for graph in subgraphs(node) for child in graph.node for name in _reads(child)]
    return [*node.input, *inner]
