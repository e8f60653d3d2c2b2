"""Writes resnet50.onnx and labels.json beside this file, from timm's weights on Hugging Face (Apache-2.0)."""

import shutil
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def resnet(depth, cache_dir=None):
    """ResNet-18 or -50: float32 `x` [N,3,224,224] to logits `y` [N,1000]."""
    file = hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors", cache_dir=cache_dir)
    return from_weights(load_file(file))


def from_weights(weights):
    """The graph for weights that have timm's names."""
    nodes = []

    def add(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x, conv, norm, stride):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", convolve("x", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for index, step in enumerate(strides, 1):
            y = convolve(
                y if index == 1 else add("Relu", y), f"{block}.conv{index}", f"{block}.bn{index}", step
            )
        if f"{block}.downsample.0.weight" in weights:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = add("Relu", add("Add", x, y))
    features = add("Flatten", add("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "fc.weight", "fc.bias"], ["y"], transB=1))
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 3, 224, 224])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model)
    return model


if __name__ == "__main__":
    here = Path(__file__).parent
    onnx.save(resnet(50), here / "resnet50.onnx")
    # timm's files do not name the classes. This one does, in the same order.
    shutil.copyfile(hf_hub_download("microsoft/resnet-50", "config.json"), here / "labels.json")
