"""Prints each line of a picture with its box: python run.py [ENDPOINT [PICTURE]]"""

import sys
from pathlib import Path

from inferlane import Client, Frame

picture = Path(sys.argv[2]) if sys.argv[2:] else Path(__file__).parent / ".cache/page.png"

with Client(*sys.argv[1:2]) as client:
    client.wait_ready("ocr")
    outputs = client.infer("ocr", Frame.encoded(picture.read_bytes()))

for box, line in zip(outputs["boxes"], outputs["lines"], strict=True):
    print(box.tolist(), line)
