"""1080p NV12 to a normalised 224 px tensor: the worker's preparation against convert-then-resize.

Both use OpenCV on one thread, write into a buffer that exists, and take turns. They are timed on a frame
that is in the processor's cache, and on frames that must come from memory, where both wait for it.
"""

import statistics
import time

import cv2
import numpy as np

from inferlane import Frame
from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.preparer import ImagePreparer

WIDTH, HEIGHT, SIDE = 1920, 1080, 224
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
FRAMES, ROUNDS = 24, 20


def scene(rng):
    """Smooth random colours, as the bytes of an NV12 frame."""
    rgb = cv2.resize(rng.integers(0, 256, (18, 32, 3), np.uint8), (WIDTH, HEIGHT))
    y, chroma = np.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420).ravel(), [WIDTH * HEIGHT])
    return y.tobytes() + chroma.reshape(2, -1).T.tobytes()


def convert_then_resize(payload, out):
    rgb = cv2.cvtColor(np.frombuffer(payload, np.uint8).reshape(-1, WIDTH), cv2.COLOR_YUV2RGB_NV12)
    for plane, channel, mean, std in zip(
        out[0], cv2.split(cv2.resize(rgb, (SIDE, SIDE))), MEAN, STD, strict=True
    ):
        np.subtract(channel, np.float32(mean), out=plane)
        plane *= np.float32(1 / std)


def median_seconds(ways, payloads):
    seconds = [[] for _ in ways]
    for _ in range(ROUNDS):
        for (way, out), times in zip(ways, seconds, strict=True):
            for payload in payloads:
                start = time.perf_counter()
                way(payload, out)
                times.append(time.perf_counter() - start)
    return map(statistics.median, seconds)


def main():
    cv2.setNumThreads(1)
    rng = np.random.default_rng(0)
    payloads = [scene(rng) for _ in range(FRAMES)]
    port = Port("x", "float32", ("N", 3, SIDE, SIDE))
    spec, _ = pack_value("x", Frame.from_buffer(payloads[0], "nv12", WIDTH, HEIGHT), port)
    plan = ImagePreparer(port, ImageConfig(mean=MEAN, std=STD), spec)

    ways = [(way, np.empty(plan.shape, np.float32)) for way in (convert_then_resize, plan.write)]
    print(f"{'':20}{'convert first':>15}{'inferlane':>12}{'ratio':>8}")
    for label, frames in (("frame in cache", payloads[:1] * FRAMES), ("frames from memory", payloads)):
        slow, fast = median_seconds(ways, frames)
        print(f"{label:20}{slow * 1e3:12.3f} ms{fast * 1e3:9.3f} ms{slow / fast:8.1f}")
    levels = np.abs(ways[0][1] - ways[1][1]) * np.reshape(STD, (3, 1, 1))
    print(f"mean difference: {levels.mean():.2f} levels of 255")


if __name__ == "__main__":
    main()
