"""Loads each model and function as a worker would, wires the pipelines, and reports."""

import json
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import msgspec

from inferlane_cli.commands._shared.bf16_advice import bf16_advice
from inferlane_cli.output.mermaid import flowchart
from inferlane_cli.output.model_summary import describe_detector, describe_model, describe_text, suggest_state
from inferlane_cli.services.connectors import check_connectors
from inferlane_cli.supervisor.sizing import Definition, default_threads, definitions_in, devices_of
from inferlane_schemas.config.tables import Config
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.pipelines.graph import FunctionSpec, compile_graphs
from inferlane_schemas.pipelines.wiring import wire
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_transport.keys import read_allowed, read_pair
from inferlane_worker.devices.names import is_cpu, prepare_process, usable_cpus

Report = dict[str, Any]
_MAX_CONCURRENT_LOADS = 4
# A lighter model spends its time outside the arithmetic.
_HEAVY_S = 0.001


def _inspect(name: str, what: Definition, device: str) -> Report:
    threads = default_threads(device, usable_cpus())
    prepare_process(device)
    from inferlane_cli.commands.check.tables import tables_of
    from inferlane_worker.functions.function import Function
    from inferlane_worker.loading.load import load_model
    from inferlane_worker.models.model import Model
    from inferlane_worker.running.warmup import warm_up

    policy = (
        Function(name, what, device)
        if isinstance(what, FunctionSpec)
        else warm_up(load_model(name, what, device, threads), time.monotonic)
    )
    credit, cost = policy.credit(), policy.recent.cost
    report: Report = msgspec.to_builtins(policy.info())
    if isinstance(policy.model, Model):
        report |= tables_of(policy.model)
        is_heavy = bool(cost.observed) and cost.expected(1) >= _HEAVY_S
        may_gain = is_heavy and policy.model.has_float32_layers and is_cpu(policy.model.device)
        if may_gain and (
            advice := bf16_advice("try `inferlane optimize`, or --device openvino:CPU --precision bf16")
        ):
            report["advice"] = advice
    return report | {
        "device": policy.model.device,
        "preferred_batch": credit.batch,
        "lone_ms": cost.expected(1) * 1000 if cost.observed else None,
        "batch_ms": credit.batch_s * 1000 if cost.observed else None,
    }


def _die_on_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _inspect_in_child(name: str, what: Definition, device: str) -> Report | SetupError:
    """Each load gets its own process: a device may need its own runtime package, and a model may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _die_on_ctrl_c) as pool:
        # The child inherits this mask, so Ctrl-C is deferred until the child can die without a traceback.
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
    check_connectors(config)
    graphs = compile_graphs(config)
    if as_graph and not graphs:
        raise SetupError("--graph draws pipelines, and there is none; add a [pipelines.NAME] table")
    definitions = definitions_in(config)
    if not definitions and not as_json:
        print("the configuration is valid, and names no model")
    loads = [
        (name, what, d) for name, what in definitions.items() for d in dict.fromkeys(devices_of(what, device))
    ]
    infos: dict[str, ModelInfo] = {}
    devices: dict[str, list[str]] = {}
    all_loaded = True
    with ThreadPoolExecutor(min(_MAX_CONCURRENT_LOADS, usable_cpus())) as pool:
        for report in pool.map(lambda load: _inspect_in_child(*load), loads):
            if isinstance(report, SetupError):
                print(f"error: {report}", file=sys.stderr)
                all_loaded = False
                continue
            infos[report["name"]] = msgspec.convert(report, ModelInfo)
            devices.setdefault(report["name"], []).append(report["device"])
            if report["name"] in config.models and not as_graph:
                print(json.dumps(report) if as_json else "\n".join(_lines(report)))
    for name, graph in graphs.items() if all_loaded else ():
        wiring = wire(graph, infos)
        infos[name], report = wiring.info, msgspec.to_builtins(wiring.info)
        for note in graph.notes():
            print(note, file=sys.stderr)
        if as_graph:
            print(flowchart(graph, wiring, infos, devices))
        elif as_json:
            print(json.dumps(report))
        else:
            title = printable(f"{name}, a pipeline of {', '.join(graph.nodes)}")
            print("\n".join([title, *describe_model(report), *describe_detector(report)]))
    return all_loaded


def _lines(report: Report) -> list[str]:
    title = f"{report['name']}, version {report['version']}, on {report['device']} ({report['provider']})"
    lines = [printable(title), *describe_model(report)]
    if report["lone_ms"] is not None:
        batch = f", {report['batch_ms']:.3g} ms for the preferred batch of {report['preferred_batch']}"
        lines.append(
            f"  {report['lone_ms']:.3g} ms for a lone trial input{batch if report['batched'] else ''}"
        )
    lines += describe_text(report) + describe_detector(report) + suggest_state(report)
    return [*lines, f"  {report['advice']}"] if "advice" in report else lines
