"""Fetches or builds real models into `.cache/`. Needs the `external` extra and, the first time, a network."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CACHE = Path(__file__).resolve().parents[2] / ".cache"
RUNTIMES = CACHE / "runtimes"
RAPIDOCR = "rapidocr==3.10.0"


def _cached(name, make):
    """`make` returns the file's bytes. It appears whole or not at all, as tests run side by side."""
    path = CACHE / "models" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(make())
        partial.replace(path)
    return path


def _download(repository, file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file, cache_dir=CACHE / "huggingface"))


def minilm(quantized=False):
    """all-MiniLM-L6-v2 (Apache-2.0): int64 `input_ids`, `attention_mask` and `token_type_ids` [N,S]."""
    suffix = "_quantized" if quantized else ""
    file = f"onnx/model{suffix}.onnx"
    return _cached(f"minilm{suffix}.onnx", lambda: _download("Xenova/all-MiniLM-L6-v2", file).read_bytes())


def resnet(depth=18):
    """timm's ResNet-18 or -50 (Apache-2.0): float32 `x` [N,3,224,224] to logits `y` [N,1000]."""

    def build():
        from safetensors.numpy import load_file

        weights = load_file(_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
        return _resnet_graph(weights).SerializeToString()

    return _cached(f"resnet{depth}.onnx", build)


def _resnet_graph(weights):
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


def ocr(stage):
    """RapidOCR (Apache-2.0), float32 `x`: `det` [N,3,32h,32w], `cls` [N,3,48,192], `rec` [N,3,48,W]."""

    def wheel():
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check", "--no-deps"]
            subprocess.run([*pip, "--dest", folder, RAPIDOCR], check=True)
            return next(Path(folder).glob("*.whl")).read_bytes()

    def extract():
        with zipfile.ZipFile(_cached("rapidocr.whl", wheel)) as archive:
            [name] = (n for n in archive.namelist() if n.endswith(".onnx") and f"_{stage}" in n)
            return archive.read(name)

    return _cached(f"ocr_{stage}.onnx", extract)


def sklearn_export(estimator=None, name="iris"):
    """A default skl2onnx export, ZipMap included, fitted to the iris data: float32 `X` [N,4]."""

    def build():
        from skl2onnx import to_onnx
        from sklearn.datasets import load_iris
        from sklearn.linear_model import LogisticRegression

        features, labels = load_iris(return_X_y=True)
        features = features.astype(np.float32)
        fitted = (LogisticRegression(max_iter=500) if estimator is None else estimator).fit(features, labels)
        return to_onnx(fitted, features[:1]).SerializeToString()

    return _cached(f"{name}.onnx", build)


def runtime_environment(kind):
    """Install a runtime into the cache, and give the environment in which workers find it."""
    from inferlane_worker.runtimes import FOLDER_VARIABLE

    environment = {**os.environ, FOLDER_VARIABLE: str(RUNTIMES)}
    code = f"from inferlane_worker.runtimes import *; installed({kind!r}) or install({kind!r})"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    return environment
