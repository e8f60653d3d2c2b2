"""Run as a program, where transformers is installed: prepares pictures with its own image processors.

Each argument is a folder with a preprocessor_config.json. Each picture in its pictures.npz becomes an array
of the same name in its expected.npz.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor

for folder in map(Path, sys.argv[1:]):
    processor = AutoImageProcessor.from_pretrained(folder, use_fast=False)
    expected = {
        name: processor(Image.fromarray(pixels), return_tensors="np")["pixel_values"]
        for name, pixels in np.load(folder / "pictures.npz").items()
    }
    np.savez(folder / "expected.npz", **expected)
