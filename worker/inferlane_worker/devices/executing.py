"""Chooses how a model is executed on each provider."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from inferlane_schemas.arrays.tensors import Array
from inferlane_worker.devices.binding import BoundExecute
from inferlane_worker.devices.index_checks import Lookup, checking_indices, find_lookups
from inferlane_worker.devices.names import CPU, CUDA, OPENVINO, TENSORRT
from inferlane_worker.devices.openvino import SmallInputGuard, renewed_after_failure
from inferlane_worker.devices.providers import Providers
from inferlane_worker.devices.resident import resident_execute
from inferlane_worker.devices.session import limited_execute, plain_execute, shrinking_execute
from inferlane_worker.models.files.protos import ModelProto, TensorProto
from inferlane_worker.models.files.reading import all_nodes
from inferlane_worker.models.model import Execute


@dataclass(frozen=True)
class Traits:
    """What a graph holds that some providers must treat specially."""

    has_loops: bool
    has_convolutions: bool
    # Some of its arithmetic is in float16, whatever the types of its outputs.
    has_float16: bool
    lookups: tuple[Lookup, ...]
    # It rounds to integers on the way, where the least difference can become a whole step.
    is_quantized: bool = False
    has_products: bool = False


class Executes(NamedTuple):
    serving: Execute
    # For made-up inputs, on which a loop may never end.
    trial: Execute
    # For `Model.run_on_device`.
    on_device: Execute | None


def traits_of(proto: ModelProto) -> Traits:
    operators = {node.op_type for node in all_nodes(proto)}
    casts = (node for node in all_nodes(proto) if node.op_type == "Cast")
    types = {attribute.i for node in casts for attribute in node.attribute if attribute.name == "to"}
    types |= {value.type.tensor_type.elem_type for value in proto.graph.input}
    has_loops, has_convolutions = "Loop" in operators, any("Conv" in name for name in operators)
    is_quantized = any(
        mark in name for name in operators for mark in ("Quantize", "QLinear", "Integer", "NBits")
    )
    return Traits(
        has_loops,
        has_convolutions,
        TensorProto.FLOAT16 in types,
        find_lookups(proto.graph),
        is_quantized,
        bool(operators & {"MatMul", "Gemm"}),
    )


def choose_executes(
    session: Any,
    open_on: Callable[[Providers], Any],
    providers: Providers,
    traits: Traits,
    *,
    few_shapes: bool,
    steady_outputs: bool,
    loop_limit_s: float,
) -> Executes:
    """`open_on` opens more sessions like `session`."""
    provider, options = providers[0]
    limited = partial(limited_execute, limit_s=loop_limit_s)

    def on_openvino(first: Any, execute_on: Callable[[Any], Execute]) -> Execute:
        renewing = renewed_after_failure(execute_on(first), lambda: execute_on(open_on(providers)))
        may_be_too_small = traits.has_convolutions and not few_shapes
        return SmallInputGuard(renewing, execute_on(open_on([(CPU, {})]))) if may_be_too_small else renewing

    lookups, on_device = () if provider == CPU else traits.lookups, None
    if provider == CPU:
        run = plain_execute(session) if few_shapes else shrinking_execute(session)
    elif provider in (CUDA, TENSORRT) and not _has_strings(session.get_outputs()):
        place = ("cuda", int(options.get("device_id", 0)))
        run = BoundExecute(session, *place, steady_outputs)
        if not _has_strings(session.get_inputs()):
            on_device = checking_indices(resident_execute(session, *place), lookups)
    else:
        run = _one_at_a_time(
            on_openvino(session, plain_execute) if provider == OPENVINO else plain_execute(session)
        )
    trial = run
    if traits.has_loops:
        # A failure corrupts an OpenVINO session, so the time-limited trials get one of their own.
        trial = on_openvino(open_on(providers), limited) if provider == OPENVINO else limited(session)
    return Executes(checking_indices(run, lookups), checking_indices(trial, lookups), on_device)


def _has_strings(ports: list[Any]) -> bool:
    return any(port.type == "tensor(string)" for port in ports)


def _one_at_a_time(run: Execute) -> Execute:
    """A chain may execute a model beside the model's own batch, which not every provider allows."""
    lock = threading.Lock()

    def locked(feed: Mapping[str, Array]) -> list[Array]:
        with lock:
            return run(feed)

    return locked
