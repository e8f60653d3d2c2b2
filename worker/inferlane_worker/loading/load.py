"""Loads a model onto the first of its devices that runs it rightly."""

from dataclasses import replace

from inferlane_schemas.config.tables import DEFAULT_MAX_ERROR, ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.model_info import Accuracy
from inferlane_transport.heap import return_freed_memory
from inferlane_worker.devices.convolutions import with_second_axis
from inferlane_worker.devices.engine_cache import with_cache
from inferlane_worker.devices.lowering import lowered
from inferlane_worker.devices.names import CPU, TENSORRT, Device, parse_devices
from inferlane_worker.devices.openvino import reporting_errors
from inferlane_worker.devices.precision import at_precision, is_reduced
from inferlane_worker.devices.providers import DeviceError, Providers, providers_for
from inferlane_worker.devices.session import check_device
from inferlane_worker.devices.tensorrt import without_profile
from inferlane_worker.loading.comparison import SKIP, measure_error
from inferlane_worker.loading.inspection import Inspection, inspect_model
from inferlane_worker.loading.opening import Placement, open_model
from inferlane_worker.loading.shape_ranges import plan_shapes
from inferlane_worker.models.model import Execute, Model
from inferlane_worker.models.rounding import BF16_PRECISION, FULL_PRECISION, REDUCED_PRECISION


def load_model(name: str, config: ModelConfig, device: str, threads: int) -> Model:
    """Load, judge and try a model, or raise `SetupError` with the cause and the fix."""
    failures: list[str] = []
    for choice in parse_devices(device):
        providers = None
        try:
            providers = providers_for(choice, config.provider_options, threads)
            check_device(choice, without_profile(providers))
            providers = at_precision(choice, reporting_errors(choice, providers), config.precision)
            if providers[0][0] == CPU:
                model = _on_cpu(name, config, _for_cpu(config), choice, providers, threads)[0]
            else:
                model = _on_device(name, config, inspect_model(config), choice, providers, threads)
            fallbacks = tuple(f"it falls back to {choice.label}, since {why}" for why in failures)
            return replace(model, fallbacks=fallbacks) if fallbacks else model
        except DeviceError as error:
            failures.append(str(error))
        except SetupError as error:
            # A misspelt device is a mistake, and no reason to fall back.
            if providers is None:
                raise
            failures.append(f"model {quoted(name)}: {error}")
        finally:
            # The file and its parsed copies took several times the model's size.
            return_freed_memory()
    raise SetupError("; and ".join(dict.fromkeys(failures)))


def _for_cpu(config: ModelConfig) -> Inspection:
    inspection = inspect_model(config)
    if (config.state or config.context) and inspection.traits.has_convolutions:
        return replace(inspection, source=with_second_axis(inspection.source))
    return inspection


def _on_cpu(
    name: str, config: ModelConfig, inspection: Inspection, device: Device, providers: Providers, threads: int
) -> tuple[Model, Execute]:
    tolerance = REDUCED_PRECISION if inspection.traits.has_float16 else FULL_PRECISION
    return open_model(name, config, inspection, Placement(device, providers, threads, tolerance))


def _on_device(
    name: str, config: ModelConfig, inspection: Inspection, device: Device, providers: Providers, threads: int
) -> Model:
    """The model is opened on the CPU provider first, for as long as it takes to compare the two."""
    (provider, options), *others = providers
    on_cpu = profile = note = error = None
    if config.check_outputs:
        try:
            on_cpu, cpu_trial = _on_cpu(
                name, config, inspection, parse_devices("cpu")[0], [(CPU, {})], threads
            )
        except SetupError as fault:
            raise SetupError(
                f"{fault} (that was on the CPU provider; if only this device runs it, {SKIP})"
            ) from None
        inspection = replace(inspection, exported=None)
    if provider == TENSORRT:
        profile, config = plan_shapes(config, inspection, on_cpu, options)
        options, note = with_cache(options | profile.options())
    if config.precision:
        inspection = replace(inspection, source=lowered(inspection.source, provider, config.precision))
    traits, max_error = inspection.traits, config.max_error
    is_low = bool(config.precision) or is_reduced(providers) or traits.has_float16
    if max_error is None and (is_low or traits.is_quantized):
        max_error = DEFAULT_MAX_ERROR
    is_exact = not is_low and config.max_error is None and config.check_outputs
    tolerance = (
        BF16_PRECISION if config.precision == "bf16" else FULL_PRECISION if is_exact else REDUCED_PRECISION
    )
    placement = Placement(device, [(provider, options), *others], threads, tolerance, profile)
    model, trial = open_model(name, config, inspection, placement)
    if on_cpu:
        outputs = [output for output, _ in model.output_axes]
        try:
            error = measure_error(trial, cpu_trial, model.samples or on_cpu.samples, outputs, max_error)
        except SetupError as fault:
            where = quoted(device.label) + (f" in {config.precision}" if config.precision else "")
            raise SetupError(f"it does not start on {where}: {fault}") from None
    return replace(
        model,
        # The trials are sharper at full precision.
        verdict=on_cpu.verdict if on_cpu and not on_cpu.verdict.batched else model.verdict,
        accuracy=Accuracy(device.label, config.precision or "", error, max_error if on_cpu else None),
        notes=(*model.notes, note) if note else model.notes,
    )
