"""Generated scenes with known paths, and measures of how well a tracker keeps their identities.

`python -m tests.support.scenes FIRST_SEED COUNT` prints the figures in docs/steps.md.
"""

import sys
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from inferlane.steps import track
from inferlane_worker.functions.arguments import pack_state, unpack_state

SIZE = np.array([1280, 720])
FALSE = -1


class Shot(NamedTuple):
    """One frame's detections. `truth` has each box's object, or FALSE."""

    seq: int
    time: float
    boxes: np.ndarray
    score: np.ndarray
    index: np.ndarray
    truth: np.ndarray


class Stepper:
    """Calls a step for one stream. With `packed`, its state goes through bytes, as in a worker."""

    def __init__(self, step, packed=True):
        self.step, self.packed, self.state, self.seq = step, packed, None, -1

    def __call__(self, *inputs, time=None, seq=None, frame_size=None):
        self.seq = self.seq + 1 if seq is None else seq
        request = SimpleNamespace(seq=self.seq, timestamp=time, frame_size=frame_size)
        outputs = self.step(*map(np.asarray, inputs), state=self.state, request=request)
        state = outputs.pop("state")
        self.state = unpack_state(pack_state(state)) if self.packed else state
        return outputs


def _path(rng, times, is_car):
    """Boxes [times,4] of one object, NaN before it comes. It heads through the middle, where paths cross."""
    height = rng.uniform(70, 150)
    size = np.array([2.2 if is_car else 0.4, 1]) * height * rng.uniform(0.9, 1.1, 2)
    # At 5 frames a second, a walker moves 30% to 70% of its width, and a runner more than its width.
    speed = height * (rng.uniform(2, 4) if is_car else rng.choice([rng.uniform(0.6, 1.4), 2.2], p=[0.9, 0.1]))
    start = rng.uniform(0, 1, 2)
    start[0 if is_car else rng.integers(2)] = rng.integers(2)
    across, down = (rng.uniform(0.3, 0.7, 2) - start) * SIZE
    age = times - rng.uniform(0, times[-1] - 4)
    heading = np.arctan2(down, across) + 0.4 * np.sin(age * rng.uniform(0.3, 1.2))
    pace = speed * (age > 0) * np.gradient(times)
    if not is_car and rng.random() < 0.3:
        # It stops within half a second, stands for a second, and goes on.
        pace *= np.clip(2 * np.abs(age - rng.uniform(2, 5)) - 1, 0, 1)
    centre = start * SIZE + np.cumsum(pace[:, None] * np.column_stack([np.cos(heading), np.sin(heading)]), 0)
    half = size / 2 * (0.75 + 0.5 * centre[:, 1:].clip(0, SIZE[1]) / SIZE[1])
    boxes = np.hstack([centre - half, centre + half])
    has_left = np.cumsum(((centre < 0) | (centre > SIZE)).any(axis=1)) > 0
    boxes[(age <= 0) | has_left] = np.nan
    return boxes


def scene(seed, fps, objects=20, seconds=15):
    """People and cars, as a poor detector sees them through a stream that drops a tenth of its frames.

    Each edge jitters by 3% of the box. One box in ten is missed, and one in seven has a low score. An object
    that is half covered by a nearer one scores low, and at 80% is missed. Half of the objects also vanish
    once for 0.4 to 1 s. A frame has one false box on average, and a fifth of those score high.
    """
    rng = np.random.default_rng(seed)
    times = (np.arange(seconds * fps) + rng.uniform(-0.1, 0.1, seconds * fps)) / fps
    classes = np.where(rng.random(objects) < 0.2, 2, 0)
    paths = np.stack([_path(rng, times, each == 2) for each in classes], axis=1)
    gap_start = times[np.isfinite(paths[..., 0]).argmax(axis=0)] + rng.uniform(1, 5, objects)
    gap_end = gap_start + rng.uniform(0.4, 1, objects) * (rng.random(objects) < 0.5)
    shots = []
    for seq in np.flatnonzero(rng.random(len(times)) >= 0.1):
        time = times[seq]
        truth = np.flatnonzero(np.isfinite(paths[seq, :, 0]) & ~((gap_start < time) & (time < gap_end)))
        boxes = paths[seq, truth]
        is_nearer = boxes[:, 3] > boxes[:, 3:]
        covered = (_shared(boxes, boxes) * is_nearer).max(axis=1, initial=0) / _areas(boxes)
        is_weak = (covered > 0.5) | (rng.random(len(truth)) < 1 / 7)
        score = np.where(is_weak, rng.uniform(0.15, 0.5, len(truth)), rng.uniform(0.5, 0.95, len(truth)))
        boxes = boxes + rng.normal(0, 0.03, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        found = (covered < 0.8) & (rng.random(len(truth)) >= 0.1)
        count = rng.poisson(1)
        corners = rng.uniform(0, SIZE, (count, 2))
        false = np.hstack([corners, corners + rng.uniform(70, 150, (count, 1)) * [0.4, 1]])
        boxes = np.vstack([boxes[found], false]).clip(0, np.tile(SIZE, 2))
        score = np.append(score[found], rng.uniform(0.1, 0.6, count))
        truth = np.append(truth[found], np.full(count, FALSE))
        order = np.argsort(-score)
        index = np.where(truth == FALSE, 0, classes[truth])
        shots.append(Shot(int(seq), float(time), boxes[order], score[order], index[order], truth[order]))
    return shots


def _areas(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def _shared(first, second):
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(axis=2)


def tracked(shots, timestamps=True, **options):
    step = Stepper(track(**options), packed=False)
    return [
        step(s.boxes, s.score, s.index, 0 * s.index, time=s.time if timestamps else None, seq=s.seq)["id"]
        for s in shots
    ]


def greedy(shots):
    """The baseline: each box takes the free track of its class whose last box overlaps it most, for 2 s."""
    last, answers, next_id = {}, [], 1
    for shot in shots:
        last = {key: seen for key, seen in last.items() if shot.time - seen[0] <= 2}
        keys, old = list(last), np.reshape([seen[1] for seen in last.values()], (-1, 4))
        shared = _shared(shot.boxes, old)
        overlap = shared / (_areas(shot.boxes)[:, None] + _areas(old) - shared)
        overlap *= shot.index[:, None] == [seen[2] for seen in last.values()]
        ids = np.full(len(shot.boxes), -1)
        while overlap.max(initial=0) > 0.1:
            box, column = np.unravel_index(overlap.argmax(), overlap.shape)
            ids[box], overlap[box], overlap[:, column] = keys[column], 0, 0
        for box in np.flatnonzero((ids < 0) & (shot.score >= 0.5)):
            ids[box], next_id = next_id, next_id + 1
        last |= {key: (shot.time, shot.boxes[box], shot.index[box]) for box, key in enumerate(ids) if key > 0}
        answers.append(ids)
    return answers


def measure(scenes, tracker):
    """Two measures over all the scenes.

    IDF1 pairs objects with ids one to one. It is twice the boxes that have their object's id, over the true
    boxes plus the boxes with any id. A true box without an id counts against it; a missed object does not.

    An object is whole if it has exactly one id throughout, and no other object ever has that id.
    """
    right = boxes = whole = objects = 0
    for shots in scenes:
        truth, ids = np.concatenate([shot.truth for shot in shots]), np.concatenate(tracker(shots))
        counts = np.zeros((truth.max() + 1, ids.max() + 2), int)
        for (each, key), count in Counter(zip(truth, ids, strict=True)).items():
            if each != FALSE and key >= 0:
                counts[each, key] = count
        right += counts[linear_sum_assignment(counts, maximize=True)].sum()
        boxes += (truth != FALSE).sum() + (ids >= 0).sum()
        owners = (counts > 0).sum(axis=0)
        whole += (((counts > 0) * owners).sum(axis=1) == 1).sum()
        objects += len(set(truth) - {FALSE})
    return float(2 * right / boxes), float(whole / objects)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    trackers = {"track": tracked, "no timestamps": lambda shots: tracked(shots, False), "greedy": greedy}
    for fps, objects in ((30, 20), (5, 20), (5, 60)):
        scenes = [scene(seed, fps, objects) for seed in range(first, first + count)]
        for name, tracker in trackers.items():
            idf1, whole = measure(scenes, tracker)
            print(f"{fps} fps, {objects} objects, {name}: IDF1 {idf1:.1%}, whole {whole:.1%}")
