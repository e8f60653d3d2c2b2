"""`inferlane optimize` on ResNet-18: its speed-up, and top-1 agreement on photos that it was never shown."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import compare, rate
from inferlane import Frame
from tests.support import real_models
from tests.support.graphs import bare, normal
from tests.support.service import COMMAND, serve

TARGET = 2.5
# From scikit-image. The command gets crops of the first; the second are kept for the check.
SHOWN = ("astronaut.png", "brick.png", "coins.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg")
UNSEEN = (
    "camera.png",
    "chelsea.png",
    "clock_motion.png",
    "coffee.png",
    "grass.png",
    "gravel.png",
    "hubble_deep_field.jpg",
    "ihc.png",
)
TABLE = """
[models.{name}]
path = {path}

[models.{name}.images.x]
resize = "center_crop"
interpolation = "area"
mean = [123.675, 116.28, 103.53]
std = [58.395, 57.12, 57.375]
"""


def crops(name, count):
    """The whole photo, then squares of 40 to 100% of its shorter side, half of them mirrored."""
    photo = cv2.imread(str(real_models.photo(name)))
    height, width, _ = photo.shape
    rng = np.random.default_rng(list(name.encode()))
    yield photo
    for _ in range(count - 1):
        side = int(min(height, width) * rng.uniform(0.4, 1))
        y, x = rng.integers(height - side + 1), rng.integers(width - side + 1)
        yield photo[y : y + side, x : x + side][:, :: rng.choice([1, -1])]


def configure(path, **models):
    path.write_text("".join(TABLE.format(name=n, path=json.dumps(str(p))) for n, p in models.items()))
    return path


def optimize(folder, count):
    (folder / "samples").mkdir()
    for name in SHOWN:
        for number, crop in enumerate(crops(name, count)):
            cv2.imwrite(str(folder / "samples" / f"{Path(name).stem}-{number}.png"), crop)
    config, output = configure(folder / "resnet.toml", resnet=real_models.resnet(18)), folder / "int8.onnx"
    flags = ["--samples", folder / "samples", "--max-error", "0.05", "--output", output]
    if subprocess.run([*COMMAND, "optimize", config, *flags]).returncode:
        sys.exit(1)
    return output


def agreement(client, count):
    frames = [Frame.bgr(crop) for name in UNSEEN for crop in crops(name, count)]
    before, after = (
        np.concatenate([result.outputs["y"] for result in client.map(model, frames, max_pending=16)])
        for model in ("original", "optimized")
    )
    same = before.argmax(axis=1) == after.argmax(axis=1)
    in_top_five = (np.argsort(after)[:, -5:] == before.argmax(axis=1)[:, None]).any(axis=1)
    sure = 1 / np.exp(before - before.max(axis=1, keepdims=True)).sum(axis=1) >= 0.5
    print(
        f"top-1 agreement on {len(same)} crops of {len(UNSEEN)} other photos: {same.mean():.1%}; "
        f"{same[sure].mean():.1%} of the {sure.sum()} where the original is at least 50% sure; "
        f"{same[::count].sum()} of the {len(UNSEEN)} whole photos; "
        f"its top class stays in the top five for {in_top_five.mean():.1%}",
        flush=True,
    )


def speed(client, optimized, seconds, turns):
    x = normal(1, 3, 224, 224)

    def alone(path):
        run = bare(path)
        run({"x": x})
        return lambda: rate(lambda: len(run({"x": x})["y"]), seconds)

    def served(model):
        return lambda: rate(lambda: sum(not r.error for r in client.map(model, [x] * 64)), seconds)

    title = f"optimized against original (target {TARGET})"
    compare(f"{title}, one thread", "images/s", alone(optimized), alone(real_models.resnet(18)), turns)
    compare(f"{title}, served", "images/s", served("optimized"), served("original"), turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few crops and one short turn")
    shown, unseen, seconds, turns = (8, 8, 0.5, 1) if parser.parse_args().quick else (32, 50, 2, 5)
    with tempfile.TemporaryDirectory() as name:
        optimized = optimize(Path(name), shown)
        config = configure(Path(name, "both.toml"), original=real_models.resnet(18), optimized=optimized)
        print()
        with serve(config, workers=None) as service, service.client() as client:
            agreement(client, unseen)
            speed(client, optimized, seconds, turns)


if __name__ == "__main__":
    main()
