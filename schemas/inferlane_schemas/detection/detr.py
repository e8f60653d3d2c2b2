"""The heads of the DETR family. They give one box for each object, so their makers suppress none.

DETR scores a query by a softmax whose last column means "no object". RF-DETR and most other successors score
each class by a sigmoid, and have no such column. The shapes are the same, but the background differs: DETR
gives it a high last logit, and the others give it negative logits throughout.
"""

from collections.abc import Iterator

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection import heads
from inferlane_schemas.detection.heads import Candidates, Head, WrongHead, check_scores, corners, require

# Published models have 100 queries or more. With far fewer, they need not be mostly background.
_MANY_QUERIES = 50
# RF-DETR keeps this many of the best pairs of query and class.
_SELECTED = 300


def dfine(head: Head) -> Iterator[Candidates]:
    outputs = head.named("labels", "boxes", "scores") or head.outputs
    require(len(outputs) == 3)
    labels, boxes, scores = outputs
    require(scores.ndim == 2 and labels.shape == scores.shape and boxes.shape == (*scores.shape, 4))
    check_scores(scores, "the outputs must be in that order, or have the names labels, boxes and scores")
    if not heads.are_whole(labels):
        raise WrongHead("its labels are not class numbers")
    for image in zip(boxes, scores, labels, strict=True):
        yield Candidates(*image, False)


def _queries(head: Head, boxes_first: bool) -> Iterator[tuple[Array, Array]]:
    """Each image's corners and logits. `boxes_first` is the makers' order, for when nothing else tells."""
    pair = (
        head.named("pred_boxes", "logits")
        or head.named("pred_boxes", "pred_logits")
        or head.named("dets", "labels")
    )
    if not pair:
        require(len(head.outputs) == 2)
        pair = head.outputs if boxes_first else head.outputs[::-1]
        if pair[0].shape[-1:] != (4,):
            pair = pair[::-1]
    all_boxes, all_logits = pair
    require(all_logits.ndim == 3 and all_logits.shape[2] and all_boxes.shape == (*all_logits.shape[:2], 4))
    for boxes, logits in zip(all_boxes, all_logits, strict=True):
        if ((boxes < -1) | (boxes > heads.MAX_SHARE)).any(axis=1).sum() > len(boxes) / 2:
            raise WrongHead("its boxes are not centres and sizes from 0 to 1")
        if len(logits) >= _MANY_QUERIES and logits.any() and logits.min() >= 0 and logits.max() <= 1:
            raise WrongHead("it gives scores from 0 to 1, and not logits; export it without that last step")
        yield corners(boxes[:, :2], boxes[:, 2:]) * ([head.width, head.height] * 2), logits


def rfdetr(head: Head) -> Iterator[Candidates]:
    for boxes, logits in _queries(head, boxes_first=True):
        if len(logits) >= _MANY_QUERIES and (logits[:, -1] > 0).mean() > 0.95:
            raise WrongHead('its last column means "no object", as in DETR; use the kind detr')
        head.class_counts.add(logits.shape[1])
        scores = 1 / (1 + np.exp(-logits))
        # One query can be an object of several classes.
        queries, classes = np.nonzero(scores >= head.min_score)
        best = np.argsort(-scores[queries, classes], kind="stable")[:_SELECTED]
        queries, classes = queries[best], classes[best]
        yield Candidates(boxes[queries], scores[queries, classes], classes, False)


def detr(head: Head) -> Iterator[Candidates]:
    for boxes, logits in _queries(head, boxes_first=False):
        require(logits.shape[1] > 1)
        head.class_counts.add(logits.shape[1] - 1)
        peaks = logits.max(axis=1, keepdims=True)
        if len(logits) >= _MANY_QUERIES and ((peaks[:, 0] < 0) & (logits[:, -1] < peaks[:, 0])).mean() > 0.25:
            raise WrongHead('it has no column for "no object", like RF-DETR and RT-DETR; use the kind rfdetr')
        powers = np.exp(logits - peaks)
        shares = powers[:, :-1] / powers.sum(axis=1, keepdims=True)
        yield Candidates(boxes, shares.max(axis=1), shares.argmax(axis=1), False)
