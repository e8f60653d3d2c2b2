"""Brings the worker processes from one set of models and functions to the next.

A rollout has three phases, which the reloader calls in order:

1. `prepare` starts the workers that are missing, and has the others load the new versions beside the old.
2. `commit` has the workers serve the new versions. Under `serve`, the broker switches just before this.
3. `prune` unloads the models and drains the workers that the given versions do not need.

The old versions stay loaded until `commit`. If a phase fails, `prune` with the old versions undoes the rest.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from inferlane_cli.reloading.model_copies import ModelCopy
from inferlane_cli.supervisor.sizing import Definition, Role, WorkerSpec
from inferlane_cli.supervisor.supervisor import Child, Supervisor
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.pipelines.graph import FunctionSpec
from inferlane_schemas.pipelines.wiring import ports_of
from inferlane_schemas.wire.worker import LONGEST_LOAD_S
from inferlane_transport.dialing import Credentials
from inferlane_worker.assignment import FunctionAssignment, Loaded, ModelAssignment, WorkerAssignment, stamp

# A new worker gets this long to connect before the one that it replaces leaves. Every broker may be down.
_CONNECT_S = 5.0
# How long to wait for a broker to refuse a model's new ports.
_BROKER_ANSWERS_S = 1.5
_TRIAL_EXIT_S = 2.0


@dataclass(eq=False)
class Version:
    """One version of a model or a function, from its first load until another takes its place."""

    definition: Definition
    generation: int
    repository_version: int | None = None
    loaded: Loaded | None = None
    copy: ModelCopy | None = None

    @property
    def is_model(self) -> bool:
        return isinstance(self.definition, ModelConfig)

    @property
    def files(self) -> list[Path]:
        """The files whose change reloads this version. A function's module is not among them."""
        if not isinstance(self.definition, ModelConfig):
            return []
        return (
            self.loaded.files
            if self.loaded
            else [self.definition.path, *filter(None, [self.definition.labels])]
        )

    @property
    def has_changed(self) -> bool:
        """Whether its files are no longer what was loaded."""
        return not self.loaded or stamp(self.loaded.files) != self.loaded.stamp

    @property
    def ports(self) -> Hashable:
        return ports_of(self.loaded.info) if self.loaded else None

    @property
    def label(self) -> str:
        number = f" (folder {self.repository_version})" if self.repository_version is not None else ""
        return f"{self.loaded.info.version if self.loaded else '?'}{number}"


Versions = Mapping[str, Version]
# Chooses the workers for these models and functions, given the present workers. Raises SetupError.
Sizer = Callable[[Mapping[str, Definition], Sequence[WorkerSpec]], list[WorkerSpec]]


@dataclass(frozen=True)
class Brokers:
    """The brokers that the workers connect to."""

    endpoints: list[str]
    credentials: Credentials | None = None
    # There is one broker, and it runs in this process.
    is_local: bool = False


class Rollout:
    def __init__(self, supervisor: Supervisor, sizer: Sizer, brokers: Brokers) -> None:
        self._supervisor = supervisor
        self._sizer = sizer
        self._brokers = brokers
        self._specs: list[WorkerSpec] = []
        # A function's process cannot take a new version, so its generation is part of the key.
        self._children: dict[tuple[Role, int], Child] = {}
        self._numbers = count(1)
        self._reload_errors: dict[str, str] = {}

    def _specs_for(self, versions: Versions) -> list[WorkerSpec]:
        return self._sizer({name: each.definition for name, each in versions.items()}, self._specs)

    def _assignment(self, spec: WorkerSpec, versions: Versions) -> WorkerAssignment:
        models, function = {}, None
        for name, threads in spec.models.items():
            version = versions[name]
            config = version.definition
            assert isinstance(config, ModelConfig)
            config = version.copy.pointed_to(config) if version.copy else config
            models[name] = ModelAssignment(config, threads, version.generation, version.repository_version)
        if spec.function:
            version = versions[spec.function]
            assert isinstance(version.definition, FunctionSpec)
            code = version.loaded.code if version.loaded else None
            function = FunctionAssignment(spec.function, version.definition, code, version.generation)
        head = (spec.name, spec.device, spec.threads, self._brokers.endpoints, self._brokers.credentials)
        return WorkerAssignment(*head, models, function, self._reload_errors, self._brokers.is_local)

    def trial_assignments(self, versions: Versions, name: str) -> list[WorkerAssignment]:
        """Assignments for processes that only load this model or function, one on each of its devices."""
        by_device = {}
        for spec in self._specs_for(versions):
            if name in (*spec.models, spec.function):
                models = {name: spec.models[name]} if spec.models else {}
                by_device[spec.device] = WorkerSpec(spec.role, "trial", spec.threads, models, spec.function)
        return [replace(self._assignment(spec, versions), brokers=[]) for spec in by_device.values()]

    def run_trial(self, assignment: WorkerAssignment, cancelled: threading.Event) -> Loaded | str:
        """Returns what the trial process loaded, or why it failed."""
        supervisor = self._supervisor
        child = supervisor.add(assignment, is_trial=True)
        supervisor.wait_for(lambda: child.loaded or child.error or cancelled.is_set(), None)
        if child.loaded:
            # A function may have taken a port or a device that its workers will need.
            supervisor.wait_for(lambda: not child.process, _TRIAL_EXIT_S)
        supervisor.remove(child)
        return next(iter(child.loaded.values()), None) or child.error or "its trial load was cancelled"

    def start(self, versions: Versions) -> dict[str, list[Loaded]]:
        """Start the first workers, and return what each loaded. Raises SetupError."""
        self._await(self._add_children(versions), None)
        self.prune(versions)
        reports = [child.loaded for child in self._children.values()]
        return {name: [loaded[name] for loaded in reports if name in loaded] for name in versions}

    def _add_children(self, versions: Versions) -> list[Child]:
        new = {}
        for spec in self._specs_for(versions):
            if (key := _key(spec, versions)) not in self._children:
                assignment = replace(self._assignment(spec, versions), number=next(self._numbers))
                new[key] = self._supervisor.add(assignment)
        self._children |= new
        return list(new.values())

    def _model_children(self, versions: Versions) -> Iterator[tuple[Child, WorkerAssignment]]:
        """Each running model worker, with an assignment that adds these versions to the models it has."""
        for spec in self._specs_for(versions):
            child = self._children.get(_key(spec, versions))
            if child and spec.models and child.worker:
                assignment = self._assignment(spec, versions)
                yield child, replace(assignment, models=child.worker.models | assignment.models)

    def prepare(self, versions: Versions) -> None:
        """Raises SetupError."""
        running = list(self._model_children(versions))
        new = self._add_children(versions)
        # One worker at a time, since some runtimes hold the GIL while they load.
        for child, assignment in running:
            if child.worker and assignment.models != child.worker.models:
                self._send(child, replace(assignment, only_load=True))
                self._await([child], LONGEST_LOAD_S)
        self._await(new, LONGEST_LOAD_S)
        self._supervisor.wait_for(lambda: all(child.serving for child in new), _CONNECT_S)

    def commit(self, versions: Versions, before: Versions) -> None:
        """Raises SetupError if a model's new ports do not fit a pipeline that only a remote broker knows."""
        children = [child for child, new in self._model_children(versions) if self._send(child, new)]
        reshaped = [
            name for name in versions.keys() & before.keys() if versions[name].ports != before[name].ports
        ]
        if self._brokers.is_local or not (children and reshaped):
            return

        def faults() -> list[str]:
            misfits = (child.process.health.misfits for child in children if child.process and child.applied)
            return [
                f"the broker refuses the new version of {quoted(name)}: {each[name]}"
                for each in misfits
                for name in reshaped
                if name in each
            ]

        self._supervisor.wait_for(faults, _BROKER_ANSWERS_S)
        if found := faults():
            raise SetupError(found[0])

    def _await(self, children: list[Child], timeout_s: float | None) -> None:
        def errors() -> list[str]:
            found = [error for child in children if child.applied for error in child.applied.errors.values()]
            return found + [child.error for child in children if child.error]

        supervisor = self._supervisor
        in_time = supervisor.wait_for(lambda: errors() or all(child.applied for child in children), timeout_s)
        with supervisor.changed:
            if found := errors():
                raise SetupError(found[0])
        if not (in_time or supervisor.stopping):
            raise SetupError(f"a worker did not load it within {timeout_s:g} s")

    def prune(self, versions: Versions) -> None:
        """Keep only the workers and models that these versions need."""
        self._specs = self._specs_for(versions)
        wanted = {_key(spec, versions): spec for spec in self._specs}
        for key, child in list(self._children.items()):
            if key in wanted:
                self._send(child, self._assignment(wanted[key], versions))
            else:
                self._supervisor.remove(self._children.pop(key))

    def is_reading(self, name: str) -> bool:
        """Whether a worker may still be loading an earlier version of this model."""
        with self._supervisor.changed:
            return any(
                name in child.names and child.process and not child.applied
                for child in self._children.values()
            )

    def show_errors(self, errors: Mapping[str, str]) -> None:
        """Have the workers pass these errors to their brokers."""
        self._reload_errors = dict(errors)
        for child in self._children.values():
            if child.worker:
                self._send(child, replace(child.worker, reload_errors=self._reload_errors))

    def _send(self, child: Child, assignment: WorkerAssignment) -> bool:
        """Returns False, and sends nothing, if the child already has this assignment."""
        assert child.worker
        if is_new := replace(assignment, number=child.worker.number) != child.worker:
            self._supervisor.assign(child, replace(assignment, number=next(self._numbers)))
        return is_new


def _key(spec: WorkerSpec, versions: Versions) -> tuple[Role, int]:
    return spec.role, versions[spec.function].generation if spec.function else 0
