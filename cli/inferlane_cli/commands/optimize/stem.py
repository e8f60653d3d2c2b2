"""Rewrites the large, strided convolution that many image networks begin with, to the same effect.

The runtime's int8 kernels are slow on three channels. With each 2 x 2 pixels folded into twelve channels, a
kernel of half the size at stride 1 gives the same sums. ResNet-18 gains about a tenth.
"""

from collections import Counter

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from inferlane_cli.commands.optimize.graphs import Layer, layers_of

_LEAST_KERNEL = 5


def fold_stems(proto: ModelProto) -> None:
    """Needs the tensors' shapes, and unique node names."""
    graph = proto.graph
    uses = Counter(name for node in graph.node for name in node.input)
    shapes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }
    for layer in layers_of(proto):
        node, sizes = layer.node, shapes.get(layer.node.input[0], [])[2:]
        replaceable = layer.weight.name in {value.name for value in graph.input}
        if uses[layer.weight.name] == 1 and not replaceable and _fold(layer, sizes):
            folded = f"{node.name}.folded"
            fold = helper.make_node("SpaceToDepth", [node.input[0]], [folded], folded, blocksize=2)
            node.input[0] = folded
            graph.node.insert(next(i for i, other in enumerate(graph.node) if other.name == node.name), fold)


def _fold(layer: Layer, sizes: list[int]) -> bool:
    """Change the layer to take folded pixels, if it is such a convolution."""
    node, kernel, settings = layer.node, layer.weight.dims[2:], layer.attributes
    if not (
        settings.get("strides") == [2, 2]
        and layer.weight.dims[1] == 3
        and min(kernel) >= _LEAST_KERNEL
        and settings.get("group", 1) == 1
        and settings.get("dilations", [1, 1]) == [1, 1]
        and settings.get("auto_pad", b"NOTSET") == b"NOTSET"
        and len(sizes) == 2
        and all(size > 0 and size % 2 == 0 for size in sizes)
    ):
        return False
    pads = settings.get("pads", [0] * 4)
    zeros, before, after = [], [], []
    for size, taps, start, end in zip(sizes, kernel, pads[:2], pads[2:], strict=True):
        # Taps of zero make the kernel start and end on a whole pair of pixels.
        zeros.append((start % 2, (taps + start) % 2))
        before.append((start + 1) // 2)
        last = (size + start + end - taps) // 2
        after.append(last + (taps + sum(zeros[-1])) // 2 - size // 2 - before[-1])
    if min(after) < 0:
        return False
    weights = np.pad(numpy_helper.to_array(layer.weight), [(0, 0), (0, 0), *zeros])
    outputs, channels, height, width = weights.shape
    pairs = weights.reshape(outputs, channels, height // 2, 2, width // 2, 2).transpose(0, 3, 5, 1, 2, 4)
    folded = pairs.reshape(outputs, 4 * channels, height // 2, width // 2)
    layer.weight.CopyFrom(numpy_helper.from_array(folded, layer.weight.name))
    node.ClearField("attribute")
    node.attribute.append(helper.make_attribute("pads", before + after))
    return True
