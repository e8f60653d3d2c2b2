"""Writes ten bundled MNIST digits as headerless files of 28x28 little-endian float32, and the model for them.

python examples/raw_digits/write_digits.py FOLDER
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

data, folder = files("inferlane_cli") / "data", Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "digits.onnx").write_bytes((data / "digits.onnx").read_bytes())
with np.load(data / "digits.npz") as digits:
    for number, (image, label) in enumerate(zip(digits["images"][:10], digits["labels"], strict=False)):
        (image / 255).astype("<f4").tofile(folder / f"{number}-is-{label}.raw")
