"""A model's graph as the optimisers need it, and the layers that hold its weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, external_data_helper, helper, version_converter

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError, printable
from inferlane_worker.devices.names import CPU
from inferlane_worker.loading.inspection import inspect_model

LAYER_TYPES = ("Conv", "Gemm", "MatMul")
_MOST_BYTES = 2_000_000_000
# The first opset with a scale for each channel.
_PER_CHANNEL_OPSET = 13
_FATAL_ONLY = 4


@dataclass(frozen=True)
class Layer:
    """A Conv, Gemm or MatMul whose second input is a float32 constant."""

    node: NodeProto
    weight: TensorProto
    attributes: dict[str, Any]

    @property
    def outputs_first(self) -> bool:
        """Whether the weight's first axis is the output axis. If not, the weight is [inputs, outputs]."""
        return bool(self.node.op_type == "Conv" or self.attributes.get("transB"))

    @property
    def width(self) -> int:
        """How many weights each output has."""
        return math.prod(self.weight.dims[1:]) if self.outputs_first else int(self.weight.dims[0])


def layers_of(proto: ModelProto) -> list[Layer]:
    weights = {t.name: t for t in proto.graph.initializer if t.data_type == TensorProto.FLOAT}
    layers = []
    for node in proto.graph.node:
        if node.op_type in LAYER_TYPES and node.input[1] in weights:
            weight = weights[node.input[1]]
            if node.op_type == "Conv" or len(weight.dims) == 2:
                attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
                layers.append(Layer(node, weight, attributes))
    return layers


def keep_only(entries: Any, is_wanted: Callable[[Any], bool]) -> None:
    """Filter a repeated protobuf field in place."""
    for index in reversed(range(len(entries))):
        if not is_wanted(entries[index]):
            del entries[index]


def served_graph(config: ModelConfig) -> ModelProto:
    """The graph as a worker would run it, with its weights inside."""
    source = inspect_model(config).source
    if sum(map(len, (source.data, *source.weights.values()))) > _MOST_BYTES:
        raise SetupError(printable(f"{config.path} is over 2 GB, which is more than one ONNX file can hold"))
    proto = onnx.load_model_from_string(source.data)
    for tensor in filter(external_data_helper.uses_external_data, proto.graph.initializer):
        place = external_data_helper.ExternalDataInfo(tensor)
        tensor.raw_data = source.weights[place.location][place.offset or 0 :][: place.length]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return proto


def session_for(proto: ModelProto, level: str = "ALL", save_as: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 1
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    if save_as:
        options.optimized_model_filepath = str(save_as)
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=[CPU])


def optimized(proto: ModelProto, level: str, folder: Path) -> ModelProto:
    """The graph after the runtime's rewrites. Levels above EXTENDED would tie the file to this CPU type."""
    session_for(proto, level, folder / "rewritten.onnx")
    result = onnx.load(folder / "rewritten.onnx")
    # The runtime imports every domain that it knows, which other releases may refuse.
    used = {"", *(entry.domain for entry in proto.opset_import), "com.microsoft"}
    keep_only(result.opset_import, lambda entry: entry.domain in used)
    return result


def for_quantizing(proto: ModelProto, folder: Path) -> ModelProto:
    """The graph with constants and batch normalisation folded, tensors typed, and node names unique."""
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if 0 < opset < _PER_CHANNEL_OPSET:
        proto = version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
    proto = optimized(proto, "BASIC", folder)
    if proto.ir_version < 7:
        # Old files list their weights as inputs, which in newer ones would make them replaceable.
        weights = {tensor.name for tensor in proto.graph.initializer} if proto.ir_version < 4 else set()
        keep_only(proto.graph.input, lambda value: value.name not in weights)
        proto.ir_version = 7
    for number, node in enumerate(proto.graph.node):
        node.name = f"{node.name or node.op_type}.{number}"
    known = {name for node in proto.graph.node for name in node.output}
    keep_only(proto.graph.value_info, lambda value: value.name in known)
    return onnx.shape_inference.infer_shapes(proto)
