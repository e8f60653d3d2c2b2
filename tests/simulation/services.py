"""The simulated service's models and pipelines, and what each must answer."""

import dataclasses
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from inferlane_schemas.config.tables import BrokerConfig, Config, ModelConfig, NodeConfig, PipelineConfig
from inferlane_schemas.pipelines.graph import compile_graphs, function_specs
from inferlane_schemas.wire.common import ANY
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.model_info import Port, TextInfo
from inferlane_worker.functions.function import Function
from inferlane_worker.models.model import Verdict
from inferlane_worker.models.text_recipe import IDS, MASK, TextRecipe
from inferlane_worker.running.warmup import warm_up
from tests.simulation.steps import side_by_side
from tests.support.fake_models import BY_ROWS, SINGLY, X, answer_to, doubler, fake_model
from tests.support.paths import ROOT

# A request that holds this value kills the worker that runs it, or hangs there.
POISON = -2
RUN_TIMEOUT_S = 0.6
# A model and a pipeline that come and go.
GUESTS = ("guest", "visit")
# How many times larger than its input a wide result is.
WIDENING = 1000
_WITH_STATE = Verdict(True, "its rows are independent", ("x", "sums"), ("y", "next"))
_FINDER = Verdict(True, "its rows are independent", ("x",), ("labels", "boxes", "scores"))
_MIXER = Verdict(True, "its rows are independent", ("x", "less"), ("y",))
_ENCODER = Verdict(True, "its rows are independent", (IDS, MASK), ("y",))
_PAIR = Verdict(False, "it has two inputs")


def widened(y):
    return np.tile(y, (1, WIDENING))


def widened_at_times(y):
    """Its size cannot be known from the request's shape, or from earlier results."""
    return widened(y) if y[0, -1] // 1000 % 2 else y


# For each model or pipeline that takes one request at a time: the right answer to `x`.
ANSWERS = {
    "batched": answer_to,
    "single": answer_to,
    "wide": lambda x: widened(answer_to(x)),
    "erratic": lambda x: widened_at_times(answer_to(x)),
    "chain": lambda x: answer_to(answer_to(x)),
    "fan": answer_to,
    "nested": lambda x: widened(answer_to(answer_to(x))),
}
# These are used by fewer seeds.
RARE_ANSWERS = {"linked": lambda x: answer_to(answer_to(x)), "linked rows": answer_to, "texts": answer_to}
GUEST_ANSWERS = {"guest": answer_to, "visit": lambda x: answer_to(answer_to(x))}


def summed(x, sums):
    """The model with state. Each row of `x` begins with its context, and ends with its seq plus 1."""
    sums = sums + np.stack([4 ** ((x[:, -1] - 1) % 26), x[:, 1]], axis=1)
    return [np.concatenate([sums, x[:, :1]], axis=1), sums]


def found_in(image):
    """A detector's labels, boxes and scores. It finds an object for each value. The class is the answer."""
    labels = doubler({"x": image[:, 0, 0]})[0]
    scores = np.broadcast_to(np.linspace(1, 0.5, labels.shape[1]), labels.shape)
    return [labels, np.broadcast_to([0, 0, 1, 1], (*labels.shape, 4)), scores]


FRAME_ANSWERS = {"camera": answer_to}
FIRST_ANSWERS = {"summing": lambda x: summed(np.pad(x, ((0, 0), (1, 0))), 0)[0]}
_MODELS = {"guest": (BY_ROWS, None), "batched": (BY_ROWS, None), "single": (SINGLY, None)}
_MODELS |= {"wide": (BY_ROWS, widened), "erratic": (SINGLY, widened_at_times)}


class Tokenizer:
    """Each word is a number, which is its own token."""

    def encode_batch(self, texts, **_):
        return [SimpleNamespace(ids=list(map(int, text.split())), type_ids=[]) for text in texts]


_RECIPE = TextRecipe(TextInfo("embedding", 3, 64, "cls"), Tokenizer(), 0, 1000, 0, None)


def _step(name, *inputs, **keys):
    return NodeConfig(function=f"tests.simulation.steps:{name}", inputs=list(inputs), outputs=["y"], **keys)


def _pipeline(inputs, nodes, **keys):
    return PipelineConfig(inputs, {"y": f"{list(nodes)[-1]}.y"}, nodes, folder=ROOT, **keys)


class SmallBroker(BrokerConfig):
    """The configuration counts in megabytes, which requests this small would never fill."""

    max_bytes: int = 1 << 20

    @property
    def max_queue_bytes(self):
        return self.max_bytes


def configure(names, broker, scatter, window, join, joined_window):
    """A service that has these models and pipelines, and those that they are made of."""
    pipelines = {
        "chain": _pipeline(
            ["x"],
            {
                "same": _step("same", "x", scatter=scatter),
                "first": NodeConfig(model="batched", inputs=["same.y"], scatter=scatter),
                "second": NodeConfig(model="single", inputs=["first.y"]),
            },
        ),
        "fan": _pipeline(
            ["x"],
            {
                "rows": _step("rows", "x", fan_out=True),
                "each": NodeConfig(model="batched", inputs=["rows.y"]),
                "all": _step("concatenate", "each.y", gather=True),
            },
        ),
        "nested": _pipeline(
            ["x"], {"inner": NodeConfig(pipeline="fan"), "last": NodeConfig(model="wide", inputs=["inner.y"])}
        ),
        # Chains. `mixer` undoes `tripler`, so a request fails or crashes in the chain's second model.
        "linked": _pipeline(
            ["x"],
            {
                "same": _step("same", "x"),
                "first": NodeConfig(model="tripler", inputs=["same.y"]),
                "second": NodeConfig(model="mixer", inputs=["first.y", "x"]),
                "third": NodeConfig(model="batched", inputs=["second.y"]),
            },
        ),
        "linked rows": _pipeline(
            ["x"],
            {
                "rows": _step("rows", "x", fan_out=True),
                "first": NodeConfig(model="tripler", inputs=["rows.y"]),
                "second": NodeConfig(model="mixer", inputs=["first.y", "rows.y"]),
                "all": _step("concatenate", "second.y", gather=True),
            },
        ),
        "texts": _pipeline(
            ["x"],
            {
                "text": _step("as_text", "x"),
                "embed": NodeConfig(model="encoder", inputs={"text": "text.y"}),
                "numbers": _step("as_numbers", "embed.embedding", "x"),
            },
        ),
        "camera": _pipeline(
            ["x"],
            {
                "same": _step("same", "x", frames=True, scatter=scatter),
                "crops": _step("row_crops", "same.y", frames=True, fan_out=True),
                "image": _step("as_image", "crops.y", frames=True),
                "find": NodeConfig(model="finder", inputs=["image.y"], detect=Detect("dfine")),
                "row": _step("as_row", "find.index"),
                "all": _step("concatenate", "row.y", gather=True),
            },
        ),
        "windowed": _pipeline(["x"], {"same": _step("same", "x")}, windows={"x": window}),
        "tracked": _pipeline(
            ["x"],
            {
                "same": _step("same", "x", scatter=scatter),
                "sums": NodeConfig(model="summing", inputs=["same.y"]),
                "tally": replace(
                    _step("tally", state=True, request=True), inputs={"x": "x", "before": "sums"}
                ),
                "last": NodeConfig(model="single", inputs=["tally.y"]),
            },
        ),
        "enclosed": _pipeline(
            ["x"],
            {
                "inner": NodeConfig(pipeline="tracked"),
                "same": _step("same", "inner.y"),
            },
        ),
        "sliding": _pipeline(
            ["x"], {"tally": _step("tally", "x", state=True, request=True)}, windows={"x": joined_window}
        ),
        "meeting": _pipeline(
            ["a", "b"], {"both": _step("side_by_side", "a", "b")}, windows={"a": joined_window}, join=join
        ),
    }
    names = {*names, "batched"} | ({"fan", "wide"} if "nested" in names else set())
    names |= {"single"} if "chain" in names else set()
    names |= {"tracked", "summing", "single"} if {"tracked", "enclosed"} & names else set()
    names |= {"finder"} if "camera" in names else set()
    names |= {"tripler", "mixer"} if {"linked", "linked rows"} & names else set()
    names |= {"encoder"} if "texts" in names else set()
    models = {name: ModelConfig(Path(name)) for name in _MODELS} | {
        "pair": ModelConfig(Path("pair"), join=join)
    }
    models |= {name: ModelConfig(Path(name)) for name in ("summing", "finder", "tripler", "mixer", "encoder")}
    tables = [{name: each for name, each in table.items() if name in names} for table in (models, pipelines)]
    return Config(*tables, broker=broker)


def with_guests(config):
    nodes = {
        "same": _step("same", "x"),
        "first": NodeConfig(model="guest", inputs=["same.y"]),
        "second": NodeConfig(model="batched", inputs=["first.y"]),
    }
    models, pipelines = {"guest": ModelConfig(Path("guest"))}, {"visit": _pipeline(["x"], nodes)}
    return replace(config, models=config.models | models, pipelines=config.pipelines | pipelines)


def rearranged(config):
    """Other graphs that give the same answers: each has a node of another name, and other scattering."""

    def renamed(pipeline):
        *nodes, (last, node) = pipeline.nodes.items()
        if not node.function:
            last = last.swapcase()
        node = replace(node, scatter="key" if node.scatter == "even" else "even")
        return replace(pipeline, nodes={**dict(nodes), last: node}, outputs={"y": f"{last}.y"})

    return replace(config, pipelines={name: renamed(each) for name, each in config.pipelines.items()})


def served_by(config, batching, before_execution, other_ports=()):
    """All that a worker serves. `before_execution` hears of each model's executions, with its settings.

    The models in `other_ports` take an optional input too, and answer as before.
    """

    def run(settings, then, feed):
        before_execution(feed["x"], settings)
        return [then(y) if then else y for y in doubler(feed)]

    def run_pair(feed):
        before_execution(feed["a"], {})
        return [side_by_side(**feed)["y"]]

    def run_summing(feed):
        before_execution(feed["x"], batching)
        doubler(feed)
        return summed(**feed)

    def run_finder(feed):
        before_execution(feed["x"], batching)
        return found_in(feed["x"])

    # Its sizes at times fit no other model's, and workers then refuse its chains.
    tripling = {"batch_sizes": [3]} if batching.get("batch_strategy") else batching

    def run_tripler(feed):
        before_execution(abs(feed["x"]), tripling)
        return [3 * feed["x"]]

    def run_mixer(feed):
        return run(batching, None, {"x": feed["x"] - 2 * feed["less"]})

    def run_encoder(feed):
        [y] = run(batching, None, {"x": feed[IDS][:, :3]})
        return [np.broadcast_to(y[:, None], (*feed[IDS].shape, 3))]

    served, limit = [], {"run_timeout_s": RUN_TIMEOUT_S}
    for name in config.models:
        if name == "pair":
            inputs = tuple(Port(port, "int64", ("N", "L")) for port in "ab")
            model = fake_model(run_pair, name, _PAIR, inputs, (Port("y", "float64", (1, "M")),), **limit)
        elif name == "finder":
            image, outputs = (
                Port("x", "int64", ("N", 1, 1, "L")),
                [Port(n, ANY, None) for n in _FINDER.row_outputs],
            )
            model = fake_model(run_finder, name, _FINDER, (image,), tuple(outputs), **batching, **limit)
        elif name == "tripler":
            model = fake_model(run_tripler, name, **tripling, **limit)
        elif name == "mixer":
            model = fake_model(run_mixer, name, _MIXER, (X, replace(X, name="less")), **batching, **limit)
            # As on CUDA, it keeps to a few sizes.
            model = dataclasses.replace(model, replans=True)
        elif name == "encoder":
            inputs = (replace(X, name=IDS), replace(X, name=MASK))
            model = fake_model(run_encoder, name, _ENCODER, inputs, **batching, **limit)
            model = dataclasses.replace(model, text=_RECIPE)
        elif name == "summing":
            ports = (
                (X, Port("sums", "int64", ("N", 2))),
                (Port("y", "int64", ("N", 3)), Port("next", "int64", ("N", 2))),
            )
            state = {"state": {"sums": "next"}, "context": {"x": 1}}
            model = fake_model(run_summing, name, _WITH_STATE, *ports, **state, **batching, **limit)
        else:
            verdict, then = _MODELS[name]
            settings = batching if verdict.batched else {}
            inputs = (X, Port("unused", "int64", (), optional=True))[: 1 + (name in other_ports)]
            model = fake_model(partial(run, settings, then), name, verdict, inputs, **settings, **limit)
        served.append(warm_up(model, float))
    specs = function_specs(compile_graphs(config))
    return served + [Function(name, spec, "cpu") for name, spec in specs.items()]
