"""Puts Silero's voice detector and pyannote's sample call (both MIT) into `.cache/`, through pip."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FILES = Path(__file__).parent / ".cache"
WHEELS = {
    "silero-vad==6.3": {"silero_vad.onnx": "silero_vad/data/silero_vad.onnx"},
    "pyannote-audio==4.2.0": {
        "call.wav": "pyannote/audio/sample/sample.wav",
        "call.rttm": "pyannote/audio/sample/sample.rttm",
    },
}

FILES.mkdir(exist_ok=True)
for requirement, members in WHEELS.items():
    if all((FILES / name).exists() for name in members):
        continue
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        subprocess.run([*pip, "--dest", folder, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            for name, member in members.items():
                (FILES / name).write_bytes(wheel.read(member))
