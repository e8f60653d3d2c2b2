"""A loaded model, as the rest of the worker sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.models.rounding import FULL_PRECISION

# Executes a model on one feed. Returns its outputs in order, as arrays that later calls leave alone.
Execute = Callable[[Mapping[str, Array]], list[Array]]


class ExecutionError(Exception):
    """What an `Execute` raises when the runtime refuses or fails. The text is the runtime's reason."""


@dataclass(frozen=True)
class Verdict:
    """Whether requests may share a batch, and which tensors then carry rows on their first axis.

    Inputs outside `row_inputs` must be equal for requests to share a batch. Outputs outside `row_outputs`
    do not depend on the rows, and go whole to every request.
    """

    batched: bool
    reason: str
    row_inputs: tuple[str, ...] = ()
    row_outputs: tuple[str, ...] = ()
    # A model exported for exactly this many rows; shorter batches are filled with copies of their last row.
    fixed_rows: int | None = None


@dataclass(frozen=True, eq=False)
class Servable:
    """What callers are told of a model or a function."""

    name: str
    version: str
    device: str
    provider: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True, eq=False)
class Model(Servable):
    config: ModelConfig
    verdict: Verdict
    run: Execute
    # Feeds that the model is known to accept: one for each of `config.image_sizes`, else one, or none if
    # no valid input could be made up. A batched model's have one row, or `fixed_rows`.
    samples: tuple[Feed, ...] = ()
    # The device computes apart from the CPU, so assembling the next batch during an execution saves time.
    accelerated: bool = False
    # How far rounding may move an answer on this device, for `rounding.same`.
    tolerance: float = FULL_PRECISION
    # How the model's own files say to prepare frames, by input name. An `images` table overrides these.
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    # Class names and the ONNX file's metadata, both in full. A class without a name has an empty one.
    labels: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    # What the model's files hold that is not used, and why.
    notes: tuple[str, ...] = ()
