"""Rewrites a graph for a lower precision. Its inputs and outputs keep their types.

Exporters mask with float32's lowest value. In bf16 or fp16 that is an infinity, which a mask's zeros turn
into NaN, and OpenVINO into finite wrong answers. So on every device such constants are clamped.
"""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import Precision
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices.names import CPU, CUDA
from inferlane_worker.devices.session import reason
from inferlane_worker.models.files.protos import ModelProto, NodeProto, TensorProto, make_node, tensor_content
from inferlane_worker.models.files.reading import Source, all_nodes, subgraphs, with_weights

# The size from which a constant overflows, and what a mask becomes: small enough for two to be added.
_CLAMPS = {"bf16": (1e38, 1e30), "fp16": (65_504.0, 3e4)}
# A positive constant below this is taken to mean its own value, and not "as much as possible".
_MASK_FROM = 1e8
# The operators that CUDA computes in bf16, each with the first opset that allows it.
_BF16_SINCE = {"MatMul": 13, "Gemm": 13, "Conv": 22}


def lowered(source: Source, provider: str, precision: Precision) -> Source:
    """Raises SetupError."""
    if provider != CUDA:
        _clamp(proto := ModelProto.FromString(source.data), precision)
        return replace(source, data=proto.SerializeToString())
    try:
        _clamp(proto := with_weights(source), precision)
        data = (_in_fp16(proto) if precision == "fp16" else _in_bf16(_folded(proto))).SerializeToString()
    except SetupError:
        raise
    # The converters share no exception type.
    except Exception as error:
        raise SetupError(f"it cannot be converted to {precision} for CUDA: {reason(error)}") from None
    return replace(source, data=data, weights={})


def _clamp(proto: ModelProto, precision: Precision) -> None:
    limit, size = _CLAMPS[precision]
    nodes = list(all_nodes(proto))
    uses = [(name, node.op_type == "Clip" and at > 0) for node in nodes for at, name in enumerate(node.input)]
    bounds = {name for name, is_bound in uses if is_bound} - {name for name, is_bound in uses if not is_bound}

    def clamped(name: str, values: object, is_bound: bool = False) -> Array:
        array = np.asarray(values, np.float32)
        overflows, is_bound = np.isfinite(array) & (abs(array) > limit), is_bound or name in bounds
        if not is_bound and (meant := array[overflows & (array > 0) & (array < _MASK_FROM)]).size:
            raise SetupError(
                f'its constant {quoted(name)} has {meant[0]:g}, which {precision} cannot hold; try "bf16"'
            )
        return np.where(overflows, np.sign(array) * np.float32(limit if is_bound else size), array)

    tensors = [(tensor.name, tensor) for tensor in proto.graph.initializer]
    for node in nodes:
        name = node.output[0] if node.output else ""
        tensors += ((tensor.name, tensor) for graph in subgraphs(node) for tensor in graph.initializer)
        for attribute in node.attribute:
            if attribute.type == attribute.TENSOR:
                tensors.append((name, attribute.t))
            elif attribute.type == attribute.FLOAT and node.op_type in ("Constant", "Clip", "Pad"):
                attribute.f = float(clamped(name, attribute.f, node.op_type == "Clip"))
            elif attribute.type == attribute.FLOATS and node.op_type == "Constant":
                attribute.floats[:] = clamped(name, attribute.floats).tolist()
    for name, tensor in tensors:
        values = tensor_content(tensor) if tensor.data_type == TensorProto.FLOAT else None
        if values is not None and (abs(values) > limit).any():
            tensor.ClearField("float_data")
            tensor.raw_data = clamped(name, values).tobytes()


def _folded(proto: ModelProto) -> ModelProto:
    """With batch normalisation folded into the weights, which casts around each layer would prevent."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory(prefix="inferlane-") as folder:
        options.optimized_model_filepath = str(path := Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=[CPU])
        return ModelProto.FromString(path.read_bytes())


def _in_fp16(proto: ModelProto) -> ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with warnings.catch_warnings(action="ignore"):
        converted: ModelProto = convert_float_to_float16(proto, keep_io_types=True)
    return converted


def _in_bf16(proto: ModelProto) -> ModelProto:
    """Only the layers with weights are lowered. They hold most of the work, and CUDA lacks many others."""
    from onnx import version_converter

    if not (needed := max((_BF16_SINCE[node.op_type] for node in _layers(proto)), default=0)):
        raise ValueError("it has no MatMul, Gemm or Conv with float32 weights")
    if any(each.domain in ("", "ai.onnx") and each.version < needed for each in proto.opset_import):
        proto = version_converter.convert_version(proto, needed)
    layers, nodes, cast = {node.output[0] for node in _layers(proto)}, list[NodeProto](), set[str]()
    for node in proto.graph.node:
        if not (node.output and (output := node.output[0]) in layers):
            nodes.append(node)
            continue
        for position, name in enumerate(node.input):
            if name:
                node.input[position] = low = f"{name} as bf16"
                nodes += [] if name in cast else [make_node("Cast", [name], low, to=TensorProto.BFLOAT16)]
                cast.add(name)
        node.output[0] = f"{output} in bf16"
        nodes += (node, make_node("Cast", node.output[:1], output, to=TensorProto.FLOAT))
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return proto


def _layers(proto: ModelProto) -> list[NodeProto]:
    weights = {each.name for each in proto.graph.initializer if each.data_type == TensorProto.FLOAT}
    return [n for n in proto.graph.node if n.op_type in _BF16_SINCE and not n.domain and weights & {*n.input}]
