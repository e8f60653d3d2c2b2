"""`inferlane demo`: serves the bundled model, and measures it on held-out digits."""

from pathlib import Path

DATA = Path(__file__).parents[2] / "data"
MODEL = DATA / "digits.onnx"
