"""Loads a model onto a device."""

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING
from inferlane_worker.devices.binding import BoundExecute
from inferlane_worker.devices.index_checks import checking_indices
from inferlane_worker.devices.names import CPU, CUDA, OPENVINO, TENSORRT, Device, parse_devices
from inferlane_worker.devices.openvino import SmallInputGuard, renewed_after_failure, reporting_errors
from inferlane_worker.devices.providers import DeviceError, Providers, keeps_precision, providers_for
from inferlane_worker.devices.session import (
    Execute,
    check_device,
    limited_execute,
    open_session,
    plain_execute,
    shrinking_execute,
)
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.loading.batch_safety.trials import BatchTrials
from inferlane_worker.loading.batch_safety.verdict import TRUSTED
from inferlane_worker.loading.inspection import Inspection, inspect_model
from inferlane_worker.loading.makers.labels import find_labels
from inferlane_worker.loading.makers.recipes import find_recipes
from inferlane_worker.loading.samples import Sample, find_samples
from inferlane_worker.models.files.ports import output_ports
from inferlane_worker.models.model import Model, Verdict
from inferlane_worker.models.rounding import FULL_PRECISION, REDUCED_PRECISION

# Larger models get the fewest trial batches, as every trial row delays the start. Sizes decide this, not
# measured time, so that all workers reach the same verdict.
_THOROUGH_MODEL_BYTES = 4 << 20
_THOROUGH_ROW_ELEMENTS = 16_384
# The time limit for one trial of a graph with a Loop.
_LOOP_LIMIT_S = 5.0


def load_model(name: str, config: ModelConfig, device: str, threads: int) -> Model:
    """Load, judge and try a model, or raise `SetupError` with the cause and the fix."""
    failures = []
    for choice in parse_devices(device):
        providers = None
        try:
            providers = providers_for(choice, config.provider_options, threads)
            check_device(choice, providers)
            if providers[0][0] == OPENVINO:
                providers = reporting_errors(choice, providers)
            return _load(name, config, choice, providers, threads)
        except DeviceError as error:
            failures.append(str(error))
        except SetupError as error:
            # A misspelt device is a mistake, and no reason to fall back.
            if providers is None:
                raise
            failures.append(f"model {quoted(name)}: {error}")
        finally:
            _return_freed_memory()
    raise SetupError("; and ".join(dict.fromkeys(failures)))


def _load(name: str, config: ModelConfig, device: Device, providers: Providers, threads: int) -> Model:
    inspection = inspect_model(config)
    # A free axis can take any number of sizes, except the batch axis, which `max_batch` bounds.
    bounded = inspection.verdict.row_inputs if config.batching != "off" else ()
    few_shapes = all(_is_fixed(port, skip=port.name in bounded) for port in inspection.inputs)
    open_on = partial(open_session, inspection.source, config.path, threads=threads, few_shapes=few_shapes)
    session = open_on(providers)
    outputs = output_ports(inspection.outputs, session.get_outputs())
    limited = partial(limited_execute, limit_s=min(config.run_timeout_s, _LOOP_LIMIT_S))
    if providers[0][0] == OPENVINO:
        guarded = partial(_on_openvino, open_on, providers, inspection.has_convolutions and not few_shapes)
        run = guarded(session, plain_execute)
        # A failure corrupts an OpenVINO session, so the time-limited trials get one of their own.
        trial = guarded(open_on(providers), limited) if inspection.has_loops else run
    else:
        run = _for_serving(session, inspection, outputs, device, providers, few_shapes)
        trial = limited(session) if inspection.has_loops else run
    if providers[0][0] != CPU:
        run, trial = (checking_indices(each, inspection.lookups) for each in (run, trial))

    exact = keeps_precision(device, providers) and not inspection.has_float16
    tolerance = FULL_PRECISION if exact else REDUCED_PRECISION
    trials = BatchTrials(trial, inspection.verdict, [port.name for port in outputs], tolerance)
    recipes = find_recipes(inspection.metadata, inspection.side_files, inspection.inputs, outputs)
    samples, to_try = _samples(trial, inspection, config, recipes)
    if inspection.exported:
        original, rows = inspection.exported
        exported = plain_execute(open_session(original, config.path, providers, threads, few_shapes=False))
        _check_freed(trials, exported, rows, to_try)
    verdict = _confirmed(inspection, config, trials, to_try)
    shapes = [array.shape for array in samples[0].outputs] if samples else [port.shape for port in outputs]
    labels, note = find_labels(inspection.metadata, inspection.side_files, shapes)
    return Model(
        name=name,
        config=config,
        version=inspection.source.version,
        device=device.label,
        provider=providers[0][0],
        inputs=inspection.inputs,
        outputs=outputs,
        verdict=verdict,
        run=run,
        samples=tuple(sample.feed for sample in samples),
        accelerated=not device.on_host,
        tolerance=tolerance,
        recipes=recipes,
        labels=labels,
        metadata=inspection.metadata,
        notes=(note,) if note else (),
    )


def _is_fixed(port: Port, skip: bool = False) -> bool:
    return port.shape is not None and all(isinstance(size, int) for size in port.shape[skip:])


def _for_serving(
    session: Any,
    inspection: Inspection,
    outputs: Sequence[Port],
    device: Device,
    providers: Providers,
    few_shapes: bool,
) -> Execute:
    provider, options = providers[0]
    if provider in (CUDA, TENSORRT) and all(port.dtype != STRING for port in outputs):
        rows = inspection.verdict.row_outputs
        steady = inspection.verdict.batched and all(
            _is_fixed(port, skip=port.name in rows) for port in outputs
        )
        return BoundExecute(session, "cuda", int(options.get("device_id", 0)), steady)
    return plain_execute(session) if few_shapes or device.kind != "cpu" else shrinking_execute(session)


def _on_openvino(
    open_on: Callable[[Providers], Any],
    providers: Providers,
    may_be_too_small: bool,
    session: Any,
    execute_on: Callable[[Any], Execute],
) -> Execute:
    run = renewed_after_failure(execute_on(session), lambda: execute_on(open_on(providers)))
    return SmallInputGuard(run, execute_on(open_on([(CPU, {})]))) if may_be_too_small else run


def _samples(
    run: Execute, inspection: Inspection, config: ModelConfig, recipes: Mapping[str, Recipe]
) -> tuple[list[Sample], list[Sample]]:
    """The feeds to warm up with, and those for the batching trials."""
    rows = inspection.verdict.row_inputs or [port.name for port in inspection.inputs]
    if not config.image_sizes:
        # A transformer with free axes may run only at the size that its makers give.
        tables = [recipe.config for recipe in recipes.values()]
        sizes = [None, *((table.height, table.width) for table in tables if table.height and table.width)]
        found = chain.from_iterable(find_samples(run, inspection.inputs, rows, size) for size in sizes)
        samples = list(islice(found, 1))
        more = inspection.verdict.batched and samples and _is_small(inspection, samples[0])
        return samples, [*samples, *islice(found, 1 if more else 0)]
    by_size = {
        size: next(find_samples(run, inspection.inputs, rows, size), None) for size in config.image_sizes
    }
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


def _check_freed(trials: BatchTrials, exported: Execute, rows: int, samples: Sequence[Sample]) -> None:
    fault = trials.differs_from(exported, rows, samples[0]) if samples else "no trial input runs through it"
    if fault:
        raise SetupError(f"its batch axis cannot be freed: {fault}; remove free_batch_axis")


def _confirmed(
    inspection: Inspection, config: ModelConfig, trials: BatchTrials, samples: Sequence[Sample]
) -> Verdict:
    verdict = inspection.verdict
    if config.batching == "off":
        return Verdict(False, 'batching = "off"')
    if not verdict.batched:
        return verdict
    if config.batching == "on":
        return _trusted(verdict, trials, samples[0]) if samples else verdict
    if not samples:
        return Verdict(
            False, 'no trial input runs through it; set image_sizes, or batching = "on" to skip the trials'
        )
    for sample in samples:
        if fault := trials.fault(sample, thorough=_is_small(inspection, sample)):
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


def _return_freed_memory() -> None:
    """glibc keeps the heap that held the file and its parsed copies, which is several times the model."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
