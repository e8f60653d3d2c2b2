"""Opens a model on one set of providers, finds inputs that it takes, and tries whether it batches."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.devices.executing import choose_executes
from inferlane_worker.devices.names import CPU, CUDA, TENSORRT, Device
from inferlane_worker.devices.providers import Providers
from inferlane_worker.devices.session import open_session, placements, plain_execute
from inferlane_worker.devices.tensorrt import Profile, within
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.loading.batch_safety.trials import NO_TRIAL_INPUT, BatchTrials
from inferlane_worker.loading.batch_safety.verdict import TRUSTED
from inferlane_worker.loading.classes import find_classes
from inferlane_worker.loading.inspection import Inspection
from inferlane_worker.loading.makers.recipes import find_recipes
from inferlane_worker.loading.makers.sentence import find_text
from inferlane_worker.loading.samples import Sample, find_samples
from inferlane_worker.loading.step_samples import StepSamples
from inferlane_worker.models.files.ports import output_ports
from inferlane_worker.models.model import Execute, Model
from inferlane_worker.models.rounding import FULL_PRECISION
from inferlane_worker.models.signature import spatial_axes
from inferlane_worker.models.state.stepping import plan_steps
from inferlane_worker.models.verdict import Verdict

# Larger models get the fewest trial batches, as every trial row delays the start. Sizes decide this, not
# measured time, so that all workers reach the same verdict.
_THOROUGH_MODEL_BYTES = 4 << 20
_THOROUGH_ROW_ELEMENTS = 16_384
_THOROUGH_ROWS = 6
# The time limit for one trial of a graph with a Loop.
_LOOP_LIMIT_S = 5.0
_IN_PARTS = "TensorRT runs it in several parts, whose engines onnxruntime may build again at each start"

# Gives feeds that run, with images of this height and width if one is given.
_Find = Callable[[tuple[int, int] | None], Iterator[Sample]]


@dataclass(frozen=True)
class Placement:
    device: Device
    providers: Providers
    threads: int
    # How far rounding may move an answer there, for `rounding.same`.
    tolerance: float
    # The only shapes that it takes, if there are such limits.
    profile: Profile | None = None


def open_model(
    name: str, config: ModelConfig, inspection: Inspection, placement: Placement
) -> tuple[Model, Execute]:
    """The model, and a way to run made-up inputs through it. Raises SetupError."""
    device, providers, threads = placement.device, placement.providers, placement.threads
    tolerance, profile = placement.tolerance, placement.profile
    # A free axis can take any number of sizes, except the batch axis, which `max_batch` bounds.
    judged = inspection.verdict
    bounded = judged.axes(judged.row_inputs) if config.batching != "off" else {}
    few_shapes = _are_fixed(inspection.inputs, bounded)
    open_on = partial(open_session, inspection.source, config.path, threads=threads, few_shapes=few_shapes)
    session = open_on(providers)
    outputs = output_ports(inspection.outputs, session.get_outputs())
    stepping = plan_steps(config, inspection.inputs, outputs, judged)
    executes = choose_executes(
        session,
        open_on,
        providers,
        inspection.traits,
        few_shapes=few_shapes,
        steady_outputs=judged.batched and _are_fixed(outputs, judged.axes(judged.row_outputs)),
        loop_limit_s=min(config.run_timeout_s, _LOOP_LIMIT_S),
    )
    limits = profile.limits if profile else {}
    run, trial = (stepping.around(within(limits, each)) for each in (executes.serving, executes.trial))

    trials = BatchTrials(trial, stepping.verdict, stepping.output_names, tolerance)
    recipes = find_recipes(inspection.metadata, inspection.side_files, stepping.inputs, stepping.outputs)
    row_axes = judged.axes(judged.row_inputs) or {
        port.name: config.row_axis.get(port.name, 0) for port in stepping.inputs
    }
    steps = StepSamples(trial, stepping, row_axes) if stepping.slots else None
    find = (
        steps.find
        if steps
        else partial(find_samples, trial, stepping.inputs, row_axes, usual=profile.usual if profile else {})
    )
    samples, to_try = _samples(find, inspection, config, recipes)
    slots = steps.slots() if steps else ()
    to_try += steps.first_steps[:1] if steps else ()
    if inspection.exported:
        original, rows = inspection.exported
        unfreed = open_session(original, config.path, [(CPU, {})], threads, few_shapes=False)
        exported = stepping.around(plain_execute(unfreed))
        if fault := trials.differs_from(exported, rows, to_try[0]) if to_try else NO_TRIAL_INPUT:
            raise SetupError(f"its batch axis cannot be freed: {fault}; remove free_batch_axis")
    has_room = all(
        limits[each][1][axis] >= _THOROUGH_ROWS for each, axis in bounded.items() if each in limits
    )
    verdict = _confirmed(inspection, config, trials, to_try, has_room)
    shown = samples[0].outputs[: len(stepping.outputs)] if samples else None
    shapes = [array.shape for array in shown] if shown else [port.shape for port in stepping.outputs]
    detect, labels, note = find_classes(
        config, inspection, stepping.outputs, shapes, next(iter(samples), None)
    )
    text = find_text(config, inspection.side_files, stepping.inputs, stepping.outputs, shapes)
    traits = inspection.traits
    has_layers = (traits.has_convolutions or traits.has_products) and not traits.is_quantized
    in_parts = _IN_PARTS if profile and placements(session).count(TENSORRT) > 1 else None
    model = Model(
        name=name,
        config=config,
        version=_version(inspection.source.version, config, labels),
        device=device.label,
        provider=providers[0][0],
        inputs=stepping.inputs,
        outputs=stepping.outputs,
        verdict=verdict,
        run=run,
        samples=tuple(sample.feed for sample in samples),
        accelerated=not device.on_host,
        tolerance=tolerance,
        recipes=recipes,
        labels=labels,
        detect=detect,
        text=text,
        metadata=inspection.metadata,
        notes=tuple(filter(None, (note, in_parts))),
        slots=slots,
        run_on_device=within(limits, executes.on_device) if executes.on_device and not slots else None,
        has_float32_layers=has_layers and tolerance == FULL_PRECISION,
        replans=providers[0][0] == CUDA and traits.has_convolutions,
        # A request lacks its stream's context, so only the execution can check that input.
        shape_limits={each: shapes for each, shapes in limits.items() if each not in config.context},
    )
    return model, trial


def _version(version: str, config: ModelConfig, labels: tuple[str, ...]) -> str:
    """The tables that change what a model's answers mean count as its files do."""
    if not (config.labels or config.detect or config.text or config.precision):
        return version
    meaning = repr((version, labels, config.detect, config.text)) + (config.precision or "")
    return hashlib.sha256(meaning.encode()).hexdigest()[: len(version)]


def _are_fixed(ports: Sequence[Port], row_axes: Mapping[str, int]) -> bool:
    """Whether every axis has a fixed size, apart from the `row_axes`."""
    return all(
        port.shape is not None
        and all(isinstance(size, int) or i == row_axes.get(port.name) for i, size in enumerate(port.shape))
        for port in ports
    )


def _samples(
    find: _Find, inspection: Inspection, config: ModelConfig, recipes: Mapping[str, Recipe]
) -> tuple[list[Sample], list[Sample]]:
    """The feeds to warm up with, and those for the batching trials."""
    if not config.image_sizes:
        # A transformer with free axes may run only at the size that its makers give.
        tables = [recipe.config for recipe in recipes.values()]
        sizes = [None, *((table.height, table.width) for table in tables if table.height and table.width)]
        found = chain.from_iterable(map(find, sizes))
        samples = list(islice(found, 1))
        more = inspection.verdict.batched and samples and _is_small(inspection, samples[0])
        return samples, [*samples, *islice(found, 1 if more else 0)]
    by_size = {size: next(find(size), None) for size in config.image_sizes}
    samples = [sample for sample in by_size.values() if sample]
    if samples and len(samples) < len(by_size):
        height, width = next(size for size, sample in by_size.items() if not sample)
        raise SetupError(f"it fails at {height}x{width} but runs at other sizes; remove it from image_sizes")
    return samples, sorted(samples, key=_elements)[:2]


def _elements(sample: Sample) -> int:
    return sum(array.size for array in sample.feed.values())


def _is_small(inspection: Inspection, sample: Sample) -> bool:
    size = sum(map(len, (inspection.source.data, *inspection.source.weights.values())))
    return size <= _THOROUGH_MODEL_BYTES and _elements(sample) <= _THOROUGH_ROW_ELEMENTS


def _confirmed(
    inspection: Inspection,
    config: ModelConfig,
    trials: BatchTrials,
    samples: Sequence[Sample],
    has_room: bool,
) -> Verdict:
    """`has_room` says that the device takes the largest of the trial batches."""
    verdict = trials.verdict
    if config.batching == "off":
        return Verdict(False, 'batching = "off"')
    if not verdict.batched:
        return verdict
    if config.batching == "on":
        return _trusted(verdict, trials, samples[0]) if samples else verdict
    if not samples:
        sizes = "image_sizes, or " if any(map(spatial_axes, inspection.inputs)) else ""
        return Verdict(False, f'{NO_TRIAL_INPUT}; set {sizes}batching = "on" to skip the trials')
    for sample in samples:
        if fault := trials.fault(sample, thorough=has_room and _is_small(inspection, sample)):
            return Verdict(False, fault)
    return verdict


def _trusted(verdict: Verdict, trials: BatchTrials, sample: Sample) -> Verdict:
    """With `batching = "on"` a failed trial does not stop batching, but the reason reports it."""
    if fault := trials.misshapen(sample.outputs, verdict.fixed_rows or 1):
        return Verdict(False, f'batching = "on", but {fault}')
    if not (fault := trials.fault(sample, thorough=False)):
        return verdict
    doubted = verdict.reason.startswith(TRUSTED)
    return replace(verdict, reason=f"{verdict.reason}, and {fault}" if doubted else f"{TRUSTED} {fault}")
