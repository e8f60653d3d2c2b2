"""1080p NV12 frames end to end on a trivial model: through shared memory against through sockets."""

import numpy as np

from benchmarks.common import compare, rate, serving
from inferlane import Frame
from tests.support.graphs import parse

FRAMES = 400


def main():
    model = parse("(float[N,3,32,32] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }")
    pixels = np.random.default_rng(0).integers(0, 256, 1920 * 1080 * 3 // 2, np.uint8)
    frame = Frame.from_buffer(pixels, "nv12", 1920, 1080)
    with (
        serving({"mean": model}) as service,
        service.client() as shared,
        service.client(shared_memory_mb=0) as plain,
    ):
        expected = plain.infer("mean", frame)["y"]

        def frames_per_second(client):
            def some():
                results = client.map("mean", [frame] * FRAMES, max_pending=8)
                return sum(np.allclose(result.outputs["y"], expected) for result in results)

            return rate(some, 1)

        compare(
            "shared memory against sockets",
            "frames/s",
            lambda: frames_per_second(shared),
            lambda: frames_per_second(plain),
        )


if __name__ == "__main__":
    main()
