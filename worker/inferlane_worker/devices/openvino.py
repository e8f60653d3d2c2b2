"""Makes a run that OpenVINO cannot compute end in an error.

Left alone, OpenVINO 2025.4 answers such a run with whatever its buffers hold, in three ways:

1. On one thread, it runs the model in an executor that discards every exception.
2. A failed run leaves some nodes with the new shapes and others with the old, which spoils later runs.
3. A convolution whose input is smaller than its kernel gives an empty tensor and no error. Nodes that read
   an empty tensor are skipped, and their outputs keep the values of an earlier run.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices.names import Device
from inferlane_worker.devices.providers import DeviceError, Providers
from inferlane_worker.devices.session import Run, plain_run, trial_session
from inferlane_worker.models.files.protos import ModelProto, declare_floats, make_node
from inferlane_worker.models.model import RunError

# The length of each axis, by the name of its input and its number.
Sizes = dict[tuple[str, int], int]
_REMEMBERED_SIZES = 256
# Trial sessions that hid a failure, with their options. The failed task stays in the executor's queue. If
# the session were closed, OpenVINO would lend that executor to the next, and the task would crash it.
_spoiled: list[tuple[Providers, Run]] = []


def reporting_errors(device: Device, providers: Providers) -> Providers:
    """The providers, with options under which a failed run raises an error.

    OpenVINO lowers its thread count to the cores that it finds, so only a trial shows whether it is on one.
    With no streams it computes on the calling thread, outside the executor.
    """
    if device.which.upper().startswith(("GPU", "NPU")) or _reports_errors(device, providers):
        return providers
    provider, options = providers[0]
    try:
        settings = json.loads(options.get("load_config") or "{}")
        settings["CPU"] = settings.get("CPU", {}) | {"NUM_STREAMS": "0"}
    except (ValueError, TypeError, AttributeError):
        fix = """write it as JSON text, such as '{"CPU": {"CACHE_DIR": "cache"}}'"""
        raise DeviceError(device, "its load_config is not a JSON object", fix) from None
    providers = [(provider, options | {"load_config": json.dumps(settings)}), *providers[1:]]
    if not _reports_errors(device, providers):
        cause = "it answers a failed run with an earlier run's output"
        raise DeviceError(device, cause, "give it two threads or more, or use cpu")
    return providers


def _reports_errors(device: Device, providers: Providers) -> bool:
    if any(tried == providers for tried, _ in _spoiled):
        return False
    model = ModelProto()
    model.graph.node.append(make_node("Add", ["a", "b"], "sum"))
    for name in ("a", "b"):
        declare_floats(model.graph.input.add(name=name), [f"length_{name}"])
    declare_floats(model.graph.output.add(name="sum"), ["length"])
    run = plain_run(trial_session(model, device, providers))
    try:
        # The good run comes first, because a hidden failure with no earlier output can crash the process.
        for length in (2, 3):
            run({"a": np.ones(2, np.float32), "b": np.ones(length, np.float32)})
    except RunError:
        return True
    _spoiled.append((providers, run))
    return False


def renewed_after_failure(run: Run, reopen: Callable[[], Run]) -> Run:
    """Runs on a new session after each failure.

    The failed run opens that session, so that the time is not taken for the cost of the next run.
    """
    sound = [run]

    def renewing(feed: Mapping[str, Array]) -> list[Array]:
        if not sound:
            raise RunError("OpenVINO could not load the model again after a failed run")
        try:
            return sound[0](feed)
        except (RunError, TimeoutError):
            sound.clear()
            with suppress(SetupError):
                sound.append(reopen())
            raise

    return renewing


class SmallInputGuard:
    """Tries an input on the CPU provider first if it may be too small for one of the convolutions.

    An input is large enough if it is at least as long, on every axis, as one that has already run. So the
    CPU provider runs only for each new smallest size.
    """

    def __init__(self, run: Run, on_cpu: Run) -> None:
        self._run, self._on_cpu = run, on_cpu
        self._smallest: list[Sizes] = []
        # Sizes that only OpenVINO refuses, with its reason. Each further try would cost a new session.
        self._refused: dict[object, str] = {}

    def __call__(self, feed: Mapping[str, Array]) -> list[Array]:
        sizes = {(name, axis): size for name, array in feed.items() for axis, size in enumerate(array.shape)}
        if any(_covers(sizes, known) for known in self._smallest):
            return self._run(feed)
        if (key := frozenset(sizes.items())) in self._refused:
            raise RunError(self._refused[key])
        self._on_cpu(feed)
        try:
            outputs = self._run(feed)
        except RunError as error:
            if len(self._refused) >= _REMEMBERED_SIZES:
                self._refused.clear()
            self._refused[key] = str(error)
            raise
        others = [known for known in self._smallest if not _covers(known, sizes)]
        self._smallest = [sizes, *others][:_REMEMBERED_SIZES]
        return outputs


def _covers(larger: Sizes, smaller: Sizes) -> bool:
    return larger.keys() == smaller.keys() and all(larger[axis] >= size for axis, size in smaller.items())
