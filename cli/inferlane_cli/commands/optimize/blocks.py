"""Block quantisation: turns matrix products into onnxruntime's 8-bit MatMulNBits, with a scale per block.

The runtime computes the inputs' scales at each execution, from one row alone, so batch neighbours change
nothing. Outliers, which ruin a transformer under fixed scales, spoil only their own block.
"""

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from inferlane_cli.commands.optimize.graphs import keep_only, layers_of
from inferlane_worker.models.files.reading import all_nodes

_BLOCK = 128
_DOMAIN = "com.microsoft"
_COMPUTE_IN_INT8 = 4
_ZERO = 128


def in_blocks(proto: ModelProto) -> ModelProto | None:
    result = ModelProto()
    result.CopyFrom(proto)
    graph = result.graph
    layers = [
        layer for layer in layers_of(result) if layer.node.op_type == "MatMul" and layer.width >= _BLOCK
    ]
    if not layers:
        return None
    for layer in layers:
        node, weights = layer.node, numpy_helper.to_array(layer.weight).T
        outputs, inputs = weights.shape
        blocks = np.pad(weights, [(0, 0), (0, -inputs % _BLOCK)]).reshape(outputs, -1, _BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=2) / 127, np.finfo(np.float32).tiny)
        integers = (np.rint(blocks / scales[..., None]) + _ZERO).astype(np.uint8)
        names = [f"{node.name}.integers", f"{node.name}.scales"]
        graph.initializer.extend(map(numpy_helper.from_array, (integers, scales), names))
        replacement = helper.make_node(
            "MatMulNBits",
            [node.input[0], *names],
            node.output,
            node.name,
            domain=_DOMAIN,
            K=inputs,
            N=outputs,
            bits=8,
            block_size=_BLOCK,
            accuracy_level=_COMPUTE_IN_INT8,
        )
        node.CopyFrom(replacement)
    used = {name for node in all_nodes(result) for name in node.input}
    used.update(value.name for value in (*graph.input, *graph.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in used)
    if all(entry.domain != _DOMAIN for entry in result.opset_import):
        result.opset_import.add(domain=_DOMAIN, version=1)
    return result
