"""A tiny detector that really finds something, and frames for it."""

import numpy as np
from onnx import helper

from inferlane import Frame
from tests.support.graphs import parse


def ultralytics_detector():
    """Has free axes and one class. A white cell of the coarsest grid scores 1, and its box is that cell."""
    strides, weights = (8, 16, 32), {"flat": [0, 5, -1], "down": 2, "across": 3, "colours": [1], "zero": 0.0}
    nodes = "grey = ReduceMean(images, colours)"
    for s in strides:
        weights |= {f"stride{s}": float(s), f"half{s}": s / 2, f"weight{s}": s / 32}
        nodes += f"""
            cell{s} = AveragePool<kernel_shape=[{s},{s}], strides=[{s},{s}]>(grey)
            none{s} = Mul(cell{s}, zero) size{s} = Add(none{s}, stride{s}) score{s} = Mul(cell{s}, weight{s})
            right{s} = CumSum(size{s}, across) x{s} = Sub(right{s}, half{s})
            bottom{s} = CumSum(size{s}, down) y{s} = Sub(bottom{s}, half{s})
            grid{s} = Concat<axis=1>(x{s}, y{s}, size{s}, size{s}, score{s}) rows{s} = Reshape(grid{s}, flat)
        """
    nodes += "output0 = Concat<axis=2>(rows8, rows16, rows32)"
    model = parse(f"(float[N,3,H,W] images) => (float[N,5,A] output0) {{ {nodes} }}", **weights)
    metadata = {"author": "Ultralytics", "task": "detect", "stride": "32", "imgsz": "[640, 640]"}
    helper.set_model_props(model, metadata | {"names": "{0: 'square'}"})
    return model


def frame_with(*corners):
    """A black 1280x720 frame with a white square of 64 pixels at each (x, y)."""
    pixels = np.zeros((720, 1280, 3), np.uint8)
    for x, y in corners:
        pixels[y : y + 64, x : x + 64] = 255
    return Frame.rgb(pixels)
