"""A loaded model, as the rest of the worker sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.model_info import Accuracy, Port
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.models.rounding import FULL_PRECISION
from inferlane_worker.models.slots import Slot
from inferlane_worker.models.text_recipe import TextRecipe
from inferlane_worker.models.verdict import Verdict

# Executes a model on one feed. Returns its outputs in order, as arrays that later calls leave alone.
Execute = Callable[[Mapping[str, Array]], list[Array]]
ShapeLimits = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]


class ExecutionError(Exception):
    """What an `Execute` raises when the runtime refuses or fails. The text is the runtime's reason."""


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
    # Takes `inputs` and the `slots`. Gives `outputs`, and then the next value of each slot.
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
    # Its `detect` table, with the kind filled in if its files give that.
    detect: Detect = field(default_factory=Detect)
    # For a model that takes tokens: how it takes text, or why it does not.
    text: TextRecipe | str | None = None
    # What the model's files hold that is not used, and why.
    notes: tuple[str, ...] = ()
    # Why it is on none of the devices that are listed before its own.
    fallbacks: tuple[str, ...] = ()
    # The tensors of a stream's state, which `inputs` and `outputs` leave out.
    slots: tuple[Slot, ...] = ()
    # Like `run`, for a device with memory of its own: it leaves its outputs there, and takes such outputs.
    # Those have a shape and a dtype, and `np.asarray` copies them to the host.
    run_on_device: Execute | None = None
    accuracy: Accuracy | None = None
    # It has convolutions or matrix products, and computes them at full precision.
    has_float32_layers: bool = False
    # The device plans its work again whenever an input's shape changes, which takes time.
    replans: bool = False
    # The smallest and largest shape of each input, if the device takes only those between.
    shape_limits: ShapeLimits = field(default_factory=dict)

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots)

    @cached_property
    def output_axes(self) -> tuple[tuple[str, int | None], ...]:
        """The name of each array that `run` gives, and its row axis if it has rows."""
        names = [*(port.name for port in self.outputs), *(slot.output for slot in self.slots)]
        axes = self.verdict.axes(self.verdict.row_outputs)
        return tuple((name, axes.get(name)) for name in names)
