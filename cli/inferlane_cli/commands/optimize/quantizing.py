"""Static int8 by onnxruntime's quantiser. Scales are fixed, so a row's result is independent of its batch."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from inferlane_cli.commands.optimize.calibration import Range, calibrate
from inferlane_cli.commands.optimize.graphs import LAYER_TYPES, layers_of
from inferlane_cli.commands.optimize.rounding import compensated
from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_worker.devices.saturation import mark_full_range, sums_saturate

_ACTIVATIONS = ("Clip", "LeakyRelu", "Relu", "Sigmoid")
# Operators between the layers of a convolutional network. Left in float, each would cost two conversions.
_BETWEEN = (*_ACTIVATIONS, "Add", "AveragePool", "Concat", "MaxPool", "Mul", "Resize")

# A dead channel's tiny scale would put its bias at the edge of int32, where sums wrap around.
_LEAST_RANGE = 1e-4


class Quantizer:
    """Calibrates once, and rounds each weight once, for all the variants."""

    def __init__(self, proto: ModelProto, feeds: Sequence[Feed]) -> None:
        self._proto = proto
        self._layers = layers_of(proto)
        self._products = [layer.node for layer in self._layers if layer.node.op_type != "Conv"]
        self.calibration = calibrate(proto, feeds)
        self._rounded: dict[tuple[str, bytes], Array] = {}

    def throughout(self, ranges: Mapping[str, Range]) -> ModelProto:
        """Values stay 8-bit from one layer to the next. Whatever follows the last layer is float."""
        needed = {layer.node.input[0] for layer in self._layers}
        nodes = {layer.node.name for layer in self._layers}
        convolved = {layer.node.output[0] for layer in self._layers if layer.node.op_type == "Conv"}
        for node in reversed(self._proto.graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                if node.op_type in _BETWEEN:
                    nodes.add(node.name)
            elif node.op_type == "Relu" and node.input[0] in convolved:
                nodes.add(node.name)
        has_hidden_products = any(node.output[0] in needed for node in self._products)
        return self._quantize(ranges, nodes, [] if has_hidden_products else ["Gemm", "MatMul"])

    def products_only(self) -> ModelProto:
        """Matrix products take 8-bit inputs and give floats, which suits transformers."""
        nodes = {node.name for node in self._products}
        return self._quantize(self.calibration.clipped, nodes, ["Gemm", "MatMul"])

    def _quantize(self, ranges: Mapping[str, Range], nodes: set[str], float_outputs: list[str]) -> ModelProto:
        copy = ModelProto()
        copy.CopyFrom(self._proto)
        bounds = {name: (np.float32(low), np.float32(high)) for name, (low, high) in ranges.items()}
        quantizer = QDQQuantizer(
            model=copy,
            per_channel=True,
            reduce_range=sums_saturate(),
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=list(nodes),
            nodes_to_exclude=[],
            op_types_to_quantize=[*LAYER_TYPES, *_BETWEEN],
            extra_options={
                "OpTypesToExcludeOutputQuantization": float_outputs,
                "MinimumRealRange": _LEAST_RANGE,
            },
        )
        quantized: ModelProto = quantizer.quantize_model()
        quantizer.model.topological_sort()
        self._round_again(quantized)
        if not sums_saturate():
            mark_full_range(quantized)
        return quantized

    def _round_again(self, quantized: ModelProto) -> None:
        """Keep the quantiser's scales, and choose the integers to suit each layer's real inputs."""
        tensors = {tensor.name: tensor for tensor in quantized.graph.initializer}
        uses = Counter(layer.weight.name for layer in self._layers)
        for layer in self._layers:
            name = layer.weight.name
            integers, scales = tensors.get(f"{name}_quantized"), tensors.get(f"{name}_scale")
            patches = self.calibration.patches.get(name)
            if integers is None or scales is None or patches is None or uses[name] > 1:
                continue
            weights, scale = numpy_helper.to_array(layer.weight), numpy_helper.to_array(scales).reshape(-1, 1)
            if (key := (name, scale.tobytes())) not in self._rounded:
                matrix = weights.reshape(len(weights), -1) if layer.outputs_first else weights.T
                rounded = compensated(matrix / scale, patches, 64 if sums_saturate() else 127)
                self._rounded[key] = rounded.reshape(weights.shape) if layer.outputs_first else rounded.T
            integers.CopyFrom(numpy_helper.from_array(self._rounded[key], integers.name))
