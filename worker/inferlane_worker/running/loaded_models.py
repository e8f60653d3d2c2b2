"""The models that a worker process has loaded, kept in step with its assignment.

A version of a model goes through three states. `prepare` loads and warms it while the old version still
serves. `take_changes` puts all prepared versions in service at once. A version is retired when it is
replaced or no longer ordered, and `free_retired` frees its memory once its last batch has finished.
Only prepared versions are held strongly here, so that nothing keeps a retired one alive.
"""

import gc
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferlane_schemas.errors import SetupError
from inferlane_transport.heap import return_freed_memory
from inferlane_worker.assignment import Loaded, ModelAssignment, Stamp, stamp, text_of
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.devices.names import usable_cpus
from inferlane_worker.loading.load import load_model
from inferlane_worker.models.files.reading import model_files
from inferlane_worker.models.model import Model
from inferlane_worker.running.warmup import warm_up


class LoadedModels:
    def __init__(self, device: str) -> None:
        self._device = device
        self._in_service: dict[str, tuple[tuple[int, int], weakref.ref[ModelReplica]]] = {}
        self._prepared: dict[str, tuple[tuple[int, int], ModelReplica]] = {}
        self._retired: list[weakref.ref[ModelReplica]] = []

    def lacks_any(self, assignment: Mapping[str, ModelAssignment]) -> bool:
        return not assignment.keys() <= self._in_service.keys()

    def prepare(
        self, assignment: Mapping[str, ModelAssignment], at_once: int
    ) -> tuple[dict[str, Loaded], dict[str, str]]:
        """Load what is new or changed, `at_once` side by side. Returns what loaded, and the errors."""
        for name, (version, replica) in list(self._prepared.items()):
            if name not in assignment or version != _version(assignment[name]):
                del self._prepared[name]
                self._retired.append(weakref.ref(replica))
        held = {name: entry[0] for name, entry in (*self._in_service.items(), *self._prepared.items())}
        due = [name for name, assigned in assignment.items() if held.get(name) != _version(assigned)]
        with ThreadPoolExecutor(min(at_once, usable_cpus())) as pool:
            loads = {name: pool.submit(self._load, name, assignment[name]) for name in due}
        loaded, errors = {}, {}
        # They are warmed one at a time, since that is also when their cost is measured.
        for name, load in loads.items():
            try:
                model, files, before = load.result()
                replica = warm_up(model, time.monotonic)
            except SetupError as error:
                errors[name] = text_of(error)
            else:
                self._prepared[name] = (_version(assignment[name]), replica)
                loaded[name] = Loaded(replica.info(), files, before, has_run=bool(model.samples))
        return loaded, errors

    def take_changes(self, assignment: Mapping[str, ModelAssignment]) -> tuple[list[str], list[ModelReplica]]:
        """What the worker must withdraw and what it must serve, now that this assignment is prepared."""
        dropped = [name for name in self._in_service if name not in assignment]
        for name in self._in_service.keys() & {*dropped, *self._prepared}:
            self._retired.append(self._in_service.pop(name)[1])
        for name, (version, replica) in self._prepared.items():
            self._in_service[name] = (version, weakref.ref(replica))
        prepared, self._prepared = self._prepared, {}
        return dropped, [replica for _, replica in prepared.values()]

    def _load(self, name: str, assigned: ModelAssignment) -> tuple[Model, list[Path], Stamp]:
        # Files are stamped before they are read, so that a change during the load is noticed later.
        first = stamp([assigned.config.path])
        files = [*model_files(assigned.config.path), *filter(None, [assigned.config.labels])]
        before = first + stamp(files[1:])
        return load_model(name, assigned.config, self._device, assigned.threads), files, before

    def free_retired(self) -> None:
        """A retired version's last batches may take a while, so call this regularly."""
        if self._retired:
            gc.collect()
            self._retired = [ref for ref in self._retired if ref()]
            return_freed_memory()


def _version(assigned: ModelAssignment) -> tuple[int, int]:
    return assigned.generation, assigned.threads
