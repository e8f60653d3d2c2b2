"""Frames prepared with no configuration, against the image processors of transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from inferlane import Frame
from inferlane_schemas.arrays.image_decoding import Photo
from inferlane_worker.loading.makers.processors import PROCESSORS
from tests.support import real_models
from tests.support.graphs import bare
from tests.support.images import noise, served_frames, served_with
from tests.support.service import serve

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]
MAKERS_PIXELS = Path(real_models.__file__).with_name("makers_pixels.py")
CLIPS = ("bigbuckbunny.mp4", "bikes.mp4", "carphone_pristine.mp4")


def by_transformers(folders, pictures):
    """For each folder, the tensor that its processor makes of each picture."""
    for folder in folders:
        np.savez(folder / "pictures.npz", *pictures)
    command = [sys.executable, "-P", MAKERS_PIXELS, *folders]
    subprocess.run(command, env=real_models.transformers_environment(), check=True)
    return [list(np.load(folder / "expected.npz").values()) for folder in folders]


def test_each_processor_is_followed_with_its_defaults_and_with_other_settings(tmp_path):
    other = {"resample": 3, "rescale_factor": 0.01, "image_mean": [0.1, 0.2, 0.3], "do_normalize": True}
    folders = []
    # That one processor cannot be imported without torch.
    for name in sorted(PROCESSORS.keys() - {"DeformableDetr"}):
        size = {"height": 240, "width": 301} if name in ("Siglip", "RTDetr") else 261
        for settings in ({}, other | {"size": size, "max_size": 500, "crop_size": 200, "crop_pct": 0.9}):
            # The defaults of MobileViT's processor crop more than there is, which no published model does.
            if settings or name != "MobileViT":
                folders.append(tmp_path / str(len(folders)))
                folders[-1].mkdir()
                content = settings | {"image_processor_type": f"{name}ImageProcessor"}
                (folders[-1] / "preprocessor_config.json").write_text(json.dumps(content))
    pictures = [noise(301, 453, 3), noise(517, 233, 3), noise(60, 351, 3)]

    for folder, tensors in zip(folders, by_transformers(folders, pictures), strict=True):
        served = served_with(folder)
        level = 1 / np.mean(served.recipes["pixel_values"].config.std)
        for picture, expected in zip(pictures, tensors, strict=True):
            got = served_frames(served, Frame.rgb(picture))
            assert got.shape == expected.shape
            # Pillow rounds between its two passes, and chooses their order by the sizes.
            assert np.abs(got - expected).mean() < level / 2, (
                folder / "preprocessor_config.json"
            ).read_text()


def real_pictures():
    """Each as its kind, the frame to send, and the RGB pixels for the makers' processor."""
    for path in real_models.photos():
        pixels = Photo(path.read_bytes()).pixels()
        yield "photos", Frame.encoded(path.read_bytes()), np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    for name in CLIPS:
        with av.open(real_models.clip(name)) as video:
            for frame in (frame for number, frame in enumerate(video.decode(video=0)) if number % 5 == 0):
                rgb, planes = frame.to_ndarray(format="rgb24"), frame.to_ndarray(format="yuv420p")
                yield "video as RGB", Frame.rgb(rgb), rgb
                yield "video as I420", Frame.from_buffer(planes, "i420", frame.width, frame.height), rgb


def test_resnet_50_gives_the_top_class_of_its_own_image_processor(tmp_path):
    path = real_models.microsoft_resnet()
    kinds, frames, pictures = zip(*real_pictures(), strict=True)
    shutil.copy(path.with_name("preprocessor_config.json"), tmp_path)
    [tensors], run = by_transformers([tmp_path], pictures), bare(path)
    expected = np.array([run({"x": tensor})["y"].argmax() for tensor in tensors])

    with serve(path) as service, service.client() as client:
        got = np.array([result.outputs["y"].argmax() for result in client.map("resnet", frames)])
        [info] = (model["info"] for model in client.status()["models"])

    agreement = {kind: (got == expected)[np.array(kinds) == kind] for kind in dict.fromkeys(kinds)}
    print({kind: f"{same.sum()} of {len(same)}" for kind, same in agreement.items()})
    assert all(same.mean() >= 0.95 for same in agreement.values())
    assert info["labels"][got[[path.name for path in real_models.photos()].index("coffee.png")]] == "espresso"
