"""Implements the protocol's calls for both HTTP and gRPC. Responses are in the protocol's JSON form."""

from collections.abc import Collection, Hashable
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

import inferlane
from inferlane import InferenceError
from inferlane_gateway.forwarding.forwarder import Forwarder, Outcome, PendingRequest
from inferlane_gateway.forwarding.sequences import StreamPosition
from inferlane_gateway.forwarding.streams import IDLE_S, MAX_STREAMS, Request
from inferlane_gateway.memory.budget import STOPPING, Reservation
from inferlane_gateway.protocols.oip.metadata import metadata_literal
from inferlane_gateway.protocols.oip.tensors import MAX_TENSORS, THEIR_TYPES, invalid
from inferlane_schemas import errors
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.model_info import ModelInfo, Port
from inferlane_schemas.wire.status import ModelStatus

PLATFORM = "onnxruntime_onnx"
# The protocol's priority 1 is its highest, and 0 its default.
_TOP_PRIORITY = 100

# For each error code: the HTTP status, and the name of the gRPC one.
_STATUSES = {
    errors.INVALID_INPUT: (400, "INVALID_ARGUMENT"),
    errors.NOT_ALIGNED: (400, "INVALID_ARGUMENT"),
    errors.UNAUTHORIZED: (403, "PERMISSION_DENIED"),
    errors.UNKNOWN_MODEL: (404, "NOT_FOUND"),
    # Proxies may retry after 409 or ABORTED, and a retry would go on from zeros unnoticed.
    errors.STATE_LOST: (410, "FAILED_PRECONDITION"),
    errors.TOO_LARGE: (413, "RESOURCE_EXHAUSTED"),
    errors.OVERLOADED: (429, "RESOURCE_EXHAUSTED"),
    errors.DROPPED: (503, "UNAVAILABLE"),
    errors.WORKER_LOST: (503, "UNAVAILABLE"),
    errors.UNAVAILABLE: (503, "UNAVAILABLE"),
    errors.DEADLINE_EXCEEDED: (504, "DEADLINE_EXCEEDED"),
}

Unsigned = Annotated[int, Meta(ge=0)]
Outputs = dict[str, Array]
Json = dict[str, Any]


class Parameters(Struct, frozen=True):
    """The request parameters that the gateway understands. Others are ignored."""

    timeout: Unsigned = 0
    priority: Unsigned = 0
    sequence_id: Unsigned | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    binary_data_output: bool = False


def statuses(error: InferenceError) -> tuple[int, str]:
    return _STATUSES.get(error.code, (500, "INTERNAL"))


def refuse_extensions(name: str, shared_memory: object, classification: object) -> None:
    if shared_memory or classification:
        used = "shared memory" if shared_memory else "classification"
        raise invalid(f"tensor {quoted(name)} uses the {used} extension, which this server does not have")


class Service:
    def __init__(self, forwarder: Forwarder) -> None:
        self.budget = forwarder.budget
        self._forwarder = forwarder
        self._models = forwarder.models
        self.metadata = {
            "name": "inferlane",
            "version": inferlane.__version__,
            "extensions": ["binary_tensor_data", "model_configuration", "schedule_policy", "sequence"],
        }

    async def is_ready(self) -> bool:
        try:
            await self._models.refresh()
        except InferenceError:
            return False
        return self._models.ready and not self.budget.closing

    def known_info(self, name: str) -> ModelInfo | None:
        """The model's last description, without asking. It is the same object until it changes."""
        return self._models.infos.get(name)

    async def find(self, name: str, version: str, fresh: bool = False) -> ModelStatus:
        model = await self._models.find(name, fresh)
        if version and version != version_of(model.info):
            # The model may have been replaced a moment ago.
            model = model if fresh else await self._models.find(name, fresh=True)
            _check_version(name, version, version_of(model.info))
        return model

    async def version_used(self, name: str, version: str, outcome: Outcome) -> str:
        """The version that gave an outcome. A request that names a version never gets another's outputs."""
        actual = _version_text(await self._models.repository_version(name, outcome.version))
        if version and not outcome.error:
            _check_version(name, version, actual)
        return actual

    async def info(self, name: str, version: str, fresh: bool = True) -> ModelInfo:
        if not fresh and (info := self._models.infos.get(name)):
            return info
        if not (info := (await self.find(name, version, fresh=True)).info):
            raise InferenceError(errors.UNAVAILABLE, f"no worker has loaded model {quoted(name)} yet")
        return info

    async def model_metadata(self, name: str, version: str) -> Json:
        def tensor(port: Port) -> Json:
            datatype = THEIR_TYPES.get(port.dtype, "INVALID")
            return {"name": port.name, "datatype": datatype, "shape": dims_of(port)}

        info = await self.info(name, version)
        return {
            "name": name,
            "versions": [version_of(info)],
            "platform": PLATFORM,
            "inputs": [tensor(port) for port in info.inputs if not port.optional],
            "outputs": [tensor(port) for port in info.outputs],
        }

    async def model_config(self, name: str, version: str) -> Json:
        info = await self.info(name, version)
        batched, metadata = takes_batches(info), metadata_literal(info.metadata)

        def tensor(port: Port) -> Json:
            kind = "STRING" if port.dtype == "string" else THEIR_TYPES.get(port.dtype, "INVALID")
            return {"name": port.name, "data_type": f"TYPE_{kind}", "dims": dims_of(port)[int(batched) :]}

        sequences = {
            "max_sequence_idle_microseconds": int(IDLE_S * 1e6),
            "oldest": {"max_candidate_sequences": MAX_STREAMS},
        }
        return {
            "name": name,
            "platform": PLATFORM,
            "backend": "onnxruntime",
            "version_policy": {"specific": {"versions": [int(version_of(info))]}},
            "max_batch_size": min(info.max_batch, 2**31 - 1) if batched else 0,
            "input": [tensor(port) | {"optional": port.optional} for port in info.inputs],
            "output": [tensor(port) for port in info.outputs],
            "parameters": {"metadata": {"string_value": metadata}} if metadata else {},
            **({"sequence_batching": sequences} if info.stateful else {}),
        }

    async def index(self, only_ready: bool) -> list[Json]:
        await self._models.refresh()
        states = {True: {"state": "READY"}, False: {"state": "UNAVAILABLE", "reason": "no worker serves it"}}
        return [
            {"name": model.name, "version": version_of(model.info), **states[model.ready]}
            for model in self._models.listed.values()
            if model.ready or not only_ready
        ]

    def has_state(self, model: str) -> bool:
        return self._models.has_state(model)

    def on_refused(self, model: str, parameters: Parameters) -> None:
        """A `sequence_start` discards the earlier state of its id, even if its request cannot be sent."""
        if parameters.sequence_id and parameters.sequence_start and self.has_state(model):
            self._forwarder.refuse_start((model, parameters.sequence_id))

    def start(
        self,
        model: str,
        feed: Outputs,
        outputs: Collection[str],
        parameters: Parameters,
        reservation: Reservation,
        left_s: float | None = None,
        call: Hashable = None,
    ) -> PendingRequest:
        """Send a request to a model that `find` has found. Outside a sequence, cancelling withdraws it."""
        if self.budget.closing:
            raise InferenceError(errors.UNAVAILABLE, STOPPING)
        deadline_ms = min(parameters.timeout, 2**63) / 1000 or None
        if left_s is not None and (deadline_ms is None or left_s * 1000 < deadline_ms):
            deadline_ms = left_s * 1000
        priority = parameters.priority and max(_TOP_PRIORITY + 1 - parameters.priority, -(2**31))
        position = None
        if name := parameters.sequence_id:
            position = StreamPosition(name, parameters.sequence_start, parameters.sequence_end)
            if self.has_state(model):
                # Once the step has run, this error would cost the sequence its state.
                _check_chosen(outputs, [port.name for port in self._models.infos[model].outputs])
        request = Request(feed, deadline_ms, priority)
        return self._forwarder.submit(reservation, model, request, position, call)


def version_of(info: ModelInfo | None) -> str:
    return _version_text(info.repository_version if info else None)


def _version_text(number: int | None) -> str:
    """A model has one version in service. Outside a Triton repository that is 1, whatever its file holds."""
    return "1" if number is None else str(number)


def _check_version(name: str, asked: str, served: str) -> None:
    if asked != served:
        raise InferenceError(
            errors.UNKNOWN_MODEL,
            f"model {quoted(name)} has no version {quoted(asked)}; ask for {served}, or name none",
        )


def chosen(outcome: Outcome, names: Collection[str]) -> Outputs:
    """Take the outputs that were asked for, in that order; all of them if none was."""
    outputs = outcome.take()
    if outcome.sequence and not outputs:
        # The step has only joined a window. An error would cost the sequence its state.
        return {}
    _check_chosen(names, outputs)
    return {name: _tensor(name, outputs[name]) for name in names or outputs}


def _check_chosen(names: Collection[str], outputs: Collection[str]) -> None:
    if len(names) > MAX_TENSORS:
        raise invalid(f"a request may choose {MAX_TENSORS} outputs, got {len(names)}")
    for name in names:
        if name not in outputs:
            raise invalid(f"the model has no output {quoted(name)}; {choices(name[:256], outputs)}")


def _tensor(name: str, value: Array | list[Any]) -> Array:
    """The protocol has no lists, so the members of a pipeline's list are stacked on a new first axis."""
    if not isinstance(value, list):
        return value
    if any(member is None for member in value) or len({member.shape for member in value}) > 1:
        raise invalid(
            f"output {quoted(name)} is a list whose members differ in shape or have failed; "
            "choose other outputs, or make one tensor of it in a function"
        )
    return np.stack(value) if value else np.empty(0, np.float32)


def takes_batches(info: ModelInfo) -> bool:
    """Whether the model reports a max_batch_size. Its dims then leave out the free first axis."""
    ports = (*info.inputs, *info.outputs)
    return (
        info.batched
        and not info.other_row_axes
        and all(port.shape and isinstance(port.shape[0], str) for port in ports)
    )


def dims_of(port: Port) -> list[int]:
    if port.shape is None:
        return [-1]
    return [-1] * port.listed + [size if isinstance(size, int) else -1 for size in port.shape]
