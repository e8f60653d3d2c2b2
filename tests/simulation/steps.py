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
