"""The steps of `examples/ocr` in a plain script, on bare onnxruntime."""

import subprocess
import sys
from pathlib import Path

import cv2
import onnxruntime

from examples.ocr import steps

FOLDER = Path(steps.__file__).parent
FILES = FOLDER / ".cache"


def fetch_page():
    """Fetch the example's files. The page is RGB, [1,H,W,3]."""
    subprocess.run([sys.executable, FOLDER / "fetch.py"], check=True)
    return cv2.imread(str(FILES / "page.png"), cv2.IMREAD_COLOR_RGB)[None]


def reader(threads):
    """A function from a page to the box and text of each line."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Three sessions' idle threads would otherwise spin against each other.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    def model(name):
        session = onnxruntime.InferenceSession(FILES / name, options, providers=["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]

    detect, orient, read, spell = model("det.onnx"), model("cls.onnx"), model("rec.onnx"), steps.Spell()

    def read_page(page):
        members, lines = steps.crop(page, detect(steps.prepare(page)["x"])), []
        verdict = steps.vote([orient(member["sample"]) for member in members])
        for member in members:
            upright = steps.turn(member["line"], **verdict)["line"]
            lines.append((member["box"].tolist(), spell(read(upright))["text"].item()))
        return lines

    return read_page


def lines_of(outputs):
    """The pipeline's outputs, in the same form."""
    return [(box.tolist(), text.item()) for box, text in zip(outputs["boxes"], outputs["lines"], strict=True)]
