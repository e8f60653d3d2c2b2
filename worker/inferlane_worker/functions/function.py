"""Imports a user's function and calls it. Only the worker's own configuration can name code to import."""

import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferlane_schemas import errors
from inferlane_schemas.arrays.tensors import Array, unpack
from inferlane_schemas.arrays.values import pack_values, values_of
from inferlane_schemas.errors import MODEL_FAILED, InferenceError, SetupError, choices, printable, quoted
from inferlane_schemas.pipelines.graph import FunctionSpec, contract
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_schemas.wire.common import ANY, PYTHON, STATE, Signature, TensorSpec
from inferlane_schemas.wire.detection import DetectLike, read_detect
from inferlane_schemas.wire.model_info import ModelInfo, Port
from inferlane_schemas.wire.worker import Answer, Call, Credit, Job, Offer
from inferlane_worker.functions.arguments import pack_state, request_from, unpack_state
from inferlane_worker.functions.frames import GivenFrames, pack_any
from inferlane_worker.functions.types import check_inputs, check_outputs, typed
from inferlane_worker.images.preparer import ImagePreparer
from inferlane_worker.models.model import Servable
from inferlane_worker.replicas.replica import Replica

log = logging.getLogger("inferlane.worker")

# Sends a request through the broker and waits for its outputs. It takes the call, whose id and `ttl_ms` it
# fills in, the call's parts, and the deadline.
Caller = Callable[[Call, Parts, float], tuple[Signature, Parts]]
_MAX_MEMBERS = 65_536
# A function that takes this long gets one request at a time. The round trip to the broker is then a small
# cost, and no request waits behind a call that may hang or take the GIL.
_ONE_AT_A_TIME_S = 0.02
# For each key of a node, the parameter that the worker then fills in.
_FILLED_IN = {"catch": "error", "calls": "call", "state": "state", "request": "request"}
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Function(Replica):
    """The replica of a function. It takes one package at a time, and is never batched."""

    def __init__(self, name: str, spec: FunctionSpec, device: str, code: bytes | None = None) -> None:
        """Import the function, from `code` if given, or set its class up. Raises SetupError."""
        node = self._node = spec.node
        self._contract = contract(node, spec.inputs)
        self._pid = os.getpid()
        self._caller: Caller | None = None
        self._target, self.path = _load(name, spec, code)
        self.code = code or (self.path.read_bytes() if self.path.is_file() else b"")
        parameters = _parameters(name, self._target, spec)
        mapped = (p.name for index, p in enumerate(parameters) if {p.name, str(index)} & {*spec.inputs})
        # A function that catches errors gets None for each input that failed.
        self._absent = dict.fromkeys(mapped)
        for unknown in node.input_types.keys() - (known := [p.name for p in parameters]):
            advice = choices(unknown, known)
            raise SetupError(
                f"function {quoted(name)}: input_types has {quoted(unknown)}, which it lacks; {advice}"
            )
        parameters = typed(parameters, node.input_types)
        outputs = typed((Port(output, ANY, None) for output in node.outputs), node.output_types)
        version = hashlib.sha256(self.code).hexdigest()[:12]
        servable = Servable(name, version, device, PYTHON, parameters, outputs)
        super().__init__(servable, node.run_timeout_s, False, "it is a Python function")

    def credit(self) -> Credit:
        credit = super().credit()
        is_brief = self.recent.cost.observed and credit.batch_s < _ONE_AT_A_TIME_S
        return credit if is_brief else replace(credit, rows=1)

    def info(self) -> ModelInfo:
        return replace(super().info(), stateful=self._node.state)

    def offer(self) -> Offer:
        return replace(super().offer(), contract=self._contract)

    def close(self) -> None:
        """Call a class's `close` method, if it has one, and let go of the instance."""
        target = self._target
        del self._target
        try:
            if not inspect.isroutine(target) and callable(close := getattr(target, "close", None)):
                close()
        except Exception:
            log.exception("function %s raised an exception as it closed", quoted(self.model.name))

    def call_through(self, caller: Caller) -> None:
        self._caller = caller

    def apply(self, job: Job, parts: Parts, deadline: float) -> tuple[Answer, Parts]:
        """Call the function on the job's one package. Raises InferenceError."""
        frames = GivenFrames()
        try:
            tensors, parts = self._apply(job, parts, deadline, frames)
        finally:
            frames.expire()
        if self._node.output_types:
            check_outputs(self.model.outputs, tensors)
        return Answer(job.id, 0, 1, tensors, None, self.model.version, passed=frames.passed(tensors)), parts

    def _apply(self, job: Job, parts: Parts, deadline: float, frames: GivenFrames) -> tuple[Signature, Parts]:
        arguments = _values(job.tensors, parts, frames if self._node.frames else None)
        if self._node.input_types:
            check_inputs(self.model.inputs, arguments)
        if self._node.state:
            has_state = job.tensors and job.tensors[-1].role == STATE
            arguments["state"] = unpack_state(parts[-1]) if has_state else None
        if job.origin:
            arguments["request"] = request_from(job.origin)
        if self._node.catch:
            error = InferenceError(job.caught.code, job.caught.message) if job.caught else None
            arguments = self._absent | arguments | {"error": error}
        if self._node.calls:
            arguments["call"] = partial(self._call, deadline, job.priority)
        try:
            returned = self._run(arguments)
        except InferenceError as error:
            code = error.code if error.code in errors.CODES else MODEL_FAILED
            raise InferenceError(code, printable(str(error.message)[:2000])) from None
        except BaseException as error:
            # The exception's text stays out of the log line, so that the log can recognise repeats.
            trace = error.__traceback__
            while trace and trace.tb_frame.f_code.co_filename == __file__:
                trace = trace.tb_next
            name, kind = quoted(self.model.name), type(error).__name__
            log.error("function %s raised %s", name, kind, exc_info=error.with_traceback(trace))
            raise InferenceError(MODEL_FAILED, _describe(error)) from None
        try:
            return self._pack(returned, frames)
        except InferenceError as error:
            raise InferenceError(MODEL_FAILED, f"it returned a bad value: {error.message}") from None

    def _run(self, arguments: dict[str, Any]) -> Any:
        """A process that the function forks must end where the call does, and not go on as a worker."""
        status = 1
        try:
            returned = self._target(**arguments)
            status = 0
        except SystemExit as error:
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
            raise
        finally:
            if os.getpid() != self._pid:
                os._exit(status)
        return returned

    def _call(
        self, deadline: float, priority: int, model: str, feed: Any, *, detect: DetectLike = False
    ) -> dict[str, Any]:
        if model not in self._node.calls:
            name, advice = quoted(str(model)), choices(str(model), self._node.calls)
            raise InferenceError(MODEL_FAILED, f"it called {name}, which its `calls` lacks; {advice}")
        tensors, parts = pack_values(feed if isinstance(feed, Mapping) else {"": feed}, pack=pack_any)
        if not self._caller:
            raise InferenceError(MODEL_FAILED, "a function can call others only inside a running worker")
        call = Call(0, model, tensors, None, priority, read_detect(detect) or 0)
        return _values(*self._caller(call, parts, deadline), None)

    def _pack(self, returned: Any, frames: GivenFrames) -> tuple[Signature, Parts]:
        node = self._node
        if node.fan_out and not (isinstance(returned, list | tuple) and len(returned) <= _MAX_MEMBERS):
            raise InferenceError(MODEL_FAILED, f"with fan_out, return a list of up to {_MAX_MEMBERS} dicts")
        for package in returned if node.fan_out else [returned]:
            if not isinstance(package, Mapping):
                advice = "; for a list, set fan_out = true" if isinstance(package, list) else ""
                raise InferenceError(
                    MODEL_FAILED, f"expected a dict of arrays, got {type(package).__name__}{advice}"
                )
            for name in node.outputs:
                if name not in package:
                    raise InferenceError(
                        MODEL_FAILED, f"output {quoted(name)} is missing; it has {list(package)}"
                    )
        if node.fan_out:
            members = {name: [package[name] for package in returned] for name in node.outputs}
            return pack_values(members, as_lists=True, pack=frames.pack)
        tensors, parts = pack_values({name: returned[name] for name in node.outputs}, pack=frames.pack)
        if not (node.state and "state" in returned):
            return tensors, parts
        state = pack_state(returned["state"])
        return (*tensors, TensorSpec("", "uint8", (len(state),), None, STATE)), [*parts, state]


def _values(tensors: Signature, parts: Parts, frames: GivenFrames | None) -> dict[str, Any]:
    return values_of(
        (spec, frames.unpack(index, spec, part) if frames and spec.image else _array(spec, part))
        for index, (spec, part) in enumerate(zip(tensors, parts, strict=True))
    )


def _array(spec: TensorSpec, part: Buffer) -> Array:
    """A frame comes as RGB, uint8 [N,H,W,3], at its own size. The function may write to any array."""
    if not spec.image:
        return unpack(spec, 1, bytearray(part) if memoryview(part).readonly else part)[0, ...]
    preparer = ImagePreparer(Port(spec.name, "uint8", ("N", "H", "W", 3)), None, spec)
    pixels = np.empty(preparer.shape_of(part), np.uint8)
    preparer.write(part, pixels)
    return pixels


def _describe(error: BaseException) -> str:
    entries = [
        entry
        for entry in traceback.extract_tb(error.__traceback__)
        if "importlib" not in entry.filename and entry.filename != __file__
    ]
    where = f" ({Path(entries[0].filename).name}, line {entries[0].lineno})" if entries else ""
    return printable(f"{type(error).__name__}: {str(error)[:2000]}{where}")


def _import(name: str, folder: Path, code: bytes | None) -> ModuleType:
    """A module that is one file in the pipeline's folder is made from `code`, if that is given."""
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    if not (code and spec and "." not in name):
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(code, str(spec.origin), "exec"), vars(module))
    return module


def _load(name: str, spec: FunctionSpec, code: bytes | None) -> tuple[Callable[..., Any], Path]:
    module_name, _, attribute = str(spec.node.function).partition(":")
    where = f"function {quoted(name)} ({printable(str(spec.node.function))})"
    if str(spec.folder) not in sys.path:
        sys.path.insert(0, str(spec.folder))
    try:
        module = _import(module_name, spec.folder, code)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and module_name.startswith(error.name or "?"):
            raise SetupError(f"{where}: there is no {module_name}.py in {spec.folder}") from None
        raise SetupError(f"{where}: importing it raised {_describe(error)}") from None
    if not callable(target := getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise SetupError(f"{where}: {module.__file__} has no such function; {choices(attribute, known)}")
    try:
        if inspect.isclass(target):
            target = target(**spec.node.options)
        elif spec.node.options:
            target = partial(target, **spec.node.options)
    except (Exception, SystemExit) as error:
        raise SetupError(f"{where}: setting it up raised {_describe(error)}") from None
    if not callable(target):
        raise SetupError(f"{where}: the class needs a __call__ method")
    return target, Path(module.__file__ or "")


def _parameters(name: str, target: Callable[..., Any], spec: FunctionSpec) -> tuple[Port, ...]:
    """The function's inputs: its parameters, less those that the worker fills in."""
    where = f"function {quoted(name)}"
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError) as error:
        raise SetupError(f"{where}: {error}; check its options, or wrap it in a def") from None
    ports = {
        p.name: Port(p.name, ANY, None, p.default is not p.empty) for p in parameters if p.kind in _NAMED
    }
    for key in getattr(target, "node_keys", ()) if str(spec.node.function).startswith("inferlane.") else ():
        if not getattr(spec.node, key):
            raise SetupError(f"{where}: {spec.node.function} needs {key} = true on its node")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for key, parameter in _FILLED_IN.items():
        if getattr(spec.node, key) and not (ports.pop(parameter, None) or takes_any):
            raise SetupError(f"{where} is declared with {key}, so it needs a parameter `{parameter}`")
    if takes_any:
        others = [port for port in spec.inputs if not port.isdecimal() and port not in ports]
        ports |= {port: Port(port, ANY, None) for port in others}
    return tuple(ports.values())
