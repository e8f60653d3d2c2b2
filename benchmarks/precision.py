"""MiniLM and ResNet-18 served in bf16 on OpenVINO, against the default CPU workers, a row a request."""

from functools import partial

import numpy as np
from PIL import Image

from benchmarks.common import compare, rate
from benchmarks.text.__main__ import real_sentences
from tests.support import real_models
from tests.support.service import serve


def measure(title, path, requests, env):
    flags = ("--device", "openvino:CPU", "--precision", "bf16")
    with (
        serve(path, workers=None) as plain,
        serve(path, *flags, workers=None, env=env) as lowered,
        plain.client() as plain_client,
        lowered.client() as lowered_client,
    ):

        def answers(client):
            results = client.map(path.stem, requests)
            return np.concatenate([next(iter(each.outputs.values())) for each in results])

        def a_second(client):
            return rate(lambda: len(answers(client)), 1)

        want, got = answers(plain_client), answers(lowered_client)
        compare(title, "requests/s", partial(a_second, lowered_client), partial(a_second, plain_client))
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        [accuracy] = lowered.model(path.stem)["info"]["accuracy"]
        at_load = accuracy["error"]
        print(f"  error: {errors.mean():.4f} on average, {errors.max():.4f} at worst, {at_load:.4f} at load")


def main():
    env = real_models.runtime_environment("openvino")
    measure("MiniLM", real_models.minilm_folder(), [{"text": each} for each in real_sentences(600)], env)
    photos = [
        real_models.photo(name) for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
    ]
    measure("ResNet-18", real_models.resnet(), [as_tensor(path) for path in photos] * 50, env)


def as_tensor(path):
    with Image.open(path) as photo:
        pixels = np.float32(photo.convert("RGB").resize((224, 224))) / 255
    return (
        np.float32((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].copy()
    )


if __name__ == "__main__":
    main()
