"""Tries bf16 and fp16 on a device. They need no new file, only settings.

The device's build of onnxruntime cannot share this process, so a child holds the model.
"""

import math
import multiprocessing
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from inferlane_cli.commands.optimize import judging
from inferlane_schemas.arrays.tensors import Feed
from inferlane_schemas.config.tables import DEFAULT_MAX_ERROR, ModelConfig, Precision
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.devices import runtimes
from inferlane_worker.devices.names import is_cpu, parse_devices, prepare_process
from inferlane_worker.loading.load import load_model
from inferlane_worker.models.model import Model

PRECISIONS: tuple[Precision, ...] = ("bf16", "fp16")
Settings = dict[str, str | float | list[str]]
# The load's own limit is lifted, so that the user's samples decide.
_ANY_ERROR = 1e6
_TURNS = 7

# In the child.
_loaded: dict[Precision | None, Model] = {}


@dataclass(frozen=True)
class Tried:
    outputs: list[judging.Outputs]
    speedup: float
    # Why it is not batched, if it is not.
    unbatched: str | None
    # What to write in the model's table.
    settings: Settings


def device_for(config: ModelConfig, asked: str | None) -> str | None:
    """The device to try them on: as asked, or the model's own, or OpenVINO on the CPU if it is installed."""
    listed = (each if isinstance(each, str) else each[0] for each in config.devices)
    own = next((each.split("|")[0] for each in listed if parse_devices(each)[0].runtime), None)
    return asked or own or ("openvino:CPU" if runtimes.installed("openvino") else None)


class OnDevice:
    def __init__(self, child: ProcessPoolExecutor, device: str, original: Model, config: ModelConfig) -> None:
        self._child, self._device, self._original, self._config = child, device, original, config

    def run(self, precision: Precision, feeds: Sequence[Feed], timed: Feed) -> Tried:
        """Raises SetupError, ExecutionError or BrokenProcessPool."""
        error, unbatched = self._load(precision)
        outputs = self._child.submit(_outputs, precision, feeds).result()
        # A GPU is compared with itself at the file's precision.
        if not (on_host := is_cpu(self._device)):
            self._load(None)

        def seconds(which: Precision | None) -> float:
            if on_host and not which:
                return judging.execution_seconds(self._original, timed, time.perf_counter)
            return self._child.submit(_seconds, which, timed).result()

        speedup = statistics.median(seconds(None) / seconds(precision) for _ in range(_TURNS))
        settings: Settings = {"devices": [self._device], "precision": precision}
        if error > 1:
            settings["check_outputs"] = False
        elif error > (DEFAULT_MAX_ERROR if self._config.max_error is None else self._config.max_error):
            # With a margin, as another machine rounds a little differently.
            settings["max_error"] = min(1.0, math.ceil(error * 150) / 100)
        return Tried(outputs, speedup, unbatched, settings)

    def _load(self, precision: Precision | None) -> tuple[float, str | None]:
        config = replace(self._config, precision=precision, max_error=_ANY_ERROR)
        return self._child.submit(_load, self._original.name, config, self._device).result()


@contextmanager
def on_device(device: str, original: Model, config: ModelConfig) -> Iterator[OnDevice]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process, (device,)) as child:
        child.submit(signal.signal, signal.SIGINT, signal.SIG_DFL)
        yield OnDevice(child, device, original, config)


def _load(name: str, config: ModelConfig, device: str) -> tuple[float, str | None]:
    model = _loaded[config.precision] = load_model(name, config, device, 1)
    # This checks its padding at that precision.
    ModelReplica(model)
    return (
        model.accuracy and model.accuracy.error
    ) or 0.0, None if model.verdict.batched else model.verdict.reason


def _outputs(precision: Precision, feeds: Sequence[Feed]) -> list[judging.Outputs]:
    return [judging.outputs_of(_loaded[precision], feed) for feed in feeds]


def _seconds(precision: Precision | None, feed: Feed) -> float:
    return judging.execution_seconds(_loaded[precision], feed, time.perf_counter)
