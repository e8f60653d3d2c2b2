"""`inferlane check`: loads each model as a worker would, and reports on it."""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import msgspec

from inferlane_cli.sizing import default_threads, devices_of
from inferlane_cli.status import describe_model
from inferlane_schemas.config import Config, ModelConfig
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.keys import read_allowed, read_pair
from inferlane_worker.devices import prepare_process, usable_cpus


def _inspect(name: str, config: ModelConfig, device: str) -> dict[str, Any]:
    threads = default_threads(device, usable_cpus())
    prepare_process(device)
    from inferlane_worker.process import load_and_warm

    served, _ = load_and_warm(name, config, device, threads)
    credit, cost = served.credit(), served.recent.cost
    report: dict[str, Any] = msgspec.to_builtins(served.info())
    return report | {
        "device": served.model.device,
        "preferred_batch": credit.batch,
        "lone_ms": cost.expected(1) * 1000 if cost.observed else None,
        "batch_ms": credit.batch_s * 1000 if cost.observed else None,
    }


def _inspect_apart(name: str, config: ModelConfig, device: str) -> dict[str, Any]:
    """In a process of its own: a device may need its own runtime package, and a bad model may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_inspect, name, config, device).result()
        except BrokenProcessPool:
            raise SetupError(
                f"model {quoted(name)} crashed the runtime while loading; export it again"
            ) from None


def check_models(config: Config, device: str | None, as_json: bool) -> bool:
    if security := config.security:
        read_pair(security.key)
        read_allowed([*security.clients, *security.workers])
    if not config.models and not as_json:
        print("the configuration is valid, and names no model")
    sound = True
    for name, model in config.models.items():
        for choice in dict.fromkeys([device] if device else devices_of(model)):
            try:
                report = _inspect_apart(name, model, choice)
            except SetupError as error:
                print(f"error: {error}", file=sys.stderr)
                sound = False
            else:
                print(json.dumps(report) if as_json else "\n".join(_lines(report)))
    return sound


def _lines(report: dict[str, Any]) -> list[str]:
    title = f"{report['name']}, version {report['version']}, on {report['device']} ({report['provider']})"
    lines = [printable(title), *describe_model(report)]
    if report["lone_ms"] is not None:
        batch = f", {report['batch_ms']:.3g} ms for the preferred batch of {report['preferred_batch']}"
        lines.append(
            f"  {report['lone_ms']:.3g} ms for a lone trial input{batch if report['batched'] else ''}"
        )
    return lines
