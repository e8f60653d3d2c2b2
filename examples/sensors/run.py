"""Two producers that know nothing of each other send five seconds of readings: python run.py [ENDPOINT]"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inferlane import Client

# The machine starts to shake after three seconds, and warms up all along.
VIBRATION = np.random.default_rng(0).normal(size=(500, 3)) * np.repeat([0.1, 1], [300, 200])[:, None]
TEMPERATURE = np.linspace(40, 60, 50)


def produce(sensor, readings):
    """Each window's last reading gets its score. The others end with no outputs."""
    with Client(*sys.argv[1:2]) as client:
        client.wait_ready("health")
        with client.stream("health") as stream:
            for reading in readings:
                stream.send({sensor: np.asarray(reading)})
        return [result for result in stream.results() if result.outputs or result.error]


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        results, _ = pool.map(produce, ["vibration", "temperature"], [VIBRATION, TEMPERATURE])
    for result in results:
        print(f"{(result.seq + 1) / 100:.1f} s:", result.error or f"{result.outputs['score']:.4f}")
