"""Maps a device to onnxruntime's providers and their options."""

from collections.abc import Mapping
from pathlib import Path

import onnxruntime

from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_worker.devices import builds, runtimes
from inferlane_worker.devices.names import CPU, CUDA, OPENVINO, TENSORRT, Device, is_on, short_name
from inferlane_worker.devices.nvidia import driver_first

Providers = list[tuple[str, dict[str, str]]]
Configured = Mapping[str, Mapping[str, str | int | bool]]

_CUDA_DEFAULTS = {
    # Exhaustive search stalls on every new shape.
    "cudnn_conv_algo_search": "HEURISTIC",
    # Doubling the arena leaves no room for a second model.
    "arena_extend_strategy": "kSameAsRequested",
    # TF32 rounds the operands of float32 products to 10 bits.
    "use_tf32": "0",
}


class DeviceError(SetupError):
    """The device cannot be used, whatever the model."""

    def __init__(self, device: Device, cause: str, fix: str) -> None:
        super().__init__(f"device {quoted(device.label)} is not available: {cause}; {fix}")


def providers_for(device: Device, configured: Configured, threads: int) -> Providers:
    """The device's provider first, then those that take the nodes it leaves."""
    known = {short_name(name): name for name in (*onnxruntime.get_all_providers(), CUDA, TENSORRT, OPENVINO)}
    for key in configured:
        if short_name(key) not in known:
            raise SetupError(f"provider_options names no provider {quoted(key)}; {choices(key, known)}")
    if device.kind not in known:
        raise SetupError(f"there is no device {quoted(device.label)}; {choices(device.kind, known)}")
    provider = known[device.kind]
    if provider not in onnxruntime.get_available_providers():
        raise _missing(device, provider)
    order = [provider, *([CUDA] if provider == TENSORRT else []), *([] if provider == CPU else [CPU])]
    chosen = [(name, _options(name, device, configured, threads)) for name in order]
    if provider == TENSORRT and is_on(chosen[0][1].get("use_tf32")):
        raise SetupError(
            "provider_options.tensorrt cannot set use_tf32, as TensorRT has one setting for a whole worker; "
            f'remove it, and write the device as "{device.label},use_tf32=1"'
        )
    chosen[0][1].update(device.options)
    # TensorRT has no use_tf32: `prepare_process` sets a variable instead. Pass the option on to CUDA.
    if provider == TENSORRT and (tf32 := chosen[0][1].pop("use_tf32", None)):
        chosen[1][1]["use_tf32"] = str(int(is_on(tf32)))
    return chosen


def _missing(device: Device, provider: str) -> DeviceError:
    cause = f"onnxruntime {onnxruntime.__version__} has no {provider}"
    if device.runtime is None:
        return DeviceError(device, cause, "install a build of onnxruntime that has it")
    if folder := runtimes.serving(device.runtime):
        if not Path(onnxruntime.__file__).is_relative_to(folder):
            fix = "a process holds one runtime, so give this device its own worker"
            return DeviceError(device, cause, fix)
        if runtimes.installed(device.runtime):
            return DeviceError(device, cause, f"replace the runtime in {folder} with a build that has it")
    package = builds.PACKAGES[device.runtime]
    fix = f"run `inferlane install-runtime {device.runtime}` to install {package}"
    return DeviceError(device, cause, fix + (driver_first() if provider in (CUDA, TENSORRT) else ""))


def _options(provider: str, device: Device, configured: Configured, threads: int) -> dict[str, str]:
    options = dict(_CUDA_DEFAULTS) if provider == CUDA else {}
    if provider == OPENVINO:
        options["device_type"] = device.which.upper() or "CPU"
        if device.on_host:
            options["num_of_threads"] = str(threads)
    elif provider != CPU and device.which:
        options["device_id"] = device.which
    for key, table in configured.items():
        if short_name(key) == short_name(provider):
            options.update({name: _text(provider, value) for name, value in table.items()})
    return options


def _text(provider: str, value: str | int | bool) -> str:
    """Each provider parses booleans in its own way."""
    if not isinstance(value, bool) or provider == TENSORRT:
        return str(value)
    return str(value).lower() if provider == OPENVINO else str(int(value))
