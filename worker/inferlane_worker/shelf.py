"""The models that a worker process has loaded, kept in step with its orders."""

import ctypes
import gc
import logging
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices import usable_cpus
from inferlane_worker.loading.load import load_model, model_files
from inferlane_worker.model import Model
from inferlane_worker.orders import Loaded, ModelOrder, Stamp, stamp, text_of
from inferlane_worker.served import Served
from inferlane_worker.warmup import warm_up

log = logging.getLogger("inferlane.worker")


class Changes(NamedTuple):
    served: dict[str, Served]
    loaded: dict[str, Loaded]
    errors: dict[str, str]
    dropped: list[str]


class Shelf:
    def __init__(self, device: str) -> None:
        self._device = device
        self._held: dict[str, tuple[tuple[int, int], weakref.ref[Served]]] = {}
        # Versions that are out of service, and whose memory has yet to be freed.
        self._retired: list[weakref.ref[Served]] = []

    def lacks_any(self, orders: Mapping[str, ModelOrder]) -> bool:
        return not orders.keys() <= self._held.keys()

    def follow(self, orders: Mapping[str, ModelOrder], at_once: int) -> Changes:
        """Load what is new or changed, `at_once` side by side."""
        changes = Changes({}, {}, {}, [name for name in self._held if name not in orders])
        for name in changes.dropped:
            self._retired.append(self._held.pop(name)[1])
        due = [name for name, order in orders.items() if self._held.get(name, (None,))[0] != _version(order)]
        with ThreadPoolExecutor(min(at_once, usable_cpus())) as pool:
            loads = {name: pool.submit(self._load, name, orders[name]) for name in due}
        # They are warmed one at a time, since that is also when their cost is measured.
        for name, load in loads.items():
            try:
                model, files, before = load.result()
                served = changes.served[name] = warm_up(model, time.monotonic)
            except SetupError as error:
                changes.errors[name] = text_of(error)
                continue
            changes.loaded[name] = Loaded(served.info(), files, before)
            if name in self._held:
                self._retired.append(self._held[name][1])
            self._held[name] = (_version(orders[name]), weakref.ref(served))
        return changes

    def _load(self, name: str, order: ModelOrder) -> tuple[Model, list[Path], Stamp]:
        first = stamp([order.config.path])
        files = model_files(order.config.path)
        before = first + stamp(files[1:])
        return load_model(name, order.config, self._device, order.threads), files, before

    def free_retired(self) -> None:
        """A version's last runs may go on for a while, so call it now and then."""
        if self._retired:
            gc.collect()
            self._retired = [ref for ref in self._retired if ref()]
            with suppress(AttributeError, OSError, TypeError):
                ctypes.CDLL(None).malloc_trim(0)


def _version(order: ModelOrder) -> tuple[int, int]:
    return order.generation, order.threads


def log_batching(served: Served) -> None:
    how, model = "batched" if served.batched else "unbatched", served.model
    log.info("model %s on %s runs %s: %s", quoted(model.name), model.device, how, served.reason)
