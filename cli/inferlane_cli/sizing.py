"""How many workers `serve` starts, on which devices, and with how many threads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inferlane_schemas.config import ModelConfig
from inferlane_schemas.graph import FunctionPlan
from inferlane_worker.devices import is_cpu, pinned_cpus

# Each worker holds its own copy of every model. Past this many, more CPUs become more threads.
MAX_DEFAULT_WORKERS = 4


@dataclass
class WorkerPlan:
    name: str
    device: str
    threads: int
    models: dict[str, ModelConfig]
    functions: dict[str, FunctionPlan] = field(default_factory=dict)


def devices_of(what: ModelConfig | FunctionPlan, instead: str | None = None) -> list[str]:
    if instead:
        return [instead]
    listed = what.node.devices if isinstance(what, FunctionPlan) else what.devices
    return [device if isinstance(device, str) else "|".join(device) for device in listed] or ["cpu"]


def default_threads(device: str, cpus: int) -> int:
    """For a worker that has the machine to itself."""
    if pinned := pinned_cpus(device):
        return min(len(pinned), cpus)
    return cpus if is_cpu(device) else 1


def _plan(device: str, served: Mapping[str, ModelConfig | FunctionPlan]) -> WorkerPlan:
    models = {name: what for name, what in served.items() if isinstance(what, ModelConfig)}
    functions = {name: what for name, what in served.items() if isinstance(what, FunctionPlan)}
    return WorkerPlan("", device, 1, models, functions)


def plan_workers(
    models: Mapping[str, ModelConfig | FunctionPlan], devices: Sequence[str], workers: int | None, cpus: int
) -> list[WorkerPlan]:
    """`devices`, if any, replace the models' own. `workers` counts for each device."""
    places: dict[tuple[str, int], dict[str, ModelConfig | FunctionPlan]] = {}
    for name, config in models.items():
        seen: Counter[str] = Counter()
        for device in devices or devices_of(config):
            places.setdefault((device, seen[device]), {})[name] = config
            seen[device] += 1
    if workers is None:
        workers = min(cpus, MAX_DEFAULT_WORKERS) if list(places) == [("cpu", 0)] else 1
    plans = [_plan(device, served) for (device, _), served in places.items() for _ in range(workers)]
    sharing: dict[frozenset[int], list[WorkerPlan]] = {}
    for number, plan in enumerate(plans):
        plan.name = f"worker-{number}"
        if is_cpu(plan.device):
            sharing.setdefault(frozenset(pinned_cpus(plan.device) or ()), []).append(plan)
    unpinned = cpus - len(frozenset().union(*sharing))
    for pinned, group in sharing.items():
        each, extra = divmod(min(len(pinned), cpus) if pinned else max(0, unpinned), len(group))
        for index, plan in enumerate(group):
            plan.threads = max(1, each + (index < extra))
    return plans
