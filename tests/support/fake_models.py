"""Models made of a Python function, for driving the worker's classes without a runtime."""

from pathlib import Path

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.models.model import ExecutionError, Model
from inferlane_worker.models.state.stepping import plan_steps
from inferlane_worker.models.state.tables import check_names
from inferlane_worker.models.verdict import Verdict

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
    """With `state` or `context`, give `run`, `verdict` and the ports as the graph would have them."""
    settings = ModelConfig(path=Path(name), **config)
    check_names(settings, inputs, [port.name for port in outputs])
    steps = plan_steps(settings, inputs, outputs, verdict)
    described = (name, "v1", "cpu", "fake", steps.inputs, steps.outputs)
    return Model(*described, settings, steps.verdict, steps.around(run), samples, slots=steps.slots)
