"""Keeps the 8-bit models of `inferlane optimize` right on CPUs whose 8-bit sums saturate.

On x86 without VNNI, onnxruntime adds pairs of unsigned-by-signed 8-bit products in 16 bits. Weights of 7 bits
fit. Weights of 8 bits, which `optimize` uses on other CPUs, do not, so it marks those files. A worker on
such a CPU then has the runtime use slower kernels that are exact.
"""

from functools import cache

import numpy as np
import onnxruntime

from inferlane_worker.devices.names import CPU
from inferlane_worker.models.files.protos import ModelProto, TensorProto, one_node_model
from inferlane_worker.models.files.reading import metadata_of

EXACT_SUMS_OPTION = "session.x64quantprecision"

_MARK = "inferlane.full_range_weights"
_WIDTH = 64


@cache
def sums_saturate() -> bool:
    """Whether this CPU gets the sum of the largest 8-bit products wrong."""
    model = one_node_model("MatMulInteger", ["x", "w"])
    graph = model.graph
    graph.input.add(name="x").type.tensor_type.elem_type = TensorProto.UINT8
    graph.output[0].type.tensor_type.elem_type = TensorProto.INT32
    weights = np.full((_WIDTH, _WIDTH), 127, np.int8)
    graph.initializer.add(
        name="w", data_type=TensorProto.INT8, dims=weights.shape, raw_data=weights.tobytes()
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[CPU])
    [sums] = session.run(None, {"x": np.full((8, _WIDTH), 255, np.uint8)})
    return bool((sums != _WIDTH * 255 * 127).any())


def mark_full_range(proto: ModelProto) -> None:
    """Record that the model's weights use all 8 bits."""
    if _MARK not in metadata_of(proto):
        proto.metadata_props.add(key=_MARK, value="true")


def needs_exact_sums(proto: ModelProto) -> bool:
    return _MARK in metadata_of(proto) and sums_saturate()
