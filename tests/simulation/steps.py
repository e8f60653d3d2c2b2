"""The functions of the simulated pipelines."""

import numpy as np


def rows(x):
    return [{"y": row} for row in x[:, None]]


def concatenate(x):
    return {"y": np.concatenate(x)}


def same(x):
    return {"y": x}


def side_by_side(a, b):
    return {"y": np.concatenate([a.ravel(), b.ravel()])[None].astype(np.float64)}


def fails_late(x):
    """Whether `tally` makes the node after it fail."""
    return x.reshape(-1, x.shape[-1])[-1, 0] % 700 == 0


def tally(x, state, request, before=()):
    """Sums a mark for each seq, and the first value of each request's last row. `before` is passed on."""
    assert request.timestamp == request.seq / 2, "a function was told of another request"
    sums = np.array([4**request.seq, x.reshape(-1, x.shape[-1])[-1, 0]]) + (state["sums"] if state else 0)
    return {
        "y": np.concatenate([[-int(fails_late(x))], sums, np.ravel(before)]).astype(int)[None],
        "state": {"sums": sums},
    }


def row_crops(frame):
    """An invalid request is an array, and goes on to the model that refuses it."""
    if isinstance(frame, np.ndarray):
        return rows(frame)
    return [{"y": frame.crop(0, row, frame.width, 1)} for row in range(frame.height)]


def as_image(crop):
    """The pixels are the bytes of one row of the request."""
    row = crop if isinstance(crop, np.ndarray) else crop.to_planes()[0].ravel().view(np.int64)
    return {"y": row.reshape(1, 1, 1, -1)}


def as_row(index):
    return {"y": index[None]}


def as_text(x):
    """A text for each row. They differ in length, so some share a padded batch and some do not."""
    if x.dtype != np.int64:
        return {"y": x}
    return {"y": np.array([" ".join(map(str, [*row, *[0] * (14 + row[-1] % 5)])) for row in x], object)}


def as_numbers(embedding, x):
    return {"y": embedding[:, : x.shape[1]].astype(np.int64)}
