"""Gives a streaming model's convolutions over one axis a second axis, of size 1.

onnxruntime's CPU provider computes a convolution over one axis row by row, with vectors along that axis. A
step of a stream has few positions there, so most of each vector is unused and batching gains little. Over
two axes, its vectors lie along the channels. That gains little for long inputs, so other models are left as
they are. So are the kinds of convolution that it makes slower for those.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

from inferlane_worker.models.files.protos import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    make_node,
)
from inferlane_worker.models.files.reading import Source, subgraphs

# Output channels are computed in blocks, and an unfilled block matters little only among many.
_BLOCK, _MANY_CHANNELS = 16, 128
# With fewer products for each output value, rearranging the channels costs more than it saves.
_LEAST_PRODUCTS = 64
_NEW_AXIS = 2
# From this opset on, the axes of Squeeze and Unsqueeze are an input.
_AXES_AS_INPUT = 13


def with_second_axis(source: Source) -> Source:
    proto: ModelProto = ModelProto.FromString(source.data)
    opset = max((each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")), default=0)
    _Editor(opset).edit(proto.graph, {})
    return replace(source, data=proto.SerializeToString())


def _constants(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    inputs = {value.name for value in graph.input}
    yield from ((tensor.name, tensor) for tensor in graph.initializer if tensor.name not in inputs)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from ((node.output[0], each.t) for each in node.attribute if each.name == "value")


def _gains(node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    if node.op_type != "Conv" or node.domain not in ("", "ai.onnx") or len(node.input) < 2:
        return False
    weights = constants.get(node.input[1])
    if not (weights and weights.data_type == TensorProto.FLOAT and len(weights.dims) == 3):
        return False
    outputs, inputs, width = weights.dims
    is_grouped = any(each.name == "group" and each.i > 1 for each in node.attribute)
    fills_blocks = outputs % _BLOCK == 0 or outputs >= _MANY_CHANNELS
    return bool(width > 1 and fills_blocks and (is_grouped or inputs * width >= _LEAST_PRODUCTS))


class _Editor:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._numbers = count()

    def edit(self, graph: GraphProto, outer: Mapping[str, TensorProto]) -> None:
        constants = {**outer, **dict(_constants(graph))}
        # The runtime folds a normalization into the convolution before it, if nothing lies between.
        folded = {node.input[0] for node in graph.node if node.op_type == "BatchNormalization"}
        for place in reversed(range(len(graph.node))):
            node = graph.node[place]
            for inner in subgraphs(node):
                self.edit(inner, constants)
            if _gains(node, constants) and node.output[0] not in folded:
                before, after = self._widen(node)
                for offset, added in ((1, after), (0, before)):
                    for each in reversed(added):
                        graph.node.insert(place + offset, each)

    def _widen(self, node: NodeProto) -> tuple[list[NodeProto], list[NodeProto]]:
        """Change the node, and return those that must precede and follow it."""
        for attribute in node.attribute:
            if attribute.name in ("kernel_shape", "strides", "dilations"):
                attribute.ints.insert(0, 1)
            elif attribute.name == "pads":
                attribute.ints[:] = [each for size in attribute.ints for each in (0, size)]
        before: list[NodeProto] = []
        for index in (0, 1):
            source, node.input[index] = node.input[index], self._new_name(node)
            before += self._reshaping("Unsqueeze", source, node.input[index])
        target, node.output[0] = node.output[0], self._new_name(node)
        return before, self._reshaping("Squeeze", node.output[0], target)

    def _new_name(self, node: NodeProto) -> str:
        """The runtime's errors name a convolution by its output, so that begins as the user knows it."""
        return f"{node.name or node.output[0]}/second_axis_{next(self._numbers)}"

    def _reshaping(self, operator: str, source: str, target: str) -> list[NodeProto]:
        node = NodeProto(op_type=operator, input=[source], output=[target])
        if self._opset < _AXES_AS_INPUT:
            node.attribute.add(name="axes", type=AttributeProto.INTS, ints=[_NEW_AXIS])
            return [node]
        node.input.append(axes := self._new_name(node))
        return [make_node("Constant", [], axes, value=[_NEW_AXIS]), node]
