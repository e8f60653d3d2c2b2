"""Puts DETR into `.cache/detr`. Exporting it needs PyTorch, which goes into a temporary environment."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
_PACKAGES = ["torch==2.13.0", "transformers==4.57.6", "onnx", "pillow"]


@contextmanager
def with_torch(*more_packages, **variables):
    """Gives a function that runs Python, with PyTorch and transformers, on its arguments."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(HERE)} | variables
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        python = Path(folder, "bin", "python")
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, *_PACKAGES, *more_packages], env=environment, check=True)
        yield lambda *arguments: subprocess.run([python, "-P", *arguments], env=environment, check=True)


if __name__ == "__main__":
    with with_torch() as run:
        run(HERE / "export.py", HERE / ".cache" / "detr")
