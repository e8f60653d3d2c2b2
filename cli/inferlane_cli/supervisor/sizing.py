"""Which worker processes are started, on which devices, with which models and how many threads.

- Models share a device's workers, and each of those workers loads all of them.
- A model with `workers` of its own is loaded in only that many workers.
- Each function has processes to itself, so that user code can hold up nothing else.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.pipelines.graph import FunctionSpec, compile_graphs, function_specs
from inferlane_worker.devices.names import is_cpu, pinned_cpus

# Each worker holds its own copy of every model. Past this many, more CPUs become more threads.
MAX_DEFAULT_WORKERS = 4
NO_MODEL = "the configuration names no model; add a [models.NAME] table with its path"
Definition = ModelConfig | FunctionSpec
# What a worker is for, its device, and its index among similar workers. Reloads keep a worker's role.
Role = tuple[str, str, int]
_SHARED, _OWN = "", "/"


@dataclass
class WorkerSpec:
    role: Role
    name: str = ""
    threads: int = 1
    # Each model's threads.
    models: dict[str, int] = field(default_factory=dict)
    function: str | None = None

    @property
    def device(self) -> str:
        return self.role[1]


def definitions_in(config: Config) -> dict[str, Definition]:
    """The models and functions, by name. Raises SetupError."""
    return {**config.models, **function_specs(compile_graphs(config))}


def devices_of(what: Definition, instead: str | None = None) -> list[str]:
    if instead:
        return [instead]
    listed = what.node.devices if isinstance(what, FunctionSpec) else what.devices
    return [device if isinstance(device, str) else "|".join(device) for device in listed] or ["cpu"]


def default_threads(device: str, cpus: int) -> int:
    """For a worker that has the machine to itself."""
    if pinned := pinned_cpus(device):
        return min(len(pinned), cpus)
    return cpus if is_cpu(device) else 1


def worker_specs(
    definitions: Mapping[str, Definition],
    devices: Sequence[str],
    workers: int | None,
    cpus: int,
    before: Sequence[WorkerSpec] = (),
) -> list[WorkerSpec]:
    """For `serve`. `devices`, if any, replace the models' own, and `workers` counts for each device.

    Where possible, models stay in the workers that they had `before`.
    """
    uses = {name: Counter(devices or devices_of(what)) for name, what in definitions.items()}
    if workers is None:
        only_cpu = all(each == {"cpu": 1} for each in uses.values())
        workers = min(cpus, MAX_DEFAULT_WORKERS) if only_cpu else 1
    specs: dict[Role, WorkerSpec] = {}
    own: list[tuple[str, ModelConfig, str, int]] = []
    for name, what in definitions.items():
        for device, times in uses[name].items():
            if isinstance(what, FunctionSpec):
                for role in ((name, device, n) for n in range(times * (what.node.workers or workers))):
                    specs[role] = WorkerSpec(role, function=name)
            elif what.workers:
                own.append((name, what, device, times * what.workers))
            else:
                for role in ((_SHARED, device, n) for n in range(times * workers)):
                    specs.setdefault(role, WorkerSpec(role)).models[name] = what.threads or 0
    _share_out_threads([spec for spec in specs.values() if spec.models], cpus)
    all_specs = [*specs.values(), *_own_workers(own, cpus, before)]
    _name(all_specs, before)
    return all_specs


def _share_out_threads(specs: list[WorkerSpec], cpus: int) -> None:
    sharing: dict[frozenset[int], list[WorkerSpec]] = {}
    for spec in specs:
        if is_cpu(spec.device):
            sharing.setdefault(frozenset(pinned_cpus(spec.device) or ()), []).append(spec)
    unpinned = cpus - len(frozenset().union(*sharing))
    for pinned, group in sharing.items():
        each, extra = divmod(min(len(pinned), cpus) if pinned else max(0, unpinned), len(group))
        for index, spec in enumerate(group):
            spec.threads = max(1, each + (index < extra))
    for spec in specs:
        spec.models = {name: threads or spec.threads for name, threads in spec.models.items()}


def _own_workers(
    wanted: list[tuple[str, ModelConfig, str, int]], cpus: int, before: Sequence[WorkerSpec]
) -> list[WorkerSpec]:
    """`wanted` has each model, its device, and its number of workers there.

    A process takes about 60 MB before any model, and more processes than CPUs cannot compute at once. So once
    a device has that many workers, further models are spread over them.
    """
    specs: dict[Role, WorkerSpec] = {}

    def put(name: str, config: ModelConfig, role: Role, copies: int) -> None:
        spec = specs.setdefault(role, WorkerSpec(role))
        spec.models[name] = config.threads or max(1, default_threads(role[1], cpus) // copies)
        spec.threads = max(spec.models.values())

    for name, config, device, copies in wanted:
        earlier = [spec.role for spec in before if spec.role[:2] == (_OWN, device) and name in spec.models]
        for role in earlier[:copies]:
            put(name, config, role, copies)
    for name, config, device, copies in wanted:
        roles = [(_OWN, device, n) for n in range(max(cpus, MAX_DEFAULT_WORKERS, copies))]
        holders = [role for role, spec in specs.items() if role[1] == device and name in spec.models]
        free = [role for role in roles if role not in holders]
        free.sort(key=lambda role: len(specs[role].models) if role in specs else 0)
        for role in free[: copies - len(holders)]:
            put(name, config, role, copies)
    return list(specs.values())


def _name(specs: list[WorkerSpec], before: Sequence[WorkerSpec]) -> None:
    names = {spec.role: spec.name for spec in before}
    taken = set(names.values())
    for spec in specs:
        fresh = (name for n in count() if (name := f"{spec.function or 'worker'}-{n}") not in taken)
        spec.name = names.get(spec.role) or next(fresh)
        taken.add(spec.name)


def lone_worker_specs(
    definitions: Mapping[str, Definition], name: str, device: str | None, threads: int | None, cpus: int
) -> list[WorkerSpec]:
    """For `inferlane worker`: one process for all models, and one for each function. Raises SetupError."""
    models = {key: what for key, what in definitions.items() if isinstance(what, ModelConfig)}
    if device is None:
        device, *others = dict.fromkeys(d for what in models.values() for d in devices_of(what)) or ["cpu"]
        if others:
            listed = ", ".join([device, *others])
            raise SetupError(f"a worker has one device; choose with --device from {listed}")
    default = threads or default_threads(device, cpus)
    each = {key: threads or what.threads or default for key, what in models.items()}
    specs = [WorkerSpec((_SHARED, device, 0), name, default, each)] if models else []
    return specs + [
        WorkerSpec((key, device, 0), f"{name}/{key}", function=key)
        for key in definitions
        if key not in models
    ]
