"""A generated detector with the ports and metadata of a YOLO11 export, and random weights."""

from itertools import islice, pairwise

import av
import numpy as np
from onnx import helper

from benchmarks.cameras.plain import MIN_SCORE, SIZE, prepare
from tests.support.graphs import bare, normal, parse

_CLASSES = 80
_CHANNELS = (3, 16, 32, 64, 128, 128)
_STRIDES = (8, 16, 32)
# About this many cells of a frame pass the lowest score, as a few objects would make them.
_CANDIDATES = 30


def _graph(extra_layers, score_bias):
    """Five convolutions halve the picture, and the last three have a head. `extra_layers` go at stride 8."""
    nodes, weights = [], {}

    def convolve(x, name, inputs, outputs, kernel=3, stride=1):
        fan_in, pads = inputs * kernel**2, [kernel // 2] * 4
        weights[f"{name}_w"] = normal(outputs, inputs, kernel, kernel, seed=len(nodes)) * (2 / fan_in) ** 0.5
        nodes.append(f"{name} = Conv<strides={[stride] * 2}, pads={pads}>({x}, {name}_w)")
        return name

    def layer(x, name, *sizes, stride):
        nodes.append(f"{name}_out = Relu({convolve(x, name, *sizes, stride=stride)})")
        return f"{name}_out"

    x = "images"
    for level, (inputs, outputs) in enumerate(pairwise(_CHANNELS), 1):
        x, stride = layer(x, f"down{level}", inputs, outputs, stride=2), 2**level
        for index in range(extra_layers if stride == _STRIDES[0] else 0):
            x = layer(x, f"extra{index}", outputs, outputs, stride=1)
        if stride in _STRIDES:
            head = convolve(x, f"head{stride}", outputs, 4 + _CLASSES, kernel=1)
            nodes.append(f"cells{stride} = Reshape({head}, flat)")
    cells = [(x, y, stride) for stride in _STRIDES for y, x in np.ndindex(SIZE // stride, SIZE // stride)]
    corners, strides = np.split(np.array(cells, np.float32).T, [2])
    # A box has its centre within its cell, and a size of 4 to 8 cells.
    scale, offset = np.ones((4 + _CLASSES, len(cells)), np.float32), np.zeros((4 + _CLASSES, len(cells)), "f")
    scale[:2], offset[:2] = strides, corners * strides
    scale[2:4] = offset[2:4] = 4 * strides
    text = f"""(float[N,3,{SIZE},{SIZE}] images) => (float[N,{4 + _CLASSES},{len(cells)}] output0) {{
        {" ".join(nodes)} raw = Concat<axis=2>({", ".join(f"cells{stride}" for stride in _STRIDES)})
        biased = Add(raw, bias) shares = Sigmoid(biased)
        scaled = Mul(shares, scale) output0 = Add(scaled, offset) }}"""
    bias = [[0.0]] * 4 + [[score_bias]] * _CLASSES
    return parse(text, flat=[0, 4 + _CLASSES, -1], bias=bias, scale=scale, offset=offset, **weights)


def detector(video, extra_layers=0):
    """Its scores are shifted so that the frames of `video` give some boxes, and not thousands."""
    with av.open(str(video)) as container:
        images = np.concatenate(
            [prepare(frame)[0] for frame in islice(container.decode(video=0), 0, None, 10)]
        )
    best = bare(_graph(extra_layers, 0.0))({"images": images})["output0"][:, 4:].max(axis=1)
    scores = np.array([MIN_SCORE, np.quantile(best, 1 - _CANDIDATES / best.shape[1])])
    wanted, got = np.log(scores / (1 - scores))
    model = _graph(extra_layers, float(wanted - got))
    names = {index: f"class {index}" for index in range(_CLASSES)}
    metadata = {"task": "detect", "stride": _STRIDES[-1], "imgsz": [SIZE, SIZE], "names": names}
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model
