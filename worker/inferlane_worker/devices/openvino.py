"""Makes an execution that OpenVINO cannot compute end in an error.

Left alone, OpenVINO 2025.4 answers such an execution with whatever its buffers hold, in three ways:

1. On one thread, it runs the model in an executor that discards every exception.
2. A failure leaves some nodes with the new shapes and others with the old, which corrupts later executions.
3. A convolution whose input is smaller than its kernel gives an empty tensor and no error. Nodes that read
   an empty tensor are skipped, and their outputs keep the values of an earlier execution.

`reporting_errors`, `renewed_after_failure` and `SmallInputGuard` handle these, in that order.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import msgspec
import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices.names import Device
from inferlane_worker.devices.providers import DeviceError, Providers
from inferlane_worker.devices.session import plain_execute, trial_session
from inferlane_worker.models.model import Execute, ExecutionError

# The length of each axis, by the name of its input and its number.
Sizes = dict[tuple[str, int], int]
_REMEMBERED_SIZES = 256
# Trial sessions that hid a failure, with their options. They stay open, as the failed task remains in their
# executor's queue: OpenVINO would reuse a closed session's executor, and that task would crash the process.
_never_closed: list[tuple[Providers, Execute]] = []


def reporting_errors(device: Device, providers: Providers) -> Providers:
    """The providers, with options under which a failed execution raises an error.

    OpenVINO caps its threads at the cores that it finds, so only a trial shows whether it has just one.
    With NUM_STREAMS at 0 it computes on the calling thread, outside the executor.
    """
    may_hide_errors = device.kind == "openvino" and not device.which.upper().startswith(("GPU", "NPU"))
    if not may_hide_errors or _reports_errors(device, providers):
        return providers
    providers = with_setting(providers, "NUM_STREAMS", "0", ["CPU"])
    if not _reports_errors(device, providers):
        cause = "it answers a failed execution with an earlier one's output"
        raise DeviceError(device, cause, "give it two threads or more, or use cpu")
    return providers


def settings_of(options: Mapping[str, str]) -> dict[str, dict[str, object]]:
    """The option `load_config`: OpenVINO's own settings, for each kind of device. Raises SetupError."""
    try:
        return msgspec.json.decode(options.get("load_config") or "{}", type=dict[str, dict[str, object]])
    except msgspec.DecodeError:
        fix = """write it as JSON text, such as '{"CPU": {"CACHE_DIR": "cache"}}'"""
        raise SetupError(f"OpenVINO's load_config is not a JSON object; {fix}") from None


def with_setting(providers: Providers, name: str, value: str, kinds: Sequence[str] = ()) -> Providers:
    """For these kinds of device, or else for each that `device_type` names, as in AUTO:GPU.1,CPU."""
    (provider, options), *others = providers
    settings = settings_of(options)
    for kind in kinds or re.findall(r"CPU|GPU", options["device_type"]) or ("CPU", "GPU"):
        settings[kind] = settings.get(kind, {}) | {name: value}
    return [(provider, options | {"load_config": json.dumps(settings)}), *others]


def _reports_errors(device: Device, providers: Providers) -> bool:
    if any(tried == providers for tried, _ in _never_closed):
        return False
    shapes = {"a": ["length_a"], "b": ["length_b"]}
    run = plain_execute(trial_session("Add", shapes, ["length"], device, providers))
    try:
        # The valid input comes first, because a hidden failure with no earlier output can crash the process.
        for length in (2, 3):
            run({"a": np.ones(2, np.float32), "b": np.ones(length, np.float32)})
    except ExecutionError:
        return True
    _never_closed.append((providers, run))
    return False


def renewed_after_failure(run: Execute, reopen: Callable[[], Execute]) -> Execute:
    """Runs on a new session after each failure.

    The failing call opens that session, so that the delay is not measured as the next execution's cost.
    """
    current: Execute | None = run

    def renewing(feed: Mapping[str, Array]) -> list[Array]:
        nonlocal current
        if current is None:
            raise ExecutionError("OpenVINO could not load the model again after a failed execution")
        try:
            return current(feed)
        except (ExecutionError, TimeoutError):
            current = None
            with suppress(SetupError):
                current = reopen()
            raise

    return renewing


class SmallInputGuard:
    """Tries an input on the CPU provider first if it may be too small for one of the convolutions.

    An input is large enough if it is at least as long, on every axis, as one that has already run. So the
    CPU provider runs only for each new smallest size.
    """

    def __init__(self, run: Execute, on_cpu: Execute) -> None:
        self._run, self._on_cpu = run, on_cpu
        self._smallest: list[Sizes] = []
        # Sizes that only OpenVINO refuses, with its reason. Each further try would cost a new session.
        self._refused: dict[object, str] = {}

    def __call__(self, feed: Mapping[str, Array]) -> list[Array]:
        sizes = {(name, axis): size for name, array in feed.items() for axis, size in enumerate(array.shape)}
        if any(_covers(sizes, known) for known in self._smallest):
            return self._run(feed)
        if (key := frozenset(sizes.items())) in self._refused:
            raise ExecutionError(self._refused[key])
        self._on_cpu(feed)
        try:
            outputs = self._run(feed)
        except ExecutionError as error:
            if len(self._refused) >= _REMEMBERED_SIZES:
                self._refused.clear()
            self._refused[key] = str(error)
            raise
        others = [known for known in self._smallest if not _covers(known, sizes)]
        self._smallest = [sizes, *others][:_REMEMBERED_SIZES]
        return outputs


def _covers(larger: Sizes, smaller: Sizes) -> bool:
    return larger.keys() == smaller.keys() and all(larger[axis] >= size for axis, size in smaller.items())
