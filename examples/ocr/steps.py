"""What happens between the three models. The page is taken to be about level, or upside down."""

from pathlib import Path

import cv2
import numpy as np

LINE_HEIGHT = 48
SAMPLE_WIDTH = 192


def _tensor(rgb, width, height):
    """As all three models take it: BGR from -1 to 1, [1,3,height,width]."""
    bgr = cv2.resize(rgb, (width, height))[..., ::-1]
    return np.ascontiguousarray(bgr.transpose(2, 0, 1)[None], np.float32) / 127.5 - 1


def prepare(page):
    height, width = (max(32, round(size / 32) * 32) for size in page.shape[1:3])
    return {"x": _tensor(page[0], width, height)}


def crop(page, heat):
    """A member for each line, from the top down. The detector marks only a line's core, so boxes grow."""
    size = np.array(page.shape[2:0:-1])
    marked = cv2.resize(heat[0, 0], size.tolist()) > 0.3
    _, _, blobs, _ = cv2.connectedComponentsWithStats(marked.astype(np.uint8))
    members = []
    for x, y, w, h, area in sorted(blobs[1:].tolist(), key=lambda blob: blob[1]):
        if min(w, h) < 4:
            continue
        margin = round(0.7 * area / (w + h))
        box = np.clip([x - margin, y - margin, x + w + margin, y + h + margin], 0, np.tile(size, 2))
        pixels = page[0, box[1] : box[3], box[0] : box[2]]
        width = max(SAMPLE_WIDTH, LINE_HEIGHT * pixels.shape[1] // pixels.shape[0])
        line, middle = _tensor(pixels, width, LINE_HEIGHT), (width - SAMPLE_WIDTH) // 2
        members.append({"box": box, "line": line, "sample": line[..., middle : middle + SAMPLE_WIDTH]})
    return members


def vote(scores):
    """Gets a list, with each line's scores. One line alone is often misjudged."""
    return {"upside_down": np.array(bool(scores) and np.median(scores, axis=0)[0, 1] > 0.9)}


def turn(line, upside_down):
    return {"line": line[..., ::-1, ::-1].copy() if upside_down else line}


class Spell:
    """Greedy CTC decoding. A class, so that each worker reads the alphabet once."""

    def __init__(self):
        letters = (Path(__file__).parent / ".cache/alphabet.txt").read_text("utf-8")
        self.alphabet = ["", *letters.rstrip("\n").split("\n"), " "]

    def __call__(self, scores):
        best = scores[0].argmax(axis=1)
        changes = best[np.diff(best, prepend=0) != 0]
        return {"text": np.array("".join(self.alphabet[index] for index in changes), object)}
