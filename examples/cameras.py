"""Simulated cameras film digits. When the model falls behind, each camera drops its own oldest frames.

inferlane serve cli/inferlane_cli/data/digits.onnx
python examples/cameras.py [ENDPOINT]
"""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np

from inferlane import Client, Frame

FRAMES_A_SECOND = {"door": 5, "yard": 30, "road": 120}
SECONDS = 2
with np.load(files("inferlane_cli") / "data" / "digits.npz") as digits:
    IMAGES, LABELS = digits["images"], digits["labels"]


def film(client, name, rate):
    luma, chroma = np.zeros((720, 1280), np.uint8), np.full((360, 640, 2), 128, np.uint8)
    with client.stream("digits", name, overflow="drop_oldest", max_pending=4) as stream:
        for number in range(rate * SECONDS):
            luma[80:640, 360:920] = IMAGES[number].repeat(20, axis=0).repeat(20, axis=1)
            frame = Frame.nv12(luma, chroma, range="full")
            stream.send(frame.crop(x=360, y=80, width=560, height=560), meta=LABELS[number])
            time.sleep(1 / rate)
    return stream


def fate(result):
    if result.error:
        return result.error.code
    return "read" if result.outputs["probabilities"].argmax() == result.meta else "misread"


with Client(*sys.argv[1:]) as client, ThreadPoolExecutor(len(FRAMES_A_SECOND)) as pool:
    client.wait_ready("digits")
    cameras = {name: pool.submit(film, client, name, rate) for name, rate in FRAMES_A_SECOND.items()}
    for name, camera in cameras.items():
        fates = Counter(map(fate, camera.result().results()))
        print(f"{name}:", ", ".join(f"{count} {kind}" for kind, count in fates.most_common()))
