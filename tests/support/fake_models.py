"""Models made of a Python function, for driving the worker's classes without a runtime."""

from pathlib import Path

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.models.model import ExecutionError, Model, Verdict

# A request that holds this value fails its execution.
BAD = -1
X = Port("x", "int64", ("N", "L"))
Y = Port("y", "int64", ("N", "L"))
BY_ROWS = Verdict(True, "its rows are independent", ("x",), ("y",))
SINGLY = Verdict(False, "its rows mix")


def answer_to(x):
    return 2 * x + 1


def doubler(feed):
    if BAD in feed["x"]:
        raise ExecutionError("bad value")
    return [answer_to(feed["x"])]


def fake_model(run=doubler, name="m", verdict=BY_ROWS, inputs=(X,), outputs=(Y,), samples=(), **config):
    settings = ModelConfig(path=Path(name), **config)
    return Model(name, "v1", "cpu", "fake", inputs, outputs, settings, verdict, run, samples)
