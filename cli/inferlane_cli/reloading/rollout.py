"""Brings the worker processes from one set of models and functions to the next.

`prepare` has the new versions loaded beside the old. `commit` makes the workers serve them, and `prune` takes
away what is no longer needed. Under `serve` the broker switches between the first two, all in one step.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from inferlane_cli.reloading.model_copies import ModelCopy
from inferlane_cli.supervisor.sizing import Definition, Place, WorkerSpec
from inferlane_cli.supervisor.supervisor import Post, Supervisor
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.pipelines.graph import FunctionSpec
from inferlane_schemas.pipelines.wiring import ports_of
from inferlane_schemas.wire.worker import LONGEST_LOAD_S
from inferlane_transport.dialing import Credentials
from inferlane_worker.orders import FunctionOrder, Loaded, ModelOrder, WorkerOrders, stamp

# A new worker gets this long to reach a broker before the one that it replaces leaves. None may be up.
_CONNECT_S = 5.0
# A broker objects to a new signature within this time, if it does.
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
        """Those whose change reloads it. A function's module is not among them."""
        if not isinstance(self.definition, ModelConfig):
            return []
        return self.loaded.files if self.loaded else [self.definition.path]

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
# The workers for these models and functions, given those that there are. Raises SetupError.
Planner = Callable[[Mapping[str, Definition], Sequence[WorkerSpec]], list[WorkerSpec]]


class Rollout:
    def __init__(
        self,
        supervisor: Supervisor,
        planner: Planner,
        brokers: list[str],
        credentials: Credentials | None,
        has_own_broker: bool,
    ) -> None:
        self._supervisor = supervisor
        self._planner = planner
        self._brokers = brokers
        self._credentials = credentials
        self._has_own_broker = has_own_broker
        self._specs: list[WorkerSpec] = []
        # A function's process cannot take a new version, so its generation is part of the key.
        self._posts: dict[tuple[Place, int], Post] = {}
        self._numbers = count(1)
        self._reload_errors: dict[str, str] = {}

    def spec(self, versions: Versions) -> list[WorkerSpec]:
        return self._planner({name: each.definition for name, each in versions.items()}, self._specs)

    def _orders(self, spec: WorkerSpec, versions: Versions) -> WorkerOrders:
        models, function = {}, None
        for name, threads in spec.models.items():
            version = versions[name]
            config = version.definition
            assert isinstance(config, ModelConfig)
            config = replace(config, path=version.copy.path) if version.copy else config
            models[name] = ModelOrder(config, threads, version.generation, version.repository_version)
        if spec.function:
            version = versions[spec.function]
            assert isinstance(version.definition, FunctionSpec)
            code = version.loaded.code if version.loaded else None
            function = FunctionOrder(spec.function, version.definition, code, version.generation)
        head = (spec.name, spec.device, spec.threads, self._brokers, self._credentials)
        return WorkerOrders(*head, models, function, self._reload_errors, self._has_own_broker)

    def trial_orders(self, versions: Versions, name: str) -> list[WorkerOrders]:
        """For processes that only load this model or function, one on each of its devices."""
        by_device = {
            spec.device: spec for spec in self.spec(versions) if name in (*spec.models, spec.function)
        }
        alone = (
            WorkerSpec(
                spec.place,
                "trial",
                spec.threads,
                {name: spec.models[name]} if spec.models else {},
                spec.function,
            )
            for spec in by_device.values()
        )
        return [replace(self._orders(spec, versions), brokers=[]) for spec in alone]

    def try_out(self, orders: WorkerOrders, unwanted: threading.Event) -> Loaded | str:
        """Returns what the trial loaded, or why it did not."""
        supervisor = self._supervisor
        post = supervisor.add(orders, is_trial=True)
        supervisor.wait_for(lambda: post.loaded or post.trouble or unwanted.is_set(), None)
        if post.loaded:
            # A function may have taken a port or a device that its workers will need.
            supervisor.wait_for(lambda: not post.process, _TRIAL_EXIT_S)
        supervisor.dismiss(post)
        return next(iter(post.loaded.values()), None) or post.trouble or "its trial was called off"

    def start(self, versions: Versions) -> dict[str, list[Loaded]]:
        """Start the first workers, and return what each loaded. Raises SetupError."""
        self._await(self._add_posts(versions), None)
        self.prune(versions)
        return {name: [p.loaded[name] for p in self._posts.values() if name in p.loaded] for name in versions}

    def _add_posts(self, versions: Versions) -> list[Post]:
        new = {}
        for spec in self.spec(versions):
            if (key := _key(spec, versions)) not in self._posts:
                orders = replace(self._orders(spec, versions), number=next(self._numbers))
                new[key] = self._supervisor.add(orders)
        self._posts |= new
        return list(new.values())

    def _model_posts(self, versions: Versions) -> Iterator[tuple[Post, WorkerOrders]]:
        """Each running worker for models, with orders for these versions beside the models that it has."""
        for spec in self.spec(versions):
            post = self._posts.get(_key(spec, versions))
            if post and spec.models and isinstance(post.orders, WorkerOrders):
                orders = self._orders(spec, versions)
                yield post, replace(orders, models=post.orders.models | orders.models)

    def prepare(self, versions: Versions) -> None:
        """Raises SetupError."""
        running = list(self._model_posts(versions))
        new = self._add_posts(versions)
        # One worker at a time, since some runtimes hold the GIL while they load.
        for post, orders in running:
            if isinstance(post.orders, WorkerOrders) and orders.models != post.orders.models:
                self._send(post, replace(orders, only_load=True))
                self._await([post], LONGEST_LOAD_S)
        self._await(new, LONGEST_LOAD_S)
        self._supervisor.wait_for(lambda: all(post.serving for post in new), _CONNECT_S)

    def commit(self, versions: Versions, before: Versions) -> None:
        """Raises SetupError if a new signature does not fit a pipeline that only a broker knows of."""
        posts = [post for post, orders in self._model_posts(versions) if self._send(post, orders)]
        reshaped = [
            name for name in versions.keys() & before.keys() if versions[name].ports != before[name].ports
        ]
        if self._has_own_broker or not (posts and reshaped):
            return

        def faults() -> list[str]:
            misfits = (post.process.health.misfits for post in posts if post.process and post.obeyed)
            return [
                f"the broker refuses the new version of {quoted(name)}: {each[name]}"
                for each in misfits
                for name in reshaped
                if name in each
            ]

        self._supervisor.wait_for(faults, _BROKER_ANSWERS_S)
        if found := faults():
            raise SetupError(found[0])

    def _await(self, posts: list[Post], patience_s: float | None) -> None:
        def errors() -> list[str]:
            found = [error for post in posts if post.obeyed for error in post.obeyed.errors.values()]
            return found + [post.trouble for post in posts if post.trouble]

        supervisor = self._supervisor
        in_time = supervisor.wait_for(lambda: errors() or all(post.obeyed for post in posts), patience_s)
        with supervisor.changed:
            if found := errors():
                raise SetupError(found[0])
        if not (in_time or supervisor.stopping):
            raise SetupError(f"a worker did not load it within {patience_s:g} s")

    def prune(self, versions: Versions) -> None:
        """Leave only what these versions need."""
        self._specs = self.spec(versions)
        wanted = {_key(spec, versions): spec for spec in self._specs}
        for key, post in list(self._posts.items()):
            if key in wanted:
                self._send(post, self._orders(wanted[key], versions))
            else:
                self._supervisor.dismiss(self._posts.pop(key))

    def dismiss_all(self) -> None:
        while self._posts:
            self._supervisor.dismiss(self._posts.popitem()[1])

    def is_reading(self, name: str) -> bool:
        """Whether a worker may still be loading an earlier version of this model."""
        with self._supervisor.changed:
            return any(
                name in post.names and post.process and not post.obeyed for post in self._posts.values()
            )

    def show_errors(self, errors: Mapping[str, str]) -> None:
        """Have the workers tell their brokers."""
        self._reload_errors = dict(errors)
        for post in self._posts.values():
            if isinstance(post.orders, WorkerOrders):
                self._send(post, replace(post.orders, reload_errors=self._reload_errors))

    def _send(self, post: Post, orders: WorkerOrders) -> bool:
        assert isinstance(post.orders, WorkerOrders)
        if is_new := replace(orders, number=post.orders.number) != post.orders:
            self._supervisor.order(post, replace(orders, number=next(self._numbers)))
        return is_new


def _key(spec: WorkerSpec, versions: Versions) -> tuple[Place, int]:
    return spec.place, versions[spec.function].generation if spec.function else 0
