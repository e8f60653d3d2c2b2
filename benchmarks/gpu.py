"""ResNet-50 served on a device, beside bare onnxruntime there. It exits with 1 below the target.

Bare onnxruntime has the worker's providers and options, its best batch size, and inputs on the host.
"""

import argparse
import os
import sys

from inferlane_worker.devices import runtimes
from inferlane_worker.devices.names import parse_devices, prepare_process, usable_cpus

TARGET = 0.9
TURN_S = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    [device] = parse_devices(text := parser.parse_args().device)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from tests.support import real_models

    env = real_models.runtime_environment(device.runtime)
    os.environ[runtimes.FOLDER_VARIABLE] = env[runtimes.FOLDER_VARIABLE]
    # The device's own onnxruntime must be chosen before anything imports one.
    prepare_process(text)
    return measure(device, text, real_models.resnet(50), env)


def measure(device, text, path, env):
    import onnxruntime

    from benchmarks.common import compare, rate
    from inferlane_worker.devices.providers import providers_for
    from inferlane_worker.devices.session import check_device
    from tests.support.graphs import normal
    from tests.support.service import serve

    providers = providers_for(device, {}, usable_cpus())
    check_device(device, providers)
    session = onnxruntime.InferenceSession(path, providers=providers)

    def bare(rows, seconds=TURN_S):
        feed = {"x": normal(rows, 3, 224, 224)}
        session.run(None, feed)
        return rate(lambda: len(session.run(None, feed)[0]), seconds)

    best = max((64, 32, 16, 4, 1), key=lambda rows: bare(rows, 1))
    count, image = max(32, int(bare(best, 1) * TURN_S)), normal(1, 3, 224, 224)
    with serve(path, "--device", text, workers=None, env=env) as service, service.client() as client:

        def served():
            results = client.map(path.stem, [image] * count)
            return sum(result.outputs["y"].shape == (1, 1000) for result in results)

        served()
        title = f"ResNet-50 on {text}, an image a request, against bare batches of {best}"
        ratio = compare(title, "images/s", lambda: rate(served, 0.1), lambda: bare(best))
    print(f"the target of {TARGET} is {'met' if ratio >= TARGET else 'missed'}")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
