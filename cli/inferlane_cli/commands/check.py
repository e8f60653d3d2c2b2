"""`inferlane check`: loads each model and function as a worker would, wires the pipelines, and reports."""

import json
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import msgspec

from inferlane_cli.commands.status import describe_model
from inferlane_cli.output.mermaid import flowchart
from inferlane_cli.supervisor.sizing import default_threads, devices_of
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.pipelines.graph import FunctionSpec, compile_graphs, function_specs
from inferlane_schemas.pipelines.wiring import wire
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_transport.keys import read_allowed, read_pair
from inferlane_worker.devices.names import prepare_process, usable_cpus

Report = dict[str, Any]
_AT_ONCE = 4


def _inspect(name: str, what: ModelConfig | FunctionSpec, device: str) -> Report:
    threads = default_threads(device, usable_cpus())
    prepare_process(device)
    from inferlane_worker.functions.function import Function
    from inferlane_worker.loading.load import load_model
    from inferlane_worker.running.warmup import warm_up

    served = (
        Function(name, what, device)
        if isinstance(what, FunctionSpec)
        else warm_up(load_model(name, what, device, threads), time.monotonic)
    )
    credit, cost = served.credit(), served.recent.cost
    report: Report = msgspec.to_builtins(served.info())
    return report | {
        "device": served.model.device,
        "preferred_batch": credit.batch,
        "lone_ms": cost.expected(1) * 1000 if cost.observed else None,
        "batch_ms": credit.batch_s * 1000 if cost.observed else None,
    }


def _die_on_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _inspect_apart(name: str, what: ModelConfig | FunctionSpec, device: str) -> Report | SetupError:
    """In a process of its own: a device may need its own runtime package, and a bad model may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _die_on_ctrl_c) as pool:
        # The child inherits this thread's mask, which holds Ctrl-C back until it would print no traceback.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return pool.submit(_inspect, name, what, device).result()
        except BrokenProcessPool:
            return SetupError(f"{quoted(name)} crashed its process while loading; export it again")
        except SetupError as error:
            return error


def check_models(config: Config, device: str | None, as_json: bool, as_graph: bool) -> bool:
    if security := config.security:
        read_pair(security.key)
        read_allowed([*security.clients, *security.workers])
    graphs = compile_graphs(config)
    if as_graph and not graphs:
        raise SetupError("--graph draws pipelines, and there is none; add a [pipelines.NAME] table")
    things: dict[str, ModelConfig | FunctionSpec] = {**config.models, **function_specs(graphs)}
    if not things and not as_json:
        print("the configuration is valid, and names no model")
    trials = [
        (name, what, d) for name, what in things.items() for d in dict.fromkeys(devices_of(what, device))
    ]
    infos: dict[str, ModelInfo] = {}
    devices: dict[str, list[str]] = {}
    sound = True
    with ThreadPoolExecutor(min(_AT_ONCE, usable_cpus())) as pool:
        for report in pool.map(lambda trial: _inspect_apart(*trial), trials):
            if isinstance(report, SetupError):
                print(f"error: {report}", file=sys.stderr)
                sound = False
                continue
            infos[report["name"]] = msgspec.convert(report, ModelInfo)
            devices.setdefault(report["name"], []).append(report["device"])
            if report["name"] in config.models and not as_graph:
                print(json.dumps(report) if as_json else "\n".join(_lines(report)))
    for name, graph in graphs.items() if sound else ():
        wiring = wire(graph, infos)
        infos[name], report = wiring.info, msgspec.to_builtins(wiring.info)
        for note in graph.notes():
            print(note, file=sys.stderr)
        if as_graph:
            print(flowchart(graph, wiring, infos, devices))
        elif as_json:
            print(json.dumps(report))
        else:
            print(
                "\n".join(
                    [printable(f"{name}, a pipeline of {', '.join(graph.nodes)}"), *describe_model(report)]
                )
            )
    return sound


def _lines(report: Report) -> list[str]:
    title = f"{report['name']}, version {report['version']}, on {report['device']} ({report['provider']})"
    lines = [printable(title), *describe_model(report)]
    if report["lone_ms"] is not None:
        batch = f", {report['batch_ms']:.3g} ms for the preferred batch of {report['preferred_batch']}"
        lines.append(
            f"  {report['lone_ms']:.3g} ms for a lone trial input{batch if report['batched'] else ''}"
        )
    return lines
